"""DINOv2-small, truncated to any depth, with a classification or segmentation head. These are the default models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig
from lesionkit.models.spec import Batch, ModelSpec, Recipe, compute_task_loss
from lesionkit.models.timm_models import read_backbone_weights
from lesionkit.nn.blocks import Normalize, create_conv_block
from lesionkit.nn.patches import patch_layers

_TIMM_NAME = "vit_small_patch14_dinov2"
_PATCH_SIZE, _WIDTH, _MAX_DEPTH = 14, 384, 12
_POSITION_GRID = 16  # the position embedding's side length at any `input_size`, so that fine-tuning may change the size
_CENTER_BIAS = 0.7  # how strongly patch dropout prefers the border
_SKIN_COLOR = (0.72, 0.54, 0.54)
_UPSCALE, _HEAD_CHANNELS = 4, 16  # the segmentation head's resolution relative to the patch grid, and its width


@dataclass(frozen=True)
class BackboneConfig(PretrainedConfig):
    depth: Annotated[int, Field(ge=2, le=_MAX_DEPTH)] = _MAX_DEPTH  # the number of transformer blocks
    frozen: Annotated[int, Field(ge=0)] = 4  # the number of leading blocks that are not trained
    trunk_rate: Annotated[float, Field(gt=0, le=1000)] = 0.2  # the last block's learning rate over the head's
    layer_decay: Annotated[float, Field(gt=0, le=10)] = 0.8  # each block's learning rate over the next block's

    def __post_init__(self) -> None:
        if self.frozen > self.depth:
            remedy = f"Add --set frozen={self.depth // 3}, for example."
            raise LesionkitError(f"`frozen` must be <= `depth`, which is {self.depth}, got {self.frozen}. {remedy}")


@dataclass(frozen=True)
class DinoConfig(BackboneConfig):
    drop: Annotated[float, Field(ge=0, lt=1)] = 0.5  # the patch dropout rate; the late phase uses 40% of it
    constancy: bool = False  # scale each channel to the mean skin color, to remove the illuminant's and camera's tint


class _DinoModel(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        import timm

        super().__init__()
        self.config, self.normalise, size = config, Normalize(), _POSITION_GRID * _PATCH_SIZE
        self.compiled_block: Callable[[nn.Module, Tensor], Tensor] | None = None
        self.trunk: Any = timm.create_model(_TIMM_NAME, img_size=size, depth=config.depth, final_norm=False)
        if config.should_load_weights:
            self.trunk.load_state_dict(read_backbone_weights(_TIMM_NAME, config, img_size=size), strict=False)
        for name, parameter in self.trunk.named_parameters():
            parameter.requires_grad_(name.startswith("blocks.") and int(name.split(".")[1]) >= config.frozen)

    def get_learning_rate_factor(self, name: str) -> float:
        if not name.startswith("trunk.blocks."):
            return 1.0
        return self.config.trunk_rate * self.config.layer_decay ** (self.config.depth - 1 - int(name.split(".")[2]))

    def compile_training(self) -> None:
        """Run the blocks through `torch.compile` in training mode. All blocks share the compiled code."""
        self.compiled_block = torch.compile(_run_block, dynamic=False)

    def compute_tokens(self, x: Tensor, intermediate_depth: int, drop: float = 0.0) -> Tensor:
        """Return the tokens after `intermediate_depth` blocks and after all blocks, [B,1+patches,2*width]."""
        backbone, (rows, columns) = self.trunk, _get_patch_grid(x)
        embedding = backbone.pos_embed[:, 1:].mT.unflatten(2, (_POSITION_GRID, _POSITION_GRID))
        patches = backbone.patch_embed.proj(_resize_map(x, rows * _PATCH_SIZE, columns * _PATCH_SIZE))
        patches = (patches + functional.interpolate(embedding, (rows, columns), mode="bicubic")).flatten(2).mT
        if drop:
            patches = patches.take_along_dim(_sample_patches(len(x), rows, columns, drop, x.device)[..., None], 1)
        class_token = (backbone.cls_token + backbone.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        tokens, outputs = torch.cat([class_token, patches], 1), []
        run_block = self.compiled_block if self.training and self.compiled_block else _run_block
        for depth, block in enumerate(backbone.blocks, 1):
            tokens = run_block(block, tokens)
            if depth in (intermediate_depth, len(backbone.blocks)):
                outputs.append(functional.layer_norm(tokens, (_WIDTH,)))
        return torch.cat(outputs, 2)


class DinoClassifier(_DinoModel):
    """RGB [B,3,H,W] in [0, 1] -> logits [B,classes], from the class token and the mean patch of two blocks."""

    config: DinoConfig
    skin_color: Tensor

    def __init__(self, config: DinoConfig, num_classes: int, input_size: int) -> None:
        super().__init__(config)
        # Removing the features' large mean lets the head converge in a few steps, before the backbone drifts.
        self.standardise = patch_layers(nn.BatchNorm1d(4 * _WIDTH, affine=False))
        self.head = _create_head(4 * _WIDTH, num_classes)
        self.register_buffer("skin_color", torch.tensor(_SKIN_COLOR)[:, None, None], persistent=False)

    def forward(self, images: Tensor, drop: float = 0.0) -> Tensor:
        if self.config.constancy:
            images = images * (self.skin_color / images.mean((2, 3), True).clamp_min(0.02))
        tokens = self.compute_tokens(self.normalise(images), self.config.depth * 3 // 4, drop)
        return self.head(self.standardise(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)))


class DinoSegmenter(_DinoModel):
    """RGB [B,3,H,W] in [0, 1] -> logits [B,classes,H,W]. Pixel features refine coarse logits from the patches."""

    def __init__(self, config: BackboneConfig, num_classes: int, input_size: int) -> None:
        super().__init__(config)
        self.sketch = _create_head(2 * _WIDTH, num_classes * _UPSCALE**2)
        self.context = nn.Linear(2 * _WIDTH, _HEAD_CHANNELS * _UPSCALE**2)
        self.edges = create_conv_block(3, _HEAD_CHANNELS, stride=2)
        self.refine = create_conv_block(2 * _HEAD_CHANNELS, _HEAD_CHANNELS)
        self.correction = nn.Conv2d(_HEAD_CHANNELS, num_classes, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        x, (rows, columns) = self.normalise(images), _get_patch_grid(images)
        patches = self.compute_tokens(x, self.config.depth // 2)[:, 1:].unflatten(1, (rows, columns))
        coarse_logits = functional.pixel_shuffle(self.sketch(patches).permute(0, 3, 1, 2), _UPSCALE)
        context = functional.pixel_shuffle(self.context(patches).permute(0, 3, 1, 2), _UPSCALE)
        edges = self.edges(_resize_map(x, 2 * _UPSCALE * rows, 2 * _UPSCALE * columns))
        logits = coarse_logits + self.correction(self.refine(torch.cat([context, edges], 1)))
        return _resize_map(logits, *images.shape[2:])


def _run_block(block: nn.Module, tokens: Tensor) -> Tensor:
    return block(tokens)


def _get_patch_grid(images: Tensor) -> list[int]:
    return [max(1, round(length / _PATCH_SIZE)) for length in images.shape[2:]]


def _resize_map(x: Tensor, *size: int) -> Tensor:
    return x if x.shape[2:] == size else functional.interpolate(x, size, mode="bilinear")


def _sample_patches(batch_size: int, rows: int, columns: int, drop: float, device: torch.device) -> Tensor:
    """Return the indices [B,kept] of random patches. The border, mostly plain skin or black, is dropped first."""
    y, x = (torch.linspace(-1, 1, length, device=device) for length in (rows, columns))
    sort_keys = torch.rand(batch_size, rows * columns, device=device) + _CENTER_BIAS * y[:, None].hypot(x).flatten()
    return sort_keys.argsort(1)[:, : max(1, round((1 - drop) * rows * columns))]


def _create_head(in_features: int, out_features: int) -> nn.Linear:
    """Return a linear layer with weights near zero, so that the pretrained backbone's first gradients are small."""
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=1e-4)
    nn.init.zeros_(layer.bias)
    return layer


def _compute_patch_dropout_loss(model: DinoClassifier, batch: Batch) -> Tensor:
    return compute_task_loss(model, batch, drop=model.config.drop * (0.4 if batch.is_late else 1))


SPECS: list[ModelSpec] = [
    ModelSpec(
        name="dino",
        summary="Pretrained DINOv2-small with a classification head; the default",
        config=DinoConfig(),
        build=DinoClassifier,
        loss=_compute_patch_dropout_loss,
        recipes={"default": Recipe(input_size=168, epochs=5, learning_rate=5e-4, clip_norm=1.0, balance=0.6)},
        is_mostly_linear=True,
    ),
    ModelSpec(
        name="dino-masks",
        summary="Pretrained DINOv2-small with a segmentation head; the default for masks",
        output="pixel_logits",
        config=BackboneConfig(depth=8, frozen=2, trunk_rate=0.033),
        build=DinoSegmenter,
        recipes={
            "default": Recipe(
                input_size=140, start_size=112, epochs=15, batch_size=8, learning_rate=3e-3, clip_norm=1.0, balance=0.0
            )
        },
        is_mostly_linear=True,
    ),
]
