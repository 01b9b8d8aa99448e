"""Launch configuration and launches of EM routing's Triton kernels. `tiles` describes the arrays."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lesionkit.ops._runtime.tiles import ceil_div, next_power_of_two, split_sum
from lesionkit.ops._runtime.triton_operator import Flags, Gradients, Options, Tensors, TritonOperator
from lesionkit.ops.em_routing import reference
from lesionkit.ops.em_routing.triton.constants import LANES, RECORD_ROWS, THREADS
from lesionkit.ops.em_routing.windows import get_overlap, get_parent_shape

_MAX_SOFTMAX_SIZE = 8192


@dataclass(frozen=True)
class LaunchConfig:
    """The compile-time constants of the kernels. They do not depend on the batch size."""

    width: int
    types: int
    rows: int  # of a window
    columns: int
    parent_types: int
    steps: int
    stride: int
    add_coordinates: bool
    out_height: int  # of the parent map
    out_width: int
    positions: int
    children: int  # in an image
    window: int  # children in a window
    overlap_rows: int  # the maximum number of windows that share a child
    overlap_columns: int
    tile_overlap: int
    tile_types: int  # all parent types
    tile_children: int
    lane_types: int  # parent types per warp
    type_tiles: int


class EmRouting(TritonOperator):
    """The inputs are the six tensors of `em_routing`, contiguous and in float32."""

    name = "em_routing"
    run_reference = staticmethod(reference.em_routing)
    output_count = 2
    self_test_shapes = (2, 3, 4, 3, 4, 4), (2, 3, 4, 3), (2, 2, 3, 3, 4, 4), (3,), (3,), (2,)
    self_test_options = 1, 1  # stride, add_coordinates

    def supports_shapes(self, *arguments: Any) -> bool:
        """Return whether all parents that cover a child fit in one program's registers, as the softmax requires."""
        pose, (rows, columns, _, parent_types), stride = arguments[0], arguments[2].shape[:4], arguments[6]
        dy, dx = get_overlap(pose.shape[1], pose.shape[2], rows, columns, stride)
        return next_power_of_two(int(dy * dx)) * next_power_of_two(int(parent_types)) <= _MAX_SOFTMAX_SIZE

    def run(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Upcast the inputs once before the launches, which is cheap because they are much smaller than the votes."""
        dtype = torch.promote_types(arguments[0].dtype, arguments[2].dtype)
        inputs = [tensor.float().contiguous() for tensor in arguments[:6]]
        pose, activation = self.apply(inputs, (arguments[6], int(arguments[7])))
        return pose.to(dtype), activation.to(dtype)

    def get_input_dtypes(self, tensors: Tensors) -> list[torch.dtype]:
        return [torch.float32] * len(tensors)

    def allocate_results(self, inputs: Tensors, options: Options) -> list[Tensor]:
        pose, weight, steps = inputs[0], inputs[2], inputs[5].shape[0]
        (batch_size, height, width), (rows, columns, types, parent_types) = pose.shape[:3], weight.shape[:4]
        out_height, out_width = get_parent_shape(height, width, rows, columns, options[0])
        return [
            pose.new_empty(batch_size, out_height, out_width, parent_types, 4, 4),
            pose.new_empty(batch_size, out_height, out_width, parent_types),
            pose.new_empty(rows, columns, types, 4, parent_types, 4),
            _allocate_records(pose, batch_size * out_height * out_width * parent_types, steps),
            pose.new_empty(batch_size, steps, out_height * out_width, rows * columns * types, parent_types),
        ]

    def forward(self, inputs: Tensors, options: Options, results: Tensors) -> None:
        from lesionkit.ops.em_routing.triton.child_kernels import e_step
        from lesionkit.ops.em_routing.triton.parent_kernels import m_step, score_links, sum_moments

        pose, activation, weight, *parameters = inputs
        parent_activation, rows, gaussians, assignments = results[1:]
        config, children, parents = _get_config(inputs, options), activation.numel(), parent_activation.numel()
        grid, span, partials = _plan_sweep(pose, parents, config)
        rows.copy_(weight.transpose(3, 4))
        for step in range(config.steps):
            if step:
                score_links[grid](pose, rows, gaussians, None, assignments, step, parents, span, config)
            e_step[(ceil_div(children, config.tile_children),)](assignments, step, children, config)
            sum_moments[grid](pose, activation, rows, None, assignments, partials, step, parents, span, config)
            m_step[grid[:1]](partials, *parameters, gaussians, *results[:2], step, parents, grid[1], config)

    def backward(
        self, inputs: Tensors, options: Options, saved: Tensors, output_grads: Tensors, needs_grad: Flags
    ) -> Gradients:
        from lesionkit.ops.em_routing.triton.child_kernels import compute_vote_grads, e_step_backward, gather_gradients
        from lesionkit.ops.em_routing.triton.parent_kernels import m_step_backward, score_links, sum_moments

        pose, activation, weight, *parameters = inputs
        (rows, gaussians, assignments), parent_grads = saved, [grad.contiguous() for grad in output_grads]
        config, children, parents = _get_config(inputs, options), activation.numel(), parent_grads[1].numel()
        grid, span, partials = _plan_sweep(pose, parents, config)
        site_count, child_grid = parents // config.parent_types, (ceil_div(children, config.tile_children),)
        slopes, link_grads = torch.empty_like(gaussians), torch.empty_like(assignments)
        parameter_partials = pose.new_empty(3, config.steps, site_count, config.parent_types)
        activation_terms = pose.new_empty(children, config.steps)
        for step in reversed(range(config.steps)):
            arrays = partials, *parameters, gaussians, *parent_grads, slopes, parameter_partials
            m_step_backward[grid[:1]](*arrays, step, parents, grid[1], config)
            score_links[grid](pose, rows, gaussians, slopes, link_grads, step, parents, span, config)
            e_step_backward[child_grid](assignments, activation, link_grads, activation_terms, step, children, config)
            if step:
                sum_moments[grid](pose, None, rows, gaussians, link_grads, partials, step, parents, span, config)

        tile_count = ceil_div(config.window, THREADS // config.lane_types) * config.type_tiles
        span_count, span = split_sum(site_count, tile_count * THREADS // LANES, min_span=4)
        weight_partials = pose.new_empty(span_count, *weight.shape)
        pose_partials = pose.new_empty(site_count, config.window, config.type_tiles, 16)
        compute_vote_grads[tile_count, span_count](
            pose, activation, rows, gaussians, slopes, assignments, link_grads, pose_partials, weight_partials,
            site_count, span, config,
        )  # fmt: skip
        pose_grad, activation_grad = torch.empty_like(pose), torch.empty_like(activation)
        gather_gradients[child_grid](pose_partials, activation_terms, pose_grad, activation_grad, children, config)
        beta_u_grad, beta_a_grad, temperature_grad = parameter_partials.sum(2)
        grads = weight_partials.sum(0), beta_u_grad.sum(0), beta_a_grad.sum(0), temperature_grad.sum(1)
        return pose_grad, activation_grad, *grads


def _get_config(inputs: Tensors, options: Options) -> LaunchConfig:
    return _create_config(*inputs[0].shape[1:3], *inputs[2].shape[:4], inputs[5].shape[0], *options)


@lru_cache(maxsize=256)
def _create_config(
    height: int, width: int, rows: int, columns: int, types: int, parent_types: int, steps: int, stride: int,
    add_coordinates: int,
) -> LaunchConfig:  # fmt: skip
    out_height, out_width = get_parent_shape(height, width, rows, columns, stride)
    overlap = get_overlap(height, width, rows, columns, stride)
    tile_overlap, tile_types = next_power_of_two(overlap[0] * overlap[1]), next_power_of_two(parent_types)
    # At least one value per thread: the softmax is in place, so no two threads may hold the same value.
    tile_children = min(ceil_div(16 * THREADS, tile_overlap * tile_types), THREADS)
    lane_types = min(tile_types, LANES)
    return LaunchConfig(
        width, types, rows, columns, parent_types, steps, stride, bool(add_coordinates),
        out_height, out_width, out_height * out_width, height * width * types, rows * columns * types, *overlap,
        tile_overlap, tile_types, tile_children, lane_types, ceil_div(parent_types, lane_types),
    )  # fmt: skip


def _allocate_records(like: Tensor, parents: int, slot_count: int) -> Tensor:
    return like.new_empty(ceil_div(parents, LANES), slot_count, RECORD_ROWS, LANES, 4)


def _plan_sweep(pose: Tensor, parents: int, config: LaunchConfig) -> tuple[tuple[int, int], int, Tensor]:
    """Return a sweep's grid (parent tiles, spans of the window), the span length, and a buffer for each span's sums."""
    tile_count = ceil_div(parents, THREADS)
    # One thread merges a parent's spans serially, so the span count is at most about the span length.
    span_count, span = split_sum(config.window, tile_count * THREADS // LANES, min_span=int(config.window**0.5))
    return (tile_count, span_count), span, _allocate_records(pose, parents, span_count)
