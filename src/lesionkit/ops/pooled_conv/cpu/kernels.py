"""CPU kernel of the pooled convolution's backward pass. Threads partition the images.

Each maximum depends on one K x K patch of `x`. The filter's gradient accumulates gradient x patch, and the patch's
gradient accumulates gradient x filter. In channels-last order a patch row is K * C contiguous values: a few vectors.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel
from lesionkit.ops._runtime.vectors import LANES, broadcast, fma, load, load_masked, splat, store, store_masked

_TILE = 4  # vectors of a filter's gradient that stay in registers


class Patches(NamedTuple):
    corners: Any  # for each convolution output, the offset of its patch in an image
    offsets: Any  # of each vector of a patch, from the corner
    counts: Any  # valid lanes of each vector; 0 for the vectors that pad the last tile


def backward(y_grad: Tensor, x: Tensor, weight: Tensor, indices: Tensor, stride: int, x_grad: Tensor) -> Tensor:
    """Return the gradient of `weight`, and write the channels-last `x_grad` unless it is empty."""
    batch_size, channels, height, width = x.shape
    size = weight.shape[2]
    row_size, pitch = size * channels, width * channels
    tops, lefts = np.arange(0, height - size + 1, stride), np.arange(0, width - size + 1, stride)
    starts = np.arange(0, row_size, LANES)
    padding = (0, -size * len(starts) % _TILE)
    patches = Patches(
        np.add.outer(tops * pitch, lefts * channels).ravel(),
        np.pad(np.add.outer(np.arange(size) * pitch, starts).ravel(), padding),
        np.pad(np.tile(row_size - starts, size), padding),
    )
    rows = functional.pad(weight.detach().permute(0, 2, 3, 1).flatten(2), (0, -row_size % LANES))  # [O,K,vectors*16]
    filters = functional.pad(rows.flatten(1), (0, padding[1] * LANES)).contiguous()

    thread_count = get_thread_count(batch_size, y_grad.numel() * size * row_size)
    scratch = filters.new_zeros(2, thread_count, *filters.shape)  # the gradients of the filters and of the patches
    maps = tuple(t.detach().permute(0, 2, 3, 1).contiguous().numpy() for t in (y_grad.float(), indices, x, x_grad))
    run_parallel(_backward, batch_size, thread_count, patches, filters.numpy(), maps, scratch.numpy())
    rows_grad = scratch[0].sum(0)[:, : rows[0].numel()].unflatten(1, (size, -1))
    return rows_grad[..., :row_size].unflatten(2, (size, channels)).permute(0, 3, 1, 2)


@compile_inline
def _add_filter_grads(patches: Patches, grads: Any, argmax: Any, image: Any, filter_grads: Any) -> None:
    """Accumulate one row of cells, whose image region stays in the L1 cache. `grads` and `argmax` are [cells,O]."""
    corners, offsets, counts = patches
    cells, outputs = grads.shape
    for first in range(0, len(offsets), _TILE):
        o0, o1, o2, o3 = offsets[first], offsets[first + 1], offsets[first + 2], offsets[first + 3]
        n0, n1, n2, n3 = counts[first], counts[first + 1], counts[first + 2], counts[first + 3]
        for output in range(outputs):
            offset = (output * len(offsets) + first) * LANES
            s0, s1 = load(filter_grads, offset), load(filter_grads, offset + LANES)
            s2, s3 = load(filter_grads, offset + 2 * LANES), load(filter_grads, offset + 3 * LANES)
            for cell in range(cells):
                grad, corner = broadcast(grads, cell * outputs + output), corners[argmax[cell, output]]
                s0 = fma(grad, load_masked(image, corner + o0, n0), s0)
                s1 = fma(grad, load_masked(image, corner + o1, n1), s1)
                s2 = fma(grad, load_masked(image, corner + o2, n2), s2)
                s3 = fma(grad, load_masked(image, corner + o3, n3), s3)
            store(filter_grads, offset, s0)
            store(filter_grads, offset + LANES, s1)
            store(filter_grads, offset + 2 * LANES, s2)
            store(filter_grads, offset + 3 * LANES, s3)


@compile_inline
def _add_image_grads(patches: Patches, filters: Any, grads: Any, argmax: Any, scratch: Any, image_grad: Any) -> None:
    """Accumulate one cell. Many of its channels have the same argmax, so each patch is summed first, in a slot.

    On entry and on return, `patch_grads` is all 0 and `slot_by_patch` is all -1.
    """
    (corners, offsets, counts), (patch_grads, slot_by_patch, patch_by_slot) = patches, scratch
    size, slot_count = len(offsets) * LANES, 0
    for output in range(len(grads)):
        patch = argmax[output]
        if slot_by_patch[patch] < 0:
            slot_by_patch[patch], patch_by_slot[slot_count] = slot_count, patch
            slot_count += 1
        grad, target, source = broadcast(grads, output), slot_by_patch[patch] * size, output * size
        for offset in range(0, size, LANES):
            total = fma(grad, load(filters, source + offset), load(patch_grads, target + offset))
            store(patch_grads, target + offset, total)
    for slot in range(slot_count):
        corner = corners[patch_by_slot[slot]]
        slot_by_patch[patch_by_slot[slot]] = -1
        for index in range(len(offsets)):
            target, offset, count = corner + offsets[index], slot * size + index * LANES, counts[index]
            store_masked(image_grad, target, load_masked(image_grad, target, count) + load(patch_grads, offset), count)
            store(patch_grads, offset, splat(0))


@compile_kernel
def _backward(thread: int, start: int, stop: int, patches: Patches, filters: Any, maps: Any, scratch: Any) -> None:
    (y_grad, indices, x, x_grad), filter_grads, patch_grads = maps, scratch[0, thread], scratch[1, thread]
    _, rows, cells, outputs = indices.shape
    patch_count = len(patches.corners)
    argmax = np.empty((cells, outputs), np.uint32)
    slots = patch_grads, np.full(patch_count, -1), np.empty(outputs, np.uint32)
    for image in range(start, stop):
        if len(x_grad):
            x_grad[image] = 0
        for row in range(rows):
            for cell in range(cells):
                for output in range(outputs):  # clamped, so that no patch is out of bounds
                    argmax[cell, output] = min(max(indices[image, row, cell, output], 0), patch_count - 1)
            grads = y_grad[image, row]
            _add_filter_grads(patches, grads, argmax, x[image], filter_grads)
            for cell in range(cells if len(x_grad) else 0):
                _add_image_grads(patches, filters, grads[cell], argmax[cell], slots, x_grad[image])
