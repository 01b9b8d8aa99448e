"""Launch configuration and launches of involution's Triton kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from lesionkit.ops._runtime.tiles import ceil_div, next_power_of_two
from lesionkit.ops._runtime.triton_operator import Flags, Gradients, Options, Tensors, TritonOperator
from lesionkit.ops.involution import reference

Result = Literal["output", "kernel_grad", "basis_grad"]  # the first has no sum over channels
_VECTOR_BYTES = 16
_THREAD_CHANNELS = 16  # the most that a thread holds; half as many if all taps are unrolled, to bound compile time
_MAX_LANES = 8
_WARPS = 4
_MAX_UNROLLED_SIZE = 3  # a larger kernel is processed one row of taps at a time
_BLEND_PIXELS = 4  # per thread in the gradient of the basis, so that fewer sums cross threads


@dataclass(frozen=True)
class Strides:
    """A plane is a channel of a group, a tap of its kernel, or one coefficient of its blend."""

    image: int
    group: int
    plane: int
    row: int
    column: int


@dataclass(frozen=True)
class LaunchConfig:
    """The compile-time constants of the kernels. They do not depend on the batch size.

    A group has `channels` <= parts x lanes x loads x vector channels.
    """

    groups: int
    channels: int
    height: int
    width: int
    rows: int  # of the output
    columns: int
    size: int
    stride: int
    dilation: int
    rank: int  # planes in the blend
    vector: int  # adjacent channels in one load; above 1 only for channels-last maps
    loads: int  # per thread and tap
    lanes: int  # threads of a program that share a pixel and a group
    parts: int  # programs that share them
    threads: int
    warps: int
    unrolled_rows: int  # rows of taps in one loop iteration


class Involution(TritonOperator):
    """The inputs are `x` and the kernel, with any strides. The options are `stride` and `dilation`."""

    name = "involution"
    run_reference: Callable[..., Tensor] = staticmethod(reference.involution)
    self_test_shapes, self_test_options = [(1, 6, 11, 13), (1, 2, 9, 11, 13)], (1, 1)

    def run(self, *arguments: Any, **_: Any) -> Tensor:
        return self.apply(arguments[:2], arguments[2:])[0]

    def allocate_results(self, inputs: Tensors, options: Options) -> list[Tensor]:
        return [reference.allocate_output(*inputs)]

    def forward(self, inputs: Tensors, options: Options, results: Tensors) -> None:
        from lesionkit.ops.involution.triton.kernels import compute_output

        (x, weights, basis), (y,) = _unpack_inputs(inputs), results
        config = _get_config(inputs, options, (x, y), "output")
        grid, group_count = _get_grid(y, config)
        compute_output[grid](*_add_strides(config, x, weights, y), basis, group_count, config, num_warps=config.warps)

    def backward(
        self, inputs: Tensors, options: Options, saved: Tensors, output_grads: Tensors, needs_grad: Flags
    ) -> Gradients:
        from lesionkit.ops.involution.triton.kernels import compute_blend_gradients, compute_gradients

        (x, weights, basis), (y_grad,) = _unpack_inputs(inputs), output_grads
        x_grad = torch.empty_like(x) if needs_grad[0] else None
        parts = basis_grad = None
        if needs_grad[0] or basis is None:
            has_kernel_grad = basis is None and needs_grad[1]
            config = _get_config(inputs, options, (x, y_grad), "kernel_grad" if has_kernel_grad else "output")
            grid, group_count = _get_grid(x, config)
            parts = _allocate_parts(weights, config) if has_kernel_grad else None
            maps = _add_strides(config, y_grad, x, weights, x_grad, parts)
            compute_gradients[grid](*maps, basis, group_count, weights.numel(), config, num_warps=config.warps)
        if basis is not None and any(needs_grad[1:]):
            config = _get_config(inputs, options, (x, y_grad), "basis_grad")
            grid, group_count = _get_grid(y_grad, config)
            parts, basis_parts = _allocate_parts(weights, config), basis.new_empty(*grid, *basis.shape)
            maps = _add_strides(config, y_grad, x, weights, parts)
            compute_blend_gradients[grid](
                *maps, basis, basis_parts, group_count, weights.numel(), config, num_warps=config.warps
            )
            basis_grad = basis_parts.sum(0)
        if parts is not None and config.parts > 1:
            parts = torch.empty_like(weights).copy_(parts.sum(0))
        return (x_grad, parts, basis_grad)[: len(inputs)]


class BlendedInvolution(Involution):
    """The inputs are `x`, the blend [B,1,R,H',W'] and a contiguous float32 basis."""

    name = "blended_involution"
    run_reference = staticmethod(reference.blended_involution)
    self_test_shapes, self_test_options = [(1, 3, 11, 13), (1, 1, 2, 11, 13), (9, 3)], (1, 1)

    def run(self, x: Tensor, blend: Tensor, basis: Tensor, stride: int, dilation: int) -> Tensor:
        return self.apply((x, blend, basis.float().contiguous()), (stride, dilation))[0]

    def get_input_dtypes(self, tensors: Tensors) -> list[torch.dtype]:
        return [tensors[0].dtype, tensors[1].dtype, torch.float32]


def _unpack_inputs(inputs: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
    return inputs[0], inputs[1], inputs[2] if len(inputs) == 3 else None


def _get_grid(pixel_map: Tensor, config: LaunchConfig) -> tuple[tuple[int], int]:
    """Return the grid that covers the pixels of `pixel_map` [B,C,H,W], and the number of groups in the batch."""
    batch_size, _, height, width = pixel_map.shape
    group_count = batch_size * config.groups
    return (ceil_div(group_count * height * width, config.threads // config.lanes) * config.parts,), group_count


def _allocate_parts(weights: Tensor, config: LaunchConfig) -> Tensor:
    """Allocate the gradient of `weights` or, if programs share a group, their float32 terms [parts,...] of it."""
    if config.parts == 1:
        return torch.empty_like(weights)
    return weights.new_empty(config.parts, *weights.shape, dtype=torch.float32)


def _get_config(inputs: Tensors, options: Options, maps: Tensors, result: Result) -> LaunchConfig:
    """Return the launch configuration. The layout of `maps` [B,C,H,W] decides whether channels load as vectors."""
    x, weights, basis = _unpack_inputs(inputs)
    tap_count = weights.shape[2] if basis is None else basis.shape[0]
    is_channels_last = all(tensor.stride(1) == 1 for tensor in maps)
    max_vector = _VECTOR_BYTES // max(tensor.element_size() for tensor in maps) if is_channels_last else 1
    return _create_config(x.shape[1:], weights.shape[1:], tap_count, *options, max_vector, result)


@lru_cache(maxsize=1024)
def _create_config(
    x: torch.Size, weights: torch.Size, tap_count: int, stride: int, dilation: int, max_vector: int, result: Result
) -> LaunchConfig:
    groups, rank, rows, columns = weights
    channels, size = x[0] // groups, math.isqrt(tap_count)
    vector = math.gcd(channels, max_vector)
    unrolled_rows = size if size <= _MAX_UNROLLED_SIZE else 1
    max_loads = max(_THREAD_CHANNELS // (2 if unrolled_rows > 1 else 1) // vector, 1)
    loads = max(count for count in range(1, max_loads + 1) if channels // vector % count == 0)
    thread_count = channels // (loads * vector)  # for one pixel of one group
    if result == "basis_grad":
        lanes, warps, threads = 1, 1, 32 * (_BLEND_PIXELS if loads * vector <= 4 else 1)
    else:
        lanes = min(next_power_of_two(thread_count), _MAX_LANES) if result == "kernel_grad" or vector > 1 else 1
        warps = max(_WARPS, lanes if vector == 1 else 1)
        threads = 32 * warps
    return LaunchConfig(
        groups, channels, x[1], x[2], rows, columns, size, stride, dilation, rank,
        vector, loads, lanes, ceil_div(thread_count, lanes), threads, warps, unrolled_rows,
    )  # fmt: skip


def _add_strides(config: LaunchConfig, *maps: Tensor | None) -> list[Tensor | Strides | None]:
    return [
        item
        for tensor in maps
        for item in (tensor, None if tensor is None else _create_strides(config.channels, *tensor.stride()[-5:]))
    ]


@lru_cache(maxsize=1024)
def _create_strides(channels: int, image: int, *rest: int) -> Strides:
    return Strides(image, *rest) if len(rest) == 4 else Strides(image, rest[0] * channels, *rest)
