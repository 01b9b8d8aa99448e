"""Time and peak memory of one forward and backward pass, and the machine's own peak rates."""

import ctypes
import platform
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.timing import get_peak_bytes, measure_median_seconds


class Measurement(NamedTuple):
    seconds: float
    first_seconds: float  # of the first call, including compilation or loading from the disk cache
    extra_bytes: float  # excluding the inputs, the results and their gradients; NaN if it cannot be measured
    moved_bytes: int  # the minimum traffic: inputs read twice, and results and gradients read or written once
    sample: list[float]  # of the results and gradients, to verify that all implementations agree


def measure_pass(forward, inputs, min_seconds):
    """Return the `Measurement` of `forward`, which returns a tuple of tensors that depend on `inputs`.

    The time is the median over at least `min_seconds`, after a warm-up.
    """
    device, start = inputs[0].device, time.perf_counter()
    results = forward()
    first_seconds, generator = time.perf_counter() - start, torch.Generator().manual_seed(0)
    result_grads = [torch.empty_like(r).copy_(torch.randn(r.shape, generator=generator)) for r in results]
    start = time.perf_counter()
    grads = torch.autograd.grad(results, inputs, result_grads)
    first_seconds += time.perf_counter() - start
    sample = [value for tensor in (*results, *grads) for value in _sample_values(tensor)]
    result_bytes, input_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in (results, inputs))
    del results, grads

    def run_step():
        results = forward()
        torch.autograd.grad(results, inputs, result_grads)
        synchronize(device)

    baseline_bytes = _reset_peak_memory(device)
    run_step()
    extra_bytes = _get_peak_memory(device) - baseline_bytes - result_bytes - input_bytes
    moved_bytes = 3 * input_bytes + 2 * result_bytes
    return Measurement(measure_median_seconds(run_step, min_seconds), first_seconds, extra_bytes, moved_bytes, sample)


def measure_peak_rates(device):
    """Return the peak float32 multiply-adds per second (matrix product or convolution), and bytes copied per second."""
    torch.backends.cudnn.allow_tf32 = False
    square, source, target = (torch.randn(shape, device=device) for shape in ((2048, 2048), 2**26, 2**26))
    maps, filters = (
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in ((16, 256, 30, 30), (256, 256, 3, 3))
    )

    def measure_rate(amount, call):
        return amount / measure_median_seconds(lambda: (call(), synchronize(device)), 0.5)

    arithmetic = (
        measure_rate(2048**3, lambda: square @ square),
        measure_rate(16 * 28**2 * filters.numel(), lambda: functional.conv2d(maps, filters)),
    )
    return max(arithmetic), measure_rate(2 * source.nbytes, lambda: target.copy_(source))


def synchronize(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()


def _sample_values(tensor):
    """Return about 100 evenly spaced values of `tensor`, as fractions of its largest magnitude."""
    values = tensor.detach().flatten()
    return (values[:: max(1, len(values) // 101)].float() / values.abs().max()).tolist()


def _reset_peak_memory(device):
    """Release freed memory to the system, reset the peak counter, and return the bytes still in use."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        return float("nan")
    return _get_peak_memory(device)


def _get_peak_memory(device):
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else get_peak_bytes()
