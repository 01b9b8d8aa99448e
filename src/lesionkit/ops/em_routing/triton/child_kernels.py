"""EM routing's Triton kernels that write per-child and per-weight results. `tiles` describes the arrays.

A child gathers from the windows that cover it, so no atomic operation is needed.
"""

import triton
import triton.language as tl

from lesionkit.ops._runtime.triton_jit import define_kernel
from lesionkit.ops.em_routing.triton.tiles import (
    SECOND_MATRIX,
    THREADS,
    compute_vote,
    get_child_offset,
    get_entry_offsets,
    get_first_child,
    get_link_offset,
    get_record,
    get_threads,
    load_columns,
    load_matrix,
    load_rows,
)


@define_kernel("step", "child_count")
def e_step(assignments, step, child_count, config: tl.constexpr):
    """Convert logits to assignments in place, by a softmax over parent types and positions. Step 0 is uniform."""
    offsets, mask = _locate_links(step, child_count, config)
    logits = tl.where(mask, tl.load(assignments + offsets, mask & (step > 0), 0.0), float("-inf"))
    weights = tl.exp(logits - tl.max(tl.max(logits, 0, keep_dims=True), 2, keep_dims=True))
    tl.store(assignments + offsets, weights * (1 / _sum_links(weights)), mask)


@define_kernel("step", "child_count")
def e_step_backward(assignments, activation, link_grads, activation_partials, step, child_count, config: tl.constexpr):
    """Convert `link_grads` in place from the gradients of the link weights to those of the logits."""
    child, is_valid = _locate_children(child_count, config)
    offsets, mask = _locate_links(step, child_count, config)
    assignment, link_grad = tl.load(assignments + offsets, mask, 0.0), tl.load(link_grads + offsets, mask, 0.0)
    mean_grad = _sum_links(assignment * link_grad)
    tl.store(activation_partials + child * config.steps + step, mean_grad, is_valid)
    if step > 0:
        logit_grad = assignment * tl.load(activation + child, is_valid) * (link_grad - mean_grad)
        tl.store(link_grads + offsets, logit_grad, mask)


