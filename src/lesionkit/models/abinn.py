"""ABINN: a convolutional and an attention sub-network, joined by bilinear pooling; and its baseline, BCNN."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from lesionkit import nn as layers
from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig, read_weights, translate_load_errors
from lesionkit.models.spec import ModelSpec, Recipe
from lesionkit.nn.blocks import Normalize, create_conv_block
from lesionkit.nn.contrast import Treatment
from lesionkit.nn.fusion import FusedSequential
from lesionkit.nn.patches import patch_layers

GROUPS = 4
STAGE_WIDTHS = (32, 64, 128)  # inside the bottlenecks; their outputs are four times as wide
InvolutionFactory = Callable[[int, int, int, int], nn.Module]  # (channels, kernel size, stride, groups)
# The involution layer, and its kernel sizes in the stem and in the stages.
INVOLUTION_BACKBONES: dict[str, tuple[InvolutionFactory, int, int]] = {
    "rednet": (layers.Involution2d, 3, 7),
    "asx": (layers.ASX, 7, 3),
    "ast": (layers.AST, 7, 3),
}


@dataclass(frozen=True)
class ABINNConfig(PretrainedConfig):
    first: Literal["resnet", "rednet"] = "resnet"
    second: Literal["resnet", "rednet", "asx", "ast"] = "ast"
    treatment: Treatment = "equalise"  # of the second sub-network's input

    def __post_init__(self) -> None:
        if self.weights and "resnet" not in (self.first, self.second):
            raise LesionkitError("`weights` is for a ResNet-18, and neither `first` nor `second` is resnet. Remove it.")


@dataclass(frozen=True)
class BCNNConfig(PretrainedConfig):
    min_input_size = 16


class Bottleneck(nn.Module):
    """1×1 convolution, involution, 1×1 convolution, with a residual connection."""

    def __init__(self, in_channels: int, width: int, factory: InvolutionFactory, kernel_size: int, stride: int) -> None:
        super().__init__()
        expansion = create_conv_block(width, 4 * width, 1, relu=False)
        nn.init.constant_(expansion.get_parameter("1.weight"), 0.1)  # the shortcut dominates at initialization
        reduction = create_conv_block(in_channels, width, 1)
        self.body = nn.Sequential(reduction, _create_involution_block(factory, width, kernel_size, stride), expansion)
        self.shortcut = (
            nn.Identity()
            if in_channels == 4 * width
            else create_conv_block(in_channels, 4 * width, 1, stride=stride, relu=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def _create_involution_block(factory: InvolutionFactory, channels: int, kernel_size: int, stride: int) -> nn.Module:
    involution = factory(channels, kernel_size, stride, GROUPS)
    return FusedSequential(involution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _create_involution_backbone(name: str) -> nn.Sequential:
    """Return RedNet's stem and three stages of two bottlenecks: [B,3,H,W] -> [B,512,H/16,W/16]."""
    factory, stem_kernel_size, kernel_size = INVOLUTION_BACKBONES[name]
    stem = [
        create_conv_block(3, 32, stride=2),
        _create_involution_block(factory, 32, stem_kernel_size, 1),
        create_conv_block(32, 64),
    ]
    stages = OrderedDict[str, nn.Module](stem=nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1)))
    for stage, width in enumerate(STAGE_WIDTHS, start=1):  # each stage doubles its input's channels
        stages[f"layer{stage}"] = nn.Sequential(
            Bottleneck(2 * width, width, factory, kernel_size, stride=1 if stage == 1 else 2),
            Bottleneck(4 * width, width, factory, kernel_size, stride=1),
        )
    return nn.Sequential(stages)


def _create_resnet_backbone(config: PretrainedConfig) -> nn.Module:
    """Return ResNet-18 up to its third stage: [B,3,H,W] -> [B,256,H/16,W/16]."""
    from torchvision.models import resnet18

    backbone = nn.Sequential(OrderedDict(list(resnet18().named_children())[:-3]))
    return _load_pretrained(backbone, config, "timm/resnet18.a1_in1k", "ResNet-18")


