"""Involution's CPU kernels as `torch.ops` operators, for autograd and `torch.compile`.

With `basis`, `kernel` is the blend of `blended_involution`.
"""

from typing import Any

import torch
from torch import Tensor

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_kernel_inputs
from lesionkit.ops._runtime.cpu_operator import differentiate_reference, register_cpu_operator
from lesionkit.ops._runtime.memory import use_huge_pages
from lesionkit.ops.involution import reference

_DTYPES = (torch.float32, torch.bfloat16)


def involution(x: Tensor, kernel: Tensor, stride: int, dilation: int, basis: Tensor | None = None) -> Tensor:
    if torch.float16 in (x.dtype, kernel.dtype):
        dtype = torch.promote_types(x.dtype, kernel.dtype)
        return _forward(x.float(), kernel.float(), stride, dilation, basis).to(dtype)
    return _forward(x, kernel, stride, dilation, basis)


def blended_involution(x: Tensor, blend: Tensor, basis: Tensor, stride: int, dilation: int) -> Tensor:
    return involution(x, blend, stride, dilation, basis.float())


def _allocate_gradients(y_grad: Tensor, x: Tensor, kernel: Tensor, *arguments: Any) -> list[Tensor]:
    """Take the arguments of `_backward`. A gradient that is not needed has no elements."""
    basis, (needs_x_grad, needs_kernel_grad) = arguments[2:]
    return [
        torch.empty_like(x) if needs_x_grad else x.new_empty([0] * 4),
        torch.empty_like(kernel) if needs_kernel_grad else kernel.new_empty([0] * 5),
        x.new_empty(0) if basis is None else torch.empty_like(basis),
    ]


@register_cpu_operator("involution", reference.allocate_output)
def _forward(x: Tensor, kernel: Tensor, stride: int, dilation: int, basis: Tensor | None) -> Tensor:
    from lesionkit.ops.involution.cpu import kernels

    reference.check_inputs(x, kernel, stride, dilation, basis)
    check_kernel_inputs("involution", _DTYPES, x, kernel)
    y = use_huge_pages(reference.allocate_output(x, kernel))
    kernels.forward(x, kernel, stride, dilation, basis, y)
    return y


@register_cpu_operator("involution_backward", _allocate_gradients)
def _backward(
    y_grad: Tensor, x: Tensor, kernel: Tensor, stride: int, dilation: int, basis: Tensor | None, needs_grad: list[bool]
) -> list[Tensor]:
    from lesionkit.ops.involution.cpu import kernels

    reference.check_inputs(x, kernel, stride, dilation, basis)
    check_kernel_inputs("involution", _DTYPES, x, kernel, y_grad)
    if y_grad.shape != (*x.shape[:2], *kernel.shape[3:]):
        raise LesionkitError(f"involution: `y_grad` must have the shape of the result, got {list(y_grad.shape)}.")
    arguments = y_grad, x, kernel, stride, dilation, basis
    grads = [use_huge_pages(grad) for grad in _allocate_gradients(*arguments, needs_grad)]
    kernels.backward(*arguments, grads)
    return grads


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, kernel, ctx.stride, ctx.dilation, basis = inputs
    ctx.save_for_backward(x, kernel, basis)


def _compute_gradients(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, kernel, basis), options, needs_grad = ctx.saved_tensors, (ctx.stride, ctx.dilation), ctx.needs_input_grad
    if not torch.is_grad_enabled():
        grads = _backward(y_grad, x, kernel, *options, basis, [needs_grad[0], any(needs_grad[1:])])
    elif basis is None:
        grads = differentiate_reference(reference.involution, (x, kernel), options, [y_grad])
    else:
        grads = differentiate_reference(reference.blended_involution, (x, kernel, basis), options, [y_grad])
    x_grad, kernel_grad = grads[0] if needs_grad[0] else None, grads[1] if needs_grad[1] else None
    return x_grad, kernel_grad, None, None, grads[2] if needs_grad[4] else None


torch.library.register_autograd(_forward, _compute_gradients, setup_context=_setup_context)
