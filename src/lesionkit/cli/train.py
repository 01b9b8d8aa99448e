"""`lesionkit train`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import BadParameter, Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.options import define_option
from lesionkit.cli.printing import print_json, print_result

if TYPE_CHECKING:
    from lesionkit.runs.directory import RunDirectory

_OPTIONS = {
    "model": define_option("See `lesionkit models`.", "NAME"),
    "recipe": define_option("default, or paper.", "NAME", default="default"),
    "assignments": define_option("See `lesionkit models NAME`. Repeatable.", "KEY=VALUE", list[str], name="--set"),
    "epochs": define_option("The number of epochs.", value_type=int),
    "minutes": define_option("The time budget for the whole schedule, validation included.", value_type=float),
    "steps": define_option("The number of steps, or the stage lengths that a timed run recorded.", "N"),
    "seed": define_option("Seeds training, not the split.", value_type=int, default=0),
    "device": (options.Device, "auto"),
    "init": define_option("Start from this run's weights.", "RUN"),
    "teacher": define_option("Distill this run's predictions into the model.", "RUN"),
    "resume": define_option("Continue the interrupted run in --out.", None, bool, False, "--resume"),
    "photographs": (options.Photographs, True),
    "tensorboard": define_option("Also write curves to RUN/tensorboard.", None, bool, False, "--tensorboard"),
    **options.DATASET_OPTIONS,
    "folds": define_option("Cross-validate: K runs and a pooled report.", "K", int),
    "fold": define_option("With --folds, train only the fold with this zero-based index.", value_type=int),
    "decision": define_option(
        "Predict for the best balanced accuracy, the most probable class, or the highest raw score.",
        value_type=Literal["balanced", "probable", "argmax"],
        default="balanced",
    ),
    "sensitivity": define_option("An operating point: mel=0.95.", "CLASS=FRACTION"),
    "coverage": define_option("How often a conformal set must contain the true class.", value_type=float, default=0.9),
}
RunOutput = Annotated[str, Option(metavar="RUN", help="The run directory to write.")]


@options.add_options(_OPTIONS)
def train(data: options.Data, out: RunOutput, *, json: options.Json = False, **keywords: Any) -> None:
    """Split the data without data leakage, train, test and write a report."""
    overrides, steps = options.parse_assignments(keywords.pop("assignments")), _parse_steps(keywords.pop("steps"))
    with prepare_training("The same command with --resume continues from the last complete epoch."):
        run = lesionkit.train(data, out, options=overrides, steps=steps, **keywords)
    print_run(run, json)


@contextmanager
def prepare_training(resume_hint: str) -> Iterator[None]:
    """Configure this process for training, and log `resume_hint` if the block is interrupted."""
    from lesionkit.hardware import configure_allocator
    from lesionkit.utils.progress import logger

    configure_allocator()
    os.environ["MPLBACKEND"] = "svg"  # a notebook's backend may not be installed in this environment
    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"Interrupted. {resume_hint}")
        raise


def print_run(run: "RunDirectory", as_json: bool) -> None:
    from lesionkit.runs.directory import REPORT_FILE
    from lesionkit.training.distributed import DistributedContext
    from lesionkit.workflows.reporting import read_result

    if DistributedContext.from_environment().is_main_process:
        (print_json if as_json else print_result)(read_result(run))
        if not as_json:
            print(f"Report: {run.path / REPORT_FILE}")


def _parse_steps(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"expected an integer, got '{text}'.", param_hint="--steps") from None
