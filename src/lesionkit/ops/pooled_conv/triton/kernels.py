"""Triton kernels of adaptive max pooling on contiguous [B,H,W,C]. A program writes a tile [pixels, channels].

Along an axis of n pixels, cell i of the grid covers pixels floor(i n / grid) to ceil((i + 1) n / grid) - 1.
"""

import triton
import triton.language as tl

from lesionkit.ops._runtime.triton_jit import define_kernel


@define_kernel()
def find_maxima(x, y, indices, config: tl.constexpr):
    """Write each cell's maximum and its pixel index. As in PyTorch, ties select the first, and NaN propagates."""
    image, row, column, channel, is_valid = _locate_tile(config.grid, config.grid, config)
    top, bottom = _get_overlap(row, config.grid, config.height)
    left, right = _get_overlap(column, config.grid, config.width)
    maxima = tl.full((config.tile_pixels, config.tile_channels), float("-inf"), tl.float32)
    argmax = tl.broadcast_to(top * config.width + left, maxima.shape)
    for dy in range((config.height + config.grid - 1) // config.grid + 1):
        for dx in tl.range((config.width + config.grid - 1) // config.grid + 1, loop_unroll_factor=4):
            pixel = (top + dy) * config.width + left + dx
            mask = is_valid & (top + dy < bottom) & (left + dx < right)
            offsets = (image * (config.height * config.width) + pixel) * config.channels + channel
            values = tl.load(x + offsets, mask, float("-inf")).to(tl.float32)
            is_greater = (values > maxima) | (values != values)
            maxima, argmax = tl.where(is_greater, values, maxima), tl.where(is_greater, pixel, argmax)
    offsets = ((image * config.grid + row) * config.grid + column) * config.channels + channel
    tl.store(y + offsets, maxima, is_valid)
    tl.store(indices + offsets, argmax, is_valid)


@define_kernel()
def gather_gradients(y_grad, indices, x_grad, config: tl.constexpr):
    """Write for each pixel the sum of the gradients of the cells whose maximum it is."""
    image, row, column, channel, is_valid = _locate_tile(config.height, config.width, config)
    top, bottom = _get_overlap(row, config.height, config.grid)
    left, right = _get_overlap(column, config.width, config.grid)
    pixel = row * config.width + column
    total = tl.full((config.tile_pixels, config.tile_channels), 0, tl.float32)
    for dy in tl.range((config.grid + config.height - 1) // config.height + 1, loop_unroll_factor=2):
        for dx in tl.range((config.grid + config.width - 1) // config.width + 1, loop_unroll_factor=2):
            mask = is_valid & (top + dy < bottom) & (left + dx < right)
            offsets = ((image * config.grid + top + dy) * config.grid + left + dx) * config.channels + channel
            is_argmax = tl.load(indices + offsets, mask, -1) == pixel
            total += tl.where(is_argmax, tl.load(y_grad + offsets, mask, 0.0).to(tl.float32), 0.0)
    tl.store(x_grad + (image * (config.height * config.width) + pixel) * config.channels + channel, total, is_valid)


@triton.jit
def _locate_tile(height: tl.constexpr, width: tl.constexpr, config: tl.constexpr):
    """Return this program's image, rows and columns [pixels,1], channels [1,channels] and mask."""
    tile_count: tl.constexpr = (height * width + config.tile_pixels - 1) // config.tile_pixels
    pixel = tl.program_id(0) % tile_count * config.tile_pixels + tl.arange(0, config.tile_pixels)[:, None]
    channel = tl.program_id(1) * config.tile_channels + tl.arange(0, config.tile_channels)[None, :]
    is_valid = (pixel < height * width) & (channel < config.channels)
    return (tl.program_id(0) // tile_count).to(tl.int64), pixel // width, pixel % width, channel, is_valid


@triton.jit
def _get_overlap(index, count: tl.constexpr, other_count: tl.constexpr):
    """Return the range of the `other_count` equal intervals of an axis that overlap interval `index` of `count`."""
    return index * other_count // count, ((index + 1) * other_count + count - 1) // count
