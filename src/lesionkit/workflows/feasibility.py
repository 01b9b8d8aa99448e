"""Errors for `--set` values with which a model cannot be trained."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig, disable_pretrained_weights
from lesionkit.models.registry import list_models
from lesionkit.models.size import count_parameters
from lesionkit.models.spec import ModelSpec, Recipe

MIN_INPUT_SIZE = 5  # below it, one of the out-of-distribution detector's three rings has no pixel
MAX_PARAMETERS = 10**10  # 160 GB with gradients and Adam's state


def require_trainable(spec: ModelSpec, config: object, recipe: Recipe, class_count: int) -> None:
    """Raise a `LesionkitError` for an image size or a parameter count with which `spec` cannot be trained."""
    for key in ("input_size", "start_size"):
        if 0 < (size := getattr(recipe, key)) < MIN_INPUT_SIZE:
            raise LesionkitError(f"{key} {size} is too small for {spec.name}: use {MIN_INPUT_SIZE} or more.")
    if recipe.start_size and spec.name not in list_models():
        try:  # a library's model declares no minimum size, and validates the size that it is built for
            spec.build(disable_pretrained_weights(config), class_count, recipe.start_size)
        except LesionkitError as error:
            raise LesionkitError(f"start_size {recipe.start_size} cannot be used; 0 disables it. {error}") from error
    if isinstance(config, PretrainedConfig):  # a pretrained architecture has no key that enlarges it
        return
    parameter_count = 0
    with suppress(RuntimeError, TypeError), torch.device("meta"):  # a user's constructor may read tensor values
        parameter_count = count_parameters(spec.build(config, class_count, recipe.input_size))
    if parameter_count > MAX_PARAMETERS:
        raise LesionkitError(
            f"These --set values give {spec.name} {parameter_count:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            f"Use smaller values; `lesionkit models {spec.name}` lists the defaults."
        )


@contextmanager
def report_out_of_memory(recipe: Recipe) -> Iterator[None]:
    """Convert a failed allocation to a `LesionkitError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise LesionkitError(
            f"Out of memory with input_size={recipe.input_size} and batch_size={recipe.batch_size}. "
            "Lower one of them or the model's size with --set, and give a new --out."
        ) from error
