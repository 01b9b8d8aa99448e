"""Convolution as a product of discrete Fourier transforms.

The maps are small, so a transform along one axis is a matrix product. Each frequency then needs one product over the
channels, where direct convolution needs one for each tap. A stride s splits map and filter into s x s phases.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Gauss's complex multiplication needs three real products, of these combinations of real and imaginary parts.
_MAP_FACTORS = np.array([[1, 1], [1, 0], [0, 1]])
_FILTER_FACTORS = np.array([[1, 0], [-1, 1], [1, 1]])
_PRODUCT_PARTS = np.array([[1, 0, -1], [1, 1, 0]])
_VALUE_COST = 40  # moving one spectrum value through memory takes as long as this many multiply-adds


class _Transform(NamedTuple):
    vertical: Tensor
    horizontal: Tensor


def can_use_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> bool:
    """Return whether the inputs are float32, and the estimated cost of `fourier_conv` is below that of `conv2d`."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or x.ndim != 4 or dilation != 1:
        return False
    (batch_size, channels, height, width), (outputs, inputs, size, _) = x.shape, weight.shape
    if not x.dtype == weight.dtype == torch.float32 or channels != inputs * groups or min(height, width) < size:
        return False
    pixel_count = ((height + 2 * padding - size) // stride + 1) * ((width + 2 * padding - size) // stride + 1)
    rows, columns = (_get_period(length, stride, padding) for length in (height, width))
    transform_cost = batch_size * (channels + outputs) * 2 * (_VALUE_COST + columns)
    cost = inputs * outputs * (batch_size + _VALUE_COST) + transform_cost
    return 3 * stride**2 * (rows // 2 + 1) * columns * cost < batch_size * pixel_count * weight.numel()


def fourier_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Tensor:
    """Compute `conv2d` for `dilation` 1. The result is channels-last."""
    maps = x.unflatten(1, (groups, -1)).permute(3, 4, 1, 0, 2).contiguous()  # [H,W,G,B,C]
    filters = weight.unflatten(0, (groups, -1)).permute(3, 4, 0, 2, 1).contiguous()  # [K,K,G,C,O]
    map_transform, filter_transform, inverse = _create_transforms(*x.shape[2:], len(filters), stride, padding)
    spectra = _compute_spectrum(maps, map_transform), _compute_spectrum(filters, filter_transform)
    products = torch.bmm(*spectra)  # [frequencies*G,B,O]
    partial = torch.bmm(inverse.horizontal, products.view(len(inverse.horizontal), inverse.horizontal.shape[2], -1))
    y = inverse.vertical @ partial.view(inverse.vertical.shape[1], -1)
    y = y.view(len(y), -1, groups, *products.shape[1:])  # [H',W',G,B,O]
    y = y.permute(3, 0, 1, 2, 4).contiguous().flatten(3).permute(0, 3, 1, 2)
    return y if bias is None else y + bias[:, None, None]


def _compute_spectrum(maps: Tensor, transform: _Transform) -> Tensor:
    """Transform `maps` [H,W,G,M,N] to [frequencies*G,M,N]."""
    partial = (transform.vertical @ maps.flatten(1)).view(len(transform.horizontal), 2 * maps.shape[1], -1)
    return torch.bmm(transform.horizontal, partial).view(-1, *maps.shape[3:])


def _get_period(length: int, stride: int, padding: int) -> int:
    """Return the transform length. The convolution is circular, so one margin of zeros pads both ends."""
    return -(-(length + padding) // stride)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _create_transforms(height: int, width: int, size: int, stride: int, padding: int) -> list[_Transform]:
    """Return the map, filter and inverse transforms. Real input needs only half of the vertical frequencies."""
    periods = _get_period(height, stride, padding), _get_period(width, stride, padding)
    frequencies = np.arange(periods[0] // 2 + 1), np.arange(periods[1])

    def create_basis(axis: int, indices: np.ndarray, sign: int, by_phase: bool) -> np.ndarray:
        """Return a complex matrix [phase*frequency,index]. With `by_phase`, an index is zero in the other phases."""
        steps, phases = np.divmod(indices, stride)
        mask = (phases == np.arange(stride)[:, None, None]) | (not by_phase)
        cycles = np.outer(frequencies[axis], steps) / periods[axis]
        return (mask * np.exp(sign * 2j * np.pi * cycles)).reshape(-1, len(indices))

    def create_pair(indices: list[np.ndarray], sign: int, factors: np.ndarray, by_phase: bool = True) -> list[Any]:
        vertical, horizontal = (create_basis(axis, indices[axis], sign, by_phase) for axis in (0, 1))
        rotation = np.array([[horizontal.real, -horizontal.imag], [horizontal.imag, horizontal.real]])
        return [
            np.stack([vertical.real, vertical.imag], 1).reshape(2 * len(vertical), -1),
            np.einsum("ko,oifp->fkip", factors, rotation).reshape(3 * len(horizontal), -1),
        ]

    outputs = [np.arange(0, length + 2 * padding - size + 1, stride) for length in (height, width)]
    vertical, horizontal = create_pair(outputs, -1, _PRODUCT_PARTS.T, by_phase=False)
    # Most frequencies also represent their conjugate.
    scales = np.where(2 * frequencies[0] % periods[0], 2, 1) / np.prod(periods)
    pairs = [
        create_pair([np.arange(height), np.arange(width)], -1, _MAP_FACTORS),
        create_pair([np.arange(size) - padding] * 2, 1, _FILTER_FACTORS),
        [vertical.T * np.tile(scales.repeat(2), stride), horizontal.T],
    ]
    tensors = [[torch.tensor(matrix, dtype=torch.float32, device="cpu") for matrix in pair] for pair in pairs]
    return [_Transform(first, second.expand(stride * len(scales), -1, -1)) for first, second in tensors]
