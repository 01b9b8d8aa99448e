"""InvCNet: an involution, a convolution and global attention in front of a capsule network."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from lesionkit import nn as layers
from lesionkit.models.spec import PAPER_RECIPE, Batch, ChannelCount, Count, ModelSpec, Recipe, call_model
from lesionkit.nn.blocks import Normalize, create_batch_norm
from lesionkit.nn.checks import check_argument
from lesionkit.nn.fusion import FusedSequential

ATTENTION_FACTORIES: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "se": layers.SqueezeExcite,
    "cbam": layers.CBAM,
    "bam": layers.BAM,
    "triplet": lambda _: layers.TripletAttention(),
    "gam": layers.GAM,
    "gam-parallel": partial(layers.GAM, order="parallel"),
    "gam-spatial-first": partial(layers.GAM, order="spatial-first"),
}
CAPSULE_TYPES = 16
PRIMARY_SIZE = 9  # the kernel size of the primary capsules


@dataclass(frozen=True)
class InvCNetConfig:
    involution_size: Annotated[int, Field(ge=1, le=1024)] = 7
    involution_layers: Annotated[int, Field(ge=0, le=100)] = 1
    involution_place: Literal["before-conv", "after-conv"] = "before-conv"
    conv_size: Annotated[int, Field(ge=1, le=1024)] = 10
    channels: Annotated[ChannelCount, Field(multiple_of=CAPSULE_TYPES)] = 128
    grid: Annotated[int, Field(ge=PRIMARY_SIZE, le=1024)] = 20  # the side length after max pooling
    pool_norm: bool = True  # a batch norm after the pooling
    attention: Literal["none", "se", "cbam", "bam", "triplet", "gam", "gam-parallel", "gam-spatial-first"] = "gam"
    routing_iterations: Count = 3

    def __post_init__(self) -> None:
        check_argument(self.involution_size % 2 == 1, f"`involution_size` must be odd, got {self.involution_size}.")

    @property
    def min_input_size(self) -> int:
        return self.conv_size + 2 * (self.grid - 1)


class InvCNet(nn.Module):
    """RGB [B,3,H,W] in [0, 1] -> the lengths of the class capsules [B,classes]."""

    def __init__(self, config: InvCNetConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        channels = config.channels
        conv = nn.Conv2d(3, channels, config.conv_size, stride=2, bias=not config.pool_norm)
        if config.involution_place == "before-conv":
            stem = OrderedDict(involution=_create_involutions(config, 3, reduction=1), conv=conv)
        else:
            stem = OrderedDict(conv=conv, involution=_create_involutions(config, channels, reduction=4))
        self.normalise = Normalize()
        self.features = FusedSequential(
            OrderedDict(
                **stem,
                pool=layers.GridMaxPool(config.grid),  # before the ReLU, which then processes far fewer values
                norm=create_batch_norm(channels) if config.pool_norm else nn.Identity(),
                relu=nn.ReLU(),
                attention=ATTENTION_FACTORIES[config.attention](channels),
            )
        )
        self.primary = layers.PrimaryCapsules(channels, CAPSULE_TYPES, kernel_size=PRIMARY_SIZE, groups=CAPSULE_TYPES)
        self.classes = layers.ClassCapsules(
            self.primary.count(config.grid), num_classes, iterations=config.routing_iterations
        )

    def forward(self, images: Tensor) -> Tensor:
        return layers.capsule_lengths(self.classes(self.primary(self.features(self.normalise(images)))))


def _create_involutions(config: InvCNetConfig, channels: int, reduction: int) -> nn.Module:
    count, size = config.involution_layers, config.involution_size
    return nn.Sequential(*(layers.Involution2d(channels, size, reduction=reduction) for _ in range(count)))


def _compute_loss(model: InvCNet, batch: Batch) -> Tensor:
    return layers.MarginLoss()(call_model(model, batch.inputs), batch.targets)


SPECS = [
    ModelSpec(
        name="invcnet",
        summary="Involution, global attention and capsules, for dermoscopy",
        config=InvCNetConfig(),
        build=InvCNet,
        loss=_compute_loss,
        recipes={
            "default": Recipe(input_size=160, start_size=112, epochs=20, learning_rate=2e-3),
            "paper": replace(PAPER_RECIPE, epochs=125, learning_rate=0.1, balance=1.0),
        },
        output="activations",
    )
]
