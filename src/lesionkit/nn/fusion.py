"""Fusion of adjacent layers into one operator."""

from torch import Tensor, nn

from lesionkit.nn.patches import has_external_hooks
from lesionkit.nn.pooling import GridMaxPool
from lesionkit.ops.norm_relu import NORM_RELU
from lesionkit.ops.pooled_conv import POOLED_CONV, pooled_conv


class FusedSequential(nn.Sequential):
    """A `Sequential` with the same weights and results, which trains faster.

    It fuses an unpadded convolution with a following `GridMaxPool`, and a batch norm with a following ReLU. Layers that
    have a hook or another type run unfused, so that heat maps, operation counters and third-party tools observe them.
    """

    def forward(self, x: Tensor) -> Tensor:
        remaining = list(self)
        while remaining:
            layer = remaining.pop(0)
            fused = _try_pooled_conv(layer, remaining[0], x) if remaining else None
            fused = _try_norm_relu(layer, remaining[0], x) if remaining and fused is None else fused
            x, remaining = (layer(x), remaining) if fused is None else (fused, remaining[1:])
        return x


def _try_pooled_conv(conv: nn.Module, pool: nn.Module, x: Tensor) -> Tensor | None:
    if type(conv) is not nn.Conv2d or type(pool) is not GridMaxPool or has_external_hooks(conv, pool):
        return None
    is_square = conv.kernel_size[0] == conv.kernel_size[1] and conv.stride[0] == conv.stride[1]
    if not is_square or (conv.padding, conv.dilation, conv.groups) != ((0, 0), (1, 1), 1):
        return None
    if POOLED_CONV.find_kernel((x, conv.weight), conv.stride[0], pool.grid) is None:
        return None
    y = pooled_conv(x, conv.weight, conv.stride[0], pool.grid)
    return y if conv.bias is None else y + conv.bias.to(y.dtype)[:, None, None]  # a bias does not change the argmax


def _try_norm_relu(norm: nn.Module, relu: nn.Module, x: Tensor) -> Tensor | None:
    if type(norm) is not nn.BatchNorm2d or type(relu) is not nn.ReLU or not norm.training or not norm.affine:
        return None
    mean, variance, count = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if mean is None or variance is None or count is None or norm.momentum is None or not norm.track_running_stats:
        return None
    tensors, options = (x, norm.weight, norm.bias, mean, variance), (norm.momentum, norm.eps)
    kernel = NORM_RELU.find_kernel(tensors, *options)
    if kernel is None or has_external_hooks(norm, relu):
        return None
    count += 1
    return kernel(*tensors, *options)
