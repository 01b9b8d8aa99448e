"""Timing helpers that the benchmarks share. They do not import torch, so that a process can be measured without it."""

import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def run_in_new_process(function, *arguments):
    """Return `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_median_seconds(function, min_seconds):
    """Return the median duration of at least three calls of `function` that take `min_seconds` in total."""
    durations = []
    while len(durations) < 3 or sum(durations) < min_seconds:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def get_peak_bytes():
    """Return this process's peak resident memory, or NaN except on Linux. `getrusage` would report the parent's."""
    status = Path("/proc/self/status")
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 if status.exists() else float("nan")
