"""Dynamic routing's forward and backward passes on the CPU.

The 16 lanes of a vector hold 16 images, so nothing is reduced across lanes and any parent count runs at full speed.
Threads partition the children. Each iteration recomputes a child's votes in the L1 cache, and does not store them.

A logit is the dot product of a vote with the `query`, the sum of the parents of all earlier iterations, so logits are
not stored either. Only the coupling coefficients and each iteration's sums are saved for the backward pass.

Shapes: N blocks of 16 images, T iterations, I children of d values, J parents of D values.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesionkit.ops._runtime.jit import compile_kernel
from lesionkit.ops._runtime.memory import use_huge_pages
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel
from lesionkit.ops._runtime.vectors import LANES, load, load_masked, store, store_masked, transpose
from lesionkit.ops.dynamic_routing.cpu.sweeps import create_sweeps
from lesionkit.ops.dynamic_routing.reference import EPSILON, squash


def forward(u: Tensor, weight: Tensor, sums: Tensor, couplings: Tensor, out: Tensor) -> None:
    """Write the parents `out` [B,J,D], the `sums` [T,N,J,D,16] before the squash, and `couplings` [T-1,N,I,J,16].

    All tensors are float32, and all but `u` are contiguous. d is a multiple of 8, and D of 16.
    """
    parent_count, child_count, *sizes = weight.shape
    sweeps, thread_count = create_sweeps(*sizes), get_thread_count(child_count, weight.numel() * LANES)
    inputs = _pack_lanes(u).numpy(), weight.numpy()
    votes = u.new_empty(thread_count, *sums.shape[2:]).numpy()
    query = torch.zeros_like(sums[0])
    for step in range(len(sums)):
        partial = u.new_zeros(thread_count, *query.shape)
        if step == 0:
            run_parallel(sweeps.sum_votes, child_count, thread_count, *inputs, partial.numpy())
            partial /= parent_count
        else:
            arrays = query.numpy(), couplings[step - 1].numpy()
            run_parallel(sweeps.route_forward, child_count, thread_count, *inputs, arrays, votes, partial.numpy())
        parents = squash(torch.sum(partial, 0, out=sums[step]), dim=2)
        query += parents
    _unpack_lanes(parents, out)


def backward(
    parents_grad: Tensor, u: Tensor, weight: Tensor, sums: Tensor, couplings: Tensor, out: Tensor, weight_grad: Tensor
) -> None:
    """Write the gradient of `u` to `out`, and `weight_grad`.

    Each iteration uses a vote twice: times its coupling coefficient in the sum, and times the query in its logit. So
    its gradient is a linear combination of `sum_grads` and `queries` [N,J,D,16], which all children share.
    """
    parent_count, child_count, *sizes = weight.shape
    sweeps, thread_count = create_sweeps(*sizes), get_thread_count(child_count, weight.numel() * LANES)
    inputs = _pack_lanes(u).numpy(), weight.numpy()
    votes = u.new_empty(thread_count, *sums.shape[2:]).numpy()
    logit_grads = use_huge_pages(torch.empty_like(couplings))
    sum_grads = torch.empty_like(sums)
    grad = _pack_lanes(parents_grad)
    query_grad = torch.zeros_like(grad)
    for step in range(len(sums) - 1, 0, -1):
        sum_grads[step] = _squash_backward(sums[step], grad)
        partial = u.new_zeros(thread_count, *grad.shape)
        arrays = sum_grads[step].numpy(), couplings[step - 1].numpy(), logit_grads[step - 1].numpy()
        run_parallel(sweeps.route_backward, child_count, thread_count, *inputs, arrays, votes, partial.numpy())
        grad = query_grad = query_grad + partial.sum(0)  # these parents are a term of every later query
    sum_grads[0] = _squash_backward(sums[0], grad) / parent_count
    queries = squash(sums[:-1], dim=3).cumsum(0)

    u_grad = u.new_empty(inputs[0].shape)
    factors = sum_grads.numpy(), couplings.numpy(), queries.numpy(), logit_grads.numpy()
    grads = u_grad.numpy(), weight_grad.numpy()
    run_parallel(sweeps.compute_vote_grads, child_count, thread_count, *inputs, len(u), factors, votes, grads)
    _unpack_lanes(u_grad, out)


def _squash_backward(s: Tensor, grad: Tensor) -> Tensor:
    squared = (s * s).sum(2, keepdim=True)
    length, damping = (squared + EPSILON).sqrt(), 1 / (1 + squared)
    radial = (s * grad).sum(2, keepdim=True) * (1 / length - 2 * length * damping)
    return (grad * length + s * radial) * damping


def _pack_lanes(tensor: Tensor) -> Tensor:
    """Convert [B,X,Y] to [N,X,Y,16], padding the last block with zeros."""
    blocks = tensor.new_empty(-(-len(tensor) // LANES), *tensor.shape[1:], LANES)
    _transpose_blocks(tensor.contiguous().flatten(1).numpy(), blocks.flatten(1).numpy(), True)
    return blocks


def _unpack_lanes(blocks: Tensor, out: Tensor) -> None:
    _transpose_blocks(out.flatten(1).numpy(), blocks.flatten(1).numpy(), False)


@compile_kernel
def _transpose_blocks(images: Any, blocks: Any, is_packing: bool) -> None:
    """Copy between `images` [B,M] and `blocks` [N,M*16], in tiles of 16 x 16 values."""
    (batch_size, size), tile = images.shape, np.empty(LANES * LANES, np.float32)
    for block in range(len(blocks)):
        image_count = min(LANES, batch_size - block * LANES)
        for first in range(0, size, LANES):
            origin, count, target = block * LANES * size, min(LANES, size - first), first * LANES
            for index in range(LANES):
                if is_packing:
                    row = load_masked(images, origin + index * size + first, count * (index < image_count))
                else:
                    row = load_masked(blocks, origin + target + index * LANES, LANES * (index < count))
                store(tile, index * LANES, row)
            transpose(tile, 0)
            for index in range(count if is_packing else image_count):
                if is_packing:
                    store(blocks, origin + target + index * LANES, load(tile, index * LANES))
                else:
                    store_masked(images, origin + index * size + first, load(tile, index * LANES), count)
