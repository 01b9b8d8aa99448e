"""Sizes that the launch code and the kernels share. This module does not import Triton."""

LANES = 32
THREADS = 4 * LANES  # per program, because Triton's default is four warps
RECORD_ROWS = 9
