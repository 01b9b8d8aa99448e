"""EM routing's backward kernel on the CPU. `forward` describes the arrays.

The steps are differentiated from last to first. Each saves only two slopes per parent entry and one gradient per link,
from which a final sweep computes each vote's total gradient. A link's weight is assignment x child activation.
"""

from typing import Any

from lesionkit.ops._runtime.jit import compile_inline
from lesionkit.ops._runtime.vectors import LANES, load, reduce_sum, splat, store
from lesionkit.ops.em_routing.cpu.columns import (
    COLUMN,
    load_column,
    multiply_transposed,
    splat_column,
    store_column,
    sum_lanes,
    sum_rows,
)
from lesionkit.ops.em_routing.cpu.forward import (
    ACTIVATION,
    LOG_STD,
    MASS,
    MATRIX,
    PRECISION,
    RECORD,
    assign_uniformly,
    compile_without_refcounts,
    compute_vote,
    run_e_step,
)
from lesionkit.ops.em_routing.reference import VARIANCE_FLOOR


@compile_inline
def _compute_logits_backward(
    slopes: Any, logit_grads: Any, record: Any, pose: Any, children: Any, weight: Any, coordinates: Any
) -> Any:
    """Write the gradients of one parent's mean and variance to `slopes`, and return that of its log peak."""
    window = len(children)
    peak_grad = splat(0.0)
    for column in range(4):
        mean = load_column(record, column * COLUMN)
        peak_grad, first_moment, second_moment = splat(0.0), splat_column(0.0), splat_column(0.0)
        for i in range(window):
            grad = load(logit_grads, i * LANES)
            deviation = compute_vote(pose, children[i], weight, coordinates, column, i, window) - mean
            peak_grad += grad
            first_moment += deviation * grad
            second_moment += deviation * grad * deviation
        precision = load_column(record, PRECISION + column * COLUMN)
        store_column(slopes, column * COLUMN, first_moment * precision)
        store_column(slopes, MATRIX + column * COLUMN, second_moment * precision * precision * 0.5)
    return peak_grad


@compile_inline
def _compute_activation_backward(
    slopes: Any, beta_grads: Any, log_activation_grad: Any, peak_grad: Any, record: Any, betas: Any,
    inverse_temperature: float,
) -> Any:  # fmt: skip
    """Convert `slopes` to (A, B) such that a link weight's gradient is `base + sum of d (A + B d)`.

    d is vote - mean. Return `base` and the gradient of the inverse temperature.
    """
    mass, cost = load(record, MASS), load(betas, 0) * 16.0 + load(record, LOG_STD)
    score_grad = log_activation_grad * (1.0 - load(record, ACTIVATION))
    scaled = score_grad * inverse_temperature
    store(beta_grads, 0, load(beta_grads, 0) - scaled * mass * 16.0)
    store(beta_grads, LANES, load(beta_grads, LANES) + scaled)
    log_variance_grad = (scaled * mass + peak_grad) * -0.5
    base, inverse_mass = 0.0 - scaled * cost, 1.0 / mass
    for offset in range(0, MATRIX, LANES):
        precision = load(record, PRECISION + offset)
        quadratic = (load(slopes, MATRIX + offset) + log_variance_grad * precision) * inverse_mass
        base = base - quadratic * (1.0 / precision - VARIANCE_FLOOR)
        store(slopes, offset, load(slopes, offset) * inverse_mass)
        store(slopes, MATRIX + offset, quadratic)
    return base, reduce_sum(score_grad * (load(betas, LANES) - mass * cost))


@compile_inline
def _fit_gaussian_backward(
    link_grads: Any, base: Any, slopes: Any, record: Any, pose: Any, children: Any, weight: Any, coordinates: Any
) -> None:
    window = len(children)
    for column in range(4):
        mean = load_column(record, column * COLUMN)
        linear, quadratic = load_column(slopes, column * COLUMN), load_column(slopes, MATRIX + column * COLUMN)
        for i in range(window):
            deviation = compute_vote(pose, children[i], weight, coordinates, column, i, window) - mean
            partial = load(link_grads, i * LANES) if column else base
            store(link_grads, i * LANES, partial + sum_rows(deviation * (linear + quadratic * deviation)))


@compile_inline
def _softmax_backward(
    grads: Any, activation_grad: Any, assignments: Any, activation: Any, links: Any, link_counts: Any
) -> None:
    """Convert `grads` in place from the gradients of the link weights to those of the logits."""
    blocks, block_size = len(grads), grads.size // len(grads)
    for child in range(len(links)):
        sums = splat(0.0)
        for block in range(blocks):
            for k in range(link_counts[child]):
                offset = block * block_size + links[child, k] * LANES
                sums += load(assignments, offset) * load(grads, offset)
        mean_grad = reduce_sum(sums)
        activation_grad[child] += mean_grad
        for block in range(blocks):
            for k in range(link_counts[child]):
                offset = block * block_size + links[child, k] * LANES
                store(grads, offset, load(assignments, offset) * activation[child] * (load(grads, offset) - mean_grad))


