"""Autograd integration of the int8 products."""

from typing import Any

import torch
from torch import Tensor

_MIN_DIMENSION = 128  # below this, quantization takes longer than the int8 product saves
_MAX_DIMENSION = 2**31 // 127**2  # a longer dot product could overflow int32


def can_use_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether the operands are float32, and the row, input and output counts are all within the limits."""
    sizes = (x.shape[:-1].numel(), *weight.shape)
    is_in_range = weight.ndim == 2 and min(sizes) >= _MIN_DIMENSION and max(sizes) <= _MAX_DIMENSION
    return is_in_range and x.dtype == weight.dtype == torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Int8Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from lesionkit.ops.int8_linear.cpu import kernels

        operands = kernels.quantize_rows(x), kernels.quantize_rows(weight, min_scale=kernels.MIN_WEIGHT_SCALE)
        ctx.save_for_backward(*operands[0], *operands[1])
        return kernels.forward(*operands, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        from lesionkit.ops.int8_linear.cpu import kernels

        saved, needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        x, weight = kernels.Quantized(*saved[:2]), kernels.Quantized(*saved[2:])
        # With the weight's row scales folded into the gradient, the transposed product can reuse the weight's integers.
        grad = kernels.quantize_rows(y_grad, weight.scales)
        return (
            kernels.compute_input_gradient(grad, weight) if needs_grad[0] else None,
            kernels.compute_weight_gradient(grad, x, weight) if needs_grad[1] else None,
            y_grad.sum(0) if needs_grad[2] else None,
        )
