"""Discovery of the layers whose output is a feature map, in any tensor layout, and selection of the default one."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.explanation.extents import ExtentTracker
from lesionkit.explanation.heat_map import Extent
from lesionkit.models.abinn import ABINN, BCNN
from lesionkit.nn.capsules import PrimaryCapsules
from lesionkit.nn.matrix_capsules import ConvCapsules, PrimaryMatrixCapsules


@dataclass(frozen=True)
class Layer:
    """A layer whose output is a feature map. The field names are the keys of `explain --layers --json`."""

    name: str
    kind: str  # the module's class name
    channels: int
    side: int  # the map's height and width
    extent: Extent


def run_with_hooks(model: nn.Module, images: Tensor, hooks: Mapping[str, Callable[..., object]]) -> Tensor:
    """Return `model(images)`, with forward `hooks` on the named submodules for the duration of the call."""
    with ExitStack() as stack:
        for name, hook in hooks.items():
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
        return model(images)


class LayoutConverter:
    """Converts a layer's output for one image to [C,h,w]. The input is square, so h == w identifies the layout."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._may_have_tokens = any(type(module).__module__.startswith("timm.") for module in modules)
        self._is_channels_last = any(getattr(module, "output_fmt", None) == "NHWC" for module in modules)
        self.prefix_token_count = max(getattr(module, "num_prefix_tokens", 0) for module in modules)

    def to_feature_map(self, module: nn.Module, output: object) -> Tensor | None:
        """Return None if `output` is not a feature map. A sequence of maps of equal size is concatenated."""
        if isinstance(output, list | tuple):
            maps = [each for part in output if (each := self.to_feature_map(module, part)) is not None]
            return torch.cat(maps) if len(maps) == len(output) and len({each.shape[1] for each in maps}) == 1 else None
        if not isinstance(output, Tensor) or output.ndim < 3 or len(output) != 1:
            return None
        x = output[0]
        if isinstance(module, PrimaryMatrixCapsules | ConvCapsules):
            return x.flatten(2).permute(2, 0, 1)
        if isinstance(module, PrimaryCapsules):
            return _unflatten_tokens(x.reshape(len(x) // module.types, -1))
        if x.ndim == 2 and self._may_have_tokens:
            prefix_length = len(x) - math.isqrt(len(x)) ** 2
            return _unflatten_tokens(x[prefix_length:]) if prefix_length in (0, self.prefix_token_count) else None
        if x.ndim == 3 and x.shape[0] == x.shape[1] and (self._is_channels_last or x.shape[1] != x.shape[2]):
            return x.permute(2, 0, 1)
        return x if x.ndim == 3 and x.shape[1] == x.shape[2] else None


def _unflatten_tokens(tokens: Tensor) -> Tensor:
    """Convert [h*w,C] to [C,h,w]."""
    return tokens.T.unflatten(1, (math.isqrt(len(tokens)), -1))


@torch.no_grad()
def find_layers(model: nn.Module, input_size: int, converter: LayoutConverter, is_dense: bool) -> dict[str, Layer]:
    """Return the layers that output a feature map, in the order in which they return: a block follows its children."""
    # A dense model is trained to align its output with the input, which cancels the shift of its strided layers.
    tracker = ExtentTracker(input_size, should_track_convolutions=not is_dense)
    layers: dict[str, Layer] = {}

    def record_layer(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tracker.record_call(module, inputs, output)
        layers.pop(name, None)  # of a layer that is called twice, the last call counts
        x = converter.to_feature_map(module, output)
        if x is not None and x.shape[1] > 1 and not isinstance(module, nn.Identity | nn.Dropout | nn.Softmax):
            layers[name] = Layer(name, type(module).__name__, len(x), x.shape[1], tracker.get_extent(x.shape[1]))

    hooks = {name: partial(record_layer, name) for name, _ in model.named_modules() if name}
    run_with_hooks(model, torch.zeros(1, 3, input_size, input_size), hooks)
    return layers


def select_default_layer(
    model: nn.Module, layers: Mapping[str, Layer], has_class_token: bool, mask_class_count: int
) -> str:
    """Return the deepest of `layers` that still localizes the evidence. `mask_class_count` is 0 for a classifier."""
    if isinstance(model, ABINN | BCNN):
        return "first.features,second.features"
    names = [name for name, layer in layers.items() if layer.channels > mask_class_count]
    for name, module in model.named_modules():
        # A capsule grid is coarse and covers only the center. A 1x1 grid is not among `layers`.
        if isinstance(module, PrimaryCapsules | PrimaryMatrixCapsules) and name in names:
            return [earlier for earlier in names[: names.index(name)] if not earlier.startswith(f"{name}.")][-1]
    if has_class_token and not mask_class_count:  # after the last attention layer, only the class token is used
        names = [name for name in names if name.endswith(".norm1")] or names
    if not names:
        raise LesionkitError("This model has no layer that outputs a feature map, so it cannot be explained.")
    return names[-1]
