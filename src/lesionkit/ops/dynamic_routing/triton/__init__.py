"""Launch configuration and launches of dynamic routing's Triton kernels."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from lesionkit.ops._runtime.tiles import ceil_div, next_power_of_two, split_sum
from lesionkit.ops._runtime.triton_operator import Flags, Gradients, Options, Tensors, TritonOperator
from lesionkit.ops.dynamic_routing import reference

_VALUES_PER_WARP = 256  # of one child's votes: 8 per thread
_MAX_WARPS = 16


@dataclass(frozen=True)
class LaunchConfig:
    """The compile-time constants of the kernels. They do not depend on the batch size."""

    parents: int
    children: int
    child_size: int
    parent_size: int
    iterations: int
    tile_parents: int
    tile_parent_size: int
    tile_child_size: int
    tile_images: int
    tile_spans: int
    warps: int


class DynamicRouting(TritonOperator):
    """The inputs are `u` and `weight`, both contiguous. The only option is `iterations`."""

    name = "dynamic_routing"
    run_reference = staticmethod(reference.dynamic_routing)
    self_test_shapes, self_test_options = [(5, 6, 4), (3, 6, 4, 12)], (3,)

    def supports_shapes(self, u: Tensor, weight: Tensor, iterations: int) -> bool:
        """Return whether a child's votes for all parents fit in one program's registers, as the softmax requires."""
        parents, _, _, size = weight.shape
        return next_power_of_two(int(parents)) * next_power_of_two(int(size)) <= _VALUES_PER_WARP * _MAX_WARPS

    def run(self, u: Tensor, weight: Tensor, iterations: int) -> Tensor:
        return self.apply((u.contiguous(), weight.contiguous()), (iterations,))[0]

    def allocate_results(self, inputs: Tensors, options: Options) -> list[Tensor]:
        (u, weight), (iterations,) = inputs, options
        batch_size, (parents, children, _, size) = u.shape[0], weight.shape
        return [
            u.new_empty(batch_size, parents, size, dtype=torch.promote_types(u.dtype, weight.dtype)),
            u.new_empty(batch_size, iterations, 2, parents, size, dtype=torch.float32),
            u.new_empty(batch_size, iterations, children, parents, dtype=torch.float32),
        ]

    def forward(self, inputs: Tensors, options: Options, results: Tensors) -> None:
        from lesionkit.ops.dynamic_routing.triton.kernels import finish_step, sum_votes

        (u, weight), (parents, states, couplings) = inputs, results
        batch_size, config = u.shape[0], _create_config(*weight.shape, *options)
        grid, span, partials = _plan_sweep(states, config)
        for step in range(config.iterations):
            arguments = u, weight, states, None, couplings, partials
            sum_votes[grid](*arguments, step, batch_size, span, config, num_warps=config.warps)
            finish_step[(batch_size * config.parents,)](partials, states, parents, step, grid[1], config)

    def backward(
        self, inputs: Tensors, options: Options, saved: Tensors, output_grads: Tensors, needs_grad: Flags
    ) -> Gradients:
        from lesionkit.ops.dynamic_routing.triton.kernels import compute_vote_grads, finish_step_backward, sum_votes

        (u, weight), (states, couplings), parents_grad = inputs, saved, output_grads[0].contiguous()
        batch_size, config = u.shape[0], _create_config(*weight.shape, *options)
        (grid, span, partials), parent_grid = _plan_sweep(states, config), (batch_size * config.parents,)
        state_grads, logit_grads, u_grad, weight_grad = map(torch.empty_like, (states, couplings, u, weight))
        for step in reversed(range(config.iterations)):
            finish_step_backward[parent_grid](partials, states, parents_grad, state_grads, step, grid[1], config)
            if step:
                arguments = u, weight, states, state_grads, logit_grads, partials
                sum_votes[grid](*arguments, step, batch_size, span, config, num_warps=config.warps)
        compute_vote_grads[config.children, ceil_div(config.child_size, config.tile_child_size)](
            u, weight, states, state_grads, couplings, logit_grads, u_grad, weight_grad, batch_size, config,
            num_warps=min(2 * config.warps, _MAX_WARPS),  # it holds both the weights and their gradients
        )  # fmt: skip
        return u_grad, weight_grad


@lru_cache(maxsize=256)
def _create_config(parents: int, children: int, child_size: int, parent_size: int, iterations: int) -> LaunchConfig:
    tile_parents, tile_size = next_power_of_two(parents), next_power_of_two(parent_size)
    warps = ceil_div(tile_parents * tile_size, _VALUES_PER_WARP)
    # The largest programs have half as many registers per thread.
    tile_child_size, tile_images = (8, 4) if warps < _MAX_WARPS else (2, 1)
    return LaunchConfig(
        parents, children, child_size, parent_size, iterations, tile_parents, tile_size,
        min(next_power_of_two(child_size), tile_child_size), tile_images, ceil_div(2048, tile_size), warps,
    )  # fmt: skip


def _plan_sweep(states: Tensor, config: LaunchConfig) -> tuple[tuple[int, int], int, Tensor]:
    """Return a sweep's grid (image tiles, spans of children), the span length, and a buffer for each span's sums."""
    tile_count = ceil_div(states.shape[0], config.tile_images)
    span_count, span = split_sum(config.children, tile_count * config.warps, min_span=4)
    partials = states.new_empty(states.shape[0], span_count, config.parents, config.parent_size)
    return (tile_count, span_count), span, partials
