"""Compilation of CPU kernels with Numba, with a disk cache.

Numba is slow to import, so an operator imports its kernel module inside the function that first runs it.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numba.extending

# FMA contraction is the only fast-math flag: NaN propagates, and sums keep their order.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile a serial function at its first call. The result is callable from Python and releases the GIL.

    `function` may be a closure over integer constants. Each set of constants is compiled and cached separately.
    """
    _set_cache_key(function)
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**_OPTIONS)(function)


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is inlined into its calling kernels. It may take and return vectors."""
    _set_cache_key(function)
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**_OPTIONS, **options)(function)


def define_intrinsic(function: Callable[..., Any]) -> Any:
    """Apply Numba's decorator for a function that emits LLVM IR, whose annotations misstate the call signature."""
    return numba.extending.intrinsic(function)


def _set_cache_key(function: Callable[..., Any]) -> None:
    """Append the closure's constants and a source digest to the qualified name, which is Numba's cache key.

    Numba itself invalidates the cache only if the function's own source file changes.
    """
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    constants = [str(value) for value in values if isinstance(value, int)]
    function.__qualname__ = "_".join([function.__name__, *constants, _hash_sources(function.__code__.co_filename)])


@cache
def _hash_sources(file: str) -> str:
    """Hash the modules that a kernel in `file` may use: those of its package, its parent package and the runtime."""
    directories = *Path(file).parents[:2], Path(__file__).parent
    sources = sorted({source for directory in directories for source in directory.glob("*.py")})
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:10]
