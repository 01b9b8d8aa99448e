"""Serialization of a model's weights as model.safetensors, and loading of a run's model."""

from dataclasses import asdict

import safetensors.torch
import torch
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.pretrained import disable_pretrained_weights
from lesionkit.models.registry import get_model_spec
from lesionkit.models.spec import Dataclass, ModelSpec, Recipe
from lesionkit.runs.directory import MANIFEST_FILE, WEIGHTS_FILE, RunDirectory
from lesionkit.utils.text import format_truncated_list

_SCALES_SUFFIX = ":scales"
_MIN_QUANTIZED_ELEMENTS = 2**16  # smaller tensors save little, and are the most sensitive to quantization

Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
        for name, tensor in model.state_dict().items()
    }


def pack_weights(weights: Weights, compact: bool) -> bytes:
    """Serialize `weights`. `compact` quantizes each large tensor NAME to int8, with per-row scales in NAME:scales."""
    stored = dict(weights)
    for name, tensor in weights.items():
        if compact and tensor.is_floating_point() and tensor.numel() >= _MIN_QUANTIZED_ELEMENTS and tensor.ndim > 1:
            scales = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True).clamp_min(1e-30) / 127
            stored |= {name: (tensor / scales).round().to(torch.int8), name + _SCALES_SUFFIX: scales}
    return safetensors.torch.save(stored)


def unpack_weights(content: bytes) -> Weights:
    weights = safetensors.torch.load(content)
    for name in list(weights):
        if name + _SCALES_SUFFIX in weights:
            weights[name] = weights[name] * weights.pop(name + _SCALES_SUFFIX)
    return weights


def load_run_weights(run: RunDirectory) -> Weights:
    with run.translate_read_errors(WEIGHTS_FILE):
        return unpack_weights(run.read_weights())


def read_configuration(run: RunDirectory) -> tuple[ModelSpec, Dataclass, Recipe]:
    """Return the spec, config and recipe that `run` was trained with."""
    settings = run.record().settings
    try:
        spec = get_model_spec(settings.model)
        config, recipe = resolve_model_options(spec, settings.recipe, settings.options)
    except LesionkitError as error:
        raise LesionkitError(f"Cannot build the model of {run.path / MANIFEST_FILE}. {error}") from error
    with run.translate_read_errors(MANIFEST_FILE):
        # A default could build a network that loads the weights and predicts differently. A `--set` key added after
        # format 1 needs an exemption here, with a default that keeps the earlier behaviour.
        if keys := [key for key in asdict(config) | asdict(recipe) if key not in settings.options]:
            raise ValueError(f"missing key {format_truncated_list(f'settings.options.{key}' for key in keys)}")
    return spec, config, recipe


def read_architecture(run: RunDirectory) -> tuple[ModelSpec, Dataclass, Recipe]:
    """Return the spec, config and recipe of `run`, with a config that builds the network without a download."""
    spec, config, recipe = read_configuration(run)
    return spec, disable_pretrained_weights(config), recipe


def load_run_model(run: RunDirectory) -> tuple[nn.Module, ModelSpec, Recipe]:
    """Return the trained network of `run` in evaluation mode, with its spec and recipe."""
    spec, config, recipe = read_architecture(run)
    model = spec.build(config, len(run.record().create_task().output_names), recipe.input_size)
    with run.translate_read_errors(WEIGHTS_FILE):
        model.load_state_dict(load_run_weights(run))
    return model.eval(), spec, recipe
