"""EM routing's Triton kernels in which a thread processes one parent. `tiles` describes the arrays.

The forward and backward passes share the two sweeps over a span of the window. Their `step` is that of the links, whose
logits come from the Gaussians of the previous step.
"""

import triton
import triton.language as tl

from lesionkit.ops._runtime.triton_jit import define_kernel
from lesionkit.ops.em_routing import reference
from lesionkit.ops.em_routing.triton.tiles import (
    LOG_STD,
    MASS,
    SCALARS,
    SCORE,
    SECOND_MATRIX,
    THREADS,
    compute_vote,
    get_child_offset,
    get_first_child,
    get_link_offset,
    get_record,
    get_threads,
    load_columns,
    load_matrix,
    load_rows,
    store_matrix,
    sum_entries,
)

_PRIOR_MASS = tl.constexpr(reference.PRIOR_MASS)
_VARIANCE_FLOOR = tl.constexpr(reference.VARIANCE_FLOOR)


@define_kernel("step", "parent_count", "span")
def score_links(pose, rows, gaussians, slopes, links, step, parent_count, span, config: tl.constexpr):
    """Write a quadratic function of each link's vote: its logit or, with `slopes`, the gradient of its weight."""
    parent, site, parent_type = _locate_parent(parent_count, config)
    if slopes is None:
        gaussian = get_record(gaussians, parent, step - 1, config.steps)
        base, linear, quadratic = tl.load(gaussian + SCALARS), 0.0, -0.5 * load_matrix(gaussian + SECOND_MATRIX)
    else:
        gaussian = get_record(gaussians, parent, step, config.steps)
        slope = get_record(slopes, parent, step, config.steps)
        base, linear, quadratic = tl.load(slope + SCALARS), load_matrix(slope), load_matrix(slope + SECOND_MATRIX)
    mean = load_matrix(gaussian)
    pose += get_first_child(site, config) * 16
    links += get_link_offset(site, step, 0, config) + parent_type
    start = tl.program_id(1) * span
    for i in range(start, tl.minimum(start + span, config.window)):
        columns = load_columns(pose + tl.cast(get_child_offset(i, config), tl.int64) * 16)
        deviation = compute_vote(columns, load_rows(rows, i, parent_type, config), i, config) - mean
        tl.store(links + i * config.parent_types, base + sum_entries(deviation * (linear + quadratic * deviation)))


@define_kernel("step", "parent_count", "span")
def sum_moments(pose, activation, rows, gaussians, links, partials, step, parent_count, span, config: tl.constexpr):
    """Write the moments of the votes, weighted by `links`.

    In the forward pass they are the mean and the squared deviations, by Welford's algorithm. With `gaussians`, `links`
    holds the gradients of the logits, and both moments are taken about the mean that produced those logits.
    """
    parent, site, parent_type = _locate_parent(parent_count, config)
    total, first, second = _create_zero_moments()
    if gaussians is None:
        total += _PRIOR_MASS / tl.num_programs(1)
    else:
        mean = load_matrix(get_record(gaussians, parent, step - 1, config.steps))
    first_child = get_first_child(site, config)
    links += get_link_offset(site, step, 0, config) + parent_type
    start = tl.program_id(1) * span
    for i in range(start, tl.minimum(start + span, config.window)):
        child = first_child + get_child_offset(i, config)
        vote = compute_vote(load_columns(pose + child * 16), load_rows(rows, i, parent_type, config), i, config)
        link = tl.load(links + i * config.parent_types)
        if gaussians is None:
            total, first, second = _update_moments(total, first, second, link * tl.load(activation + child), vote)
        else:
            weighted = link * (vote - mean)
            total, first, second = total + link, first + weighted, second + weighted * (vote - mean)
    partial = get_record(partials, parent, tl.program_id(1), tl.num_programs(1))
    store_matrix(partial, first)
    store_matrix(partial + SECOND_MATRIX, second)
    tl.store(partial + SCALARS, total)


