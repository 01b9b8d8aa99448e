"""The scratch layout of one group's maps in the CPU kernel, in which every tap is a constant offset.

The rows of a map are separated by zeros, which pad both adjacent rows. So the kernel processes the map as one flat
array, 16 pixels at a time, however narrow the rows are. With stride s, `x` is stored as s x s phases that each hold
every s-th pixel, and a tap reads contiguous pixels of one phase.

`x` and its gradient are stored in full. The kernels, the result and their gradients are processed in bands of rows
that fit in the L2 cache.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lesionkit.ops._runtime.vectors import LANES

BLOCK = 4  # channels that share each load of the kernel
_BAND_VALUES = 80 << 10


class Layout(NamedTuple):
    stride: int
    channels: int  # per group, rounded up to a multiple of BLOCK
    halo: int  # the largest tap offset, in rows or columns of a phase
    pitch: int  # row stride
    x_origin: int  # offset of pixel (0, 0) in a plane of x
    x_plane: int
    band_rows: int
    band_origin: int
    band_plane: int


class Taps(NamedTuple):
    phases: Any  # [P,2], the first row and column of each phase that some tap reads
    offsets: Any  # [K*K], from a pixel's flat index to the value that the tap reads in channel 0 of x
    shifts: Any  # [K*K], the horizontal component of that offset
    order: Any  # [K*K], tap indices, sorted so that taps that differ only in their shift are adjacent


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _get_plane_size(value_count: int) -> int:
    """Round up to an odd number of vectors, so that the same pixel of each plane maps to a different cache set."""
    return _round_up(value_count, LANES) | LANES


@lru_cache(maxsize=256)
def create_layout(
    channels: int, tap_count: int, height: int, width: int, stride: int, dilation: int
) -> tuple[Layout, Taps]:
    """Return the layout for groups of `channels` channels and a result of `height` x `width`."""
    radius = math.isqrt(tap_count) // 2
    halo = -(-radius * dilation // stride)
    pitch = width + halo
    channels = _round_up(channels, BLOCK)
    overrun = 2 * halo + LANES  # the last vector of a plane extends past its end
    x_origin = _round_up(halo * pitch + halo, LANES)
    x_plane = _get_plane_size(x_origin + (height + halo) * pitch + overrun)
    band_count = -(-height // max(1, _BAND_VALUES // ((tap_count + channels) * pitch)))
    band_rows = -(-height // band_count)
    band_origin = _round_up(2 * halo, LANES)
    band_plane = _get_plane_size(band_origin + band_rows * pitch + overrun)

    steps = [divmod(step * dilation, stride) for step in range(-radius, radius + 1)]  # (whole pixels, phase)
    phases = sorted({(top, left) for _, top in steps for _, left in steps})
    row_offsets = [
        phases.index((top, left)) * channels * x_plane + x_origin + dy * pitch for dy, top in steps for _, left in steps
    ]
    shifts = np.array([dx for _ in steps for dx, _ in steps])
    return (
        Layout(stride, channels, halo, pitch, x_origin, x_plane, band_rows, band_origin, band_plane),
        Taps(np.array(phases), np.array(row_offsets) + shifts, shifts, np.argsort(row_offsets, kind="stable")),
    )
