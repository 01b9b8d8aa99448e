"""The arithmetic of involution's CPU kernel, on one band of rows in the format that `layout` describes.

A band has `length` values, and begins at offset `start` in `x`.
"""

from typing import Any

from lesionkit.ops._runtime.jit import compile_inline
from lesionkit.ops._runtime.vectors import LANES, accumulate, broadcast, fma, load, reduce_sum, splat, store
from lesionkit.ops.involution.cpu.layout import BLOCK, Layout, Taps


@compile_inline
def _store_block(array: Any, offset: int, step: int, v0: Any, v1: Any, v2: Any, v3: Any) -> None:
    store(array, offset, v0)
    store(array, offset + step, v1)
    store(array, offset + 2 * step, v2)
    store(array, offset + 3 * step, v3)


@compile_inline
def filter_band(layout: Layout, taps: Taps, start: int, length: int, x: Any, weights: Any, y: Any) -> None:
    """Compute `y[c,p] = sum over taps of weights[tap,p] * x[c, p + offset]`."""
    x_plane, band_plane, offsets = layout.x_plane, layout.band_plane, taps.offsets
    for pixel in range(0, length, LANES):
        band_offset = layout.band_origin + pixel
        for channel in range(0, layout.channels, BLOCK):
            y0 = y1 = y2 = y3 = splat(0)
            for tap in range(len(offsets)):
                weight = load(weights, band_offset + tap * band_plane)
                offset = channel * x_plane + start + pixel + offsets[tap]
                y0 = fma(weight, load(x, offset), y0)
                y1 = fma(weight, load(x, offset + x_plane), y1)
                y2 = fma(weight, load(x, offset + 2 * x_plane), y2)
                y3 = fma(weight, load(x, offset + 3 * x_plane), y3)
            _store_block(y, band_offset + channel * band_plane, band_plane, y0, y1, y2, y3)


@compile_inline
def compute_weight_grads(
    layout: Layout, taps: Taps, start: int, length: int, x: Any, y_grad: Any, weights_grad: Any
) -> None:
    """Compute `weights_grad[tap,p] = sum over channels of y_grad[c,p] * x[c, p + offset]`."""
    x_plane, band_plane, offsets = layout.x_plane, layout.band_plane, taps.offsets
    for pixel in range(0, length, LANES):
        band_offset = layout.band_origin + pixel
        for channel in range(0, layout.channels, BLOCK):
            offset = band_offset + channel * band_plane
            g0, g1 = load(y_grad, offset), load(y_grad, offset + band_plane)
            g2, g3 = load(y_grad, offset + 2 * band_plane), load(y_grad, offset + 3 * band_plane)
            for tap in range(len(offsets)):
                offset = channel * x_plane + start + pixel + offsets[tap]
                result = fma(g1, load(x, offset + x_plane), g0 * load(x, offset))
                result = fma(g3, load(x, offset + 3 * x_plane), fma(g2, load(x, offset + 2 * x_plane), result))
                if channel:
                    result = result + load(weights_grad, band_offset + tap * band_plane)
                store(weights_grad, band_offset + tap * band_plane, result)


@compile_inline
def accumulate_input_grads(
    layout: Layout, taps: Taps, start: int, length: int, weights: Any, y_grad: Any, x_grad: Any
) -> None:
    """Compute `x_grad[c, p + offset] += weights[tap,p] * y_grad[c,p]`.

    Taps that read the same row are first summed in registers, by shifting their loads instead of their stores.
    """
    x_plane, band_plane = layout.x_plane, layout.band_plane
    _, offsets, shifts, order = taps
    for channel in range(0, layout.channels, BLOCK):
        first = 0
        while first < len(order):
            row_offset = offsets[order[first]] - shifts[order[first]]
            last = first + 1
            while last < len(order) and offsets[order[last]] - shifts[order[last]] == row_offset:
                last += 1
            for pixel in range(-layout.halo, length, LANES):
                x0 = x1 = x2 = x3 = splat(0)
                for index in range(first, last):
                    tap = order[index]
                    band_offset = layout.band_origin + pixel - shifts[tap]
                    weight = load(weights, band_offset + tap * band_plane)
                    offset = band_offset + channel * band_plane
                    x0 = fma(weight, load(y_grad, offset), x0)
                    x1 = fma(weight, load(y_grad, offset + band_plane), x1)
                    x2 = fma(weight, load(y_grad, offset + 2 * band_plane), x2)
                    x3 = fma(weight, load(y_grad, offset + 3 * band_plane), x3)
                offset = channel * x_plane + start + pixel + row_offset
                accumulate(x_grad, offset, x0)
                accumulate(x_grad, offset + x_plane, x1)
                accumulate(x_grad, offset + 2 * x_plane, x2)
                accumulate(x_grad, offset + 3 * x_plane, x3)
            first = last


@compile_inline
def blend_basis(layout: Layout, length: int, basis: Any, blend: Any, weights: Any) -> None:
    """Compute `weights[tap,p] = sum over r of basis[tap,r] * blend[r,p]`."""
    band_plane, (tap_count, rank) = layout.band_plane, basis.shape
    for first in range(0, rank, BLOCK):
        for tap in range(tap_count):
            offset = tap * rank + first
            b0, b1 = broadcast(basis, offset), broadcast(basis, offset + 1)
            b2, b3 = broadcast(basis, offset + 2), broadcast(basis, offset + 3)
            for band_offset in range(layout.band_origin, layout.band_origin + length, LANES):
                offset = band_offset + first * band_plane
                result = fma(b1, load(blend, offset + band_plane), b0 * load(blend, offset))
                result = fma(b2, load(blend, offset + 2 * band_plane), result)
                result = fma(b3, load(blend, offset + 3 * band_plane), result)
                if first:
                    result = result + load(weights, band_offset + tap * band_plane)
                store(weights, band_offset + tap * band_plane, result)


@compile_inline
def blend_basis_backward(
    layout: Layout, length: int, basis: Any, blend: Any, weights_grad: Any, basis_grad: Any, blend_grad: Any
) -> None:
    """Add to `basis_grad`, and write `blend_grad`."""
    band_plane, (tap_count, rank) = layout.band_plane, basis.shape
    for first in range(0, rank, BLOCK):
        for tap in range(tap_count):
            s0 = s1 = s2 = s3 = splat(0)
            for band_offset in range(layout.band_origin, layout.band_origin + length, LANES):
                grad, offset = load(weights_grad, band_offset + tap * band_plane), band_offset + first * band_plane
                s0 = fma(grad, load(blend, offset), s0)
                s1 = fma(grad, load(blend, offset + band_plane), s1)
                s2 = fma(grad, load(blend, offset + 2 * band_plane), s2)
                s3 = fma(grad, load(blend, offset + 3 * band_plane), s3)
            for r, value in enumerate((reduce_sum(s0), reduce_sum(s1), reduce_sum(s2), reduce_sum(s3))):
                basis_grad[tap, first + r] += value
        for band_offset in range(layout.band_origin, layout.band_origin + length, LANES):
            s0 = s1 = s2 = s3 = splat(0)
            for tap in range(tap_count):
                grad, offset = load(weights_grad, band_offset + tap * band_plane), tap * rank + first
                s0 = fma(grad, broadcast(basis, offset), s0)
                s1 = fma(grad, broadcast(basis, offset + 1), s1)
                s2 = fma(grad, broadcast(basis, offset + 2), s2)
                s3 = fma(grad, broadcast(basis, offset + 3), s3)
            _store_block(blend_grad, band_offset + first * band_plane, band_plane, s0, s1, s2, s3)
