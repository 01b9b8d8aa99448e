"""Copies between a float32 or bfloat16 tensor with any strides, and float32 planes in scratch memory.

Only this module depends on strides and dtype, so the arithmetic is compiled once and no whole tensor is converted.
"""

from typing import Any, NamedTuple

import torch

from lesionkit.ops._runtime.addresses import load_raw, store_raw
from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.vectors import LANES, load, store, store_masked, transpose


class MapView(NamedTuple):
    """A view of a tensor [B,G,planes,rows,columns]. The strides are in bytes."""

    address: int
    item_size: int  # 4 for float32, 2 for bfloat16
    planes: int
    rows: int
    columns: int
    image_stride: int
    group_stride: int
    plane_stride: int
    row_stride: int
    column_stride: int


def create_view(tensor: torch.Tensor, groups: int) -> MapView:
    """Return a view of `tensor` [B,G,K*K,H,W] or [B,C,H,W]. The caller must keep `tensor` alive while it is used."""
    size = tensor.element_size()
    planes, strides = tensor.shape[-3], [stride * size for stride in tensor.stride()]
    if tensor.dim() == 4:
        planes //= groups
        strides.insert(1, strides[1] * planes)
    return MapView(tensor.data_ptr(), size, planes, tensor.shape[-2], tensor.shape[-1], *strides)


@compile_inline
def slice_view(view: MapView, image: int, group: int, top: int, left: int, stride: int, rows: int) -> MapView:
    """Return every `stride`-th pixel from (`top`, `left`), in at most `rows` rows, of one group of one image."""
    start = image * view.image_stride + group * view.group_stride + top * view.row_stride + left * view.column_stride
    rows = min(rows, (view.rows - top + stride - 1) // stride)
    columns = (view.columns - left + stride - 1) // stride
    strides = view.plane_stride, view.row_stride * stride, view.column_stride * stride
    return MapView(view.address + start, view.item_size, view.planes, rows, columns, 0, 0, *strides)


def _define_copy(is_store: bool) -> Any:
    """Return a kernel that copies from `view` to `scratch`, or with `is_store` from `scratch` to `view`."""

    @compile_kernel
    def copy_planes(view: MapView, scratch: Any, origin: int, plane_size: int, pitch: int, tile: Any) -> None:
        """Pixel (row, column) of a plane is `scratch[origin + plane * plane_size + row * pitch + column]`.

        No other element of `scratch` is written, but up to 15 past a row's end are loaded. `tile` holds 16 x 16 values.
        """
        base, size, planes, rows, columns, _, _, plane_stride, row_stride, column_stride = view
        if column_stride == size:
            tail, count = columns & -LANES, columns % LANES
            for plane in range(planes):
                for row in range(rows):
                    address = base + plane * plane_stride + row * row_stride
                    offset = origin + plane * plane_size + row * pitch
                    for column in range(0, tail, LANES):
                        if is_store:
                            store_raw(address + column * size, size, LANES, load(scratch, offset + column))
                        else:
                            store(scratch, offset + column, load_raw(address + column * size, size, LANES))
                    if count and is_store:
                        store_raw(address + tail * size, size, count, load(scratch, offset + tail))
                    elif count:
                        store_masked(scratch, offset + tail, load_raw(address + tail * size, size, count), count)
            return
        plane_block = LANES if plane_stride == size else 1  # in channels-last order a pixel's planes are contiguous
        for row in range(rows):
            for column in range(0, columns, LANES):
                width = min(LANES, columns - column)
                for plane in range(0, planes, plane_block):
                    depth = min(plane_block, planes - plane)
                    address = base + plane * plane_stride + row * row_stride + column * column_stride
                    offset = origin + plane * plane_size + row * pitch + column
                    if plane_block == 1 and is_store:
                        for pixel in range(width):
                            store_raw(address + pixel * column_stride, size, 1, load(scratch, offset + pixel))
                    elif plane_block == 1:
                        for pixel in range(width):
                            store_masked(scratch, offset + pixel, load_raw(address + pixel * column_stride, size, 1), 1)
                    elif is_store:
                        for index in range(depth):
                            store(tile, index * LANES, load(scratch, offset + index * plane_size))
                        transpose(tile, 0)
                        for pixel in range(width):
                            store_raw(address + pixel * column_stride, size, depth, load(tile, pixel * LANES))
                    else:
                        for pixel in range(width):
                            store(tile, pixel * LANES, load_raw(address + pixel * column_stride, size, depth))
                        transpose(tile, 0)
                        for index in range(depth):
                            store_masked(scratch, offset + index * plane_size, load(tile, index * LANES), width)

    return copy_planes


read_planes, write_planes = _define_copy(False), _define_copy(True)
