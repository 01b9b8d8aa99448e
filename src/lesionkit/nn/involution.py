"""Layers that generate a kernel for each pixel and share it between channels."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.nn.blocks import create_conv_block
from lesionkit.nn.checks import check_argument
from lesionkit.ops import blended_involution, involution
from lesionkit.ops.precision import upcast_to_float32


class _Involution(nn.Module):
    def __init__(self, channels: int, kernel_size: int, stride: int, groups: int) -> None:
        super().__init__()
        is_square = not isinstance(kernel_size, Sequence) and not isinstance(stride, Sequence)
        check_argument(
            is_square, f"`kernel_size` and `stride` must each be one integer, got {kernel_size} and {stride}."
        )
        check_argument(
            kernel_size > 0 and kernel_size % 2 == 1, f"`kernel_size` must be odd and > 0, got {kernel_size}."
        )
        check_argument(
            groups > 0 and channels % groups == 0, f"`groups` ({groups}) must divide `channels` ({channels})."
        )
        check_argument(stride > 0, f"`stride` must be >= 1, got {stride}.")
        self.channels, self.kernel_size, self.stride, self.groups = channels, kernel_size, stride, groups

    def _pool_input(self, x: Tensor) -> Tensor:
        """Average-pool `x` to the output size, including partial windows if the stride does not divide the size."""
        if x.ndim != 4 or x.shape[1] != self.channels:
            raise LesionkitError(f"{type(self).__name__}: `x` must be [B,{self.channels},H,W], got {list(x.shape)}.")
        return x if self.stride == 1 else F.avg_pool2d(x, self.stride, ceil_mode=True, count_include_pad=False)

    def extra_repr(self) -> str:
        return f"{self.channels}, kernel_size={self.kernel_size}, stride={self.stride}, groups={self.groups}"


class Involution2d(_Involution):
    """Involution (Li et al., 2021): a bottleneck generates a K×K kernel from each pixel.

    Args:
        channels: Input and output channel count C.
        kernel_size: Odd kernel size K.
        stride: Downsampling factor.
        groups: Number G of channel groups, each with its own kernel. It must divide `channels`.
        reduction: Ratio of `channels` to the width of the bottleneck.
        dilation: Distance between the taps of a kernel.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 7,
        stride: int = 1,
        groups: int = 1,
        reduction: int = 4,
        dilation: int = 1,
    ) -> None:
        super().__init__(channels, kernel_size, stride, groups)
        self.dilation = dilation
        hidden = max(channels // reduction, 1)
        self.reduce = create_conv_block(channels, hidden, 1)
        self.span = nn.Conv2d(hidden, groups * kernel_size**2, 1)
        self.uses_basis = groups == 1 and channels * (hidden + 1) < kernel_size**2

    def kernels(self, x: Tensor) -> Tensor:
        """Return the kernels `[B,G,K*K,H',W']` that are generated from `x` `[B,C,H,W]`."""
        return self.span(self.reduce(self._pool_input(x))).unflatten(1, (self.groups, -1))

    def forward(self, x: Tensor) -> Tensor:
        """Filter each pixel with its kernel.

        Args:
            x: Feature map `[B,C,H,W]`.

        Returns:
            Feature map `[B,C,H',W']`, where H' = ceil(H / stride) and W' = ceil(W / stride).
        """
        if not self.uses_basis:
            return involution(x, self.kernels(x), self.stride, self.dilation)
        # Each kernel is an affine combination of the few columns of `span`, so the K² planes are never stored.
        blend = self.reduce(self._pool_input(x))  # [B,hidden,H',W']
        basis = torch.cat([self.span.weight.flatten(1), cast(Tensor, self.span.bias)[:, None]], 1)
        return blended_involution(x, blend, basis, self.stride, self.dilation)

    def count_macs(self, x: Tensor, output: Tensor) -> int:
        """Return the multiply-adds per image of the call that mapped `x` to `output`."""
        per_pixel = self.span.in_channels * (self.channels + self.span.out_channels)
        return output[0, 0].numel() * (per_pixel + self.channels * self.kernel_size**2)


class ASX(_Involution):
    """ABINN's pixel-wise attention: an involution whose kernel is the outer product of a query (K²) and a key (G).

    Both are computed from the pixel's features, which are first scaled down to a root mean square of at most 1.

    Args:
        channels: Input and output channel count C.
        kernel_size: Odd kernel size K.
        stride: Downsampling factor.
        groups: Number G of channel groups, each with its own kernel. It must divide `channels`.
    """

    def __init__(self, channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 4) -> None:
        super().__init__(channels, kernel_size, stride, groups)
        self.query = nn.Conv2d(channels, kernel_size**2, 1)
        self.key = nn.Conv2d(channels, groups, 1)

    def kernels(self, x: Tensor) -> Tensor:
        """Return the kernels `[B,G,K*K,H',W']` that are generated from `x` `[B,C,H,W]`."""
        return self._generate_kernels(self._pool_input(x))

    def _generate_kernels(self, source: Tensor) -> Tensor:
        # Without this bound the layer is cubic in its input, and with frozen batch norms a few layers overflow.
        source = source * upcast_to_float32(source).square().mean(1, keepdim=True).clamp(min=1).rsqrt().to(source.dtype)
        return self.key(source).contiguous().unsqueeze(2) * self.query(source).contiguous().unsqueeze(1)

    def forward(self, x: Tensor) -> Tensor:
        """Filter each pixel with its kernel.

        Args:
            x: Feature map `[B,C,H,W]`.

        Returns:
            Feature map `[B,C,H',W']`, where H' = ceil(H / stride) and W' = ceil(W / stride).
        """
        return involution(x, self.kernels(x), self.stride)

    def count_macs(self, x: Tensor, output: Tensor) -> int:
        """Return the multiply-adds per image of the call that mapped `x` to `output`."""
        return output[0, 0].numel() * (self._count_kernel_macs() + self.channels * self.kernel_size**2)

    def _count_kernel_macs(self) -> int:
        return self.channels * (self.kernel_size**2 + self.groups) + self.groups * self.kernel_size**2


class AST(ASX):
    """ABINN's patch-wise attention: each patch of a 9×9 grid generates one kernel over its neighboring patches.

    Patches overlap if 9 does not divide the size, and overlapping results are averaged.

    Args:
        channels: Input and output channel count C.
        kernel_size: Odd kernel size K, in patches.
        stride: Factor by which the map is average-pooled first.
        groups: Number G of channel groups, each with its own kernel. It must divide `channels`.
    """

    GRID = 9

    def kernels(self, x: Tensor) -> Tensor:
        """Return the kernels `[B,G,K*K,9,9]` that are generated from `x` `[B,C,H,W]`."""
        return self._generate_kernels(self._extract_patches(self._pool_input(x)).mean(2))

    def forward(self, x: Tensor) -> Tensor:
        """Filter each patch with its kernel.

        Args:
            x: Feature map `[B,C,H,W]`.

        Returns:
            Feature map `[B,C,H',W']`, where H' = ceil(H / stride) and W' = ceil(W / stride).
        """
        x = self._pool_input(x)
        patches = self._extract_patches(x)
        mixed = involution(patches.flatten(1, 2), self._generate_kernels(patches.mean(2)))
        height, width = x.shape[2:]
        mixed = mixed.unflatten(1, (self.channels, self._get_patch_size(height), -1))  # [B,C,h,w,9,9]
        pixels = mixed.permute(0, 4, 2, 5, 3, 1).contiguous().flatten(3, 4).flatten(1, 2)  # [B,9*h,9*w,C]
        if height % self.GRID or width % self.GRID:
            pixels = _resample_axes(pixels, *((matrix / matrix.sum(0)).T for matrix in self._create_selectors(x)))
        return pixels.permute(0, 3, 1, 2)

    def _extract_patches(self, x: Tensor) -> Tensor:
        """Convert [B,C,H,W] to patches [B,C,h*w,9,9]."""
        pixels = x.permute(0, 2, 3, 1)
        if x.shape[2] % self.GRID or x.shape[3] % self.GRID:
            pixels = _resample_axes(pixels, *self._create_selectors(x))
        pixels = pixels.unflatten(2, (self.GRID, -1)).unflatten(1, (self.GRID, -1))  # [B,9,h,9,w,C]
        return pixels.permute(0, 5, 2, 4, 1, 3).contiguous().flatten(2, 3)

    def _get_patch_size(self, size: int) -> int:
        return -(-size // self.GRID)

    def _create_selectors(self, x: Tensor) -> list[Tensor]:
        """Return for rows and for columns a 0/1 matrix [9 * patch size, size] that selects each patch's indices."""
        selectors = []
        for size in x.shape[2:]:
            patch = self._get_patch_size(size)
            starts = torch.arange(self.GRID, device=x.device) * (size - patch) // (self.GRID - 1)
            indices = starts[:, None] + torch.arange(patch, device=x.device)
            selectors.append((indices.reshape(-1, 1) == torch.arange(size, device=x.device)).to(x.dtype))
        return selectors

    def count_macs(self, x: Tensor, output: Tensor) -> int:
        """Return the multiply-adds per image of the call that mapped `x` to `output`."""
        patch = self._get_patch_size(output.shape[2]) * self._get_patch_size(output.shape[3])
        return self.GRID**2 * (self._count_kernel_macs() + patch * self.channels * self.kernel_size**2)


def _resample_axes(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Multiply `pixels` [B,H,W,C] by `rows` [H',H] and `columns` [W',W], giving [B,H',W',C]."""
    return columns @ (rows @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])
