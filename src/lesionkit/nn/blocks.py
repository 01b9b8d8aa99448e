"""Building blocks that several layers and models share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lesionkit.nn.fusion import FusedSequential
from lesionkit.nn.patches import patch_layers
from lesionkit.ops.wide_conv import wide_conv

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Normalize(nn.Module):
    """Standardize RGB images `[B,3,H,W]` in [0, 1] with fixed statistics.

    Args:
        mean: Mean of each channel.
        std: Standard deviation of each channel.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class WideConv2d(nn.Conv2d):
    """A convolution for square filters of size 5 or more on small maps. It requires dilation 1 and zero padding."""

    def forward(self, x: Tensor) -> Tensor:
        return wide_conv(x, self.weight, self.bias, self.stride[0], int(self.padding[0]), self.groups)


def create_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Return a `BatchNorm2d` that also accepts a single value per channel in training."""
    return patch_layers(nn.BatchNorm2d(channels))


def create_conv_block(
    in_channels: int,
    out_channels: int,
    size: int = 3,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    relu: bool = True,
) -> nn.Sequential:
    """Return a padded convolution, followed by batch normalization and ReLU.

    Args:
        in_channels: Input channel count.
        out_channels: Output channel count.
        size: Odd kernel size.
        stride: Stride of the convolution.
        dilation: Dilation of the convolution.
        groups: Group count of the convolution.
        relu: Whether to include the ReLU.

    Returns:
        A module that maps `[B,in_channels,H,W]` to `[B,out_channels,ceil(H/stride),ceil(W/stride)]`.
    """
    conv_type = WideConv2d if size >= 5 and dilation == 1 else nn.Conv2d
    conv = conv_type(in_channels, out_channels, size, stride, dilation * (size // 2), dilation, groups, bias=False)
    return FusedSequential(
        patch_layers(conv), create_batch_norm(out_channels), *([nn.ReLU(inplace=True)] if relu else [])
    )


def create_linear_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a linear layer, followed by batch normalization and ReLU, for vectors [B,in_channels]."""
    norm = patch_layers(nn.BatchNorm1d(out_channels))
    return nn.Sequential(nn.Linear(in_channels, out_channels, bias=False), norm, nn.ReLU())
