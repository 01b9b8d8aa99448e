"""Involution's CPU kernels. A thread processes one group of one image at a time, in the format of `layout`.

`weights` holds the kernels or, with a basis, the blend from which each band's kernels are computed in cache.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel
from lesionkit.ops._runtime.vectors import LANES
from lesionkit.ops.involution.cpu import bands
from lesionkit.ops.involution.cpu.layout import BLOCK, Layout, Taps, create_layout
from lesionkit.ops.involution.cpu.planes import MapView, create_view, read_planes, slice_view, write_planes


class Scratch(NamedTuple):
    """Each array has one row per thread. In the backward pass, the first three have a second copy for the gradient."""

    x: Any
    weights: Any
    blend: Any
    y: Any
    tile: Any
    basis_grad: Any


def forward(x: Tensor, weights: Tensor, stride: int, dilation: int, basis: Tensor | None, y: Tensor) -> None:
    """Write `y`. The maps are float32 or bfloat16, with any strides."""
    _launch_kernel(_forward, (x, weights, y), stride, dilation, basis)


def backward(
    y_grad: Tensor, x: Tensor, weights: Tensor, stride: int, dilation: int, basis: Tensor | None, grads: list[Tensor]
) -> None:
    """Write `grads`, the gradients of `x`, `weights` and `basis`, except those that have no elements."""
    x_grad, weights_grad, basis_grad = grads
    if stride > 1:
        x_grad.zero_()  # there may be phases that no tap reads
    scratch = _launch_kernel(_backward, (x, weights, y_grad, x_grad, weights_grad), stride, dilation, basis)
    if basis is not None:
        basis_grad.copy_(torch.from_numpy(scratch.basis_grad.sum(0)[:, : basis.shape[1]]))


def _launch_kernel(
    function: Any, tensors: tuple[Tensor, ...], stride: int, dilation: int, basis: Tensor | None
) -> Scratch:
    batch_size, groups, planes, height, width = tensors[1].shape
    channels, copy_count = tensors[0].shape[1] // groups, 2 if function is _backward else 1
    tap_count, rank = (planes, 0) if basis is None else (len(basis), (planes + BLOCK) // BLOCK * BLOCK)
    layout, taps = create_layout(channels, tap_count, height, width, stride, dilation)
    thread_count = get_thread_count(batch_size * groups, tensors[0].numel() * tap_count)
    buffers = _allocate_aligned(
        (thread_count, copy_count, len(taps.phases) * layout.channels * layout.x_plane),
        (thread_count, copy_count, tap_count * layout.band_plane),
        (thread_count, copy_count, rank * layout.band_plane),
        (thread_count, layout.channels * layout.band_plane),
        (thread_count, LANES * LANES),
    )
    scratch = Scratch._make([*buffers, np.zeros((thread_count, tap_count, rank))])
    padded_basis = np.zeros((tap_count, rank), np.float32)
    if basis is not None:
        padded_basis[:, : planes + 1] = basis.detach().numpy()
        scratch.blend[:, 0, planes * layout.band_plane : (planes + 1) * layout.band_plane] = 1  # bias coefficient
    maps = tuple(create_view(tensor, groups) for tensor in tensors)
    run_parallel(function, batch_size * groups, thread_count, groups, layout, taps, padded_basis, maps, scratch)
    return scratch


def _allocate_aligned(*shapes: tuple[int, ...]) -> list[Any]:
    """Return zeroed arrays from one torch allocation, which unlike NumPy's is aligned to the vector size."""
    bounds = [0, *accumulate(map(math.prod, shapes))]
    memory = torch.zeros(bounds[-1], dtype=torch.float32, device="cpu").numpy()
    return [memory[start:stop].reshape(shape) for shape, (start, stop) in zip(shapes, pairwise(bounds), strict=True)]


@compile_inline
def _copy_phases(is_store: bool, layout: Layout, taps: Taps, view: MapView, index: Any, planes: Any, tile: Any) -> None:
    """Copy the group `index` = (image, group) into `planes`, or back from them if `is_store`."""
    for i in range(len(taps.phases)):
        phase = slice_view(view, index[0], index[1], taps.phases[i, 0], taps.phases[i, 1], layout.stride, view.rows)
        origin = i * layout.channels * layout.x_plane + layout.x_origin
        if is_store:
            write_planes(phase, planes, origin, layout.x_plane, layout.pitch, tile)
        else:
            read_planes(phase, planes, origin, layout.x_plane, layout.pitch, tile)


