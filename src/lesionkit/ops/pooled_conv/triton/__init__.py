"""The pooled convolution on a GPU: cuDNN convolves, and Triton kernels pool without leaving channels-last order."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.ops._runtime.tiles import ceil_div, next_power_of_two
from lesionkit.ops._runtime.triton_operator import Flags, Gradients, Options, Tensors, TritonOperator

_CHANNEL_MULTIPLE = 8  # required by cuDNN's tensor-core kernels
_TILE_VALUES = 1024


@dataclass(frozen=True)
class LaunchConfig:
    """The compile-time constants of the kernels. They do not depend on the batch size."""

    height: int
    width: int
    channels: int
    grid: int
    tile_pixels: int
    tile_channels: int


def _stack_blocks(maps: Tensor, stride: int, rows: int, columns: int) -> Tensor:
    """Convert [N,C,H,W] to channels-last [N,C',rows,columns] with a block's pixels as channels. Crop or zero-pad."""
    pixels = maps.permute(0, 2, 3, 1)
    if pixels.shape[1:3] != (rows * stride, columns * stride):
        pixels = functional.pad(pixels, (0, 0, 0, columns * stride - maps.shape[3], 0, rows * stride - maps.shape[2]))
    blocks = pixels.unflatten(2, (columns, stride)).unflatten(1, (rows, stride)).transpose(2, 3).flatten(3)
    return functional.pad(blocks, (0, -blocks.shape[3] % _CHANNEL_MULTIPLE)).permute(0, 3, 1, 2)


class PooledConv(TritonOperator):
    """The kernels compute adaptive max pooling of a contiguous [B,H,W,C]. The only option is the grid size."""

    name = "pooled_conv"
    self_test_shapes, self_test_options = [(2, 7, 8, 70)], (3,)

    def run(self, x: Tensor, weight: Tensor, stride: int, grid: int) -> Tensor:
        """Convolve blocks of `stride` x `stride` pixels at stride 1, then pool.

        cuDNN's input gradient is slow for a strided convolution of 3 channels. This equivalent form has more channels.
        """
        block_size = ceil_div(weight.shape[2], stride)
        rows, columns = ((length - weight.shape[2]) // stride + block_size for length in x.shape[2:])
        blocks, filters = _stack_blocks(x, stride, rows, columns), _stack_blocks(weight, stride, block_size, block_size)
        dense = functional.conv2d(blocks, filters).permute(0, 2, 3, 1).contiguous()
        return self.apply([dense], (grid,))[0].permute(0, 3, 1, 2)

    def get_input_dtypes(self, tensors: Tensors) -> list[torch.dtype]:
        device = tensors[0].device.type
        return [torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensors[0].dtype]

    @staticmethod
    def run_reference(x: Tensor, grid: int) -> Tensor:
        return functional.adaptive_max_pool2d(x.permute(0, 3, 1, 2), grid).permute(0, 2, 3, 1)

    def allocate_results(self, inputs: Tensors, options: Options) -> list[Tensor]:
        (x,), (grid,) = inputs, options
        shape = x.shape[0], grid, grid, x.shape[3]
        return [x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)]

    def forward(self, inputs: Tensors, options: Options, results: Tensors) -> None:
        from lesionkit.ops.pooled_conv.triton.kernels import find_maxima

        config = _create_config(inputs[0], options[0])
        find_maxima[_get_grid(results[0], config)](inputs[0], *results, config)

    def backward(
        self, inputs: Tensors, options: Options, saved: Tensors, output_grads: Tensors, needs_grad: Flags
    ) -> Gradients:
        from lesionkit.ops.pooled_conv.triton.kernels import gather_gradients

        x_grad, config = torch.empty_like(inputs[0]), _create_config(inputs[0], options[0])
        gather_gradients[_get_grid(x_grad, config)](output_grads[0].contiguous(), saved[0], x_grad, config)
        return [x_grad]


def _create_config(x: Tensor, grid: int) -> LaunchConfig:
    _, height, width, channels = x.shape
    tile_channels = min(next_power_of_two(channels), 128)
    return LaunchConfig(height, width, channels, grid, _TILE_VALUES // tile_channels, tile_channels)


def _get_grid(result: Tensor, config: LaunchConfig) -> tuple[int, int]:
    batch_size, height, width, channels = result.shape
    return batch_size * ceil_div(height * width, config.tile_pixels), ceil_div(channels, config.tile_channels)
