"""The decorator of every Triton kernel that the host launches."""

from collections.abc import Callable
from typing import Any

import triton


def define_kernel(*unspecialized: str) -> Callable[[Callable[..., None]], Any]:
    """Return a decorator that compiles a kernel once for all values of the integer arguments `unspecialized`.

    It enables FMA contraction, which Triton's default does not guarantee.
    """
    options = {"enable_fp_fusion": lambda _: True}
    return lambda function: triton.heuristics(options)(triton.jit(function, do_not_specialize=unspecialized))