@compile_inline
def _copy_band(is_store: bool, layout: Layout, view: MapView, index: Any, planes: Any, tile: Any) -> None:
    """Copy the band `index` = (image, group, top row) into `planes`, or back from them if `is_store`."""
    band = slice_view(view, index[0], index[1], index[2], 0, 1, layout.band_rows)
    if is_store:
        write_planes(band, planes, layout.band_origin, layout.band_plane, layout.pitch, tile)
    else:
        read_planes(band, planes, layout.band_origin, layout.band_plane, layout.pitch, tile)


@compile_kernel
def _forward(
    thread: int, start: int, stop: int, groups: int, layout: Layout, taps: Taps, basis: Any, maps: Any, scratch: Scratch
) -> None:
    x, weights, y = maps
    x_planes, weight_band, blend_band = scratch.x[thread, 0], scratch.weights[thread, 0], scratch.blend[thread, 0]
    y_band, tile = scratch.y[thread], scratch.tile[thread]
    for item in range(start, stop):
        image, group = item // groups, item % groups
        _copy_phases(False, layout, taps, x, (image, group), x_planes, tile)
        for top in range(0, y.rows, layout.band_rows):
            band, length = (image, group, top), min(layout.band_rows, y.rows - top) * layout.pitch
            _copy_band(False, layout, weights, band, blend_band if basis.size else weight_band, tile)
            bands.blend_basis(layout, length, basis, blend_band, weight_band)
            bands.filter_band(layout, taps, top * layout.pitch, length, x_planes, weight_band, y_band)
            _copy_band(True, layout, y, band, y_band, tile)


@compile_kernel
def _backward(
    thread: int, start: int, stop: int, groups: int, layout: Layout, taps: Taps, basis: Any, maps: Any, scratch: Scratch
) -> None:
    x, weights, y_grad, x_grad, weights_grad = maps
    x_planes, x_grad_planes = scratch.x[thread, 0], scratch.x[thread, 1]
    weight_band, weight_grad_band = scratch.weights[thread, 0], scratch.weights[thread, 1]
    blend_band, blend_grad_band = scratch.blend[thread, 0], scratch.blend[thread, 1]
    y_grad_band, tile, basis_grad = scratch.y[thread], scratch.tile[thread], scratch.basis_grad[thread]
    for item in range(start, stop):
        image, group = item // groups, item % groups
        if weights_grad.rows:
            _copy_phases(False, layout, taps, x, (image, group), x_planes, tile)
        for top in range(0, y_grad.rows, layout.band_rows):
            band, rows = (image, group, top), min(layout.band_rows, y_grad.rows - top)
            offset, length = top * layout.pitch, rows * layout.pitch
            if rows < layout.band_rows:  # the last vectors must read zeros after the last row, not stale values
                y_grad_band.fill(0)
                weight_band.fill(0)
            _copy_band(False, layout, y_grad, band, y_grad_band, tile)
            if x_grad.rows or basis.size:
                _copy_band(False, layout, weights, band, blend_band if basis.size else weight_band, tile)
            if weights_grad.rows:
                bands.compute_weight_grads(layout, taps, offset, length, x_planes, y_grad_band, weight_grad_band)
                bands.blend_basis_backward(
                    layout, length, basis, blend_band, weight_grad_band, basis_grad, blend_grad_band
                )
                _copy_band(True, layout, weights_grad, band, blend_grad_band if basis.size else weight_grad_band, tile)
            if x_grad.rows:
                bands.blend_basis(layout, length, basis, blend_band, weight_band)
                bands.accumulate_input_grads(layout, taps, offset, length, weight_band, y_grad_band, x_grad_planes)
        if x_grad.rows:
            _copy_phases(True, layout, taps, x_grad, (image, group), x_grad_planes, tile)
            x_grad_planes.fill(0)
