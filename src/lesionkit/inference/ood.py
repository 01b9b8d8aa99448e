"""Out-of-distribution (OOD) detection.

The detector uses color, layout and texture statistics, not the model's features. It is therefore the same for every
model and task, and independent of how well the model has trained.
"""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

STATISTIC_COUNT = 27
_FALSE_POSITIVE_RATE = 0.01
_MIN_GROUPS_FOR_GUARANTEE = 33  # a new image exceeds the maximum of n distances with probability 1 / (n + 1): 3%
# Added to each statistic's variance. Compression and resizing alone change the twelve log textures by about 15%.
_RIDGE = (1e-4,) * 12 + (0.02,) * 12 + (1e-4,) * 3


def compute_image_statistics(images: Tensor) -> Tensor:
    """Return color and texture statistics [B,STATISTIC_COUNT] of RGB `images` [B,3,S,S] in [0, 1]."""
    red, green, blue = images.unbind(1)
    channels = torch.stack([(red + green + blue) / 3, red - green, green - blue], dim=1)
    coordinates = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    radius = (coordinates[:, None] ** 2 + coordinates**2).sqrt()
    rings = torch.stack([radius < 0.5, (radius >= 0.5) & (radius < 0.9), radius >= 1.1]).flatten(1).float()
    flattened = channels.flatten(2)
    ring_means = flattened @ (rings / rings.sum(dim=1, keepdim=True)).T
    deviations = [(flattened - flattened.mean(dim=2, keepdim=True)).abs().mean(dim=2)]
    for _ in range(4):
        dx, dy = channels[..., 1:] - channels[..., :-1], channels[..., 1:, :] - channels[..., :-1, :]
        deviations.append(dx.abs().mean(dim=(2, 3)) + dy.abs().mean(dim=(2, 3)))
        channels = nn.functional.avg_pool2d(channels, 2) if channels.shape[-1] >= 4 else channels
    rgb = images.flatten(2) @ (rings[1] / rings[1].sum())  # the mean of the middle ring
    return torch.cat([ring_means.flatten(1), (torch.cat(deviations, dim=1) + 1e-3).log(), (rgb + 1e-2).log()], dim=1)


class OODDetector(nn.Module):
    """The Mahalanobis distance from the training images' statistics, scaled so that the threshold is 1."""

    def __init__(self, mean: Tensor, whitening: Tensor) -> None:
        super().__init__()
        self.centre, self.whitening = nn.Buffer(mean), nn.Buffer(whitening)  # the names are stored keys

    @classmethod
    def from_reference(cls, reference: dict[str, np.ndarray]) -> Self:
        return cls(torch.tensor(reference["centre"]), torch.tensor(reference["whitening"]))

    def to_reference(self) -> dict[str, np.ndarray]:
        return {"centre": self.centre.numpy(), "whitening": self.whitening.numpy()}

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_distance(compute_image_statistics(images))

    def compute_distance(self, statistics: Tensor) -> Tensor:
        return ((statistics - self.centre) @ self.whitening).square().sum(dim=1).sqrt()


def fit_ood_detector(training: Tensor, validation: Tensor) -> OODDetector:
    """Fit a detector to the statistics [N,STATISTIC_COUNT] of `training` images and one `validation` image per group.

    The distance does not depend on checkpoint selection, so all validation groups can calibrate its threshold.
    """
    covariance = training.double().T.cov(correction=0)
    shrinkage = min(1, 2 / len(training) * STATISTIC_COUNT**0.5)
    covariance = covariance.lerp(covariance.diag().diag(), shrinkage) + torch.tensor(_RIDGE).diag()
    detector = OODDetector(training.mean(dim=0), torch.linalg.cholesky(covariance.inverse()).float().contiguous())
    if len(validation) < _MIN_GROUPS_FOR_GUARANTEE:
        distances = detector.compute_distance(torch.cat([training, validation]))
        threshold = 2 * max(distances.max().item(), STATISTIC_COUNT**0.5)
    else:
        threshold = max(detector.compute_distance(validation).kthvalue(_compute_rank(len(validation))).values.item(), 1)
    detector.whitening.div_(threshold)
    return detector


def describe_flag_rate(group_count: int) -> str:
    """Return a sentence on the false positive rate that `group_count` validation groups guarantee."""
    if group_count < _MIN_GROUPS_FOR_GUARANTEE:
        return (
            f"With fewer than {_MIN_GROUPS_FOR_GUARANTEE} validation groups ({group_count}), the out-of-distribution "
            "flag has no guaranteed false positive rate: it marks only extreme outliers."
        )
    rate = 1 - _compute_rank(group_count) / (group_count + 1)
    return f"The out-of-distribution flag is calibrated to mark {rate:.1%} of in-distribution images."


def _compute_rank(group_count: int) -> int:
    """Return the 1-based rank, among the sorted validation distances, of the conformal threshold."""
    return min(group_count, math.ceil((group_count + 1) * (1 - _FALSE_POSITIVE_RATE)))
