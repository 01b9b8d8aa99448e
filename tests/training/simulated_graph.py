"""A CPU simulation of a CUDA graph. It replays the recorded operations on the recorded buffers, not the Python code."""

from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def create_aliases(values):
    """Return tensors with the same memory, unaffected by later changes of the originals' shape or storage."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replay_count = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        inputs = create_aliases((arguments, keywords or {}))
        outputs = function(*arguments, **inputs[1])
        if function.namespace == "aten" and not function.is_view:
            self.operations.append((function, inputs, create_aliases(outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # a real capture runs nothing, but this one has run the step
            return
        for function, inputs, outputs in self.operations:
            arguments, keywords = create_aliases(inputs)
            results = function(*arguments, **keywords)
            for buffer, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if isinstance(buffer, torch.Tensor) and buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)


def simulate_cuda_graphs(monkeypatch):
    """Replace the parts of `torch.cuda` that `GraphedStep` uses, and return the list of captured graphs."""
    graphs = []

    @contextmanager
    def capture(graph, **_):
        graphs.append(graph)
        with graph:
            yield

    replacements = {"CUDAGraph": SimulatedGraph, "graph": capture, "device": nullcontext, "stream": nullcontext}
    replacements |= {
        name: MagicMock()
        for name in ("Stream", "default_generators", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode")
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    return graphs
