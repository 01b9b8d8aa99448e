"""The Numba kernels of dynamic routing, each one sweep over the children. `kernels` describes the arrays.

Each takes `u` [N,I,d,16] and `weight` [J,I,d,D], and processes the children from `start` to `stop`.
"""

from functools import cache
from typing import Any, NamedTuple

from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.vectors import LANES, broadcast, exp, fma, load, maximum, prefetch, splat, store, transpose

_TILE = 8  # accumulators that `_multiply_tile` keeps in registers
_CHUNK = 8  # children whose weights stay in cache for the whole batch

Strided = tuple[Any, int, int]  # array, offset, stride


class Sweeps(NamedTuple):
    sum_votes: Any
    route_forward: Any
    route_backward: Any
    compute_vote_grads: Any


@compile_inline
def _multiply_tile(
    out: Strided, should_add: bool, vectors: Strided, count: int, scalars: Strided, k_stride: int
) -> None:
    """Compute `out[n] = sum over k < count of vectors[k] * scalars[n, k]` for n < 8.

    `k_stride` is the stride of k in `scalars`. With `should_add`, the sum is added to `out`.
    """
    array, offset, stride = out
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0)
    if should_add:
        s0, s1 = load(array, offset), load(array, offset + stride)
        s2, s3 = load(array, offset + 2 * stride), load(array, offset + 3 * stride)
        s4, s5 = load(array, offset + 4 * stride), load(array, offset + 5 * stride)
        s6, s7 = load(array, offset + 6 * stride), load(array, offset + 7 * stride)
    table, origin, n_stride = scalars
    for k in range(count):
        vector, row = load(vectors[0], vectors[1] + k * vectors[2]), origin + k * k_stride
        s0 = fma(vector, broadcast(table, row), s0)
        s1 = fma(vector, broadcast(table, row + n_stride), s1)
        s2 = fma(vector, broadcast(table, row + 2 * n_stride), s2)
        s3 = fma(vector, broadcast(table, row + 3 * n_stride), s3)
        s4 = fma(vector, broadcast(table, row + 4 * n_stride), s4)
        s5 = fma(vector, broadcast(table, row + 5 * n_stride), s5)
        s6 = fma(vector, broadcast(table, row + 6 * n_stride), s6)
        s7 = fma(vector, broadcast(table, row + 7 * n_stride), s7)
    store(array, offset, s0)
    store(array, offset + stride, s1)
    store(array, offset + 2 * stride, s2)
    store(array, offset + 3 * stride, s3)
    store(array, offset + 4 * stride, s4)
    store(array, offset + 5 * stride, s5)
    store(array, offset + 6 * stride, s6)
    store(array, offset + 7 * stride, s7)


@compile_inline
def _compute_dot(a: Any, a_offset: int, b: Any, b_offset: int, count: int) -> Any:
    even = odd = splat(0)
    for k in range(0, count, 2):
        even = fma(load(a, (a_offset + k) * LANES), load(b, (b_offset + k) * LANES), even)
        odd = fma(load(a, (a_offset + k + 1) * LANES), load(b, (b_offset + k + 1) * LANES), odd)
    return even + odd


@compile_inline
def _add_scaled(out: Any, base: int, scale: Any, vectors: Any, source: int, count: int) -> None:
    for k in range(count):
        store(out, (base + k) * LANES, fma(scale, load(vectors, (source + k) * LANES), load(out, (base + k) * LANES)))


@compile_inline
def _prefetch_matrix(weights: Any, block: int, matrix: int, size: int) -> None:
    """Prefetch the next chunk's matrix. The parents' weights are too far apart for the hardware prefetcher."""
    if block == 0:
        for offset in range(0, size, LANES):
            prefetch(weights, matrix + _CHUNK * size + offset)


@compile_inline
def _compute_vote(
    out: Any, base: int, should_add: bool, u: Any, weight: Any, indices: Any, child_size: int, parent_size: int
) -> None:
    (block, child, parent), children = indices, weight.shape[1]
    source, matrix = (block * children + child) * child_size, (parent * children + child) * child_size * parent_size
    _prefetch_matrix(weight, block, matrix, child_size * parent_size)
    for first in range(0, parent_size, _TILE):
        target, columns = (out, (base + first) * LANES, LANES), (weight, matrix + first, 1)
        _multiply_tile(target, should_add, (u, source * LANES, LANES), child_size, columns, parent_size)


