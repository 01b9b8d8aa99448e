"""Any model of segmentation-models-pytorch, as `smp/ARCHITECTURE/ENCODER`."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig, read_weights, translate_load_errors
from lesionkit.models.spec import ModelSpec, Recipe
from lesionkit.models.timm_models import get_timm_config, read_backbone_weights
from lesionkit.nn.blocks import Normalize
from lesionkit.nn.checks import check_argument
from lesionkit.nn.patches import patch_layers
from lesionkit.utils.text import create_unknown_name_error

TIMM_PREFIX = "tu-"
_TIMM_NAMES = {"inceptionresnetv2": "inception_resnet_v2", "inceptionv4": "inception_v4", "xception": "legacy_xception"}


class SmpSegmenter(nn.Module):
    """RGB [B,3,H,W] in [0, 1], of any size -> logits [B,classes,H,W]."""

    def __init__(self, architecture: str, encoder: str, config: PretrainedConfig, num_classes: int, _: int) -> None:
        super().__init__()
        self.normalise = _create_normalization(encoder)
        self.min_size = 128 if architecture == "pan" else 32  # PAN downsamples its last feature map three more times
        try:
            self.network = patch_layers(_create_network(architecture, encoder, config, num_classes))
            self.stride = math.lcm(32, self.network.encoder.output_stride)
            self._freeze_unused_parameters()
        except LesionkitError:
            raise
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            raise LesionkitError(f"smp/{architecture} rejects {encoder} ({error}). Choose another encoder.") from error

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        bottom, right = (max(self.min_size - size, -size % self.stride) for size in (height, width))
        padded = F.pad(images, (0, right, 0, bottom), mode="replicate") if bottom or right else images
        return self.network(self.normalise(padded))[:, :, :height, :width]

    @torch.enable_grad()
    def _freeze_unused_parameters(self) -> None:
        """Freeze the encoder stages that the decoder skips, because DDP would wait for their gradients."""
        logits = self.eval()(torch.zeros(1, 3, 32, 32))
        if logits.requires_grad:
            logits.sum().backward()
            for parameter in self.parameters():
                parameter.requires_grad_(parameter.grad is not None)
        self.train().zero_grad()


def _create_network(architecture: str, encoder: str, config: PretrainedConfig, num_classes: int) -> Any:
    import segmentation_models_pytorch as smp

    options: dict[str, Any] = {"encoder_weights": None}
    if architecture == "dpt":
        options["dynamic_img_size"] = True
    is_timm_encoder = encoder.startswith(TIMM_PREFIX)
    if is_timm_encoder and config.should_load_weights:
        state = read_backbone_weights(encoder.removeprefix(TIMM_PREFIX), config)
        options |= {"encoder_weights": True, "pretrained_cfg_overlay": {"state_dict": state, "num_classes": -1}}
    network = smp.create_model(architecture, encoder, classes=num_classes, **options)
    if not is_timm_encoder and config.should_load_weights:
        sources = smp.encoders.encoders[encoder]["pretrained_settings"]
        source = sources.get("imagenet") or next(iter(sources.values()))
        with translate_load_errors(config, encoder):
            network.encoder.load_state_dict(read_weights(config, source["repo_id"], source["revision"]))
    return network


def _create_normalization(encoder: str) -> Normalize:
    """Return the input normalization of `encoder`, without smp's download of it.

    The few encoders that do not use ImageNet's statistics are in timm under another name.
    """
    timm_name = "dpn68" if encoder.startswith("dpn") else _TIMM_NAMES.get(encoder)
    if not timm_name and not encoder.startswith(TIMM_PREFIX):
        return Normalize()
    timm_config = get_timm_config(timm_name or encoder.removeprefix(TIMM_PREFIX))
    return Normalize(timm_config.mean, timm_config.std)


def create_smp_spec(name: str) -> ModelSpec:
    architecture, _, encoder = name.lower().partition("/")
    check_argument(bool(encoder), f"Expected smp/ARCHITECTURE/ENCODER, such as smp/unet/resnet18, got smp/{name}.")
    import segmentation_models_pytorch as smp

    architectures, encoders = list(smp.MODEL_ARCHITECTURES_MAPPING), smp.encoders.get_encoder_names()
    if architecture not in architectures:
        remedy = f"Choose from: {', '.join(architectures)}."
        raise create_unknown_name_error("smp architecture", architecture, architectures, remedy)
    if encoder.startswith(TIMM_PREFIX):
        get_timm_config(encoder.removeprefix(TIMM_PREFIX))  # raises for an unknown name
    elif encoder not in encoders:
        raise create_unknown_name_error("smp encoder", encoder, encoders, f"For a timm model, use {TIMM_PREFIX}NAME.")
    return ModelSpec(
        name=f"smp/{architecture}/{encoder}",
        summary=f"{architecture} on {encoder}, from segmentation-models-pytorch",
        output="pixel_logits",
        config=PretrainedConfig(),
        build=partial(SmpSegmenter, architecture, encoder),
        recipes={"default": Recipe(batch_size=16, balance=0.0)},
    )