def _create_vgg_backbone(config: PretrainedConfig) -> nn.Module:
    """Return VGG-16 up to its last ReLU: [B,3,H,W] -> [B,512,H/16,W/16]."""
    from torchvision.models.vgg import cfgs, make_layers

    features = make_layers(cfgs["D"][:-1])
    for layer in features:
        if isinstance(layer, nn.Conv2d):  # without batch norm, activations vanish under the default initialization
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return _load_pretrained(nn.Sequential(OrderedDict(features=features)), config, "timm/vgg16.tv_in1k", "VGG-16")


def _load_pretrained(backbone: nn.Module, config: PretrainedConfig, repository: str, name: str) -> nn.Module:
    """Load the stages of `backbone` from a full network's weights. Those of a deeper variant raise an error."""
    if config.should_load_weights:
        prefixes = tuple(f"{stage}." for stage, _ in backbone.named_children())
        state = read_weights(config, repository)
        with translate_load_errors(config, name):
            backbone.load_state_dict({key: value for key, value in state.items() if key.startswith(prefixes)})
    return backbone


class SubNetwork(nn.Module):
    """A backbone, a 1×1 projection and global average pooling: [B,3,H,W] -> [B,out_channels,1,1]."""

    def __init__(self, name: str, config: PretrainedConfig, out_channels: int) -> None:
        super().__init__()
        self.features = _create_resnet_backbone(config) if name == "resnet" else _create_involution_backbone(name)
        self.project = nn.Conv2d(256 if name == "resnet" else 4 * STAGE_WIDTHS[-1], out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.features(x).mean((2, 3), keepdim=True))  # both are linear, and this order is cheaper


class ABINN(nn.Module):
    """RGB [B,3,H,W] in [0, 1] -> logits [B,classes]."""

    def __init__(self, config: ABINNConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        out_channels = max(num_classes, 2)  # L2 normalization reduces a single product to its sign
        self.normalise = Normalize()
        self.treatment = layers.Contrast(config.treatment)
        self.first = SubNetwork(config.first, config, out_channels)
        self.second = SubNetwork(config.second, config, out_channels)
        # With a bias near zero, the untrained second vector would flip the product's sign from image to image.
        nn.init.constant_(self.second.get_parameter("project.bias"), 1.0)
        self.classifier = layers.BilinearClassifier(out_channels, out_channels, num_classes)
        patch_layers(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.first(self.normalise(images)), self.second(self.normalise(self.treatment(images))))


class BCNN(nn.Module):
    """Two VGG-16 with full bilinear pooling. RGB [B,3,H,W] in [0, 1] -> logits [B,classes]."""

    def __init__(self, config: BCNNConfig, num_classes: int, input_size: int) -> None:
        super().__init__()
        self.normalise = Normalize()
        self.first, self.second = _create_vgg_backbone(config), _create_vgg_backbone(config)
        self.classifier = layers.BilinearClassifier(512, 512, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.normalise(images)
        return self.classifier(self.first(x), self.second(x))


_DEFAULT = Recipe(input_size=144, epochs=15, clip_norm=1.0)
_PAPER = Recipe(epochs=50, learning_rate=5e-4, clip_norm=1.0, balance=0.0, average_views=False)
SPECS: list[ModelSpec] = [
    ModelSpec(
        name="abinn",
        summary="A ResNet and an involution attention network with bilinear pooling, for fundus images",
        config=ABINNConfig(),
        build=ABINN,
        recipes={"default": _DEFAULT, "paper": _PAPER},
    ),
    ModelSpec(
        name="bcnn",
        summary="Two VGG-16 with full bilinear pooling, ABINN's baseline",
        config=BCNNConfig(),
        build=BCNN,
        recipes={"default": replace(_DEFAULT, learning_rate=1e-4), "paper": replace(_PAPER, learning_rate=1e-4)},
    ),
]
