"""Attention layers. Each maps [B,C,H,W] to the same shape."""

from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesionkit.nn.blocks import create_conv_block, create_linear_block
from lesionkit.nn.checks import check_argument

GAMOrder = Literal["channel-first", "spatial-first", "parallel"]


def _create_bottleneck(channels: int, reduction: int) -> nn.Sequential:
    hidden = max(channels // reduction, 1)
    return nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))


def _pool_channels(x: Tensor) -> Tensor:
    return torch.cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], 1)


class GAM(nn.Module):
    """Global attention mechanism (Liu et al., 2021): a per-pixel channel gate and a 7×7 spatial gate, without pooling.

    Maps `[B,C,H,W]` to the same shape.

    Args:
        channels: Channel count C.
        reduction: Ratio of `channels` to the hidden width.
        order: `"channel-first"`, `"spatial-first"`, or `"parallel"`, in which both gates are computed from the input.
    """

    def __init__(self, channels: int, reduction: int = 4, order: GAMOrder = "channel-first") -> None:
        super().__init__()
        check_argument(
            order in get_args(GAMOrder), f"`order` must be one of {', '.join(get_args(GAMOrder))}, got {order!r}."
        )
        hidden = max(channels // reduction, 1)
        self.order = order
        self.channel = _create_bottleneck(channels, reduction)
        self.spatial = nn.Sequential(
            create_conv_block(channels, hidden, 7), create_conv_block(hidden, channels, 7, relu=False)
        )

    def _compute_channel_gate(self, x: Tensor) -> Tensor:
        return self.channel(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).sigmoid()

    def _compute_spatial_gate(self, x: Tensor) -> Tensor:
        return self.spatial(x).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` multiplied by both gates."""
        if self.order == "spatial-first":
            x = x * self._compute_spatial_gate(x)
            return x * self._compute_channel_gate(x)
        gated = x * self._compute_channel_gate(x)
        return gated * self._compute_spatial_gate(x if self.order == "parallel" else gated)


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation (Hu et al., 2018): a gate for each channel, computed from the channel means.

    Maps `[B,C,H,W]` to the same shape.

    Args:
        channels: Channel count C.
        reduction: Ratio of `channels` to the hidden width.
    """

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.channel = _create_bottleneck(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` multiplied by the channel gate."""
        return x * self.channel(x.mean((2, 3))).sigmoid()[..., None, None]


class CBAM(nn.Module):
    """Convolutional block attention module (Woo et al., 2018): a channel gate, then a spatial gate.

    Both gates are computed from mean and max pooling. Maps `[B,C,H,W]` to the same shape.

    Args:
        channels: Channel count C.
        reduction: Ratio of `channels` to the hidden width.
    """

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.channel = _create_bottleneck(channels, reduction)
        self.spatial = create_conv_block(2, 1, 7, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` multiplied by both gates."""
        x = x * (self.channel(x.mean((2, 3))) + self.channel(x.amax((2, 3)))).sigmoid()[..., None, None]
        return x * self.spatial(_pool_channels(x)).sigmoid()


class BAM(nn.Module):
    """Bottleneck attention module (Park et al., 2018): channel and spatial logits, summed into one residual gate.

    Maps `[B,C,H,W]` to the same shape.

    Args:
        channels: Channel count C.
        reduction: Ratio of `channels` to the hidden width.
    """

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = max(channels // reduction, 1)
        self.channel = nn.Sequential(create_linear_block(channels, hidden), nn.Linear(hidden, channels))
        self.spatial = nn.Sequential(
            create_conv_block(channels, hidden, 1),
            create_conv_block(hidden, hidden, dilation=4),
            create_conv_block(hidden, hidden, dilation=4),
            nn.Conv2d(hidden, 1, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` multiplied by one plus the gate."""
        return x * (1 + (self.channel(x.mean((2, 3)))[..., None, None] + self.spatial(x)).sigmoid())


class TripletAttention(nn.Module):
    """Triplet attention (Misra et al., 2021): the mean of three gates, each pooled over one of C, H and W.

    Maps `[B,C,H,W]` to the same shape.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.ModuleList(create_conv_block(2, 1, 7, relu=False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` multiplied by the mean of the gates."""
        a, b, c = (
            gate(_pool_channels(x.transpose(1, axis))).sigmoid().transpose(1, axis)
            for axis, gate in enumerate(self.gates, start=1)
        )
        return x * (a + b + c) / 3


class ChannelAttention(nn.Module):
    """Channel self-attention with a residual connection, after DANet (Fu et al., 2019).

    Maps `[B,C,H,W]` to the same shape. It is initialized to the identity.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` plus the attention output, scaled by a learned gain."""
        maps = x.flatten(2)  # [B,C,H*W]
        weights = ((maps / maps.shape[2]) @ maps.mT).softmax(-1)
        return x + self.gain.to(x.dtype) * (weights @ maps).reshape_as(x)


class PositionAttention(nn.Module):
    """Spatial self-attention with a residual connection, after DANet (Fu et al., 2019).

    Maps `[B,C,H,W]` to the same shape. It is initialized to the identity.

    Args:
        channels: Channel count C.
        grid: Keys and values are max-pooled to at most `grid` × `grid` positions, so memory is linear in H × W.
    """

    def __init__(self, channels: int, grid: int = 16) -> None:
        super().__init__()
        hidden = max(channels // 8, 1)
        self.grid = grid
        self.query = nn.Conv2d(channels, hidden, 1)
        self.key = nn.Conv2d(channels, hidden, 1, bias=False)
        self.value = nn.Conv2d(channels, channels, 1)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` `[B,C,H,W]` plus the attention output, scaled by a learned gain."""
        pooled = F.max_pool2d(x, [-(-size // self.grid) for size in x.shape[2:]], ceil_mode=True)
        weights = (self.query(x).flatten(2).mT @ self.key(pooled).flatten(2)).softmax(-1)  # [B,H*W,positions]
        return x + self.gain.to(x.dtype) * (self.value(pooled).flatten(2) @ weights.mT).reshape_as(x)