@define_kernel("site_count", "span")
def compute_vote_grads(
    pose, activation, rows, gaussians, slopes, assignments, link_grads, pose_partials, weight_partials,
    site_count, span, config: tl.constexpr,
):  # fmt: skip
    """Sum each vote's gradient over the steps, and propagate it. A thread takes one weight and a span of sites.

    Write `pose_partials` [sites,I,type tiles,4,4] and `weight_partials` [spans,I,J,4,4].
    """
    tile_links: tl.constexpr = THREADS // config.lane_types
    first_link, type_tile = tl.program_id(0) // config.type_tiles * tile_links, tl.program_id(0) % config.type_tiles
    i = tl.minimum(first_link + get_threads() // config.lane_types, config.window - 1)
    parent_type = type_tile * config.lane_types + get_threads() % config.lane_types
    is_valid_type = (parent_type < config.parent_types) | (config.parent_types % config.lane_types == 0)
    parent_type = tl.minimum(parent_type, config.parent_types - 1)
    weight = load_rows(rows, i, parent_type, config)
    zero = tl.full((1, THREADS, 4), 0, tl.float32)
    grad0, grad1, grad2, grad3 = zero, zero, zero, zero
    start = tl.program_id(1) * span
    for site in range(start, tl.minimum(start + span, site_count)):
        child = get_first_child(site, config) + get_child_offset(i, config)
        parent = site * config.parent_types + parent_type
        columns, child_activation = load_columns(pose + child * 16), tl.load(activation + child)
        vote, grad = compute_vote(columns, weight, i, config), tl.full((4, THREADS, 4), 0, tl.float32)
        for step in range(config.steps):
            gaussian = get_record(gaussians, parent, step, config.steps)
            slope = get_record(slopes, parent, step, config.steps)
            link_weight = tl.load(assignments + get_link_offset(site, step, i, config) + parent_type) * child_activation
            coefficient = 2 * link_weight * load_matrix(slope + SECOND_MATRIX)
            if step + 1 < config.steps:
                logit_grad = tl.load(link_grads + get_link_offset(site, step + 1, i, config) + parent_type)
                coefficient -= logit_grad * load_matrix(gaussian + SECOND_MATRIX)
            grad = grad + link_weight * load_matrix(slope) + coefficient * (vote - load_matrix(gaussian))
        grad0 += tl.sum(columns[0] * grad, 0, keep_dims=True)
        grad1 += tl.sum(columns[1] * grad, 0, keep_dims=True)
        grad2 += tl.sum(columns[2] * grad, 0, keep_dims=True)
        grad3 += tl.sum(columns[3] * grad, 0, keep_dims=True)
        grad = tl.where(is_valid_type, grad, 0.0)
        _store_pose_partial(pose_partials, site, first_link, type_tile, grad, weight, config)
    matrix = (tl.program_id(1).to(tl.int64) * config.window + i) * config.parent_types + parent_type
    pointers = weight_partials + matrix * 16 + tl.arange(0, 4)[None, None, :]
    tl.store(pointers, grad0)
    tl.store(pointers + 4, grad1)
    tl.store(pointers + 8, grad2)
    tl.store(pointers + 12, grad3)


@define_kernel("child_count")
def gather_gradients(pose_partials, activation_partials, pose_grad, activation_grad, child_count, config: tl.constexpr):
    """Sum a child's pose gradient over its links, and its activation gradient over the steps."""
    child, is_valid = _locate_children(child_count, config)
    entry = tl.arange(0, 16)[None, None, :]
    pose_total = tl.full((1, config.tile_children, 16), 0, tl.float32)
    for window in range(config.overlap_rows * config.overlap_columns):
        site, i, is_covered = _locate_window(child, window, config)
        pointers = pose_partials + (site.to(tl.int64) * config.window + i) * (config.type_tiles * 16) + entry
        for type_tile in range(config.type_tiles):
            pose_total += tl.load(pointers + type_tile * 16, is_valid & is_covered, 0.0)
    tl.store(pose_grad + child * 16 + entry, pose_total, is_valid)
    activation_total = tl.full((1, config.tile_children, 1), 0, tl.float32)
    for step in range(config.steps):
        activation_total += tl.load(activation_partials + child * config.steps + step, is_valid, 0.0)
    tl.store(activation_grad + child, activation_total, is_valid)


@triton.jit
def _store_pose_partial(pose_partials, site, first_link, type_tile, grad, weight, config: tl.constexpr):
    """Multiply the votes' gradients by the transposed weights, and sum over the types of each link."""
    tile_links: tl.constexpr = THREADS // config.lane_types
    even = tl.join(tl.sum(grad * weight[0], 2), tl.sum(grad * weight[2], 2))
    odd = tl.join(tl.sum(grad * weight[1], 2), tl.sum(grad * weight[3], 2))
    partial = tl.sum(tl.reshape(tl.join(even, odd), (4, tile_links, config.lane_types, 4)), 2)
    i = first_link + tl.arange(0, tile_links)[None, :, None]
    matrix = (tl.cast(site, tl.int64) * config.window + i) * config.type_tiles + type_tile
    tl.store(pose_partials + matrix * 16 + get_entry_offsets(4), partial, i < config.window)


@triton.jit
def _locate_children(child_count, config: tl.constexpr):
    """Return the indices in the batch of this program's children [1,children,1], and their mask."""
    child = tl.program_id(0).to(tl.int64) * config.tile_children + tl.arange(0, config.tile_children)[None, :, None]
    return child, child < child_count


@triton.jit
def _locate_window(child, window, config: tl.constexpr):
    """Return the site of a child's `window`-th window from the last, its index in it, and whether it exists."""
    image, child = (child // config.children).to(tl.int32), (child % config.children).to(tl.int32)
    y, x = child // (config.width * config.types), child // config.types % config.width
    site_row = tl.minimum(y // config.stride, config.out_height - 1) - window // config.overlap_columns
    site_column = tl.minimum(x // config.stride, config.out_width - 1) - window % config.overlap_columns
    row, column = y - site_row * config.stride, x - site_column * config.stride
    is_covered = (site_row >= 0) & (site_column >= 0) & (row < config.rows) & (column < config.columns)
    site = (image * config.out_height + site_row) * config.out_width + site_column
    return site, (row * config.columns + column) * config.types + child % config.types, is_covered


@triton.jit
def _locate_links(step, child_count, config: tl.constexpr):
    """Return the offsets [windows,children,types] of the links from each child to all its parents, and their mask."""
    child, is_valid = _locate_children(child_count, config)
    site, i, is_covered = _locate_window(child, tl.arange(0, config.tile_overlap)[:, None, None], config)
    parent_type = tl.arange(0, config.tile_types)[None, None, :]
    offsets = get_link_offset(site, step, i, config) + parent_type
    return offsets, is_valid & is_covered & (parent_type < config.parent_types)


@triton.jit
def _sum_links(values):
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)