@cache
def create_sweeps(child_size: int, parent_size: int) -> Sweeps:
    """Specialize the kernels for `child_size`, a multiple of 8, and `parent_size`, a multiple of 16, to unroll loops.

    The kernels close over integers only: Numba never finds a closure over a function in its disk cache.
    """

    @compile_kernel
    def sum_votes(thread: int, start: int, stop: int, u: Any, weight: Any, partial: Any) -> None:
        """Run the first iteration, in which all coupling coefficients are equal."""
        blocks, parents = len(u), len(weight)
        for first in range(start, stop, _CHUNK):
            for block in range(blocks):
                for parent in range(parents):
                    base = ((thread * blocks + block) * parents + parent) * parent_size
                    for child in range(first, min(first + _CHUNK, stop)):
                        _compute_vote(partial, base, True, u, weight, (block, child, parent), child_size, parent_size)

    @compile_kernel
    def route_forward(
        thread: int, start: int, stop: int, u: Any, weight: Any, arrays: Any, votes: Any, partial: Any
    ) -> None:
        """Run a later iteration: write `couplings`, and add the weighted votes to `partial`."""
        (query, couplings), blocks, (parents, children) = arrays, len(u), weight.shape[:2]
        slot = thread * parents * parent_size
        for first in range(start, stop, _CHUNK):
            for block in range(blocks):
                for child in range(first, min(first + _CHUNK, stop)):
                    row = (block * children + child) * parents
                    max_logit = splat(-3e38)
                    for parent in range(parents):
                        offset = slot + parent * parent_size
                        _compute_vote(votes, offset, False, u, weight, (block, child, parent), child_size, parent_size)
                        query_offset = (block * parents + parent) * parent_size
                        logit = _compute_dot(votes, offset, query, query_offset, parent_size)
                        store(couplings, (row + parent) * LANES, logit)
                        max_logit = maximum(max_logit, logit)
                    total = splat(0)
                    for parent in range(parents):
                        coupling = exp(load(couplings, (row + parent) * LANES) - max_logit)
                        store(couplings, (row + parent) * LANES, coupling)
                        total = total + coupling
                    scale = 1 / total
                    for parent in range(parents):
                        coupling = load(couplings, (row + parent) * LANES) * scale
                        store(couplings, (row + parent) * LANES, coupling)
                        base = ((thread * blocks + block) * parents + parent) * parent_size
                        _add_scaled(partial, base, coupling, votes, slot + parent * parent_size, parent_size)

    @compile_kernel
    def route_backward(
        thread: int, start: int, stop: int, u: Any, weight: Any, arrays: Any, votes: Any, partial: Any
    ) -> None:
        """Write `logit_grads`, and add the gradient of the query to `partial`."""
        (sum_grad, couplings, logit_grads), blocks, (parents, children) = arrays, len(u), weight.shape[:2]
        slot = thread * parents * parent_size
        for first in range(start, stop, _CHUNK):
            for block in range(blocks):
                for child in range(first, min(first + _CHUNK, stop)):
                    row = (block * children + child) * parents
                    mean = splat(0)
                    for parent in range(parents):
                        offset = slot + parent * parent_size
                        _compute_vote(votes, offset, False, u, weight, (block, child, parent), child_size, parent_size)
                        grad_offset = (block * parents + parent) * parent_size
                        grad = _compute_dot(votes, offset, sum_grad, grad_offset, parent_size)
                        store(logit_grads, (row + parent) * LANES, grad)
                        mean = fma(load(couplings, (row + parent) * LANES), grad, mean)
                    for parent in range(parents):
                        offset = (row + parent) * LANES
                        grad = load(couplings, offset) * (load(logit_grads, offset) - mean)
                        store(logit_grads, offset, grad)
                        base = ((thread * blocks + block) * parents + parent) * parent_size
                        _add_scaled(partial, base, grad, votes, slot + parent * parent_size, parent_size)

    @compile_kernel
    def compute_vote_grads(
        thread: int, start: int, stop: int, u: Any, weight: Any, batch_size: int, factors: Any, votes: Any, grads: Any
    ) -> None:
        """Compute each vote's gradient, 16 values at a time, and from it write the gradients of `u` and `weight`."""
        (sum_grads, couplings, queries, logit_grads), (u_grad, weight_grad) = factors, grads
        blocks, (parents, children) = len(u), weight.shape[:2]
        slot = thread * parents * parent_size
        for first in range(start, stop, _CHUNK):
            for block in range(blocks):
                image_count = min(LANES, batch_size - block * LANES)
                for parent in range(parents):
                    for child in range(first, min(first + _CHUNK, stop)):
                        for segment in range(0, parent_size, LANES):
                            factor = (block * parents + parent) * parent_size + segment
                            for k in range(LANES):
                                store(votes, (slot + k) * LANES, load(sum_grads, (factor + k) * LANES))
                            for step in range(len(couplings)):
                                offset = (((step * blocks + block) * children + child) * parents + parent) * LANES
                                coupling, logit_grad = load(couplings, offset), load(logit_grads, offset)
                                step_size = blocks * parents * parent_size * LANES
                                for k in range(LANES):
                                    offset = step * step_size + (factor + k) * LANES
                                    grad = load(votes, (slot + k) * LANES)
                                    grad = fma(coupling, load(sum_grads, offset + step_size), grad)
                                    store(votes, (slot + k) * LANES, fma(logit_grad, load(queries, offset), grad))
                            capsule = (block * children + child) * child_size * LANES
                            matrix = (parent * children + child) * child_size * parent_size + segment
                            _prefetch_matrix(weight, block, matrix, child_size * parent_size)
                            _prefetch_matrix(weight_grad, block, matrix, child_size * parent_size)
                            vote_grad = votes, slot * LANES, LANES
                            for k in range(0, child_size, _TILE):
                                target = u_grad, capsule + k * LANES, LANES
                                rows = weight, matrix + k * parent_size, parent_size
                                _multiply_tile(target, parent + segment > 0, vote_grad, LANES, rows, 1)
                            transpose(votes, slot * LANES)  # now each vector holds one image
                            for k in range(0, child_size, _TILE):
                                target = weight_grad, matrix + k * parent_size, parent_size
                                u_rows = u, capsule + k * LANES, LANES
                                _multiply_tile(target, block > 0, vote_grad, image_count, u_rows, 1)

    return Sweeps(sum_votes, route_forward, route_backward, compute_vote_grads)
