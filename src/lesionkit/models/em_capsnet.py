"""Matrix capsules with EM routing: a convolution, primary capsules, two convolutional layers, class capsules."""

from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torch import Tensor, nn

from lesionkit import nn as layers
from lesionkit.data.dataset import TargetType
from lesionkit.models.spec import PAPER_RECIPE, Batch, ChannelCount, Count, ModelSpec, Recipe
from lesionkit.nn.blocks import Normalize, create_batch_norm
from lesionkit.ops.precision import upcast_to_float32

POSE_SIZE = 16
# A vote standard deviation just below the variance floor's keeps the assignments soft. A larger one makes them one-hot,
# which trains several times more slowly. Small weights also change quickly at the convolution's learning rate.
VOTE_STD, WEIGHT_SCALE = 0.01, 1 / 15


@dataclass(frozen=True)
class EMCapsNetConfig:
    channels: ChannelCount = 32
    primary_types: ChannelCount = 32
    first_types: ChannelCount = 32
    second_types: ChannelCount = 32
    norm: bool = True  # a batch norm after every layer
    add_coordinates: bool = True
    reconstruction: bool = True
    routing_iterations: Count = 3

    min_input_size = 17


class EMCapsNet(nn.Module):
    """RGB [B,3,S,S] in [0, 1] -> the activations of the class capsules [B,classes]."""

    def __init__(self, config: EMCapsNetConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        iterations = config.routing_iterations
        self.normalise = Normalize()
        self.features = nn.Sequential(
            nn.Conv2d(3, config.channels, 5, stride=2, bias=not config.norm),
            create_batch_norm(config.channels) if config.norm else nn.Identity(),
            nn.ReLU(),
        )
        self.primary = layers.PrimaryMatrixCapsules(config.channels, config.primary_types)
        self.first = layers.ConvCapsules(config.primary_types, config.first_types, 3, 2, iterations)
        self.second = layers.ConvCapsules(config.first_types, config.second_types, 3, 1, iterations)
        self.classes = layers.ClassMatrixCapsules(config.second_types, num_classes, iterations, config.add_coordinates)
        type_counts = config.primary_types, config.first_types, config.second_types, num_classes
        self.norms = nn.ModuleList(layers.CapsuleNorm(n, VOTE_STD / WEIGHT_SCALE) for n in type_counts if config.norm)
        if config.norm:
            self._initialize_soft_routing()
            self.norms[-1].get_submodule("pose").requires_grad_(config.reconstruction)  # only the decoder reads it
        self.decoder = (
            layers.ReconstructionDecoder(num_classes, POSE_SIZE, input_size) if config.reconstruction else None
        )

    @torch.no_grad()
    def _initialize_soft_routing(self) -> None:
        for layer in (self.first, self.second, self.classes):
            layer.weight.mul_(WEIGHT_SCALE)
            layer.beta_u.fill_(3.5)  # cancels ln sigma near the floor, so that no activation starts saturated
        # Class activations must span the whole margin, and most classes are absent.
        self.norms[-1].get_parameter("activation.weight").fill_(2.0)
        self.norms[-1].get_parameter("activation.bias").fill_(-1.0)

    def compute_capsules(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the class capsules' poses [B,classes,4,4] and activations [B,classes]."""
        capsules: tuple[Tensor, ...] = (self.features(self.normalise(images)),)
        for layer, norm in zip_longest((self.primary, self.first, self.second, self.classes), self.norms):
            capsules = layer(*capsules) if norm is None else norm(*layer(*capsules))
        return capsules

    def forward(self, images: Tensor) -> Tensor:
        return upcast_to_float32(self.compute_capsules(images)[1])


def _compute_loss(model: EMCapsNet, batch: Batch) -> Tensor:
    pose, activation = model.compute_capsules(batch.images)
    if batch.task.target_type is TargetType.MULTI_LABEL:  # the spread loss needs one true class
        loss = layers.MarginLoss()(upcast_to_float32(activation), batch.targets)
    else:
        loss = layers.SpreadLoss()(activation, batch.targets, batch.progress)
    return loss if model.decoder is None else loss + model.decoder.loss(pose.flatten(2), batch.targets, batch.images)


_PAPER = replace(PAPER_RECIPE, input_size=32, batch_size=64, learning_rate=3e-3, warmup=0.05)
_EM_CAPSNET = ModelSpec(
    name="em-capsnet",
    summary="Matrix capsules with EM routing, for small images",
    config=EMCapsNetConfig(),
    build=EMCapsNet,
    loss=_compute_loss,
    recipes={"default": Recipe(input_size=32, epochs=10, learning_rate=3e-3, clip_norm=1.0), "paper": _PAPER},
    output="activations",
    has_fixed_size=True,
)
SPECS = [
    _EM_CAPSNET,
    replace(
        _EM_CAPSNET,
        name="em-capsnet-small",
        summary="Matrix capsules with Hinton's smaller widths, for a CPU",
        config=EMCapsNetConfig(channels=64, primary_types=8, first_types=16, second_types=16, reconstruction=False),
    ),
]
