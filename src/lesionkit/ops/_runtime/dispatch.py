"""The only place that selects between an operator's CPU kernel, Triton kernels and reference implementation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lesionkit.ops._runtime.triton_operator import TritonOperator, is_traced

TRITON_DEVICE_TYPE = "cuda"  # "cpu" in tests that use Triton's interpreter
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_thread_state = threading.local()


@dataclass(frozen=True)
class Operator[Result]:
    """The implementations of one operator. Each of them, and `can_use_cpu_kernel`, takes `(*tensors, *options)`.

    Attributes:
        reference: Plain PyTorch, for any input.
        cpu: The CPU kernel.
        triton: The Triton kernels, if the operator has them.
        can_use_cpu_kernel: The operator's own conditions on the arguments, if it has any.
    """

    reference: Callable[..., Result]
    cpu: Callable[..., Result]
    triton: TritonOperator | None = None
    can_use_cpu_kernel: Callable[..., bool] | None = None

    def run(self, tensors: Sequence[Tensor], *options: object) -> Result:
        """Call the kernel that supports the arguments, or else the reference implementation."""
        kernel = self.find_kernel(tensors, *options)
        return (self.reference if kernel is None else kernel)(*tensors, *options)

    def find_kernel(self, tensors: Sequence[Tensor], *options: object) -> Callable[..., Result] | None:
        """Return the kernel that supports the arguments, or None if the reference implementation must run."""
        if _is_reference_required():
            return None
        is_cpu = True
        for tensor in tensors:
            if tensor.dtype not in _KERNEL_DTYPES or tensor.numel() == 0:
                return None
            is_cpu = is_cpu and tensor.is_cpu
        triton = self.triton
        if triton is not None and ("cpu" if is_cpu else tensors[0].device.type) == TRITON_DEVICE_TYPE:
            # Traced tensors hold no data, so there the self-test runs when the graph is executed.
            is_usable = triton.supports_shapes(*tensors, *options) and (
                is_traced() or triton.passes_self_test(tensors[0].device, triton.get_input_dtypes(tensors))
            )
            return triton.run if is_usable else None
        is_usable = is_cpu and (self.can_use_cpu_kernel is None or self.can_use_cpu_kernel(*tensors, *options))
        return self.cpu if is_usable else None


@contextmanager
def use_definitions() -> Iterator[None]:
    """Run every operator's reference implementation in plain PyTorch, on the calling thread only.

    Use it to compare results with the kernels, or to count operations with PyTorch's tools.

    Returns:
        A context manager. Leaving it restores the previous setting.
    """
    previous = getattr(_thread_state, "uses_reference", False)
    _thread_state.uses_reference = True
    try:
        yield
    finally:
        _thread_state.uses_reference = previous


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing. In torch 2.11 the public function is also true in `torch.compile`."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _is_reference_required() -> bool:
    """Return True under `use_definitions`, export, `torch.jit.trace`, `torch.func` and forward-mode autograd."""
    if getattr(_thread_state, "uses_reference", False) or is_exporting() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
