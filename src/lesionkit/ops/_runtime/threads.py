"""Parallel execution of a serial kernel on `torch.get_num_threads()` threads.

After each torch operation, torch's OpenMP threads busy-wait for some milliseconds and compete for cores with any other
thread pool. So kernels run on those same threads if torch's OpenMP library is accessible. Otherwise, and in forked
processes, where OpenMP would deadlock, they run on a pool of Python threads.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_MIN_MACS_PER_THREAD = 500_000  # fewer multiply-adds than this take less time than waking a thread
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def get_thread_count(item_count: int, mac_count: float = float("inf")) -> int:
    """Return the number of threads for `item_count` items that cost `mac_count` multiply-adds in total."""
    return max(1, int(min(torch.get_num_threads(), item_count, mac_count / _MIN_MACS_PER_THREAD)))


def run_parallel(kernel: Callable[..., None], item_count: int, thread_count: int, *arguments: Any) -> None:
    """Partition `range(item_count)` evenly, and call `kernel(thread, start, stop, *arguments)` concurrently.

    The partitions depend only on `item_count` and `thread_count`. So a kernel that keeps its scratch memory and partial
    sums in row `thread` of an array is deterministic.
    """
    if thread_count == 1:
        kernel(0, 0, item_count, *arguments)
        return
    pending = iter(range(thread_count))
    errors: list[BaseException] = []

    def run_pending(_: object = None) -> None:
        try:
            for thread in pending:
                start, stop = item_count * thread // thread_count, item_count * (thread + 1) // thread_count
                kernel(thread, start, stop, *arguments)
        except BaseException as error:  # an exception cannot propagate through OpenMP's C frames
            errors.append(error)

    if _openmp_parallel:
        # Requesting fewer threads than torch uses would make OpenMP terminate and restart the others.
        _openmp_parallel(_Callback(run_pending), None, torch.get_num_threads(), 0)
    else:
        futures = [_pool.submit(run_pending) for _ in range(thread_count - 1)]
        run_pending()
        for future in futures:
            future.result()
    if errors:
        raise errors[0]


def _reset_after_fork() -> None:
    global _openmp_parallel, _pool
    _openmp_parallel, _pool = None, ThreadPoolExecutor()


# The entry point of `#pragma omp parallel` in the library that torch links to, or None.
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_pool = ThreadPoolExecutor()  # starts no thread before the first task
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
