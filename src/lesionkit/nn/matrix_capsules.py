"""Matrix capsules (Hinton et al., 2018). A capsule is a 4x4 pose and an activation, the probability of its entity.

The layers exchange a pair: pose [B,H,W,T,4,4] and activation [B,H,W,T], for T capsule types.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.nn.patches import patch_layers
from lesionkit.ops.em_routing import em_assignments, em_routing
from lesionkit.ops.em_routing.windows import get_parent_shape
from lesionkit.ops.precision import upcast_to_float32


class PrimaryMatrixCapsules(nn.Module):
    """Project each pixel to matrix capsules, with linear poses and sigmoid activations.

    Args:
        in_channels: Input channel count C.
        types: Capsules per pixel, T.
    """

    def __init__(self, in_channels: int, types: int) -> None:
        super().__init__()
        _check_positive(self, in_channels=in_channels, types=types)
        self.pose = nn.Linear(in_channels, types * 16)
        self.activation = nn.Linear(in_channels, types)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the capsules.

        Args:
            features: Feature map `[B,C,H,W]`.

        Returns:
            Poses `[B,H,W,T,4,4]` and activations `[B,H,W,T]`.
        """
        pixels = features.permute(0, 2, 3, 1).contiguous()
        return self.pose(pixels).unflatten(3, (-1, 4, 4)), self.activation(pixels).sigmoid()


