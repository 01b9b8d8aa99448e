"""EM routing's CPU kernels as `torch.ops` operators. Tensors are converted to and from blocks of 16 parent types."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.ops._runtime.cpu_operator import differentiate_reference, register_cpu_operator
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel
from lesionkit.ops.em_routing import reference
from lesionkit.ops.em_routing.windows import create_windows, get_parent_shape

_LANES = 16
_RECORD_VECTORS = 36  # vectors saved per parent: 16 for the mean, 1 for the activation, 19 for the backward pass
_MACS_PER_VOTE = 200  # multiply-adds in one step


def em_routing(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Run the kernel in float32. The arguments are those of `ops.em_routing`."""
    dtype = torch.promote_types(arguments[0].dtype, arguments[2].dtype)
    pose, activation, _ = _forward(*(tensor.float() for tensor in arguments[:6]), *arguments[6:])
    return pose.to(dtype), activation.to(dtype)


def _allocate_results(pose: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    steps, stride = rest[2].shape[0], rest[3]
    batch_size, height, width = pose.shape[:3]
    rows, columns, _types, parents = weight.shape[:4]
    parent_rows, parent_columns = get_parent_shape(height, width, rows, columns, stride)
    blocks = (parents + _LANES - 1) // _LANES
    return (
        pose.new_empty(batch_size, parent_rows, parent_columns, parents, 4, 4),
        pose.new_empty(batch_size, parent_rows, parent_columns, parents),
        pose.new_empty(batch_size, steps, blocks, parent_rows * parent_columns, _RECORD_VECTORS, _LANES),
    )


def _allocate_gradients(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


@register_cpu_operator("em_routing", _allocate_results)
def _forward(
    pose: Tensor,
    activation: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    inverse_temperature: Tensor,
    stride: int,
    add_coordinates: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from lesionkit.ops.em_routing.cpu.forward import forward

    inputs = [pose, activation, weight, beta_u, beta_a, inverse_temperature]
    parent_pose, parent_activation, records = _allocate_results(*inputs, stride, add_coordinates)
    thread_count, link_shape, arguments = _prepare_arguments(inputs, stride, add_coordinates, records)
    run_parallel(forward, len(pose), thread_count, *arguments, _allocate_scratch(thread_count, 2, *link_shape))

    last_step = _unpack_blocks(records[:, -1, :, :, :17].movedim(1, -2), weight.shape[3])
    last_step = last_step.unflatten(1, parent_pose.shape[1:3])
    parent_pose.copy_(last_step[..., :16, :].unflatten(3, (4, 4)).transpose(3, 5))
    parent_activation.copy_(last_step[..., 16, :])
    return parent_pose, parent_activation, records


@register_cpu_operator("em_routing_backward", _allocate_gradients)
def _backward(
    inputs: list[Tensor], stride: int, add_coordinates: bool, records: Tensor, output_grads: list[Tensor]
) -> list[Tensor]:
    from lesionkit.ops.em_routing.cpu.backward import backward

    (pose, activation, weight), (pose_grad, activation_grad) = inputs[:3], output_grads
    thread_count, link_shape, arguments = _prepare_arguments(inputs, stride, add_coordinates, records)
    steps, (blocks, positions, window, _) = records.shape[1], link_shape
    packed = torch.cat([pose_grad.transpose(3, 5).flatten(3, 4), activation_grad[:, :, :, None]], 3)  # [B,H,W,17,J]
    packed = _pack_blocks(packed.flatten(1, 2)).movedim(-2, 1)
    partial_shapes = (thread_count, blocks, 4, window, 4, _LANES), (thread_count, blocks, 2, _LANES)
    grads = [pose.new_zeros(shape) for shape in (pose.shape, activation.shape, *partial_shapes, (thread_count, steps))]
    arrays = tuple(_to_array(grad, rank) for grad, rank in zip(grads, (2, 2, 3, 3, 2), strict=True))
    scratch = _allocate_scratch(thread_count, 2, steps, *link_shape)
    slopes = _allocate_scratch(thread_count, steps, blocks, positions, 2 * 16 * _LANES)
    run_parallel(backward, len(pose), thread_count, *arguments, _to_array(packed, 4), arrays, scratch, slopes)

    weight_grad = _unpack_blocks(grads[2].sum(0).movedim(0, -2), weight.shape[3]).permute(1, 3, 2, 0)
    beta_grads = _unpack_blocks(grads[3].sum(0).movedim(0, -2), weight.shape[3])
    weight_grad = weight_grad.clone(memory_format=torch.contiguous_format).view(weight.shape)
    return [*grads[:2], weight_grad, beta_grads[0].clone(), beta_grads[1].clone(), grads[4].sum(0)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # otherwise autograd would allocate a zero gradient for `records`
    ctx.save_for_backward(*inputs[:6], *output)


def _compute_gradients(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, pose, activation, records = ctx.saved_tensors
    pairs = zip((pose, activation), output_grads, strict=False)
    dense_grads = [torch.zeros_like(output) if grad is None else grad for output, grad in pairs]
    if torch.is_grad_enabled():
        grads = differentiate_reference(reference.em_routing, inputs, ctx.options, dense_grads)
    else:
        grads = _backward(inputs, *ctx.options, records, dense_grads)
    return *grads, None, None


torch.library.register_autograd(_forward, _compute_gradients, setup_context=_setup_context)


def _prepare_arguments(
    inputs: list[Tensor], stride: int, add_coordinates: bool, records: Tensor
) -> tuple[int, tuple[int, ...], tuple[Any, ...]]:
    """Return the thread count, the shape of one step's assignments, and the leading arguments of both kernels."""
    pose, activation, weight, beta_u, beta_a, inverse_temperature = inputs
    tables = _create_tables(*pose.shape[1:4], *weight.shape[:2], stride, add_coordinates)
    weights = _pack_blocks(weight.flatten(0, 2).permute(3, 0, 2, 1)).movedim(-2, 0)
    betas = _pack_blocks(torch.stack([beta_u, beta_a])).movedim(-2, 0)
    layer = _to_array(weights, 2), *tables, weight.shape[3]
    link_shape = len(weights), *tables[1].shape, _LANES
    thread_count = get_thread_count(len(pose), records.shape[:4].numel() * link_shape[2] * _LANES * _MACS_PER_VOTE)
    parameters = layer, _to_array(betas, 2), _to_array(inverse_temperature, 1)
    return thread_count, link_shape, (_to_array(pose, 2), _to_array(activation, 2), *parameters, _to_array(records, 5))


@lru_cache(maxsize=32)
def _create_tables(
    height: int, width: int, types: int, rows: int, columns: int, stride: int, add_coordinates: bool
) -> tuple[np.ndarray, ...]:
    """Return coordinates, children, links and link counts. Unsigned indices skip Numba's negative-index check."""
    _, children, links, coordinates = create_windows(height, width, types, rows, columns, stride)
    last_column = coordinates[: None if add_coordinates else 0, :, 3].astype(np.float32).repeat(_LANES)
    return last_column, *(table.astype(np.uint32) for table in (children, links, (links < children.size).sum(1)))


def _pack_blocks(tensor: Tensor) -> Tensor:
    """Convert [...,J] to [...,Q,16], padding with zeros."""
    return functional.pad(tensor, (0, -tensor.shape[-1] % _LANES)).unflatten(-1, (-1, _LANES))


def _unpack_blocks(tensor: Tensor, types: int) -> Tensor:
    return tensor.flatten(-2)[..., :types]


def _allocate_scratch(*shape: int) -> np.ndarray:
    """Allocate scratch memory with torch, which unlike NumPy aligns it to a cache line."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _to_array(tensor: Tensor, rank: int) -> np.ndarray:
    """Return `tensor` as a contiguous array of `rank` dimensions, flattening the trailing ones."""
    return tensor.detach().contiguous().flatten(rank - 1).numpy()
