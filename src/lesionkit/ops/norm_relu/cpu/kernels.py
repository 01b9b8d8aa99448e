"""CPU kernels of batch normalization with ReLU, for channels-last maps.

A map is read as a flat buffer, in rows whose length is a multiple of both the channel count and the vector width. So
a lane always holds the same channel. Each chunk of rows has its own partial sums, which are reduced in float64.

A network has hundreds of small batch norms, so even the per-channel arithmetic is compiled.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lesionkit.ops._runtime.addresses import load_raw, store_raw
from lesionkit.ops._runtime.jit import compile_inline, compile_kernel
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel
from lesionkit.ops._runtime.vectors import LANES, accumulate, fma, load, maximum, select_first, select_less, splat

_CHUNK_ROWS = 128
_MACS_PER_VALUE = 8
_SAMPLE_COUNT = 16
# Row indices of `table`, which repeats each channel's statistics for every lane that holds the channel.
_MEAN, _SCALE, _BIAS, _PRECISION, _MEAN_GRAD, _SLOPE = range(6)

Buffer = tuple[int, int, int]  # address, bytes per element, element count


def forward(x: Tensor, per_channel: tuple[Tensor, ...], momentum: float, eps: float) -> tuple[Tensor, np.ndarray]:
    """Return the result and the table for `backward`.

    `per_channel` is (weight, bias, running mean, running variance). The last two are updated in place.
    """
    y, channels = torch.empty_like(x), x.shape[1]
    # Rows of at least four vectors give independent accumulators, which hide the latency of an addition.
    table = np.zeros((_SLOPE + 1, math.lcm(channels, 4 * LANES)), np.float32)
    buffer, (sums, thread_count) = _get_buffer(x), _allocate_sums(x, table)
    _estimate_mean(buffer, channels, table)
    run_parallel(_sum_deviations, len(sums), thread_count, buffer, table, sums)
    arrays = (values.detach().numpy() for values in per_channel)
    _update_statistics(sums, buffer[2] // channels, *arrays, momentum, eps, table)
    run_parallel(_write_output, len(sums), thread_count, buffer, _get_buffer(y), table)
    return y, table


def backward(y_grad: Tensor, x: Tensor, table: np.ndarray) -> tuple[Tensor, ...]:
    """Return the gradients of `x`, the weight and the bias."""
    x_grad, grads = torch.empty_like(x), np.empty((2, x.shape[1]), np.float32)
    buffers, (sums, thread_count) = (_get_buffer(x), _get_buffer(y_grad)), _allocate_sums(x, table)
    run_parallel(_sum_gradients, len(sums), thread_count, *buffers, table, sums)
    _reduce_gradients(sums, x.numel() // x.shape[1], table, grads)
    run_parallel(_write_input_gradient, len(sums), thread_count, *buffers, _get_buffer(x_grad), table)
    return x_grad, torch.from_numpy(grads[0]), torch.from_numpy(grads[1])


def _get_buffer(maps: Tensor) -> Buffer:
    return maps.data_ptr(), maps.element_size(), maps.numel()


def _allocate_sums(x: Tensor, table: np.ndarray) -> tuple[np.ndarray, int]:
    """Return two zeroed rows of partial sums for each chunk, and the thread count."""
    chunk_count = -(-x.numel() // (table.shape[1] * _CHUNK_ROWS))
    sums = np.zeros((chunk_count, 2, table.shape[1]), np.float32)
    return sums, get_thread_count(chunk_count, x.numel() * _MACS_PER_VALUE)


@compile_inline
def _get_row_offsets(chunk: int, pitch: int, buffer: Buffer) -> Any:
    return range(chunk * _CHUNK_ROWS * pitch, min((chunk + 1) * _CHUNK_ROWS * pitch, buffer[2]), pitch)


@compile_inline
def _load_buffer(buffer: Buffer, offset: int) -> Any:
    return load_raw(buffer[0] + offset * buffer[1], buffer[1], buffer[2] - offset)


@compile_inline
def _store_buffer(buffer: Buffer, offset: int, value: Any) -> None:
    store_raw(buffer[0] + offset * buffer[1], buffer[1], buffer[2] - offset, value)


@compile_inline
def _reduce_sums(sums: Any, channels: int) -> Any:
    lanes, totals = np.zeros(sums.shape[1:]), np.zeros((2, channels))
    for chunk in range(len(sums)):
        for lane in range(sums.shape[2]):
            lanes[0, lane] += sums[chunk, 0, lane]
            lanes[1, lane] += sums[chunk, 1, lane]
    for lane in range(sums.shape[2]):
        totals[0, lane % channels] += lanes[0, lane]
        totals[1, lane % channels] += lanes[1, lane]
    return totals


@compile_inline
def _normalize_vector(x: Buffer, base: int, lane: int, table: Any, pitch: int) -> Any:
    """Return the deviation from the mean, and the input of the ReLU."""
    deviation = _load_buffer(x, base + lane) - load(table, _MEAN * pitch + lane)
    return deviation, fma(deviation, load(table, _SCALE * pitch + lane), load(table, _BIAS * pitch + lane))


@compile_kernel
def _estimate_mean(x: Buffer, channels: int, table: Any) -> None:
    """Estimate the mean from a few pixels. Summing deviations from it avoids cancellation in the variance."""
    for sample in range(_SAMPLE_COUNT):
        pixel = x[2] // channels * (5 * sample + 2) // (5 * _SAMPLE_COUNT + 1)
        for lane in range(0, channels, LANES):
            accumulate(table, lane, _load_buffer(x, pixel * channels + lane) * (1 / _SAMPLE_COUNT))
    for lane in range(channels, table.shape[1]):
        table[_MEAN, lane] = table[_MEAN, lane - channels]


@compile_kernel
def _sum_deviations(thread: int, start: int, stop: int, x: Buffer, table: Any, sums: Any) -> None:
    pitch = table.shape[1]
    for chunk in range(start, stop):
        for base in _get_row_offsets(chunk, pitch, x):
            for lane in range(0, pitch, LANES):
                deviation = _normalize_vector(x, base, lane, table, pitch)[0]
                deviation = select_first(deviation, x[2] - base - lane, splat(0))
                accumulate(sums, 2 * chunk * pitch + lane, deviation)
                accumulate(sums, (2 * chunk + 1) * pitch + lane, deviation * deviation)


@compile_kernel
def _update_statistics(
    sums: Any, count: int, weight: Any, bias: Any, means: Any, variances: Any, momentum: float, eps: float, table: Any
) -> None:
    totals = _reduce_sums(sums, len(weight))
    for channel in range(len(weight)):
        offset = totals[0, channel] / count
        mean, variance = table[_MEAN, channel] + offset, max(totals[1, channel] / count - offset**2, 0.0)
        means[channel] += momentum * (mean - means[channel])
        variances[channel] += momentum * (variance * count / (count - 1) - variances[channel])
        for lane in range(channel, table.shape[1], len(weight)):
            table[_MEAN, lane], table[_BIAS, lane] = mean, bias[channel]
            table[_PRECISION, lane] = 1 / (variance + eps)
            table[_SCALE, lane] = weight[channel] / math.sqrt(variance + eps)


@compile_kernel
def _write_output(thread: int, start: int, stop: int, x: Buffer, y: Buffer, table: Any) -> None:
    pitch = table.shape[1]
    for chunk in range(start, stop):
        for base in _get_row_offsets(chunk, pitch, x):
            for lane in range(0, pitch, LANES):
                _store_buffer(y, base + lane, maximum(0.0, _normalize_vector(x, base, lane, table, pitch)[1]))


@compile_kernel
def _sum_gradients(thread: int, start: int, stop: int, x: Buffer, y_grad: Buffer, table: Any, sums: Any) -> None:
    pitch = table.shape[1]
    for chunk in range(start, stop):
        for base in _get_row_offsets(chunk, pitch, x):
            for lane in range(0, pitch, LANES):
                deviation, value = _normalize_vector(x, base, lane, table, pitch)
                grad = select_less(0.0, value, _load_buffer(y_grad, base + lane), 0.0)
                accumulate(sums, 2 * chunk * pitch + lane, grad)
                accumulate(sums, (2 * chunk + 1) * pitch + lane, grad * deviation)


@compile_kernel
def _reduce_gradients(sums: Any, count: int, table: Any, grads: Any) -> None:
    channels = grads.shape[1]
    totals = _reduce_sums(sums, channels)
    for channel in range(channels):
        total, moment, precision = totals[0, channel], totals[1, channel], table[_PRECISION, channel]
        grads[0, channel], grads[1, channel] = moment * math.sqrt(precision), total
        for lane in range(channel, table.shape[1], channels):
            table[_MEAN_GRAD, lane], table[_SLOPE, lane] = total / count, moment * precision / count


@compile_kernel
def _write_input_gradient(
    thread: int, start: int, stop: int, x: Buffer, y_grad: Buffer, x_grad: Buffer, table: Any
) -> None:
    pitch = table.shape[1]
    for chunk in range(start, stop):
        for base in _get_row_offsets(chunk, pitch, x):
            for lane in range(0, pitch, LANES):
                deviation, value = _normalize_vector(x, base, lane, table, pitch)
                grad = select_less(0.0, value, _load_buffer(y_grad, base + lane), 0.0)
                grad = grad - load(table, _MEAN_GRAD * pitch + lane) - deviation * load(table, _SLOPE * pitch + lane)
                _store_buffer(x_grad, base + lane, grad * load(table, _SCALE * pitch + lane))
