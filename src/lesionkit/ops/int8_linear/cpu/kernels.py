"""Row-wise int8 quantization, and dequantization of the integer matrix products, which oneDNN computes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lesionkit.ops._runtime.jit import compile_kernel
from lesionkit.ops._runtime.threads import get_thread_count, run_parallel

_MACS_PER_VALUE = 8
# Scales of all-zero rows. A product of two must not be subnormal, and a weight's scale is a factor of its gradient's.
MIN_SCALE, MIN_WEIGHT_SCALE = 1e-18, 1e-8


class Quantized(NamedTuple):
    """A matrix represented as `integers * scales[:, None]`."""

    integers: Tensor  # int8, from -127 to 127
    scales: Tensor


def quantize_rows(matrix: Tensor, column_factors: Tensor | None = None, min_scale: float = MIN_SCALE) -> Quantized:
    """Quantize `matrix * column_factors`. A NaN or an infinity in a row propagates through that row's scale."""
    quantized = Quantized(torch.empty(matrix.shape, dtype=torch.int8), matrix.new_full((len(matrix),), min_scale))
    factors = matrix.new_ones(matrix.shape[1]) if column_factors is None else column_factors
    _run_row_kernel(_quantize_rows, matrix.contiguous(), factors, *quantized)
    return quantized


def forward(x: Quantized, weight: Quantized, bias: Tensor | None) -> Tensor:
    return _multiply_matrices(x.integers, weight.integers.T, x.scales, weight.scales, bias)


def compute_input_gradient(grad: Quantized, weight: Quantized) -> Tensor:
    return _multiply_matrices(grad.integers, weight.integers, grad.scales)


def compute_weight_gradient(grad: Quantized, x: Quantized, weight: Quantized) -> Tensor:
    """Compute the weight's gradient. This product sums over rows, so they are requantized to a common scale.

    Row magnitudes differ by a factor of 100. Each operand loses half of the bits that requantization costs a row.
    """
    row_scales = grad.scales * x.scales
    max_scale = row_scales.max()
    factors = (row_scales / max_scale).sqrt()
    left, right = torch.empty_like(grad.integers), torch.empty_like(x.integers)
    _run_row_kernel(_requantize_rows, grad.integers, factors, left)
    _run_row_kernel(_requantize_rows, x.integers, factors, right)
    return _multiply_matrices(left.T, right, max_scale / weight.scales)


def _multiply_matrices(
    a: Tensor, b: Tensor, row_scales: Tensor, column_scales: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    sums, width = torch._int_mm(a, b), b.shape[1]
    column_scales = row_scales.new_ones(width) if column_scales is None else column_scales
    bias = row_scales.new_zeros(width) if bias is None else bias.contiguous()
    _run_row_kernel(_dequantize_rows, sums, row_scales, column_scales, bias)
    return sums.view(torch.float32)


def _run_row_kernel(row_kernel: Any, matrix: Tensor, *others: Tensor) -> None:
    thread_count = get_thread_count(len(matrix), matrix.numel() * _MACS_PER_VALUE)
    run_parallel(row_kernel, len(matrix), thread_count, *(tensor.detach().numpy() for tensor in (matrix, *others)))


@compile_kernel
def _quantize_rows(thread: int, start: int, stop: int, matrix: Any, factors: Any, integers: Any, scales: Any) -> None:
    for row in range(start, stop):
        values, out = matrix[row], integers[row]
        # Non-negative floats have the same order as their bit patterns, and LLVM vectorizes an integer maximum.
        bits = np.int32(0)
        for column in range(len(values)):
            bits = max(bits, np.float32(abs(values[column] * factors[column])).view(np.int32))
        scales[row] += np.int32(bits).view(np.float32) / np.float32(127)
        inverse = np.float32(1) / scales[row]
        for column in range(len(values)):
            out[column] = np.int32(np.rint(values[column] * factors[column] * inverse))


@compile_kernel
def _requantize_rows(thread: int, start: int, stop: int, integers: Any, factors: Any, result: Any) -> None:
    for row in range(start, stop):
        values, out, factor = integers[row], result[row], factors[row]
        for column in range(len(values)):
            out[column] = np.int32(np.rint(np.float32(values[column]) * factor))


@compile_kernel
def _dequantize_rows(
    thread: int, start: int, stop: int, sums: Any, row_scales: Any, column_scales: Any, bias: Any
) -> None:
    """Scale the int32 `sums`, and overwrite each with the bit pattern of its float32 result."""
    for row in range(start, stop):
        values, scale = sums[row], row_scales[row]
        for column in range(len(values)):
            value = np.float32(values[column]) * scale * column_scales[column] + bias[column]
            values[column] = np.float32(value).view(np.int32)
