"""Involution in plain PyTorch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_floats
from lesionkit.ops.precision import upcast_to_float32


def involution(x: Tensor, kernel: Tensor, stride: int, dilation: int) -> Tensor:
    """Sum K*K shifted views of `x`, each multiplied by one plane of `kernel`. `x` is never unfolded."""
    _, groups, tap_count, height, width = kernel.shape
    size = math.isqrt(tap_count)
    padding = dilation * (size // 2)
    padded = functional.pad(upcast_to_float32(x), [padding] * 4)
    padded = padded.unflatten(1, (groups, x.shape[1] // groups))  # [B,G,C/G,.,.]

    def multiply_tap(tap: int, plane: Tensor) -> Tensor:
        top, left = tap // size * dilation, tap % size * dilation
        bottom, right = top + (height - 1) * stride + 1, left + (width - 1) * stride + 1
        return padded[..., top:bottom:stride, left:right:stride] * plane

    planes = upcast_to_float32(kernel).split(1, dim=2)  # each [B,G,1,H',W']
    y = multiply_tap(0, planes[0])
    for tap in range(1, tap_count):
        y = y + multiply_tap(tap, planes[tap])
    return y.flatten(1, 2).to(torch.promote_types(x.dtype, kernel.dtype))


def blended_involution(x: Tensor, blend: Tensor, basis: Tensor, stride: int, dilation: int) -> Tensor:
    """Filter `x` with each column of `basis` [K*K,R+1], and combine the results by `blend` [B,1,R,H',W']."""
    channels, size = x.shape[1], math.isqrt(basis.shape[0])
    # A dense convolution with a block-diagonal weight is faster than a grouped one of this width.
    identity = torch.eye(channels, dtype=x.dtype, device=x.device)
    weight = (basis.T[:, None, None].to(x.dtype) * identity[..., None]).reshape(-1, channels, size, size)
    filtered = functional.conv2d(x, weight, None, stride, dilation * (size // 2), dilation)
    *terms, y = filtered.contiguous().split(channels, 1)
    for term, coefficient in zip(terms, blend.flatten(1, 2).contiguous().split(1, 1), strict=True):
        y = torch.addcmul(y, term, coefficient)
    return y.to(torch.promote_types(x.dtype, blend.dtype))


def allocate_output(x: Tensor, kernel: Tensor, *_: object) -> Tensor:
    """Allocate a kernel's output. It is channels-last if `x` is, so that adjacent layers need no layout conversion."""
    layout = torch.channels_last if x.shape[1] > 1 and x.stride(1) == 1 else torch.contiguous_format
    dtype = torch.promote_types(x.dtype, kernel.dtype)
    return torch.empty((*x.shape[:2], *kernel.shape[3:]), dtype=dtype, device=x.device, memory_format=layout)


def check_inputs(x: Tensor, kernel: Tensor, stride: int, dilation: int, basis: Tensor | None = None) -> None:
    """Raise `LesionkitError` for invalid arguments. With `basis`, `kernel` is the blend."""
    check_floats("involution", x=x, kernel=kernel)
    if stride < 1 or dilation < 1:
        raise LesionkitError(f"involution: `stride` and `dilation` must be >= 1, got {stride} and {dilation}.")
    if x.dim() != 4 or kernel.dim() != 5:
        raise LesionkitError(
            f"involution: `x` must be [B,C,H,W] and `kernel` [B,G,K*K,H',W'], got {x.shape} and {kernel.shape}."
        )
    batch_size, channels, height, width = x.shape
    groups, planes = kernel.shape[1:3]
    if basis is not None:
        check_floats("involution", x=x, basis=basis)
        if basis.shape[1:] != (planes + 1,):
            raise LesionkitError(f"involution: `basis` must be [K*K,{planes + 1}], got {list(basis.shape)}.")
    tap_count = int(planes if basis is None else basis.shape[0])
    if tap_count % 2 == 0 or math.isqrt(tap_count) ** 2 != tap_count:
        raise LesionkitError(f"involution: the tap count must be K*K for an odd K (1, 9, 25, ...), got {tap_count}.")
    if groups == 0 or channels % groups:
        raise LesionkitError(f"involution: the {groups} groups of `kernel` must divide the {channels} channels of `x`.")
    expected = (batch_size, groups, planes, (height + stride - 1) // stride, (width + stride - 1) // stride)
    if kernel.shape != expected:
        raise LesionkitError(
            f"involution: for `x` {list(x.shape)} and `stride` {stride}, `kernel` must be {list(expected)}, "
            f"got {list(kernel.shape)}. Its height and width are those of `x` divided by `stride`, rounded up."
        )
