"""Workarounds for two training failures of PyTorch's layers, applied in place so that third-party networks get them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def patch_layers[Module: nn.Module](module: Module) -> Module:
    """Patch the batch norms and the dilated grouped convolutions of a module, in place.

    Batch norm raises an error in training for one value per channel, which pooled vectors and 1×1 maps have at batch
    size 1. A patched layer uses its running statistics for such an input.

    On a CPU, a dilated convolution with narrow groups silently computes wrong weight gradients in channels-last
    bfloat16 (PyTorch 2.14, AVX-512, maps at least 32 px wide). A patched layer runs in float32 under autocast.

    Args:
        module: Any module. Its `state_dict` does not change.

    Returns:
        `module`.
    """
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and _pause_statistics not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_pause_statistics)
            layer.register_forward_hook(_resume_statistics, always_call=True)
        elif isinstance(layer, nn.Conv2d) and layer.groups > 1 and max(layer.dilation) > 1:
            layer.forward = partial(_forward_in_float32, layer)  # type: ignore[method-assign]
    return module


def has_external_hooks(*layers: nn.Module) -> bool:
    """Return whether any of `layers` has a hook other than those that this module registers."""
    attributes = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for layer in layers for attribute in attributes for hook in getattr(layer, attribute).values()]
    return any(hook is not _pause_statistics and hook is not _resume_statistics for hook in hooks)


def _forward_in_float32(conv: nn.Conv2d, x: Tensor) -> Tensor:
    if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.to(conv.weight.dtype)).to(x.dtype)


def _pause_statistics(norm: Any, inputs: tuple[Tensor]) -> None:
    if norm.training and inputs[0].numel() == norm.num_features:
        norm.training, norm.statistics_paused = False, True


def _resume_statistics(norm: Any, *_: object) -> None:
    if getattr(norm, "statistics_paused", False):
        norm.training, norm.statistics_paused = True, False
