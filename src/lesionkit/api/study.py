"""`study`: reproduce a results table, with one run for each row and seed."""

import gc
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Unpack, cast

from lesionkit.api.train import train
from lesionkit.config.options import DataOptions, DecisionOptions, PathLike, RunKeywords, SplitOptions
from lesionkit.config.run_config import RunConfig
from lesionkit.data.splitting.protocols import apply_protocol_options
from lesionkit.errors import LesionkitError
from lesionkit.hardware import select_device
from lesionkit.models.configuration import list_model_options, resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.studies.declaration import SIZE_LABELS, Study, StudyRow, read_study, slugify
from lesionkit.studies.directory import StudyDirectory
from lesionkit.studies.results import StudyTable
from lesionkit.studies.writers import write_tables
from lesionkit.tasks.base import Task
from lesionkit.training.distributed import DistributedContext
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.outputs import OverwriteError
from lesionkit.utils.progress import logger
from lesionkit.utils.text import create_unknown_name_error, format_truncated_list
from lesionkit.workflows.image_privacy import resolve_image_visibility
from lesionkit.workflows.resolution import resolve_run
from lesionkit.workflows.study_table import StudyTableBuilder

_PATH_OPTIONS = ("labels", "images", "masks", "split")  # these may move, because their content has a digest


@validate_arguments
def study(
    name: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    seeds: int | None = None,
    steps: int | None = None,
    rows: str | Iterable[str] | None = None,
    recipe: str | None = None,
    options: Mapping[str, object] | None = None,
    leak_free: bool = False,
    teacher: PathLike | None = None,
    device: str = "auto",
    photographs: bool = True,
    **keywords: Unpack[RunKeywords],
) -> StudyTable:
    """Train the runs of a study that `out` does not have yet, and write its table there.

    Args:
        name: A built-in study, or the path of a TOML file.
        data: The dataset, as for `train`.
        out: A new directory, or the directory of this study to resume it.
        seeds: The number of runs per row. By default the study's.
        steps: The budget of each run. By default the study's.
        rows: The names of the rows to train, as a list or comma-separated. By default all that have a model.
        recipe: "default", or "paper" for the models that have one. By default the study's.
        options: `--set` keys. Each applies to the rows whose model has it, unless the row sets it.
        leak_free: Whether to use the grouped split in place of the paper's protocol.
        teacher: A run whose predictions are distilled into every run.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        photographs: Whether the reports of the runs show images.
        **keywords: The data, split and decision options of `train`, such as `labels` and `images`.

    Returns:
        The table, with `title`, `facts` and `rows`. A failed row has an `error`, and does not stop the others.
    """
    if any(count is not None and count < 1 for count in (seeds, steps)):
        raise LesionkitError(f"`seeds` and `steps` must be >= 1, got seeds={seeds} and steps={steps}.")
    if DistributedContext.from_environment().world_size > 1:
        raise LesionkitError("A study runs in one process. Start it without torchrun.")
    declaration, directory = read_study(name), StudyDirectory(Path(out))
    directory.read_settings()  # refuses a directory with other files before anything is written to it
    photographs = resolve_image_visibility(directory.path, directory.list_all_runs(), photographs, resume=True)
    torch_device, selected_rows, options = select_device(device), select_rows(declaration, rows), dict(options or {})
    steps, recipe = steps or (None if "epochs" in options else declaration.steps), recipe or declaration.recipe
    declaration = declaration.model_copy(update={"steps": steps, "recipe": recipe, "set": declaration.set | options})
    configs = create_row_configs(declaration, recipe, options, steps)

    # The data is resolved once for all rows, so that an error in it is not recorded as the failure of a row.
    teacher_path = os.fspath(teacher) if teacher else None
    config = replace(configs[selected_rows[0].slug], data=os.fspath(data), teacher=teacher_path)
    values = declaration.train | {key: value for key, value in keywords.items() if value is not None}
    config = _apply_option_groups(config, values, leak_free)
    resolved = resolve_run(config, torch_device)
    _validate_task(declaration, resolved.task)

    overrides = config.data_options.get_overrides() | config.split_options.get_overrides()
    overrides |= config.decision_options.get_overrides()
    stored = {k: v for k, v in overrides.items() if k not in _PATH_OPTIONS} | ({"teacher": "given"} if teacher else {})
    settings = {
        slug: {"model": row_config.model, "recipe": row_config.recipe, "steps": steps, **row_config.options, **stored}
        for slug, row_config in configs.items()
    }
    train_row = partial(train, steps=steps, device=device, teacher=teacher, resume=True, photographs=photographs)
    builder, keywords = StudyTableBuilder(declaration, resolved, directory), cast(RunKeywords, overrides)
    errors: dict[str, str] = {}
    with directory.acquire_lock(settings, resolved.compute_digests()):
        write_tables(builder.build_table(errors), directory.path)  # refuses an edited table before any training
        # Seeds are the outer loop, so that an interrupted study has a run for every row.
        for seed, row in product(range(seeds or declaration.seeds), selected_rows):
            run, config = directory.get_run(row.slug, seed), configs[row.slug]
            if row.slug in errors or run.is_finished:
                continue
            with suppress(OverwriteError):  # an edit made meanwhile is reported at the end, after all training
                write_tables(builder.build_table(errors), directory.path)
            logger.info(f"\n{row.name}, seed {seed}")
            try:
                train_row(
                    data, run, model=row.model, recipe=config.recipe, options=config.options, seed=seed, **keywords
                )
            except OSError:
                raise  # a full disk would fail every row
            except Exception as error:  # a third-party model can raise any exception
                errors[row.slug] = str(error) if isinstance(error, LesionkitError) else repr(error)
                logger.info(f"Failed: {errors[row.slug]}")
            gc.collect()
        write_tables(table := builder.build_table(errors), directory.path)
    return table


