"""The one place where a requested config becomes a resolved run: data, split, task, model and every option."""

import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lesionkit import __version__
from lesionkit.config.options import OptionValue
from lesionkit.config.run_config import RunConfig
from lesionkit.data.cache import CachedImages, load_cached_images
from lesionkit.data.dataset import Dataset
from lesionkit.data.io.images import Preprocessing
from lesionkit.data.loading import SplitData, load_split
from lesionkit.hardware import select_precision
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.models.spec import ModelSpec, Recipe
from lesionkit.runs.directory import RunDirectory
from lesionkit.runs.manifest import Digests, RunManifest
from lesionkit.tasks.base import Task
from lesionkit.tasks.registry import TASKS, create_task, get_target_types
from lesionkit.utils.progress import logger
from lesionkit.utils.text import format_count
from lesionkit.workflows.defaults import OPTIONS_BY_BUDGET, estimate_scoring_minutes, select_minutes, select_options
from lesionkit.workflows.lineage import exclude_inherited_leakage, get_inherited_options, validate_teacher

_SMALL_IMAGE_SIZE = 32  # a model for this size takes a smaller benchmark at its own size
_RECORDED_LIBRARIES = ("torch", "numpy", "numba", "pillow", "timm", "segmentation-models-pytorch")


@dataclass(frozen=True)
class ResolvedRun:
    config: RunConfig
    spec: ModelSpec
    model_config: Any  # of the type of `spec.config`
    recipe: Recipe
    data: SplitData
    task: Task
    device: torch.device
    default_options: dict[str, OptionValue]  # the `--set` values that the recorded command omits
    selected_keys: tuple[str, ...]  # the `--set` keys that `select_options` set, with the user's own

    @property
    def dataset(self) -> Dataset:
        return self.data.loaded.dataset

    @property
    def preprocessing(self) -> Preprocessing:
        return create_preprocessing(self.dataset, self.recipe.input_size)

    @property
    def precision(self) -> str:
        return select_precision(self.recipe.precision, self.device, self.spec.is_mostly_linear)

    @cached_property
    def images(self) -> CachedImages:
        return load_cached_images(self.dataset, self.preprocessing)

    @cached_property
    def targets(self) -> np.ndarray:
        return self.task.encode_targets(self.dataset, self.images.masks)

    def get_indices(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.data.split == split)

    def describe_training(self) -> list[str]:
        config, recipe = self.config, self.recipe
        budget = format_count(sum(config.steps), "step") if config.steps else format_count(recipe.epochs, "epoch")
        budget = budget if config.minutes is None else f"{config.minutes:g} min"
        held_out_count, duration = int(np.isin(self.data.split, ("val", "test")).sum()), ""
        if self.spec.name in OPTIONS_BY_BUDGET:
            minutes = estimate_scoring_minutes(held_out_count, recipe.input_size, self.model_config.depth, self.device)
            duration = f", in about {minutes} min" if minutes > 1 else ", within a minute"
        arguments = " ".join(f"--set {key}={config.options[key]}" for key in self.selected_keys)
        return [
            *[f"Selected for this task, device and budget: --model {self.spec.name} {arguments}"] * bool(arguments),
            f"Training {self.spec.name} at {recipe.input_size} px on {self.device.type}, in {self.precision}, for "
            f"{budget}. Then {held_out_count:,} held-out images are scored{duration}.",
            f"Each epoch is validated by the {self.task.selection_metric_label}.",
        ]

    def compute_digests(self) -> Digests:
        loaded, dataset = self.data.loaded, self.dataset
        digests: Digests = {
            "the set of images": _hash_lines(dataset.rows["image"]),
            "the content of the images": _hash_lines(loaded.digests),
            "the labels": _hash_lines([*dataset.classes, _hash_annotations(dataset)]),
            "the split": _hash_lines([*self.data.split, *loaded.groups]),
        }
        if self.config.teacher:
            digests["the teacher"] = hashlib.sha256(RunDirectory(Path(self.config.teacher)).read_weights()).hexdigest()
        return digests

    def create_manifest(self, path: Path, show_images: bool = True, process_count: int = 1) -> RunManifest:
        """Return the manifest of this run in the directory `path`, before any training."""
        versions = {"lesionkit": __version__, "python": platform.python_version()}
        return RunManifest(
            self.config.format_command(str(path), self.default_options, show_images),
            self.config,
            self.dataset.classes,
            self.dataset.mask_values,
            self.preprocessing,
            self.data.create_summary(),
            self.compute_digests(),
            {
                "device": self.device.type,
                "precision": self.precision,
                "ranks": process_count,
                "threads": torch.get_num_threads(),
            },
            versions | {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES},
        )


