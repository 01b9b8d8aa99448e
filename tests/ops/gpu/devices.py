"""Helpers that run an operator on the test device: the GPU if there is one, else the CPU with Triton's interpreter."""

import torch

IS_INTERPRETED = not torch.cuda.is_available()
DEVICE = "cpu" if IS_INTERPRETED else "cuda"


def wrap_for_device(function, operator_name=None, apply_layout=lambda tensor: tensor):
    """Return `function` for CPU tensors. With `operator_name`, it asserts that this operator's Triton kernels ran."""

    def run_on_device(*tensors):
        result = function(*(apply_layout(tensor.to(DEVICE)) for tensor in tensors))
        for output in result if isinstance(result, tuple) else [result]:
            assert operator_name is None or get_operator_name(output) == operator_name
        return tuple(output.cpu() for output in result) if isinstance(result, tuple) else result.cpu()

    return run_on_device


def get_operator_name(output):
    """Return the name of the Triton operator that is the autograd node of `output`, ignoring a dtype conversion."""
    node = output.grad_fn
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return getattr(node, "operator_name", None)
