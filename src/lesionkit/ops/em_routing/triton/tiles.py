"""Helpers of EM routing's Triton kernels. A thread holds whole 4x4 matrices, so a vote needs no other thread.

A tile of matrices is [4 rows, threads, 4 columns], and a tile of scalars [1, threads, 1]. A site is a parent position
in one image, a parent is one type at a site, and a link is one child in one site's window. A link's weight is
assignment x child activation. With S steps, P positions, I children in a window and J parent types, the arrays are:

    rows [I,4,J,4]: the weight, transposed so that the same row of consecutive types is contiguous
    assignments and link_grads [B,S,P,I,J]
    records [parents / 32, slots, 9, 32, 4]: two matrices and up to four scalars for each parent and slot

These arrays are records:

    gaussians, one slot per step: mean and precision; log peak, mass, log standard deviation and score
    slopes, one slot per step: linear and quadratic; base. With d = vote - mean, the gradient of a link's weight is
        base + sum of d (linear + quadratic d)
    partials, one slot per span of the window: first and second moments; their total weight

Out-of-range threads repeat the last parent's work and store the same values, so that the loops need no masks.
"""

import triton
import triton.language as tl

from lesionkit.ops.em_routing.triton import constants

THREADS = tl.constexpr(constants.THREADS)
_LANES = tl.constexpr(constants.LANES)
_ROW = tl.constexpr(constants.LANES * 4)
_RECORD = tl.constexpr(constants.RECORD_ROWS * constants.LANES * 4)

# Offsets in a record.
SECOND_MATRIX = tl.constexpr(4 * constants.LANES * 4)
SCALARS = tl.constexpr(8 * constants.LANES * 4)
MASS = tl.constexpr(SCALARS.value + 1)
LOG_STD = tl.constexpr(SCALARS.value + 2)
SCORE = tl.constexpr(SCALARS.value + 3)


@triton.jit
def get_threads():
    return tl.arange(0, THREADS)[None, :, None]


@triton.jit
def get_entry_offsets(row_stride: tl.constexpr):
    return tl.arange(0, 4)[:, None, None] * row_stride + tl.arange(0, 4)[None, None, :]


@triton.jit
def get_record(records, parent, slot, slot_count):
    return records + ((parent // _LANES).to(tl.int64) * slot_count + slot) * _RECORD + parent % _LANES * 4


@triton.jit
def load_matrix(pointers, row_stride: tl.constexpr = _ROW):
    """Load row by row. With one load of the whole tile, Triton 3.6 would distribute the rows over threads."""
    row = tl.arange(0, 4)[:, None, None]
    pointers += tl.arange(0, 4)[None, None, :]
    upper = tl.where(row == 0, tl.load(pointers), tl.load(pointers + row_stride))
    lower = tl.where(row == 2, tl.load(pointers + 2 * row_stride), tl.load(pointers + 3 * row_stride))
    return tl.where(row < 2, upper, lower)


@triton.jit
def store_matrix(pointers, matrix, row_stride: tl.constexpr = _ROW):
    pointers += tl.arange(0, 4)[None, None, :]
    for row in tl.static_range(4):
        values = tl.sum(tl.where(tl.arange(0, 4)[:, None, None] == row, matrix, 0.0), 0, keep_dims=True)
        tl.store(pointers + row * row_stride, values)


@triton.jit
def sum_entries(matrix):
    return tl.sum(tl.sum(matrix, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def get_first_child(site, config: tl.constexpr):
    """Return the index in the batch of the first child of a site's window."""
    image, position = tl.cast(site // config.positions, tl.int64), site % config.positions
    corner = (position // config.out_width * config.width + position % config.out_width) * config.stride
    return image * config.children + corner * config.types


@triton.jit
def get_child_offset(i, config: tl.constexpr):
    """Return the offset of a window's i-th child from its first."""
    return i + i // (config.columns * config.types) * ((config.width - config.columns) * config.types)


@triton.jit
def get_link_offset(site, step, i, config: tl.constexpr):
    """Return the offset of a link's value for parent type 0."""
    image, position = tl.cast(site // config.positions, tl.int64), site % config.positions
    return (((image * config.steps + step) * config.positions + position) * config.window + i) * config.parent_types


@triton.jit
def load_columns(pose):
    """Load the four columns [4,threads,1] of each thread's pose."""
    even, odd = tl.split(tl.reshape(load_matrix(pose, 4), (4, THREADS, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first[:, :, None], second[:, :, None], third[:, :, None], fourth[:, :, None]


@triton.jit
def load_rows(rows, i, parent_type, config: tl.constexpr):
    """Load the four rows [1,threads,4] of each thread's weight."""
    row: tl.constexpr = config.parent_types * 4
    pointers = rows + parent_type * 4 + tl.cast(i, tl.int64) * (4 * row) + tl.arange(0, 4)[None, None, :]
    return tl.load(pointers), tl.load(pointers + row), tl.load(pointers + 2 * row), tl.load(pointers + 3 * row)


@triton.jit
def compute_vote(columns, rows, i, config: tl.constexpr):
    vote = columns[0] * rows[0] + columns[1] * rows[1] + columns[2] * rows[2] + columns[3] * rows[3]
    if config.add_coordinates:
        pixel, entry = tl.cast(i, tl.int32) // config.types, get_entry_offsets(4)
        vote = tl.where(entry == 3, vote + (pixel // config.columns + 0.5) * (1 / config.rows), vote)
        vote = tl.where(entry == 7, vote + (pixel % config.columns + 0.5) * (1 / config.columns), vote)
    return vote
