"""Arithmetic for partitioning work into Triton programs."""

# 16 warps for each of an H100's 132 multiprocessors. It is constant so that every GPU sums in the same order.
_TARGET_WARP_COUNT = 132 * 16


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two >= `size`. Every dimension of a Triton tile must be a power of two."""
    return 1 << (size - 1).bit_length()


def split_sum(term_count: int, warp_count: int, min_span: int) -> tuple[int, int]:
    """Split a sum that occupies `warp_count` warps into enough spans to saturate a GPU.

    Returns:
        The number of spans, and the number of terms in each, which is at least `min_span`.
    """
    span = max(min_span, ceil_div(term_count, ceil_div(_TARGET_WARP_COUNT, warp_count)))
    return ceil_div(term_count, span), span