@compile_without_refcounts
def _compute_vote_grads(
    pose_grad: Any, weight_grads: Any, assignments: Any, link_grads: Any, slopes: Any, records: Any, pose: Any,
    activation: Any, layer: Any,
) -> None:  # fmt: skip
    """Sum each vote's gradient over the steps, and add its contributions to `pose_grad` and `weight_grads`."""
    weights, coordinates, children = layer[0], layer[1], layer[2]
    steps, blocks, parents, window, _ = assignments.shape
    for block in range(blocks):
        weight, weight_grad = weights[block], weight_grads[block]
        for parent in range(parents):
            for i in range(window):
                child = children[parent, i]
                sum0 = sum1 = sum2 = sum3 = splat_column(0.0)
                for column in range(4):
                    vote, grad = compute_vote(pose, child, weight, coordinates, column, i, window), splat_column(0.0)
                    for step in range(steps):
                        slot = (step * blocks + block) * parents + parent
                        record, slope = slot * RECORD + column * COLUMN, slot * 2 * MATRIX + column * COLUMN
                        link_weight = load(assignments, (slot * window + i) * LANES) * activation[child]
                        coefficient = load_column(slopes, slope + MATRIX) * (link_weight + link_weight)
                        if step + 1 < steps:
                            logit_grad = load(link_grads, ((slot + blocks * parents) * window + i) * LANES)
                            coefficient = coefficient - load_column(records, record + PRECISION) * logit_grad
                        grad += load_column(slopes, slope) * link_weight
                        grad += coefficient * (vote - load_column(records, record))
                    offset = (column * window + i) * COLUMN
                    sum0 += grad * load(weight, offset)
                    sum1 += grad * load(weight, offset + LANES)
                    sum2 += grad * load(weight, offset + 2 * LANES)
                    sum3 += grad * load(weight, offset + 3 * LANES)
                    increment = multiply_transposed(pose, child * 16, grad)
                    store_column(weight_grad, offset, load_column(weight_grad, offset) + increment)
                store(pose_grad, child * 16, load(pose_grad, child * 16) + sum_lanes(sum0, sum1, sum2, sum3))


@compile_without_refcounts
def backward(
    thread: int, start: int, stop: int, poses: Any, activations: Any, layer: Any, betas: Any, inverse_temperature: Any,
    records: Any, output_grads: Any, grads: Any, scratch: Any, all_slopes: Any,
) -> None:  # fmt: skip
    """Add to `grads`: per image for poses and activations, and per thread for the parameters."""
    weight, coordinates, children, links, link_counts, types = layer
    pose_grads, activation_grads, weight_grads, beta_grads, temperature_grads = grads
    assignments, link_grads, last_step = scratch[thread, 0], scratch[thread, 1], len(inverse_temperature) - 1
    assign_uniformly(assignments[0], types, link_counts, children)
    for image in range(start, stop):
        pose, activation = poses[image], activations[image]
        for step in range(last_step):
            run_e_step(assignments[step + 1], records[image, step], pose, layer)
        for step in range(last_step, -1, -1):
            for block in range(len(weight)):
                for parent in range(len(children)):
                    record, slopes = records[image, step, block, parent], all_slopes[thread, step, block, parent]
                    window = pose, children[parent], weight[block], coordinates
                    if step == last_step:
                        output_grad = output_grads[image, block, parent]
                        for offset in range(0, MATRIX, LANES):
                            store(slopes, offset, load(output_grad, offset))
                            store(slopes, MATRIX + offset, splat(0.0))
                        peak_grad = splat(0.0)
                        log_activation_grad = load(output_grad, ACTIVATION) * load(record, ACTIVATION)
                    else:
                        logit_grads = link_grads[step + 1, block, parent]
                        peak_grad = _compute_logits_backward(slopes, logit_grads, record, *window)
                        log_activation_grad = peak_grad
                    base, temperature_grad = _compute_activation_backward(
                        slopes, beta_grads[thread, block], log_activation_grad, peak_grad, record, betas[block],
                        inverse_temperature[step],
                    )  # fmt: skip
                    temperature_grads[thread, step] += temperature_grad
                    _fit_gaussian_backward(link_grads[step, block, parent], base, slopes, record, *window)
            _softmax_backward(
                link_grads[step], activation_grads[image], assignments[step], activation, links, link_counts
            )
        _compute_vote_grads(
            pose_grads[image], weight_grads[thread], assignments, link_grads, all_slopes[thread], records[image],
            pose, activation, layer,
        )  # fmt: skip
