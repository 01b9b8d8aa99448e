"""EM routing's forward kernel on the CPU, one image at a time. A vector's lanes hold a block of 16 parent types.

Votes exist only in registers: every sweep over a window recomputes them, which costs no more than loading them. The
forward pass saves a record of each parent's Gaussian at each of the S steps, from which the backward pass recomputes
the assignments.

With Q blocks, P parent positions and I children in a window, the arrays of one image are:

    pose [N,4,4], activation [N]
    weight [Q,4 columns,I,4 rows,16]
    assignments and link_grads [S,Q,P,I,16]
    records [S,Q,P,RECORD] and slopes [S,Q,P,2 matrices]
    coordinates [I,4 rows,16], or empty without `add_coordinates`
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lesionkit.ops._runtime import vectors
from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.vectors import LANES, exp, load, maximum, select_first, select_less, splat, store
from lesionkit.ops.em_routing.cpu.columns import (
    COLUMN,
    load_column,
    log,
    multiply_column,
    splat_column,
    store_column,
    sum_rows,
)
from lesionkit.ops.em_routing.reference import PRIOR_MASS, VARIANCE_FLOOR

# Offsets in a parent's record. It starts with the operator's outputs: the column-major mean, and the activation.
MATRIX = 4 * COLUMN
ACTIVATION = MATRIX
PRECISION = ACTIVATION + LANES
MASS = PRECISION + MATRIX
LOG_STD = MASS + LANES
_LOG_PEAK = LOG_STD + LANES
RECORD = _LOG_PEAK + LANES

_MIN_LOGIT = -40.0  # smaller logits give a zero assignment, which avoids slow subnormal products


def compile_without_refcounts(function: Callable[..., Any]) -> Any:
    """Compile a kernel that allocates nothing, so that it and its helpers can omit reference counting."""
    compiled = compile_kernel(function)
    compiled.targetoptions["_nrt"] = False
    return compiled


@compile_inline
def compute_vote(pose: Any, child: int, weight: Any, coordinates: Any, column: int, i: int, window: int) -> Any:
    """Return one column of the votes of the window's i-th child for a block of parents."""
    vote = multiply_column(pose, child * 16, load_column(weight, (column * window + i) * COLUMN))
    if column == 3 and len(coordinates):
        vote += load_column(coordinates, i * COLUMN)
    return vote


@compile_inline
def _fit_gaussian(
    record: Any, assignments: Any, pose: Any, activation: Any, children: Any, weight: Any, coordinates: Any
) -> None:
    """Write one parent's mass, mean and precision, by Welford's algorithm: a single sweep without cancellation."""
    window = len(children)
    for column in range(4):
        mass, mean, squares = splat(PRIOR_MASS), splat_column(0.0), splat_column(0.0)
        for i in range(window):
            child = children[i]
            link_weight = load(assignments, i * LANES) * activation[child]
            previous_mass = mass
            mass += link_weight
            fraction = link_weight / mass
            deviation = compute_vote(pose, child, weight, coordinates, column, i, window) - mean
            mean += deviation * fraction
            squares += deviation * (previous_mass * fraction) * deviation
        store(record, MASS, mass)
        store_column(record, column * COLUMN, mean)
        store_column(record, PRECISION + column * COLUMN, squares * (1.0 / mass) + VARIANCE_FLOOR)
    log_variances = splat(0.0)
    for offset in range(PRECISION, PRECISION + MATRIX, LANES):
        variance = load(record, offset)
        log_variances += log(variance)
        store(record, offset, 1.0 / variance)
    store(record, LOG_STD, log_variances * 0.5)


@compile_inline
def _compute_activation(record: Any, betas: Any, inverse_temperature: float) -> None:
    log_std = load(record, LOG_STD)
    score = (load(betas, LANES) - load(record, MASS) * (load(betas, 0) * 16.0 + log_std)) * inverse_temperature
    negative_part = maximum(0.0, 0.0 - score)
    log_activation = 0.0 - negative_part - log(exp(0.0 - maximum(negative_part, score)) + 1.0)
    store(record, ACTIVATION, exp(log_activation))
    store(record, _LOG_PEAK, log_activation - log_std)


