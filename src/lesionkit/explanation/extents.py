"""The part of the model's input that each feature map covers.

A cell is positioned at the center of its receptive field. An unpadded convolution therefore gives a map that covers
less than the input, and a padded, strided one gives a map that is shifted up and to the left.
"""

from typing import Any

from torch import nn

from lesionkit.explanation.heat_map import Extent
from lesionkit.nn.blocks import Normalize
from lesionkit.nn.matrix_capsules import ConvCapsules


class ExtentTracker:
    """Records one forward pass. Maps of equal size share an extent; a size from any other layer gets the latest one."""

    def __init__(self, input_size: int, should_track_convolutions: bool) -> None:
        self._input_size, self._should_track_convolutions = input_size, should_track_convolutions
        self._latest: Extent = (0.0, 1.0)
        self._extents = {input_size: self._latest}

    def get_extent(self, map_size: int) -> Extent:
        return self._extents.setdefault(map_size, self._latest)

    def record_call(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, Normalize):  # it may pad the image at the bottom and on the right
            self._latest = self._extents.setdefault(output.shape[-1], (0.0, output.shape[-1] / self._input_size))
        elif isinstance(module, ConvCapsules):
            self._record_window(inputs[0].shape[1], output[0].shape[1], module.weight.shape[0], module.stride, 0)
        elif isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) and self._should_track_convolutions:
            size, stride, padding, dilation = (
                _get_first_axis(getattr(module, name, 1)) for name in ("kernel_size", "stride", "padding", "dilation")
            )
            if output.shape[-1] == output.shape[-2]:
                self._record_window(inputs[0].shape[-1], output.shape[-1], dilation * (size - 1) + 1, stride, padding)

    def _record_window(self, in_size: int, out_size: int, window_size: int, stride: int, padding: int) -> None:
        if out_size in (in_size, 1):
            return
        padding = padding or max(0, (out_size - 1) * stride + window_size - in_size) // 2  # some layers pad internally
        start, end = self.get_extent(in_size)
        cell_size = (end - start) / in_size
        start += cell_size * ((window_size - stride) / 2 - padding)
        self._latest = self._extents.setdefault(out_size, (start, start + cell_size * stride * out_size))


def _get_first_axis(value: int | str | tuple[int, ...]) -> int:
    """Return a layer argument's value for the first axis, or 0 for a padding mode such as "same"."""
    return 0 if isinstance(value, str) else value if isinstance(value, int) else value[0]
