"""A convolution fused with adaptive max pooling, as in InvCNet's stem."""

from torch import Tensor

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.pooled_conv import cpu, reference, triton

POOLED_CONV = Operator(reference.pooled_conv, cpu.pooled_conv, triton.PooledConv())


def pooled_conv(x: Tensor, weight: Tensor, stride: int, grid: int) -> Tensor:
    """Compute `adaptive_max_pool2d(conv2d(x, weight, stride=stride), grid)`, optimized for few input channels.

    Only the maxima have a gradient, so the CPU kernel visits only those and never stores the full convolution output.

    Args:
        x: Feature map `[B,C,H,W]`.
        weight: Filters `[O,C,K,K]`, where K is at most H and W.
        stride: Stride of the convolution, which has no padding.
        grid: Height and width of the result.

    Returns:
        Feature map `[B,O,grid,grid]`.

    Raises:
        LesionkitError: If a shape, dtype or device is invalid, or `stride` or `grid` is below 1.
    """
    reference.check_inputs(x, weight, stride, grid)
    return POOLED_CONV.run((x, weight), stride, grid)
