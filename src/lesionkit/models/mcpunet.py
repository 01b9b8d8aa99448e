"""MCPU-Net, a U-Net with one encoder path for each scale; and its baselines, HyNet and U-Net."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesionkit import nn as layers
from lesionkit.models.spec import PAPER_RECIPE, ChannelCount, Count, ModelSpec, Recipe
from lesionkit.nn.blocks import Normalize, create_conv_block
from lesionkit.nn.selective import sum_tensors

BlockFactory = Callable[[int, int], nn.Module]  # (in_channels, out_channels)
SKIP_FACTORIES: dict[str, Callable[[int], nn.Module]] = {
    "plain": nn.Identity,
    "dsc": lambda channels: layers.DSC_AM(channels, channels),
    "channel": lambda _: layers.ChannelAttention(),
    "position": layers.PositionAttention,
    "both": lambda channels: nn.Sequential(layers.ChannelAttention(), layers.PositionAttention(channels)),
}


@dataclass(frozen=True)
class MCPUNetConfig:
    channels: ChannelCount = 32
    paths: Count = 3  # also the number of branches of each DSC_BM
    branches: Count = 3  # of each DSC_AM
    wiring: Literal["scales", "hyperdense"] = "scales"
    decoder: Literal["dsc", "plain"] = "dsc"


@dataclass(frozen=True)
class UNetConfig:
    channels: ChannelCount = 32
    skip: Literal["plain", "dsc", "channel", "position", "both"] = "plain"


def _downsample(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 2, ceil_mode=True)


def _create_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(create_conv_block(in_channels, out_channels), create_conv_block(out_channels, out_channels))


class Decoder(nn.Module):
    """Each stage upsamples, concatenates the skip connection and applies a block. The head returns logits."""

    def __init__(self, bridge_width: int, widths: list[int], block: BlockFactory, num_classes: int) -> None:
        super().__init__()
        in_widths = [*widths[1:], bridge_width]
        self.stages = nn.ModuleList(block(in_widths[stage] + widths[stage], widths[stage]) for stage in (3, 2, 1, 0))
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, x: Tensor, skips: list[Tensor]) -> Tensor:
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            x = stage(torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.head(x)


class MCPUNet(nn.Module):
    """RGB [B,3,H,W] in [0, 1], of any size -> logits [B,classes,H,W]."""

    def __init__(self, config: MCPUNetConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        create_am = partial(layers.DSC_AM, branches=config.branches)
        create_bm = partial(layers.DSC_BM, branches=config.paths)
        self.is_hyperdense = config.wiring == "hyperdense"
        self.normalise = Normalize()
        widths = [factor * config.channels for factor in (1, 1, 2, 4)]
        block = create_am if self.is_hyperdense else create_bm
        self.stages = nn.ModuleList()
        in_channels = 3
        for stage, width in enumerate(widths[:3]):
            self.stages.append(nn.ModuleList(block(in_channels, width) for _ in range(config.paths)))
            in_channels = width * (config.paths if self.is_hyperdense else 1) + (in_channels if stage else 0)
        self.fusion = nn.ModuleList(create_am(in_channels, widths[3]) for _ in range(config.paths))
        bridge_width = widths[3] * (1 + config.paths)
        self.bridge = create_am(widths[3] + config.paths * in_channels, bridge_width)
        decoder_block = create_am if config.decoder == "dsc" else _create_double_conv
        self.decoder = Decoder(bridge_width, widths, decoder_block, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        paths = [self.normalise(images)] * len(self.fusion)
        skips = []
        for stage, blocks in enumerate(self.stages.children()):
            outputs = [block(x) for block, x in zip(blocks.children(), paths, strict=True)]
            if self.is_hyperdense:  # each path receives all outputs, its own first
                merged = [torch.cat(outputs[n:] + outputs[:n], 1) for n in range(len(paths))]
                skips.append(sum_tensors(outputs))
            else:  # path n receives the sum of all paths' branch n
                merged = [sum_tensors(same_scale) for same_scale in zip(*outputs, strict=True)]
                skips.append(sum_tensors(merged))
            if stage:
                merged = [torch.cat(pair, 1) for pair in zip(merged, paths, strict=True)]
            paths = [_downsample(x) for x in merged]
        fused = sum_tensors([block(x) for block, x in zip(self.fusion, paths, strict=True)])
        return self.decoder(self.bridge(_downsample(torch.cat([fused, *paths], 1))), [*skips, fused])


class UNet(nn.Module):
    """A U-Net whose skip connections may pass through a block. RGB [B,3,H,W] in [0, 1] -> logits [B,classes,H,W]."""

    def __init__(self, config: UNetConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        *widths, bridge_width = (config.channels * 2**stage for stage in range(5))
        self.normalise = Normalize()
        self.stages = nn.ModuleList(map(_create_double_conv, [3, *widths], widths))
        self.skips = nn.ModuleList(map(SKIP_FACTORIES[config.skip], widths))
        self.bridge = _create_double_conv(widths[-1], bridge_width)
        self.decoder = Decoder(bridge_width, widths, _create_double_conv, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.normalise(images), []
        for stage, skip in zip(self.stages, self.skips, strict=True):
            x = stage(x)
            skips.append(skip(x))
            x = _downsample(x)
        return self.decoder(self.bridge(x), skips)


_DEFAULT = Recipe(input_size=128, epochs=30, batch_size=8, balance=0.0, patience=10)
_SMALL = replace(_DEFAULT, input_size=96, start_size=64, epochs=10, learning_rate=3e-3)
_PAPER = replace(PAPER_RECIPE, epochs=300, batch_size=5, learning_rate=2e-4, schedule="constant", patience=50)
_MCPUNET: ModelSpec = ModelSpec(
    name="mcpunet",
    summary="A U-Net with three encoder paths and selective convolutions, for lesion masks",
    output="pixel_logits",
    config=MCPUNetConfig(),
    build=MCPUNet,
    recipes={"default": _DEFAULT, "paper": _PAPER},
)
SPECS = [
    _MCPUNET,
    replace(
        _MCPUNET,
        name="mcpunet-small",
        summary="MCPU-Net at a quarter of the width, for a CPU",
        config=MCPUNetConfig(channels=8),
        recipes={"default": _SMALL, "paper": _PAPER},
    ),
    replace(
        _MCPUNET,
        name="hynet",
        summary="MCPU-Net's blocks in HyperDense-Net's wiring, one of its baselines",
        config=MCPUNetConfig(wiring="hyperdense", decoder="plain"),
    ),
    replace(
        _MCPUNET,
        name="unet",
        summary="A plain U-Net, with optional attention on its skip connections",
        config=UNetConfig(),
        build=UNet,
    ),
]