@define_kernel("step", "parent_count", "span_count")
def m_step(
    partials, beta_u, beta_a, inverse_temperature, gaussians, parent_pose, parent_activation, step,
    parent_count, span_count, config: tl.constexpr,
):  # fmt: skip
    """Merge the spans' moments into a Gaussian, and compute its activation."""
    parent, _, parent_type = _locate_parent(parent_count, config)
    mass, mean, squares = _create_zero_moments()
    for span in range(span_count):
        partial = get_record(partials, parent, span, span_count)
        squares += load_matrix(partial + SECOND_MATRIX)
        mass, mean, squares = _update_moments(mass, mean, squares, tl.load(partial + SCALARS), load_matrix(partial))
    variance = squares / mass + _VARIANCE_FLOOR
    gaussian = get_record(gaussians, parent, step, config.steps)
    store_matrix(gaussian, mean)
    store_matrix(gaussian + SECOND_MATRIX, 1 / variance)
    if step + 1 == config.steps:
        store_matrix(parent_pose + parent.to(tl.int64) * 16, mean, 4)

    log_std = 0.5 * sum_entries(tl.log(variance))
    cost = 16 * tl.load(beta_u + parent_type) + log_std
    score = tl.load(inverse_temperature + step) * (tl.load(beta_a + parent_type) - mass * cost)
    log_activation = tl.minimum(score, 0.0) - tl.log(1 + tl.exp(-tl.abs(score)))
    tl.store(gaussian + SCALARS, log_activation - log_std)
    tl.store(gaussian + MASS, mass)
    tl.store(gaussian + LOG_STD, log_std)
    tl.store(gaussian + SCORE, score)
    if step + 1 == config.steps:
        tl.store(parent_activation + parent, tl.exp(log_activation))


@define_kernel("step", "parent_count", "span_count")
def m_step_backward(
    partials, beta_u, beta_a, inverse_temperature, gaussians, pose_grad, activation_grad, slopes, parameter_partials,
    step, parent_count, span_count, config: tl.constexpr,
):  # fmt: skip
    """Write `slopes`, and each parent's terms [3,S,parents] of the gradients of the parameters.

    The last step reads `pose_grad` and `activation_grad`. Each other step reads the moments of the next step's links.
    """
    parent, _, parent_type = _locate_parent(parent_count, config)
    gaussian = get_record(gaussians, parent, step, config.steps)
    precision, mass, score = load_matrix(gaussian + SECOND_MATRIX), tl.load(gaussian + MASS), tl.load(gaussian + SCORE)
    peak_grad, mean_grad, second = _create_zero_moments()
    if step + 1 == config.steps:
        mean_grad = load_matrix(pose_grad + parent.to(tl.int64) * 16, 4)
        log_activation_grad = tl.load(activation_grad + parent) * tl.sigmoid(score)
    else:
        for span in range(span_count):
            partial = get_record(partials, parent, span, span_count)
            peak_grad += tl.load(partial + SCALARS)
            mean_grad += load_matrix(partial)
            second += load_matrix(partial + SECOND_MATRIX)
        mean_grad *= precision
        log_activation_grad = peak_grad

    cost = 16 * tl.load(beta_u + parent_type) + tl.load(gaussian + LOG_STD)
    score_grad = log_activation_grad * tl.sigmoid(-score)
    scaled = score_grad * tl.load(inverse_temperature + step)
    quadratic = (second * precision - scaled * mass - peak_grad) * precision * (0.5 / mass)
    slope = get_record(slopes, parent, step, config.steps)
    store_matrix(slope, mean_grad / mass)
    store_matrix(slope + SECOND_MATRIX, quadratic)
    tl.store(slope + SCALARS, -scaled * cost - sum_entries(quadratic * (1 / precision - _VARIANCE_FLOOR)))

    plane = tl.cast(parent_count, tl.int64)
    parameter_partials += step * plane + parent
    tl.store(parameter_partials, -16 * scaled * mass)
    tl.store(parameter_partials + config.steps * plane, scaled)
    tl.store(parameter_partials + 2 * config.steps * plane, score_grad * (tl.load(beta_a + parent_type) - mass * cost))


@triton.jit
def _locate_parent(parent_count, config: tl.constexpr):
    """Return each thread's parent, with its site and its type."""
    parent = tl.minimum(tl.program_id(0) * THREADS + get_threads(), parent_count - 1)
    return parent, parent // config.parent_types, parent % config.parent_types


@triton.jit
def _create_zero_moments():
    matrix = tl.full((4, THREADS, 4), 0, tl.float32)
    return tl.full((1, THREADS, 1), 0, tl.float32), matrix, matrix


@triton.jit
def _update_moments(mass, mean, squares, weight, value):
    """Add a weighted value to a running mean and its squared deviations, by Welford's algorithm."""
    fraction, deviation = weight / (mass + weight), value - mean
    return mass + weight, mean + deviation * fraction, squares + deviation * (mass * fraction) * deviation
