"""`train`: from a directory of images to a tested model and its report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Unpack, cast

from lesionkit.config.options import DataOptions, DecisionOptions, OptionValue, PathLike, RunKeywords, SplitOptions
from lesionkit.config.run_config import RunConfig
from lesionkit.errors import LesionkitError
from lesionkit.hardware import select_device
from lesionkit.reporting.text import describe_data
from lesionkit.runs.directory import RunDirectory
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.seeding import seed_generators
from lesionkit.training.tensorboard import require_tensorboard
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.files import make_private_directory
from lesionkit.utils.progress import logger
from lesionkit.workflows.cross_validation import pool_folds
from lesionkit.workflows.feasibility import report_out_of_memory, require_trainable
from lesionkit.workflows.image_privacy import resolve_image_visibility
from lesionkit.workflows.resolution import resolve_run
from lesionkit.workflows.training import train_run


@validate_arguments
def train(
    data: PathLike,
    out: PathLike,
    *,
    model: str | None = None,
    recipe: str = "default",
    options: Mapping[str, object] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    steps: int | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    init: PathLike | None = None,
    teacher: PathLike | None = None,
    resume: bool = False,
    photographs: bool = True,
    tensorboard: bool = False,
    **keywords: Unpack[RunKeywords],
) -> RunDirectory:
    """Split the data without data leakage, train, test once, and write a run directory with its report.

    Args:
        data: A directory, a label table, or "fashion-mnist", "cifar10" or "svhn".
        out: The run directory. With `folds`, it holds a run for each fold and their pooled results.
        model: A name from `list_models`, `timm/NAME` or `smp/ARCHITECTURE/ENCODER`. By default the task selects one.
        recipe: "default", or "paper" for a model that has one.
        options: The `--set` keys of the model and the recipe.
        epochs: The budget in epochs. Give at most one of `epochs`, `minutes` and `steps`.
        minutes: The budget in minutes, validation included.
        steps: The budget in steps, or the stage lengths that a timed run recorded.
        seed: Seeds training, not the split. The random state of the calling program is restored.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        init: A run whose weights training starts from.
        teacher: A run whose predictions are distilled into this one.
        resume: Whether to continue the run in `out`.
        photographs: Whether the report shows images.
        tensorboard: Whether to write curves to `out`/tensorboard.
        **keywords: The command's options `task`, `classes`, `versus_rest`, `target`, `group`, `labels`, `images`,
            `masks`, `kind`, `split`, `split_seed`, `protocol`, `folds`, `fold`, `decision`, `sensitivity` and
            `coverage`.

    Returns:
        The finished run.
    """
    requested_config = RunConfig(
        data=os.fspath(data),
        model=model or "",
        recipe=recipe,
        options=cast(dict[str, OptionValue], {**(options or {}), **({} if epochs is None else {"epochs": epochs})}),
        minutes=minutes,
        steps=() if steps is None else (steps,) if isinstance(steps, int) else tuple(steps),
        seed=seed,
        init=None if init is None else os.fspath(init),
        teacher=None if teacher is None else os.fspath(teacher),
        data_options=DataOptions.from_keywords(keywords),
        split_options=SplitOptions.from_keywords(keywords),
        decision_options=DecisionOptions.from_keywords(keywords),
    )
    requested_config.validate_request()
    if tensorboard:
        require_tensorboard()
    output, context = RunDirectory(Path(out)), DistributedContext.from_environment()
    configs = _expand_folds(output, requested_config) if keywords.get("fold") is None else {output: requested_config}
    if context.is_main_process:
        _require_available(output, next(iter(configs)), resume)
        photographs = resolve_image_visibility(output.path, configs, photographs, resume)
    torch_device = select_device(device, context.local_rank)
    # Validating the options and pooling the folds also build models, which draws random numbers.
    with context.join_process_group(torch_device), seed_generators(seed, torch_device):
        for run, config in configs.items():
            resolved = resolve_run(config, torch_device)
            require_trainable(resolved.spec, resolved.model_config, resolved.recipe, len(resolved.task.output_names))
            for line in describe_data(resolved.data.create_summary()):
                logger.info(line)
            if context.is_main_process and not run.is_finished:
                make_private_directory(output.path)
            with (
                run.acquire_lock(resume) if context.is_main_process else nullcontext(),
                report_out_of_memory(resolved.recipe),
            ):
                train_run(resolved, run, context, photographs, tensorboard)
        if context.is_main_process and output not in configs:
            pool_folds(output.path, list(configs), photographs)
    return output


def _expand_folds(output: RunDirectory, config: RunConfig) -> dict[RunDirectory, RunConfig]:
    """Return the directory and config of each fold, or of the single run if `config` has no folds."""
    options = config.split_options
    if options.folds is None or options.folds < 2:
        return {output: config}
    return {output.get_fold(i): replace(config, split_options=replace(options, fold=i)) for i in range(options.folds)}


def _require_available(output: RunDirectory, first_run: RunDirectory, resume: bool) -> None:
    if first_run != output and output.is_started:
        raise LesionkitError(f"{output.path} holds a single run, not a cross-validation. Choose another --out.")
    if first_run.path.exists():
        first_run.require_available(resume)
    else:
        output.require_available(resume=False)
