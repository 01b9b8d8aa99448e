"""The pooled convolution as `torch.ops` operators. The forward pass uses torch, and the backward pass Numba."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_kernel_inputs
from lesionkit.ops._runtime.cpu_operator import differentiate_reference, register_cpu_operator
from lesionkit.ops._runtime.memory import use_huge_pages
from lesionkit.ops.pooled_conv import reference
from lesionkit.ops.precision import disable_autocast

_CHUNK_VALUES = 2 << 20  # convolution outputs per thread, few enough to be pooled while still in cache


def pooled_conv(x: Tensor, weight: Tensor, stride: int, grid: int) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return _forward(x.float(), weight.float(), stride, grid, dtype)[0]


def _allocate_channels_last(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def _allocate_results(x: Tensor, weight: Tensor, stride: int, grid: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], weight.shape[0], grid, grid
    return _allocate_channels_last(x, shape, dtype), _allocate_channels_last(x, shape, torch.int32)


def _allocate_gradients(
    y_grad: Tensor, x: Tensor, weight: Tensor, indices: Tensor, stride: int, needs_x_grad: bool
) -> tuple[Tensor, Tensor]:
    return _allocate_channels_last(x, x.shape if needs_x_grad else [0] * 4, x.dtype), torch.empty_like(weight)


def _fold_pixels(maps: Tensor, fold: int, dtype: torch.dtype) -> Tensor:
    """Merge each `fold` adjacent pixels of a row into one pixel with more channels. In channels-last this is a view."""
    pixels = maps[..., : maps.shape[3] // fold * fold].permute(0, 2, 3, 1).to(dtype).contiguous()
    return pixels.unflatten(2, (-1, fold)).flatten(3).permute(0, 3, 1, 2)


@register_cpu_operator("pooled_conv", _allocate_results)
def _forward(x: Tensor, weight: Tensor, stride: int, grid: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the maxima, computed in `dtype`, and their indices in the convolution's output."""
    reference.check_inputs(x, weight, stride, grid)
    y, indices = _allocate_results(x, weight, stride, grid, dtype)
    # bfloat16 instructions multiply pairs of channels, so the convolution is faster over 6 channels than over 3.
    fold = stride if weight.shape[2] % stride == 0 else 1
    filters = _fold_pixels(weight, fold, dtype)
    chunk_size = torch.get_num_threads() * max(1, _CHUNK_VALUES * stride**2 // (x[0, 0].numel() * len(weight)))
    with disable_autocast(x):
        for chunk, maxima, argmax in zip(*(tensor.split(chunk_size) for tensor in (x, y, indices)), strict=True):
            dense = functional.conv2d(_fold_pixels(chunk, fold, dtype), filters, stride=(stride, stride // fold))
            maxima[:], argmax[:] = functional.adaptive_max_pool2d(dense, grid, return_indices=True)
    return y, indices


@register_cpu_operator("pooled_conv_backward", _allocate_gradients)
def _backward(
    y_grad: Tensor, x: Tensor, weight: Tensor, indices: Tensor, stride: int, needs_x_grad: bool
) -> tuple[Tensor, Tensor]:
    from lesionkit.ops.pooled_conv.cpu import kernels

    reference.check_inputs(x, weight, stride, y_grad.shape[-1])
    check_kernel_inputs("pooled_conv", (torch.float32,), x, weight)
    check_kernel_inputs("pooled_conv", (torch.int32,), indices)
    if indices.shape != y_grad.shape or y_grad.shape[:-2] != (len(x), len(weight)):
        raise LesionkitError("pooled_conv: `y_grad` and `indices` must have the shape of one forward call's result.")
    x_grad, weight_grad = _allocate_gradients(y_grad, x, weight, indices, stride, needs_x_grad)
    weight_grad.copy_(kernels.backward(y_grad, x, weight, indices, stride, use_huge_pages(x_grad)))
    return x_grad, weight_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, ctx.stride, ctx.grid, _ = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, y_grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if y_grad is None:
        return (None,) * 5
    x, weight, indices = ctx.saved_tensors
    if torch.is_grad_enabled():
        grads = differentiate_reference(reference.pooled_conv, (x, weight), (ctx.stride, ctx.grid), [y_grad])
        return *grads, None, None, None
    needs_x_grad = ctx.needs_input_grad[0]
    x_grad, weight_grad = _backward(y_grad, x, weight, indices, ctx.stride, needs_x_grad)
    return x_grad if needs_x_grad else None, weight_grad, None, None, None


torch.library.register_autograd(_forward, _compute_gradients, setup_context=_setup_context)
