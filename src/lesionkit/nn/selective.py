"""Layers with branches of several receptive fields, which are weighted per channel."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from lesionkit.nn.blocks import create_conv_block, create_linear_block


def sum_tensors(maps: Sequence[Tensor]) -> Tensor:
    """Return the element-wise sum of `maps`."""
    return reduce(torch.add, maps)


class _BranchWeights(nn.Module):
    """Weight each branch's channels by a softmax over the branches, computed from one summary vector."""

    def __init__(self, channels: int, hidden: int, branches: int) -> None:
        super().__init__()
        self.squeeze = create_linear_block(channels, hidden)
        self.score = nn.Linear(hidden, branches * channels)

    def forward(self, summary: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
        scores = self.score(self.squeeze(summary)).unflatten(1, (len(maps), -1))  # [B,branches,C]
        weights = scores.softmax(1).to(maps[0].dtype)[..., None, None]
        return [branch * weight for branch, weight in zip(maps, weights.unbind(1), strict=True)]


class SelectiveKernel(nn.Module):
    """Selective kernel convolution (Li et al., 2019): grouped convolutions of several sizes, mixed per channel.

    Args:
        channels: Input and output channel count C.
        kernel_sizes: Odd kernel size of each branch.
        groups: Group count of the convolutions. It must divide `channels`.
        reduction: Ratio of `channels` to the hidden width of the branch attention.
    """

    def __init__(
        self, channels: int, kernel_sizes: Sequence[int] = (3, 5), groups: int = 8, reduction: int = 2
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            create_conv_block(channels, channels, size, groups=groups) for size in kernel_sizes
        )
        self.weigh = _BranchWeights(channels, max(channels // reduction, 1), len(kernel_sizes))

    def forward(self, x: Tensor) -> Tensor:
        """Return the weighted sum `[B,C,H,W]` of the branches for `x` `[B,C,H,W]`."""
        maps = [branch(x) for branch in self.branches]
        return sum_tensors(self.weigh(sum_tensors([branch.mean((2, 3)) for branch in maps]), maps))


class SC_BM(nn.Module):
    """MCPU-Net's selective convolution in branch mode. Branch n is a grouped 3×3 convolution with dilation n.

    Args:
        channels: Input and output channel count C.
        branches: Number of branches.
    """

    def __init__(self, channels: int, branches: int = 3) -> None:
        super().__init__()
        groups = math.gcd(channels, 8)
        self.branches = nn.ModuleList(
            create_conv_block(channels, channels, dilation=n + 1, groups=groups) for n in range(branches)
        )
        self.merge = nn.Linear((branches + 1) * channels, channels, bias=False)  # a convolution over the whole stack
        self.weigh = _BranchWeights(channels, max(channels // branches, 32), branches)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return a list of one weighted map `[B,C,H,W]` per branch for `x` `[B,C,H,W]`."""
        maps = [branch(x) for branch in self.branches]
        means = [branch.mean((2, 3)) for branch in maps]
        return self.weigh(self.merge(torch.cat([*means, sum_tensors(means)], 1)), maps)


class SC_AM(nn.Module):
    """MCPU-Net's selective convolution in aggregation mode: the sum of the outputs of `SC_BM`.

    Args:
        channels: Input and output channel count C.
        branches: Number of branches.
    """

    def __init__(self, channels: int, branches: int = 3) -> None:
        super().__init__()
        self.split = SC_BM(channels, branches)

    def forward(self, x: Tensor) -> Tensor:
        """Return the weighted sum `[B,C,H,W]` of the branches for `x` `[B,C,H,W]`."""
        return sum_tensors(self.split(x))


class _MultiScaleConv(nn.Module):
    """Five parallel convolutions with different receptive fields, merged by a 1×1 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            create_conv_block(channels, channels, size, dilation=dilation)
            for size, dilation in [(1, 1), (3, 1), (5, 1), (3, 2), (3, 4)]
        )
        self.merge = create_conv_block(5 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([scale(x) for scale in self.scales], 1))


class DSC_BM(nn.Module):
    """MCPU-Net's block in branch mode.

    It applies a convolution, a residual of five parallel convolutions and `SC_BM`, and one convolution per branch.

    Args:
        in_channels: Input channel count.
        out_channels: Channel count of each output.
        branches: Number of branches.
    """

    def __init__(self, in_channels: int, out_channels: int, branches: int = 3) -> None:
        super().__init__()
        self.entry = create_conv_block(in_channels, out_channels)
        self.select = nn.Sequential(_MultiScaleConv(out_channels), SC_BM(out_channels, branches))
        self.exits = nn.ModuleList(create_conv_block(out_channels, out_channels) for _ in range(branches))

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return a list of one map `[B,out_channels,H,W]` per branch for `x` `[B,in_channels,H,W]`."""
        x = self.entry(x)
        return [conv(x + branch) for conv, branch in zip(self.exits, self.select(x), strict=True)]


class DSC_AM(nn.Module):
    """MCPU-Net's block in aggregation mode.

    It applies a convolution, a residual of five parallel convolutions and `SC_AM`, and another convolution.

    Args:
        in_channels: Input channel count.
        out_channels: Output channel count.
        branches: Number of branches.
    """

    def __init__(self, in_channels: int, out_channels: int, branches: int = 3) -> None:
        super().__init__()
        self.entry = create_conv_block(in_channels, out_channels)
        self.select = nn.Sequential(_MultiScaleConv(out_channels), SC_AM(out_channels, branches))
        self.exit = create_conv_block(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map `[B,out_channels,H,W]` for `x` `[B,in_channels,H,W]`."""
        x = self.entry(x)
        return self.exit(x + self.select(x))
