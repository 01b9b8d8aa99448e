"""Distributed data parallel (DDP) training under `torchrun`, with the gradients of a single process."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lesionkit.ops.precision import upcast_to_float32


@dataclass(frozen=True)
class DistributedContext:
    """This process's identity in a DDP job, and collective operations, which do nothing in a single process."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        return cls(int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)), int(os.getenv("LOCAL_RANK", 0)))

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that writes files."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This process's slice of any sequence. Shards are never padded, so no item is counted twice."""
        return slice(self.rank, None, self.world_size)

    @contextmanager
    def join_process_group(self, device: torch.device) -> Iterator[None]:
        """Create the process group for the duration of the block, unless the calling program has one."""
        if self.world_size == 1 or distributed.is_initialized():
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values

    def broadcast_scalar(self, value: float) -> float:
        return self.all_reduce_sum(torch.tensor(value if self.is_main_process else 0, dtype=torch.float64)).item()

    def broadcast_bytes(self, content: bytes) -> bytes:
        size = int(self.broadcast_scalar(len(content))) if self.world_size > 1 else 0
        if size == 0:
            return content
        buffer = torch.frombuffer(bytearray(content if self.is_main_process else size), dtype=torch.uint8)
        distributed.broadcast(buffer, src=0)
        return buffer.numpy().tobytes()

    def wrap_module(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        # The buffers need no broadcast, because batch norm computes its statistics over the global batch.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # the new name needs PyTorch 2.14
            return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False)

    def synchronize_batch_norm(self) -> AbstractContextManager[object]:
        return _GlobalBatchNorm() if self.world_size > 1 else nullcontext()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(context, gradient)


class _GlobalBatchNorm(TorchFunctionMode):
    """Batch norm over the global batch. `nn.SyncBatchNorm` requires a GPU, and discards the behavior of subclasses."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_batch_norm if func is functional.batch_norm else func)(*args, **(kwargs or {}))


def _apply_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    values = upcast_to_float32(x).movedim(1, -1)
    reduced_axes = tuple(range(x.ndim - 1))
    local_variance, local_mean = (moment.double() for moment in torch.var_mean(values, reduced_axes, correction=0))
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean**2])
    count, total, squares = _AllReduceSum.apply(moments * (x.numel() // x.shape[1]))
    mean, variance = (total / count).to(values), (squares / count - (total / count) ** 2).to(values)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)).to(values), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return ((values - mean) * scale + (0 if bias is None else bias)).movedim(-1, 1).to(x.dtype)