def create_row_configs(
    study: Study, recipe: str, overrides: Mapping[str, object], steps: int | None
) -> dict[str, RunConfig]:
    """Return the validated model, recipe and `--set` keys of each row that has a model, by its slug.

    A shared key applies to each model that has it. A row's own keys take precedence, since they define the row.
    """
    shared_options, configs, used_keys = {**study.set, **overrides}, {}, set()
    for row in (row for row in study.rows if row.model):
        try:
            spec = get_model_spec(row.model)
            keys = {option.key for option in list_model_options(spec)} - row.set.keys()
            options = {key: value for key, value in shared_options.items() if key in keys} | row.set
            recipe_name = "default" if recipe == "paper" and recipe not in spec.recipes else recipe
            model_values, recipe_values = map(asdict, resolve_model_options(spec, recipe_name, options))
        except LesionkitError as error:
            raise LesionkitError(f"The row {row.name}: {error}") from error
        if steps and "epochs" in options:
            raise LesionkitError(f"The row {row.name} has both `epochs` and `steps`. Give only one of them.")
        used_keys |= keys
        parsed_options = {key: (model_values | recipe_values)[key] for key in options}
        configs[row.slug] = RunConfig(data="", model=row.model, recipe=recipe_name, options=parsed_options)
    if unused_keys := [key for key in shared_options if key not in used_keys]:
        remedy = "Give a key of `lesionkit models NAME` that not every row sets."
        raise create_unknown_name_error("shared setting", unused_keys[0], used_keys, remedy)
    return configs


def select_rows(study: Study, rows: str | Iterable[str] | None) -> list[StudyRow]:
    runnable = {row.slug: row for row in study.rows if row.model}
    names = [name for name in (rows.split(",") if isinstance(rows, str) else rows or ()) if name.strip()]
    if unknown := [name for name in names if slugify(name) not in runnable]:
        raise LesionkitError(f"The study has no row '{unknown[0]}' with a model. Choose from: {', '.join(runnable)}.")
    return [runnable[slug] for slug in dict.fromkeys(map(slugify, names)) or runnable]


def _apply_option_groups(config: RunConfig, keywords: Mapping[str, object], leak_free: bool) -> RunConfig:
    """Return `config` with the options in `keywords`. If `leak_free`, a protocol sets only the task and classes."""
    data_options, split_options = DataOptions.from_keywords(keywords), SplitOptions.from_keywords(keywords)
    if split_options.folds is not None:
        raise LesionkitError("A study repeats its runs over seeds, on one split. Remove `folds` from its [train].")
    if protocol := split_options.protocol:
        data_options = apply_protocol_options(protocol, data_options)
        split_options = replace(split_options, protocol=None if leak_free else protocol)
    decision_options = DecisionOptions.from_keywords(keywords)
    return replace(config, data_options=data_options, split_options=split_options, decision_options=decision_options)


def _validate_task(study: Study, task: Task) -> None:
    """Raise `LesionkitError` if a metric, the positive class or a model of `study` does not apply to `task`."""
    metrics = [*task.metric_labels, *SIZE_LABELS]
    if unknown := ", ".join(metric for metric in study.measures if metric not in metrics):
        raise LesionkitError(f"The task {task.name} has no metric {unknown}. Choose from: {', '.join(metrics)}.")
    if study.percent and not task.has_fraction_metrics:
        raise LesionkitError(f"The metrics of the task {task.name} are not fractions. Remove `percent` from the study.")
    if study.positive and not (task.class_metrics and study.positive in task.classes):
        classes = format_truncated_list(task.classes, 30) if task.class_metrics else "none for this task"
        raise LesionkitError(f"`positive` must be a class with its own metrics ({classes}), got {study.positive!r}.")
    if names := [row.name for row in study.rows if row.model and task.name not in get_model_spec(row.model).tasks]:
        raise LesionkitError(f"The rows {', '.join(names)} do not support the task {task.name}. A study has one task.")
