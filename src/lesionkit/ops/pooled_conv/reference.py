"""The pooled convolution in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_floats


def pooled_conv(x: Tensor, weight: Tensor, stride: int, grid: int) -> Tensor:
    return functional.adaptive_max_pool2d(functional.conv2d(x, weight, stride=stride), grid)


def check_inputs(x: Tensor, weight: Tensor, stride: int, grid: int) -> None:
    check_floats("pooled_conv", x=x, weight=weight)
    if stride < 1 or grid < 1:
        raise LesionkitError(f"pooled_conv: `stride` and `grid` must be >= 1, got {stride} and {grid}.")
    is_valid = x.dim() == weight.dim() == 4 and x.shape[1] == weight.shape[1] and weight.shape[2] == weight.shape[3]
    if not is_valid or x.shape[2] < weight.shape[2] or x.shape[3] < weight.shape[2]:
        raise LesionkitError(
            "pooled_conv: `x` must be [B,C,H,W] and `weight` [O,C,K,K], with K <= H and K <= W, "
            f"got {list(x.shape)} and {list(weight.shape)}."
        )
