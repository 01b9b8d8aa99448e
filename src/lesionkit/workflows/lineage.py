"""What a run inherits through `--init` and `--teacher`, and the checks for data leakage from those runs."""

from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path

import numpy as np

from lesionkit.config.options import OptionValue
from lesionkit.config.run_config import RunConfig
from lesionkit.data.loading import SplitData
from lesionkit.data.splitting.duplicates import match_duplicates
from lesionkit.errors import LesionkitError
from lesionkit.models.serialization import read_configuration
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.base import Task
from lesionkit.utils.text import format_truncated_list


def list_source_runs(config: RunConfig) -> list[RunDirectory]:
    return [RunDirectory(Path(path)) for path in (config.init, config.teacher) if path]


def get_inherited_options(config: RunConfig, parent: RunDirectory) -> dict[str, OptionValue]:
    """Return the `--set` values that keep the architecture and input size of `parent`, the run in `--init`."""
    spec, model_config, recipe = read_configuration(parent)
    if config.model not in ("", spec.name):
        raise LesionkitError(f"--init {config.init} has the model {spec.name}, not {config.model}. Omit --model.")
    return asdict(model_config) | {"input_size": recipe.input_size, "start_size": 0}


def exclude_inherited_leakage(data: SplitData, parent: RunDirectory) -> SplitData:
    """Return `data` without the validation and test groups that have an image which `parent` has seen."""
    dataset, split = data.loaded.dataset, data.split
    for name, is_leaked in _find_leakage(data, parent).items():
        split = np.where(is_leaked, "left-out", split)
        is_emptied = dataset.labels[is_leaked].any(axis=0) & ~dataset.labels[split == name].any(axis=0)
        if is_emptied.any() or name not in split:
            classes = format_truncated_list(sorted(compress(dataset.classes, is_emptied)))
            raise LesionkitError(
                f"The run in --init has already seen every image of {f'{classes} in ' if name in split else ''}"
                f"this data's {name} split. Add other images; or, if these are some of that run's own files, keep "
                f"its split with --split {parent.path}."
            )
    if excluded_count := int((split != data.split).sum()):
        note = (
            f"{excluded_count:,} validation and test images are left out, because the run in --init has seen them. "
            f"On that run's own data, --split {parent.path} keeps them all."
        )
        return replace(data, split=split, notes=(*data.notes, note), leaked_count=data.leaked_count + excluded_count)
    return data


def validate_teacher(data: SplitData, task: Task, teacher: RunDirectory) -> None:
    """Raise `LesionkitError` if `teacher` does not fit `task`, or has seen held-out images of `data`."""
    if task.distillation_temperature is None:
        raise LesionkitError(f"--teacher does not apply to the task {task.name}. Omit it.")
    match_teacher_outputs(task, teacher)
    validation_count, test_count = (int(is_leaked.sum()) for is_leaked in _find_leakage(data, teacher).values())
    if validation_count or test_count:
        raise LesionkitError(
            f"The teacher {teacher.path} has seen {validation_count:,} of the validation images and {test_count:,} of "
            "the test images, or others of the same lesions or patients. This data leakage would inflate the scores. "
            "Train a teacher on this run's split; or, if these are some of the teacher's own files, keep its split "
            f"with --split {teacher.path}. A study takes that as the key `split` in its [train]."
        )


def match_teacher_outputs(task: Task, teacher: RunDirectory) -> list[int]:
    """Return, for each output of `task`, the index of the output of `teacher` with that name, ignoring case."""
    source = teacher.read_finished_manifest().create_task()
    if source.name != task.name:
        raise LesionkitError(
            f"The teacher {teacher.path} has the task {source.name}, and this run has {task.name}. "
            f"Give a teacher for this task, or --task {source.name}."
        )
    indices = {name.casefold(): index for index, name in enumerate(source.output_names)}
    if missing := [name for name in task.output_names if name.casefold() not in indices]:
        raise LesionkitError(
            f"The teacher {teacher.path} lacks the classes {format_truncated_list(missing)}. It has "
            f"{format_truncated_list(source.output_names, 20)}. Train a teacher on this data, or use --init instead."
        )
    return [indices[name.casefold()] for name in task.output_names]


def _find_leakage(data: SplitData, source: RunDirectory) -> dict[str, np.ndarray]:
    """Return masks [N] of the "val" groups that `source` was trained on, and the "test" groups that it has seen."""
    groups, hashes = data.loaded.groups, data.loaded.perceptual_hashes
    return {
        name: np.isin(groups, groups[match_duplicates(hashes, seen_hashes)]) & (data.split == name)
        for name, seen_hashes in (("val", source.read_reference()["train"]), ("test", source.read_seen_hashes()))
    }
