"""Dynamic routing's CPU kernels as `torch.ops` operators, for autograd and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_kernel_inputs
from lesionkit.ops._runtime.cpu_operator import differentiate_reference, register_cpu_operator
from lesionkit.ops._runtime.memory import use_huge_pages
from lesionkit.ops.dynamic_routing import reference

_LANES = 16  # images per SIMD vector
_CHILD_MULTIPLE, _PARENT_MULTIPLE = 8, 16


def can_use_kernel(u: Tensor, weight: Tensor, iterations: int) -> bool:
    return u.shape[0] > 1  # a single image would leave 15 of the 16 lanes idle


def dynamic_routing(u: Tensor, weight: Tensor, iterations: int) -> Tensor:
    """Run the kernel for any dtype and capsule sizes. Zero-padding the capsules changes no vote and no norm."""
    dtype = torch.promote_types(u.dtype, weight.dtype)
    child_size, parent_size = weight.shape[2:]
    child_padding, parent_padding = -child_size % _CHILD_MULTIPLE, -parent_size % _PARENT_MULTIPLE
    if child_padding or parent_padding:
        u, weight = functional.pad(u, (0, child_padding)), functional.pad(weight, (0, parent_padding, 0, child_padding))
    parents = _forward(u.float(), weight.float(), iterations)[0]
    return (parents[..., :parent_size].contiguous() if parent_padding else parents).to(dtype)


def _get_saved_shapes(u: Tensor, weight: Tensor, iterations: int) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the saved tensors: the sums before each squash, and the coupling coefficients."""
    blocks, (parents, children, _, size) = (u.shape[0] + _LANES - 1) // _LANES, weight.shape
    return (iterations, blocks, parents, size, _LANES), (iterations - 1, blocks, children, parents, _LANES)


def _allocate_results(u: Tensor, weight: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    sums, couplings = map(u.new_empty, _get_saved_shapes(u, weight, iterations))
    return u.new_empty(u.shape[0], weight.shape[0], weight.shape[3]), sums, couplings


def _allocate_gradients(parents_grad: Tensor, u: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), weight.new_empty(weight.shape)


def _check_inputs(u: Tensor, weight: Tensor, iterations: int) -> None:
    reference.check_inputs(u, weight, iterations)
    check_kernel_inputs("dynamic_routing", (torch.float32,), u, weight)
    if weight.shape[2] % _CHILD_MULTIPLE or weight.shape[3] % _PARENT_MULTIPLE:
        raise LesionkitError(f"The kernel requires padded capsules, got {weight.shape}. Use ops.dynamic_routing.")


@register_cpu_operator("dynamic_routing", _allocate_results)
def _forward(u: Tensor, weight: Tensor, iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    from lesionkit.ops.dynamic_routing.cpu import kernels

    _check_inputs(u, weight, iterations)
    parents, sums, couplings = _allocate_results(u, weight, iterations)
    kernels.forward(u.detach(), weight.detach().contiguous(), sums, use_huge_pages(couplings), parents)
    return parents, sums, couplings


@register_cpu_operator("dynamic_routing_backward", _allocate_gradients)
def _backward(
    parents_grad: Tensor, u: Tensor, weight: Tensor, sums: Tensor, couplings: Tensor
) -> tuple[Tensor, Tensor]:
    from lesionkit.ops.dynamic_routing.cpu import kernels

    _check_inputs(u, weight, len(sums))
    expected = (len(u), len(weight), weight.shape[3]), *_get_saved_shapes(u, weight, len(sums))
    actual = parents_grad, sums, couplings
    if any(tensor.shape != shape or tensor.dtype != u.dtype for tensor, shape in zip(actual, expected, strict=True)):
        raise LesionkitError("dynamic_routing: `parents_grad`, `sums` and `couplings` must match one forward call.")
    u_grad, weight_grad = _allocate_gradients(parents_grad, u, weight, sums, couplings)
    weight, sums, couplings = (tensor.detach().contiguous() for tensor in (weight, sums, couplings))
    kernels.backward(parents_grad.detach(), u.detach(), weight, sums, couplings, u_grad, use_huge_pages(weight_grad))
    return u_grad, weight_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, parents_grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if parents_grad is None:
        return None, None, None
    u, weight, sums, couplings = ctx.saved_tensors
    if torch.is_grad_enabled():
        return *differentiate_reference(reference.dynamic_routing, (u, weight), sums.shape[:1], [parents_grad]), None
    return *_backward(parents_grad, u, weight, sums, couplings), None


torch.library.register_autograd(_forward, _compute_gradients, setup_context=_setup_context)