@compile_inline
def _compute_logits(
    logits: Any, record: Any, types: int, pose: Any, children: Any, weight: Any, coordinates: Any
) -> None:
    """Write ln(activation x density) of each vote for one parent. Lanes from `types` on are minus infinity."""
    window = len(children)
    log_peak = select_first(load(record, _LOG_PEAK), types, splat(-np.inf))
    for column in range(4):
        mean = load_column(record, column * COLUMN)
        precision = load_column(record, PRECISION + column * COLUMN) * 0.5
        for i in range(window):
            deviation = compute_vote(pose, children[i], weight, coordinates, column, i, window) - mean
            partial = load(logits, i * LANES) if column else log_peak
            store(logits, i * LANES, partial - sum_rows(deviation * precision * deviation))


@compile_inline
def _softmax_over_parents(logits: Any, links: Any, link_counts: Any) -> None:
    """Convert `logits` [Q,P,I,16] to assignments in place."""
    blocks, block_size = len(logits), logits.size // len(logits)
    for child in range(len(links)):
        max_logits, sums = splat(-np.inf), splat(0.0)
        for block in range(blocks):
            for k in range(link_counts[child]):
                max_logits = maximum(max_logits, load(logits, block * block_size + links[child, k] * LANES))
        shift = vectors.reduce_max(max_logits)
        for block in range(blocks):
            for k in range(link_counts[child]):
                offset = block * block_size + links[child, k] * LANES
                logit = load(logits, offset) - shift
                weight = select_less(logit, _MIN_LOGIT, 0.0, exp(maximum(_MIN_LOGIT, logit)))
                sums += weight
                store(logits, offset, weight)
        scale = np.float32(1) / vectors.reduce_sum(sums)
        for block in range(blocks):
            for k in range(link_counts[child]):
                offset = block * block_size + links[child, k] * LANES
                store(logits, offset, load(logits, offset) * scale)


@compile_without_refcounts
def assign_uniformly(assignments: Any, types: int, link_counts: Any, children: Any) -> None:
    for block in range(len(assignments)):
        for parent in range(len(children)):
            for i in range(children.shape[1]):
                link_weight = splat(1.0 / (link_counts[children[parent, i]] * types))
                link_weight = select_first(link_weight, types - block * LANES, splat(0.0))
                store(assignments[block, parent], i * LANES, link_weight)


@compile_without_refcounts
def run_e_step(assignments: Any, records: Any, pose: Any, layer: Any) -> None:
    weight, coordinates, children, links, link_counts, types = layer
    for block in range(len(weight)):
        for parent in range(len(children)):
            logits, record = assignments[block, parent], records[block, parent]
            _compute_logits(logits, record, types - block * LANES, pose, children[parent], weight[block], coordinates)
    _softmax_over_parents(assignments, links, link_counts)


@compile_without_refcounts
def forward(
    thread: int, start: int, stop: int, poses: Any, activations: Any, layer: Any, betas: Any, inverse_temperature: Any,
    records: Any, scratch: Any,
) -> None:  # fmt: skip
    """Write `records` for images `start` to `stop`. `betas` is [Q,2,16]. `scratch` holds two steps' assignments."""
    weight, coordinates, children, _, link_counts, types = layer
    assign_uniformly(scratch[thread, 0], types, link_counts, children)
    for image in range(start, stop):
        pose, activation = poses[image], activations[image]
        for step in range(len(inverse_temperature)):
            assignments = scratch[thread, min(step, 1)]
            if step:
                run_e_step(assignments, records[image, step - 1], pose, layer)
            for block in range(len(weight)):
                for parent in range(len(children)):
                    record, window = records[image, step, block, parent], children[parent]
                    _fit_gaussian(
                        record, assignments[block, parent], pose, activation, window, weight[block], coordinates
                    )
                    _compute_activation(record, betas[block], inverse_temperature[step])
