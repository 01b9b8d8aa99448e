"""Sabour's CapsNet for small images, and SK-CapsNet, which adds a selective kernel unit to it."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from lesionkit import nn as layers
from lesionkit.models.spec import PAPER_RECIPE, Batch, ChannelCount, Count, ModelSpec, Recipe
from lesionkit.nn.blocks import Normalize

CONV_SIZE = 9
CLASS_CAPSULE_SIZE = 16


@dataclass(frozen=True)
class CapsNetConfig:
    channels: Annotated[ChannelCount, Field(multiple_of=8)] = 256
    capsule_types: ChannelCount = 32
    selective_kernel: bool = False
    reconstruction: bool = False
    routing_iterations: Count = 3

    min_input_size = 2 * CONV_SIZE - 1


class CapsNet(nn.Module):
    """RGB [B,3,S,S] in [0, 1] -> the lengths of the class capsules [B,classes]."""

    def __init__(self, config: CapsNetConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.features = nn.Sequential(nn.Conv2d(3, config.channels, CONV_SIZE), nn.ReLU(inplace=True))
        if config.selective_kernel:
            self.features.append(layers.SelectiveKernel(config.channels))
        self.primary = layers.PrimaryCapsules(config.channels, config.capsule_types, kernel_size=CONV_SIZE)
        child_count = self.primary.count(input_size - CONV_SIZE + 1)
        self.classes = layers.ClassCapsules(
            child_count, num_classes, out_size=CLASS_CAPSULE_SIZE, iterations=config.routing_iterations
        )
        self.decoder = (
            layers.ReconstructionDecoder(num_classes, CLASS_CAPSULE_SIZE, input_size) if config.reconstruction else None
        )

    def compute_capsules(self, images: Tensor) -> Tensor:
        """Return the class capsules [B,classes,16]."""
        return self.classes(self.primary(self.features(self.normalise(images))))

    def forward(self, images: Tensor) -> Tensor:
        return layers.capsule_lengths(self.compute_capsules(images))


def _compute_loss(model: CapsNet, batch: Batch) -> Tensor:
    capsules = model.compute_capsules(batch.images)
    loss = layers.MarginLoss()(layers.capsule_lengths(capsules), batch.targets)
    return loss if model.decoder is None else loss + model.decoder.loss(capsules, batch.targets, batch.images)


_CAPSNET = ModelSpec(
    name="capsnet",
    summary="Sabour's capsule network with dynamic routing, for small images",
    config=CapsNetConfig(),
    build=CapsNet,
    loss=_compute_loss,
    recipes={
        "default": Recipe(input_size=32, epochs=10, batch_size=64),
        "paper": replace(PAPER_RECIPE, input_size=32, batch_size=30, schedule="constant"),
    },
    output="activations",
    has_fixed_size=True,
)
SPECS = [
    _CAPSNET,
    replace(
        _CAPSNET,
        name="sk-capsnet",
        summary="CapsNet with a selective kernel unit, for small images",
        config=CapsNetConfig(selective_kernel=True),
    ),
]
