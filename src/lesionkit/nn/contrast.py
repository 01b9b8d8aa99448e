"""Contrast adjustment as a layer, so that it is saved and exported with the model."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from lesionkit.nn.checks import check_argument

Treatment = Literal["none", "contrast", "gamma", "equalise"]


class Contrast(nn.Module):
    """A fixed contrast adjustment.

    Args:
        treatment: `"none"` is the identity, `"contrast"` doubles and clips the values, `"gamma"` raises them to the
            power 1.5, and `"equalise"` equalizes each channel's histogram.
    """

    def __init__(self, treatment: Treatment) -> None:
        super().__init__()
        choices = get_args(Treatment)
        check_argument(treatment in choices, f"`treatment` must be one of {', '.join(choices)}, got {treatment!r}.")
        self.treatment = treatment

    def forward(self, images: Tensor) -> Tensor:
        """Adjust the contrast.

        Args:
            images: Images `[B,C,H,W]` in [0, 1].

        Returns:
            Images `[B,C,H,W]` in [0, 1].
        """
        if self.treatment == "none":
            return images
        images = images.clamp(0, 1)
        if self.treatment == "contrast":
            return (2 * images).clamp(max=1)
        return images**1.5 if self.treatment == "gamma" else _equalize_histogram(images)


def _equalize_histogram(images: Tensor) -> Tensor:
    """Map each of 256 levels to the fraction of pixels at or below it, excluding the darkest level's pixels."""
    values = images.flatten(2).float()  # [B,C,H*W]
    levels = (values * 255).round().nan_to_num().long()
    counts = values.new_zeros((*values.shape[:2], 256)).scatter_add(2, levels, torch.ones_like(values))
    darkest_count = counts.gather(2, levels.amin(2, keepdim=True))
    remaining_count = values.shape[2] - darkest_count
    cdf = (counts.cumsum(2) - darkest_count) / remaining_count.clamp(min=1)
    return torch.where(remaining_count > 0, cdf.gather(2, levels), values).reshape_as(images).to(images.dtype)
