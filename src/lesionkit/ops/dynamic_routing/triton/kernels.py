"""Dynamic routing's Triton kernels. Votes are computed in registers and never stored.

A logit is the dot product of a vote with the `query`, the sum of the parents of all earlier iterations. With T
iterations, I children and J parents of D values, the float32 arrays are:

    states [B,T,2,J,D]: the query, and the sum before the squash
    state_grads [B,T,2,J,D]: the gradient of that sum, and the gradient of the parents
    couplings and logit_grads [B,T,I,J]
    partials [B,spans,J,D]: the partial sum of each span of children
"""

import triton
import triton.language as tl

from lesionkit.ops._runtime.triton_jit import define_kernel
from lesionkit.ops.dynamic_routing.reference import EPSILON

_EPSILON = tl.constexpr(EPSILON)


@define_kernel("step", "batch_size", "span")
def sum_votes(u, weight, states, state_grads, factors, partials, step, batch_size, span, config: tl.constexpr):
    """For a tile of images, sum the votes of a span of children weighted by factors, and write the `factors`.

    In the forward pass the factors are the couplings. With `state_grads` they are the gradients of the logits, and the
    sum is the query's gradient. The couplings are recomputed: loading them makes Triton pass votes via shared memory.
    """
    image = tl.program_id(0) * config.tile_images + tl.arange(0, config.tile_images)[:, None, None]
    is_valid = image < batch_size
    image = tl.minimum(image, batch_size - 1).to(tl.int64)
    parent, entry, mask = _locate_parent_tile(config)
    query = tl.load(_get_state(states, image, step, 0, parent, config) + entry, mask & (step > 0), 0.0)
    if state_grads is not None:
        total_grad = tl.load(_get_state(state_grads, image, step, 0, parent, config) + entry, mask, 0.0)
    total = tl.full((config.tile_images, config.tile_parents, config.tile_parent_size), 0, tl.float32)
    start = tl.program_id(1) * span
    for child in range(start, tl.minimum(start + span, config.children)):
        values = u + (image * config.children + child) * config.child_size
        rows = weight + _get_matrix_offset(child, parent, config) + entry
        votes = tl.zeros_like(total)
        for k in tl.range(config.child_size, loop_unroll_factor=config.tile_child_size):
            row = tl.load(rows + k * config.parent_size, mask, 0.0)
            votes += tl.load(values + k).to(tl.float32) * row.to(tl.float32)
        logits = tl.where(parent < config.parents, tl.sum(votes * query, 2, keep_dims=True), float("-inf"))
        factor = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        factor /= tl.sum(factor, 1, keep_dims=True)
        if state_grads is not None:
            coupling_grad = tl.sum(votes * total_grad, 2, keep_dims=True)
            factor *= coupling_grad - tl.sum(factor * coupling_grad, 1, keep_dims=True)
        link = _get_link_offset(image, step, child, parent, config)
        tl.store(factors + link, factor, is_valid & (parent < config.parents))
        total += factor * votes
    partial = image * tl.num_programs(1) + tl.program_id(1)
    tl.store(partials + (partial * config.parents + parent) * config.parent_size + entry, total, is_valid & mask)


@define_kernel("step", "span_count")
def finish_step(partials, states, parents, step, span_count, config: tl.constexpr):
    """For one parent of one image, reduce the partial sums, squash the sum, and write the next query."""
    image, parent, entry, mask = _locate_parent(config)
    total = _sum_partials(partials, span_count, span_count, config)
    squared = tl.sum(total * total)
    squashed = total * (tl.sqrt(squared + _EPSILON) / (1 + squared))
    tl.store(_get_state(states, image, step, 1, parent, config) + entry, total, mask)
    if step + 1 < config.iterations:
        query = tl.load(_get_state(states, image, step, 0, parent, config) + entry, mask & (step > 0), 0.0)
        tl.store(_get_state(states, image, step + 1, 0, parent, config) + entry, query + squashed, mask)
    else:
        tl.store(parents + (image * config.parents + parent) * config.parent_size + entry, squashed, mask)


