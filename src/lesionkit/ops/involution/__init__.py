"""Involution: a convolution whose kernel varies by pixel and is shared by a group of channels."""

from torch import Tensor

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.involution import cpu, reference, triton

INVOLUTION = Operator(reference.involution, cpu.involution, triton.Involution())
BLENDED_INVOLUTION = Operator(reference.blended_involution, cpu.blended_involution, triton.BlendedInvolution())


def involution(x: Tensor, kernel: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    """Filter each pixel's neighborhood with that pixel's own kernel (Li et al., CVPR 2021).

    `y[c,p] = sum over the K x K offsets d of kernel[group(c), d, p] * x[c, stride * p + dilation * d]`. The offsets are
    centered, `x` is zero-padded, and a group is C / G consecutive channels. Sums accumulate in at least float32.

    Args:
        x: Feature map `[B,C,H,W]`.
        kernel: Kernels `[B,G,K*K,H',W']`, where K is odd, G divides C, H' = ceil(H / stride) and W' = ceil(W / stride).
        stride: Distance between the centers of neighboring output pixels.
        dilation: Distance between the taps of a kernel.

    Returns:
        Feature map `[B,C,H',W']`, in the promoted dtype of `x` and `kernel`.

    Raises:
        LesionkitError: If a shape, dtype or device is invalid, or `stride` or `dilation` is below 1.
    """
    reference.check_inputs(x, kernel, stride, dilation)
    return INVOLUTION.run((x, kernel), stride, dilation)


def blended_involution(x: Tensor, blend: Tensor, basis: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    """Apply `involution` in one group, with kernels that are affine combinations of a basis and are never stored.

    The kernel at pixel p is `basis[:, :R] @ blend[:, p] + basis[:, R]`: a 1 x 1 convolution of `blend`, with a bias.

    Args:
        x: Feature map `[B,C,H,W]`.
        blend: Coefficients `[B,R,H',W']`, where H' = ceil(H / stride) and W' = ceil(W / stride).
        basis: Basis kernels `[K*K,R+1]`, where K is odd. The last column is the bias.
        stride: Distance between the centers of neighboring output pixels.
        dilation: Distance between the taps of a kernel.

    Returns:
        Feature map `[B,C,H',W']`, in the promoted dtype of `x` and `blend`.

    Raises:
        LesionkitError: If a shape, dtype or device is invalid, or `stride` or `dilation` is below 1.
    """
    blend = blend.unsqueeze(1)
    reference.check_inputs(x, blend, stride, dilation, basis)
    return BLENDED_INVOLUTION.run((x, blend, basis), stride, dilation)
