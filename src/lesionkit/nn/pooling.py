"""Pooling to a fixed grid, and second-order pooling."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lesionkit.ops._runtime.dispatch import is_exporting


class GridMaxPool(nn.Module):
    """Adaptive max pooling that exports to ONNX for any input size.

    Args:
        grid: Height and width of the output.
    """

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        """Pool the map.

        Args:
            x: Feature map `[B,C,H,W]`.

        Returns:
            Feature map `[B,C,grid,grid]`.
        """
        if is_exporting():
            return self.pool_axis(self.pool_axis(x, 2), 3)
        return F.adaptive_max_pool2d(x, self.grid)

    def pool_axis(self, x: Tensor, axis: int) -> Tensor:
        """Pool along `axis` with exportable operations. A window shorter than the longest repeats its last index."""
        size = x.shape[axis]
        windows = [range(i * size // self.grid, -(-(i + 1) * size // self.grid)) for i in range(self.grid)]
        indices = [[window[min(n, len(window) - 1)] for window in windows] for n in range(max(map(len, windows)))]
        return reduce(torch.maximum, (x.index_select(axis, torch.tensor(index, device=x.device)) for index in indices))


class BilinearClassifier(nn.Module):
    """Bilinear pooling (Lin et al., 2015), followed by a linear layer.

    The features are the mean outer product of two maps, after a signed square root and L2 normalization.

    Args:
        first: Channel count of the first map.
        second: Channel count of the second map.
        num_classes: Number of logits.
    """

    # Without a gain, unit-norm features give logits near zero for thousands of steps, until the weights have grown.
    GAIN = 8.0

    def __init__(self, first: int, second: int, num_classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(first * second, num_classes)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Classify a pair of feature maps.

        Args:
            first: Feature map `[B,first,H,W]`.
            second: Feature map `[B,second,H,W]`.

        Returns:
            Logits `[B,num_classes]`.
        """
        first, second = first.flatten(2), second.flatten(2)
        products = ((first / first.shape[2]) @ second.mT).flatten(1).to(self.linear.weight.dtype)
        roots = products * (products.square() + 1e-4) ** -0.25  # smoothed at zero, where the derivative is infinite
        return self.linear(self.GAIN * F.normalize(roots, dim=1))
