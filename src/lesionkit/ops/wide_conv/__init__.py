"""A convolution with a large square filter on a small map."""

from torch import Tensor
from torch.nn import functional

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.wide_conv import cpu

WIDE_CONV = Operator(functional.conv2d, cpu.fourier_conv, can_use_cpu_kernel=cpu.can_use_kernel)


def wide_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, groups: int) -> Tensor:
    """Compute `conv2d` of `x` [B,C,H,W]. In float32 on a CPU, use Fourier transforms if they cost less."""
    return WIDE_CONV.run((x, weight), bias, stride, padding, 1, groups)