class _RoutedCapsules(nn.Module):
    """The parameters of an EM routing layer, and their scaling.

    A parent's cost is proportional to its mass, which varies by a factor of 100 between layers. So it is divided by
    the mass under uniform assignment of fully active children, and averaged over the 16 entries. Then the same initial
    values and learning rate suit every layer.
    """

    def __init__(self, window: int, in_types: int, out_types: int, iterations: int) -> None:
        super().__init__()
        # Weights near the identity propagate poses from the first step. Random matrices would average them to zero.
        self.weight = nn.Parameter(torch.eye(4) + 0.15 * torch.randn(window, window, in_types, out_types, 4, 4))
        self.beta_u = nn.Parameter(torch.zeros(out_types))
        self.beta_a = nn.Parameter(torch.zeros(out_types))
        self.log_inverse_temperature = nn.Parameter((torch.arange(1, iterations + 1) / iterations).log())

    def assignments(self, pose: Tensor, activation: Tensor) -> Tensor:
        """Return the assignments `[B,H',W',K,K,T,J]` of the last iteration. See `lesionkit.ops.em_assignments`."""
        return em_assignments(pose, activation, *self.get_routing_arguments(pose))

    def count_macs(self, pose: Tensor, activation: Tensor, output: tuple[Tensor, Tensor]) -> int:
        """Return the multiply-adds per image: each vote's product, two moments per M step, a distance per E step."""
        votes = output[1].numel() * math.prod(self.get_routing_arguments(pose)[0].shape[:3])
        return votes * 16 * (4 + 3 * len(self.log_inverse_temperature) - 1)

    def get_routing_arguments(self, pose: Tensor) -> tuple[Any, ...]:
        """Return the arguments of `lesionkit.ops.em_routing` that follow `pose` and `activation`."""
        raise NotImplementedError

    def _scale_parameters(self, children_per_position: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return `beta_u`, `beta_a` and the inverse temperatures in the operator's units."""
        scale = 16 * children_per_position / self.weight.shape[3]
        return (
            self.beta_u,
            upcast_to_float32(self.beta_a) * scale,
            upcast_to_float32(self.log_inverse_temperature).exp() / scale,
        )


class ConvCapsules(_RoutedCapsules):
    """Convolutional capsules, each connected to an unpadded window of input capsules by EM routing.

    Args:
        in_types: Input capsules per position, T.
        out_types: Output capsules per position, J.
        kernel_size: Height and width K of a window.
        stride: Distance between neighboring windows.
        iterations: Number of routing iterations.
    """

    def __init__(self, in_types: int, out_types: int, kernel_size: int, stride: int = 1, iterations: int = 3) -> None:
        _check_positive(
            self, in_types=in_types, out_types=out_types, kernel_size=kernel_size, stride=stride, iterations=iterations
        )
        super().__init__(kernel_size, in_types, out_types, iterations)
        self.stride = stride

    def forward(self, pose: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """Route the capsules.

        Args:
            pose: Poses `[B,H,W,T,4,4]`.
            activation: Activations `[B,H,W,T]`.

        Returns:
            Poses `[B,H',W',J,4,4]` and activations `[B,H',W',J]`, where H' = (H - K) // stride + 1, and likewise W'.
        """
        return em_routing(pose, activation, *self.get_routing_arguments(pose))

    def get_routing_arguments(self, pose: Tensor) -> tuple[Any, ...]:
        size, _, types = self.weight.shape[:3]
        height, width = _get_map_size(pose)
        positions = get_parent_shape(max(height, size), max(width, size), size, size, self.stride)
        covered = math.prod([(count - 1) * min(self.stride, size) + size for count in positions])
        return self.weight, *self._scale_parameters(covered * types / math.prod(positions)), self.stride


class ClassMatrixCapsules(_RoutedCapsules):
    """One matrix capsule per class, connected to the whole input map by EM routing.

    Input capsules of one type share their weights across positions.

    Args:
        in_types: Input capsules per position, T.
        classes: Number of output capsules.
        iterations: Number of routing iterations.
        add_coordinates: Whether to preserve position by adding each input's scaled row and column to its votes.
    """

    def __init__(self, in_types: int, classes: int, iterations: int = 3, add_coordinates: bool = True) -> None:
        _check_positive(self, in_types=in_types, classes=classes, iterations=iterations)
        super().__init__(1, in_types, classes, iterations)
        self.add_coordinates = add_coordinates

    def forward(self, pose: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """Route the capsules.

        Args:
            pose: Poses `[B,H,W,T,4,4]`.
            activation: Activations `[B,H,W,T]`.

        Returns:
            Poses `[B,classes,4,4]` and activations `[B,classes]`.
        """
        pose, activation = em_routing(pose, activation, *self.get_routing_arguments(pose))
        return pose[:, 0, 0], activation[:, 0, 0]

    def assignments(self, pose: Tensor, activation: Tensor) -> Tensor:
        """Return the assignments `[B,H,W,T,classes]` of the last iteration, which sum to 1 over the classes."""
        return super().assignments(pose, activation)[:, 0, 0]

    def get_routing_arguments(self, pose: Tensor) -> tuple[Any, ...]:
        weight = self.weight.expand(*_get_map_size(pose), -1, -1, -1, -1)
        return weight, *self._scale_parameters(math.prod(weight.shape[:3])), 1, self.add_coordinates


class CapsuleNorm(nn.Module):
    """Batch normalization of each type's pose entries, and of the logit of its activation.

    Args:
        types: Capsules per position, T.
        scale: Factor applied to the normalized poses.
    """

    def __init__(self, types: int, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        self.pose, self.activation = patch_layers(nn.BatchNorm1d(types * 16)), patch_layers(nn.BatchNorm1d(types))

    def forward(self, pose: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        """Normalize the capsules.

        Args:
            pose: Poses `[B,H,W,T,4,4]`.
            activation: Activations `[B,H,W,T]`.

        Returns:
            Poses and activations of the same shapes, in at least float32.
        """
        poses = self.pose(upcast_to_float32(pose).reshape(-1, self.pose.num_features))
        logits = self.activation(upcast_to_float32(activation).flatten(0, -2).logit(1e-6))
        return poses.view_as(pose) * self.scale, logits.sigmoid().view_as(activation)


class SpreadLoss(nn.Module):
    """Spread loss: the sum over the wrong classes i of `max(0, margin - (a_target - a_i))^2`.

    The margin increases linearly during training. A small initial margin prevents dead capsules.

    Args:
        start: Margin at `progress` 0.
        end: Margin at `progress` 1.
    """

    def __init__(self, start: float = 0.2, end: float = 0.9) -> None:
        super().__init__()
        self.start, self.end = start, end

    def forward(self, activations: Tensor, targets: Tensor, progress: Tensor | float = 1.0) -> Tensor:
        """Compute the loss.

        Args:
            activations: Class activations `[B,classes]`.
            targets: Class indices `[B]`, or one-hot targets `[B,classes]`.
            progress: Completed fraction of training, in [0, 1].

        Returns:
            A scalar: the mean over the batch.
        """
        if targets.dim() == 1 and not targets.is_floating_point():
            targets = functional.one_hot(targets.long(), activations.shape[-1])
        if activations.dim() != 2 or targets.shape != activations.shape:
            raise LesionkitError(
                "SpreadLoss: `activations` must be [B,classes], and `targets` class indices [B] or one-hot "
                f"[B,classes], got {list(activations.shape)} and {list(targets.shape)}."
            )
        activations, targets = upcast_to_float32(activations), targets.float()
        margin = self.start + (self.end - self.start) * progress
        gap = (activations * targets).sum(1, keepdim=True) - activations
        return ((margin - gap).relu().square() * (1 - targets)).sum(1).mean()


def _get_map_size(pose: Tensor) -> tuple[int, int]:
    if pose.dim() != 6:
        raise LesionkitError(f"`pose` must be [B,H,W,T,4,4], got {list(pose.shape)}.")
    return pose.shape[1], pose.shape[2]


def _check_positive(layer: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, Sequence) or size < 1:
            raise LesionkitError(f"{type(layer).__name__}: `{name}` must be one integer >= 1, got {size}.")
