"""Initialization from the weights of another run, for `--init`."""

import numpy as np
import torch
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.models.serialization import load_run_weights, read_architecture
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.base import Task
from lesionkit.utils.progress import logger
from lesionkit.utils.text import format_truncated_list

# For each axis of a tensor that depends on the class count, `(power, block_size)`: its length is
# `class_count ** power * block_size`, and the class index varies slowest. `power` is 1 for an output layer, a class
# capsule or a decoder input, and 2 for ABINN's pairwise products.
_ClassAxes = dict[int, tuple[int, int]]


def load_initial_weights(parent: RunDirectory, model: nn.Module, task: Task) -> None:
    """Load the weights of `parent` into `model`. Only the classes that `parent` lacks keep their initialization."""
    manifest, weights, initial = parent.record(), load_run_weights(parent), model.state_dict()
    parent_task, classes = manifest.create_task(), task.output_names
    if parent_task.output_names != classes:
        matches = task.match_outputs(parent_task, manifest.data["kind"])
        for name, axes in _find_class_axes(parent).items():
            if name in weights and name in initial:
                weights[name] = _transfer_class_weights(weights[name], initial[name], axes, matches)
        new_classes = [name for index, name in enumerate(classes) if index not in matches]
        logger.info(
            f"{len(matches)} of {len(classes)} classes keep their head weights from {parent.path}."
            + (f" Newly initialized: {format_truncated_list(new_classes, 20)}." if new_classes else "")
        )
    if mismatched := [name for name in initial if name not in weights or weights[name].shape != initial[name].shape]:
        raise LesionkitError(
            f"The weights of {parent.path} do not match this model's shapes: {format_truncated_list(mismatched)}. "
            "With --init, omit the --set keys that change the architecture."
        )
    model.load_state_dict({name: weights[name] for name in initial})


def _find_class_axes(run: RunDirectory) -> dict[str, _ClassAxes]:
    """Find the axes that depend on the class count, by building the model of `run` for 2 and for 3 classes."""
    spec, config, recipe = read_architecture(run)

    def get_shapes(class_count: int) -> dict[str, torch.Size]:
        # Not on the meta device: some of smp's and timm's constructors read tensor values.
        model = spec.build(config, class_count, recipe.input_size)
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    two_class_shapes, three_class_shapes = get_shapes(2), get_shapes(3)
    return {
        name: {
            axis: (power, length // 2**power)
            for axis, length in enumerate(shape)
            for power in (1, 2)
            if length * 3**power == three_class_shapes[name][axis] * 2**power
        }
        for name, shape in two_class_shapes.items()
        if shape != three_class_shapes[name]
    }


def _transfer_class_weights(source: Tensor, initial: Tensor, axes: _ClassAxes, matches: dict[int, int]) -> Tensor:
    """Return `initial` with the slices of the matched classes copied from `source`.

    `source` is returned unchanged if the tensors differ on an axis that does not depend on the class count.
    """
    if any(source.shape[axis] != length for axis, length in enumerate(initial.shape) if axis not in axes):
        return source
    source_indices = _get_indices(source.shape, axes, list(matches.values()))
    target_indices = _get_indices(initial.shape, axes, list(matches))
    result = initial.clone()
    if len(axes) > 1:  # the output of a shared class starts independent of the new classes' untrained features
        result.index_fill_(min(axes), torch.from_numpy(target_indices[min(axes)]), 0)
    result[np.ix_(*target_indices)] = source[np.ix_(*source_indices)]
    return result


def _get_indices(shape: torch.Size, axes: _ClassAxes, class_indices: list[int]) -> list[np.ndarray]:
    """Return, for each axis of `shape`, the indices that belong to `class_indices`: all, on an axis not in `axes`."""
    indices = [np.arange(length) for length in shape]
    for axis, (power, block_size) in axes.items():
        class_count = round((shape[axis] // block_size) ** (1 / power))
        indices[axis] = indices[axis].reshape(*[class_count] * power, -1)[np.ix_(*[class_indices] * power)].ravel()
    return indices
