"""Losses for capsule lengths and for masks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MarginLoss(nn.Module):
    """Margin loss on capsule lengths (Sabour et al., 2017).

    Args:
        upper: Capsules of present classes are penalized if they are shorter than this.
        lower: Capsules of absent classes are penalized if they are longer than this.
        absent_weight: Weight of the absent classes' penalty.
    """

    def __init__(self, upper: float = 0.9, lower: float = 0.1, absent_weight: float = 0.5) -> None:
        super().__init__()
        self.upper, self.lower, self.absent_weight = upper, lower, absent_weight

    def forward(self, lengths: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            lengths: Capsule lengths `[B,classes]`.
            targets: Class indices `[B]`, or multi-hot targets `[B,classes]`.

        Returns:
            A scalar: the sum over classes, averaged over the batch.
        """
        present = (F.one_hot(targets, lengths.shape[1]) if targets.ndim == 1 else targets).to(lengths.dtype)
        present_loss = F.relu(self.upper - lengths).square()
        absent_loss = F.relu(lengths - self.lower).square()
        return (present * present_loss + self.absent_weight * (1 - present) * absent_loss).sum(1).mean()


class IoULoss(nn.Module):
    """One minus the soft Jaccard index, averaged over images and over all classes except the background, class 0."""

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            logits: Logits `[B,classes,H,W]`.
            masks: Class indices `[B,H,W]`, or class probabilities `[B,classes,H,W]`.

        Returns:
            A scalar in [0, 1].
        """
        predicted = logits.float().softmax(1)[:, 1:]
        foreground_classes = torch.arange(1, logits.shape[1], device=masks.device).view(-1, 1, 1)
        targets = masks[:, 1:] if masks.ndim == 4 else masks.unsqueeze(1) == foreground_classes
        intersection = (predicted * targets).sum((2, 3))
        union = predicted.sum((2, 3)) + targets.sum((2, 3)) - intersection
        return 1 - ((intersection + 1) / (union + 1)).mean()  # smoothed, so that two empty masks have an IoU of 1
