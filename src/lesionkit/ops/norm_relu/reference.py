"""Batch normalization and ReLU in plain PyTorch."""

from torch import Tensor
from torch.nn import functional


def norm_relu(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: float, eps: float
) -> Tensor:
    """Normalize `x` [B,C,H,W] by its batch statistics, apply ReLU, and update the running `mean` and `variance` [C]."""
    return functional.batch_norm(x, mean, variance, weight, bias, True, momentum, eps).relu()
