"""Batched random rotation, scaling, translation, flips and color jitter, on the training device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.config.options import Modality

RANDOM_VALUE_COUNT = 11  # per image: 5 for the geometry, 6 for the color


@dataclass(frozen=True)
class Augmentation:
    """The maximum magnitude of each transformation."""

    degrees: float = 0
    mirror: bool = False
    zoom: float = 0  # log of the scale factor
    shift: float = 0  # fraction of the image size
    color_jitter: float = 0  # log of the brightness, contrast and saturation factors
    channel_jitter: float = 0  # log of each channel's gain
    padding: str = "border"


AUGMENTATION_BY_MODALITY: dict[Modality, Augmentation] = {
    "skin": Augmentation(
        180, mirror=True, zoom=0.2, shift=0.06, color_jitter=0.15, channel_jitter=0.04, padding="reflection"
    ),
    "fundus": Augmentation(
        20, mirror=True, zoom=0.08, shift=0.03, color_jitter=0.15, channel_jitter=0.04, padding="zeros"
    ),
    "upright": Augmentation(mirror=True, shift=0.07),
    "digits": Augmentation(shift=0.07),
}


def augment_batch(
    pixels: Tensor, masks: Tensor | None, random_values: Tensor, limits: Augmentation, size: int
) -> tuple[Tensor, Tensor | None]:
    """Apply one random transformation to each image and its mask, and resize both to `size`.

    Args:
        pixels: uint8 [B,S,S,3].
        masks: Class indices [B,S,S], or None.
        random_values: [B,RANDOM_VALUE_COUNT], uniform in [-1, 1].
        limits: The maximum magnitudes, which `random_values` scale.
        size: The side length of the output, in pixels.

    Returns:
        Float images [B,3,size,size] in [0, 1], and int64 masks [B,size,size] or None.
    """
    grid = _create_sampling_grid(random_values[:, :5], limits, pixels.shape[1], size)
    images = functional.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, "bilinear", limits.padding, False)
    if masks is not None:
        masks = functional.grid_sample(masks[:, None].float(), grid, "nearest", limits.padding, False)[:, 0].long()
    return _jitter_colors(images, random_values[:, 5:], limits), masks


def _create_sampling_grid(random_values: Tensor, limits: Augmentation, source_size: int, size: int) -> Tensor:
    rotation, flip, zoom = random_values[:, :3].T[..., None, None]
    angle, scale = rotation * math.radians(limits.degrees), (zoom * limits.zoom).exp()
    x_axis = torch.stack([angle.cos(), angle.sin()], dim=-1) * scale[..., None]
    y_axis = torch.stack([-angle.sin(), angle.cos()], dim=-1) * scale[..., None]
    if limits.mirror:
        x_axis = torch.where(flip[..., None] < 0, -x_axis, x_axis)
    # Rounded to whole pixels, because a subpixel translation blurs a small image.
    center = (random_values[:, None, None, 3:] * limits.shift * source_size).round() * (2 / source_size)
    coordinates = (torch.arange(size, device=random_values.device) * 2 + 1) / size - 1
    column_offsets = (coordinates[:, None] * x_axis).flatten(2)  # [B,1,size*2]
    row_offsets = (coordinates[:, None, None] * y_axis + center).repeat(1, 1, size, 1).flatten(2)
    return (column_offsets + row_offsets).unflatten(2, (size, 2))


def _jitter_colors(images: Tensor, random_values: Tensor, limits: Augmentation) -> Tensor:
    """Apply all color changes as one affine map per image, which also scales [0, 255] to [0, 1]."""
    brightness, contrast, saturation = (random_values[:, :3] * limits.color_jitter).exp().T[..., None, None]
    gain = (random_values[:, 3:, None] * limits.channel_jitter).exp() * brightness / 255
    matrix = gain * (saturation * torch.eye(3, device=images.device) + (1 - saturation) / 3)
    flattened = images.flatten(2)
    offset = (1 - contrast) * (matrix @ flattened.mean(dim=2, keepdim=True))
    jittered = torch.baddbmm(offset.mT, flattened.mT, (matrix * contrast).mT).clamp_(0, 1)
    return jittered.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)  # channels-last memory format
