"""Parameter and multiply-accumulate counts."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from lesionkit.models.pretrained import disable_pretrained_weights
from lesionkit.models.spec import ModelSpec
from lesionkit.ops import use_definitions


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_macs(model: nn.Module, input_size: int) -> int:
    """Count the multiply-accumulates of one square image in convolutions, matrix products, involutions and routing.

    PyTorch counts the first two. A layer that it cannot trace, or whose implementation is cheaper than its formula,
    reports its own count through `macs(*inputs, output)`.
    """
    tensors = [*model.named_parameters(), *model.named_buffers()]
    meta_tensors = {name: tensor.detach().to("meta") for name, tensor in tensors}
    images = torch.rand(1, 3, input_size, input_size, generator=torch.Generator())
    try:  # the meta device propagates shapes and computes nothing
        return _trace_macs(model, meta_tensors, images.to("meta"))
    except Exception:  # a forward pass that reads tensor values fails there, with an exception of any type
        with use_definitions():  # PyTorch cannot count inside a fused kernel
            return _trace_macs(model, {}, images.to(next(model.parameters(), images).device))


def _trace_macs(model: nn.Module, tensors: dict[str, Tensor], images: Tensor) -> int:
    counter, flop_corrections = FlopCounterMode(display=False), []

    def correct_count(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        flop_corrections.append(2 * layer.count_macs(*inputs, output) - counter.get_total_flops())

    with ExitStack() as stack, torch.no_grad(), counter:
        for layer in model.modules():
            stack.callback(setattr, layer, "training", layer.training)
            if callable(getattr(layer, "count_macs", None)):
                hook = layer.register_forward_pre_hook(lambda *_: flop_corrections.append(counter.get_total_flops()))
                stack.enter_context(hook)
                stack.enter_context(layer.register_forward_hook(correct_count))
        torch.func.functional_call(model.eval(), tensors, images)
    return (counter.get_total_flops() + sum(flop_corrections)) // 2


def measure_model_size(spec: ModelSpec, num_classes: int, input_size: int) -> tuple[int, int]:
    """Return the parameters and multiply-accumulates of `spec` with its default config, without a download."""
    model = spec.build(disable_pretrained_weights(spec.config), num_classes, input_size)
    return count_parameters(model), count_macs(model, input_size)