@define_kernel("step", "span_count")
def finish_step_backward(partials, states, parents_grad, state_grads, step, span_count, config: tl.constexpr):
    """Write `state_grads`. The parents of every iteration but the last are a term of all later queries."""
    image, parent, entry, mask = _locate_parent(config)
    is_last = step + 1 == config.iterations
    output_grad = parents_grad + (image * config.parents + parent) * config.parent_size + entry
    grad = tl.load(output_grad, mask & is_last, 0.0).to(tl.float32)
    grad += _sum_partials(partials, span_count, tl.where(is_last, 0, span_count), config)
    next_grad = _get_state(state_grads, image, step + 1, 1, parent, config) + entry
    grad += tl.load(next_grad, mask & (step + 2 < config.iterations), 0.0)
    total = tl.load(_get_state(states, image, step, 1, parent, config) + entry, mask, 0.0)
    squared = tl.sum(total * total)
    length, damping = tl.sqrt(squared + _EPSILON), 1 / (1 + squared)
    radial = tl.sum(total * grad) * (1 / length - 2 * length * damping)
    total_grad = (grad * length + total * radial) * damping
    tl.store(_get_state(state_grads, image, step, 0, parent, config) + entry, total_grad, mask)
    tl.store(_get_state(state_grads, image, step, 1, parent, config) + entry, grad, mask)


@define_kernel("batch_size")
def compute_vote_grads(
    u, weight, states, state_grads, couplings, logit_grads, u_grad, weight_grad, batch_size, config: tl.constexpr
):
    """Write the gradients of a tile of one child's values, for all images, and of the weights that multiply them."""
    child = tl.program_id(0)
    k = tl.program_id(1) * config.tile_child_size + tl.arange(0, config.tile_child_size)[:, None, None]
    parent, entry, mask = _locate_parent_tile(config)
    is_valid, is_parent = k < config.child_size, parent < config.parents
    rows = _get_matrix_offset(child, parent, config) + k * config.parent_size + entry
    matrix = tl.load(weight + rows, is_valid & mask, 0.0).to(tl.float32)
    matrix_grad = tl.zeros_like(matrix)
    for index in range(batch_size):
        image = tl.cast(index, tl.int64)
        vote_grad = tl.full((1, config.tile_parents, config.tile_parent_size), 0, tl.float32)
        for step in tl.static_range(tl.constexpr(config.iterations)):
            link = _get_link_offset(image, step, child, parent, config)
            total_grad = tl.load(_get_state(state_grads, image, step, 0, parent, config) + entry, mask, 0.0)
            vote_grad += tl.load(couplings + link, is_parent, 0.0) * total_grad
            if step > 0:
                query = tl.load(_get_state(states, image, step, 0, parent, config) + entry, mask, 0.0)
                vote_grad += tl.load(logit_grads + link, is_parent, 0.0) * query
        values = (image * config.children + child) * config.child_size + k
        matrix_grad += tl.load(u + values, is_valid, 0.0).to(tl.float32) * vote_grad
        tl.store(u_grad + values, tl.sum(tl.sum(matrix * vote_grad, 2, keep_dims=True), 1, keep_dims=True), is_valid)
    tl.store(weight_grad + rows, matrix_grad, is_valid & mask)


@triton.jit
def _locate_parent_tile(config: tl.constexpr):
    """Return all parent indices [1,J,1], their entry indices [1,1,D], and the mask of both."""
    parent = tl.arange(0, config.tile_parents)[None, :, None]
    entry = tl.arange(0, config.tile_parent_size)[None, None, :]
    return parent, entry, (parent < config.parents) & (entry < config.parent_size)


@triton.jit
def _locate_parent(config: tl.constexpr):
    """Return this program's image and parent, and the parent's entry indices with their mask."""
    program, entry = tl.program_id(0), tl.arange(0, config.tile_parent_size)
    return (program // config.parents).to(tl.int64), program % config.parents, entry, entry < config.parent_size


@triton.jit
def _sum_partials(partials, span_count, count, config: tl.constexpr):
    """Return the sum of the first `count` partial sums of this program's parent."""
    image, parent, entry, mask = _locate_parent(config)
    total = tl.full((config.tile_spans, config.tile_parent_size), 0, tl.float32)
    for start in range(0, count, config.tile_spans):
        span = start + tl.arange(0, config.tile_spans)[:, None]
        row = (image * span_count + span) * config.parents + parent
        pointers = partials + row * config.parent_size + entry[None, :]
        total += tl.load(pointers, (span < count) & mask[None, :], 0.0)
    return tl.sum(total, 0)


@triton.jit
def _get_state(states, image, step, field, parent, config: tl.constexpr):
    return states + (((image * config.iterations + step) * 2 + field) * config.parents + parent) * config.parent_size


@triton.jit
def _get_link_offset(image, step, child, parent, config: tl.constexpr):
    return ((image * config.iterations + step) * config.children + child) * config.parents + parent


@triton.jit
def _get_matrix_offset(child, parent, config: tl.constexpr):
    return (parent.to(tl.int64) * config.children + child) * (config.child_size * config.parent_size)