def create_preprocessing(dataset: Dataset, input_size: int) -> Preprocessing:
    return Preprocessing(input_size, crop_borders=dataset.modality == "fundus")


def resolve_run(requested_config: RunConfig, device: torch.device) -> ResolvedRun:
    """Load the data, and fill in everything that `requested_config` leaves open.

    A `--set` value comes from the last of these that has one: the model's recipe, `select_options`, the run in
    `--init`, and the user.
    """
    config = requested_config
    parent, teacher = (RunDirectory(Path(path)) if path else None for path in (config.init, config.teacher))
    if teacher:
        teacher.read_finished_manifest()  # fails before the data is read
    inherited = get_inherited_options(config, parent) if parent else {}
    model_name = config.model or (parent.record().settings.model if parent else "")
    if model_name:
        resolve_model_options(get_model_spec(model_name), config.recipe, inherited | config.options)  # likewise
    if parent:
        logger.info(f"Starting from {parent.path}, which does the task {parent.record().data['task']}.")
    target_types = get_target_types(get_model_spec(model_name).tasks if model_name else TASKS)
    data = load_split(config.data, config.data_options, config.split_options, target_types)
    if parent:
        data = exclude_inherited_leakage(data, parent)
    dataset = data.loaded.dataset
    task = create_task(data.loaded.task, dataset.classes, dataset.mask_values)
    task.validate_options(config.decision_options)
    if teacher:
        validate_teacher(data, task, teacher)

    spec, selected = get_model_spec(model_name or task.default_model), {}
    if not config.model and spec.name in OPTIONS_BY_BUDGET:
        minutes = config.minutes or select_minutes(int((data.split == "train").sum()), device)
        config = config if config.steps or "epochs" in config.options else replace(config, minutes=minutes)
        selected = {} if parent else select_options(spec.name, dataset, minutes, device, has_teacher=bool(teacher))
        if "input_size" in config.options:
            selected = {key: value for key, value in selected.items() if key != "start_size"}
    if (
        dataset.packed_images is not None
        and resolve_model_options(spec, config.recipe, {})[1].input_size <= _SMALL_IMAGE_SIZE
    ):
        inherited.setdefault("input_size", min(dataset.packed_images.shape[1], _SMALL_IMAGE_SIZE))
    model_config, recipe = resolve_model_options(spec, config.recipe, selected | inherited | config.options)
    default_options = asdict(spec.config) | asdict(spec.recipes[config.recipe]) | inherited
    if int(default_options["start_size"]) >= recipe.input_size:  # it is then disabled, unless it is set explicitly
        default_options["start_size"] = 0
    selected_keys = tuple(selected and selected | config.options)
    config = replace(config, model=spec.name, options=asdict(model_config) | asdict(recipe))
    return ResolvedRun(config, spec, model_config, recipe, data, task, device, default_options, selected_keys)


def _hash_annotations(dataset: Dataset) -> str:
    if dataset.has_masks:
        return _hash_lines(hashlib.sha256(Path(mask).read_bytes()).hexdigest() for mask in dataset.rows["mask"])
    return hashlib.sha256(dataset.labels.tobytes()).hexdigest()


def _hash_lines(items: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, items)).encode(errors="surrogateescape")).hexdigest()
