"""Vector capsules (Sabour et al., 2017). A capsule's length is an entity's probability, and its direction the pose."""

import torch
from torch import Tensor, nn

from lesionkit.nn.blocks import WideConv2d
from lesionkit.ops import dynamic_routing, squash
from lesionkit.ops.precision import upcast_to_float32


def capsule_lengths(capsules: Tensor) -> Tensor:
    """Compute the Euclidean norm of each capsule.

    Args:
        capsules: Capsules `[...,D]`.

    Returns:
        Lengths `[...]` in at least float32, because half precision cannot resolve lengths near 1.
    """
    return torch.linalg.vector_norm(upcast_to_float32(capsules), dim=-1)


class PrimaryCapsules(nn.Module):
    """An unpadded convolution whose output channels are split into squashed capsules.

    Args:
        in_channels: Input channel count C.
        types: Capsules per output pixel.
        capsule_size: Components per capsule.
        kernel_size: Kernel size of the convolution.
        stride: Stride of the convolution.
        groups: Group count of the convolution.
    """

    def __init__(
        self,
        in_channels: int,
        types: int = 32,
        capsule_size: int = 8,
        kernel_size: int = 9,
        stride: int = 2,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.types, self.capsule_size = types, capsule_size
        self.conv = WideConv2d(in_channels, types * capsule_size, kernel_size, stride, groups=groups)

    def count(self, size: int) -> int:
        """Return the number of capsules for an input of `size` × `size` pixels."""
        return self.types * ((size - self.conv.kernel_size[0]) // self.conv.stride[0] + 1) ** 2

    def forward(self, x: Tensor) -> Tensor:
        """Compute the capsules.

        Args:
            x: Feature map `[B,C,H,W]`.

        Returns:
            Capsules `[B,H'*W'*types,capsule_size]`, ordered by row, column and type.
        """
        vectors = self.conv(x).permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, self.capsule_size))
        return squash(upcast_to_float32(vectors))


class ClassCapsules(nn.Module):
    """One capsule per class, computed from the input capsules by `lesionkit.ops.dynamic_routing`.

    Args:
        in_capsules: Number of input capsules.
        num_classes: Number of output capsules.
        in_size: Components per input capsule.
        out_size: Components per output capsule.
        iterations: Number of routing iterations.
    """

    def __init__(
        self, in_capsules: int, num_classes: int, in_size: int = 8, out_size: int = 16, iterations: int = 3
    ) -> None:
        super().__init__()
        self.iterations = iterations
        # Larger initial weights saturate the squash, and training stalls.
        self.weight = nn.Parameter(torch.empty(num_classes, in_capsules, in_size, out_size).uniform_(-0.1, 0.1))

    def forward(self, capsules: Tensor) -> Tensor:
        """Route the capsules.

        Args:
            capsules: Input capsules `[B,in_capsules,in_size]`.

        Returns:
            Class capsules `[B,num_classes,out_size]`.
        """
        return dynamic_routing(capsules, self.weight, self.iterations)

    def count_macs(self, capsules: Tensor, output: Tensor) -> int:
        """Return the multiply-adds per image: the votes, their sum in each iteration, and the agreement updates."""
        classes, children, in_size, out_size = self.weight.shape
        return classes * children * out_size * (in_size + 2 * self.iterations - 1)
