"""Ordered parallel maps. Image decoders release the GIL, so they use threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, chain

from lesionkit.utils.progress import track_progress

_MAX_THREADS = 8  # each may hold one full-size image
_PREFETCH_PER_THREAD = 4


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`. Only a few results are prefetched, so memory is bounded."""
    thread_count = min(count_usable_cores(), _MAX_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count * _PREFETCH_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_indices[Result](function: Callable[[int], Result], count: int, description: str) -> Iterator[Result]:
    """Yield `function(0)` to `function(count - 1)` with a progress bar. Chunks amortize the cost of scheduling."""
    chunks = batched(range(count), min(16, count // 256 + 1))
    results = map_in_threads(lambda indices: list(map(function, indices)), chunks)
    return track_progress(chain.from_iterable(results), description, count)
