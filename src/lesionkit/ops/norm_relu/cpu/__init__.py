"""Autograd integration of the CPU kernel. Its arguments are those of `reference.norm_relu`."""

from typing import Any

import torch
from torch import Tensor

from lesionkit.ops._runtime.cpu_operator import differentiate_reference
from lesionkit.ops.norm_relu import reference


def can_use_kernel(x: Tensor, *arguments: Any) -> bool:
    """Return whether `x` is a channels-last float32 or bfloat16 map, and the per-channel tensors are float32 [C]."""
    # Distributed training overrides `batch_norm` through a torch function mode.
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function((x,)) or x.dtype == torch.float16:
        return False
    has_layout = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last) and x.numel() > x.shape[1]
    return has_layout and all(t.dtype == torch.float32 and t.shape == x.shape[1:2] for t in arguments[:4])


class _NormReLU(torch.autograd.Function):
    """Not a custom operator, whose overhead would exceed the work in a network with hundreds of small batch norms."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        from lesionkit.ops.norm_relu.cpu import kernels

        ctx.options = arguments[4:]
        ctx.save_for_backward(x, *arguments[:2])
        y, ctx.table = kernels.forward(x, arguments[:4], *ctx.options)
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        from lesionkit.ops.norm_relu.cpu import kernels

        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = differentiate_reference(reference.norm_relu, inputs, (None, None, *ctx.options), [y_grad])
            return *grads, None, None, None, None
        y_grad = y_grad.contiguous(memory_format=torch.channels_last)
        return *kernels.backward(y_grad, inputs[0], ctx.table), None, None, None, None


norm_relu = _NormReLU.apply
