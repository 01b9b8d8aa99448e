"""Pooling of the out-of-fold predictions of a cross-validation into one result."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pandas as pd

from lesionkit.data.readers.discovery import read_dataset
from lesionkit.errors import LesionkitError
from lesionkit.inference.loading import load_run_predictor
from lesionkit.reporting.page import write_page
from lesionkit.reporting.run_report import render_run_report
from lesionkit.runs.directory import METRICS_FILE, OUTCOME_FILES, REPORT_FILE, RunDirectory, format_json
from lesionkit.tasks.outcomes import read_outcomes, write_outcomes
from lesionkit.utils.outputs import OutputType, require_replaceable, write_output
from lesionkit.utils.text import format_truncated_list
from lesionkit.workflows.reporting import read_fold, render_examples

_POOLED_RESULT = OutputType("pooled result")


def pool_folds(output_directory: Path, runs: list[RunDirectory], show_images: bool) -> None:
    """Write the pooled metrics, outcomes and report into `output_directory`, which holds the finished `runs`.

    Files that are up to date are not written again, and edited ones are never replaced.
    """
    outcomes_path = output_directory / OUTCOME_FILES["test"]
    folds = [read_fold(run, run.read_finished_manifest()) for run in runs]
    manifest, tables = folds[0].manifest, [run.read_outcomes("test") for run in runs]
    outcomes = pd.concat(tables, ignore_index=True)
    if not outcomes["image"].is_unique or any(fold.manifest.classes != manifest.classes for fold in folds):
        raise LesionkitError(
            f"{format_truncated_list(run.path for run in runs)} are not the folds of one cross-validation: they share "
            "test images or differ in their classes. Train again with another --out."
        )
    if all((output_directory / name).is_file() for name in (METRICS_FILE, REPORT_FILE, OUTCOME_FILES["test"])):
        with suppress(ValueError):  # an edit can make the table unreadable
            if read_outcomes(outcomes_path).equals(outcomes):
                return
        require_replaceable(outcomes_path, _POOLED_RESULT)
    task = manifest.create_task()
    score, examples = task.compute_score(outcomes), None
    if show_images:
        dataset = read_dataset(manifest.settings.data, manifest.settings.data_options, {task.target_type})
        run_by_row = [run for run, table in zip(runs, tables, strict=True) for _ in table.index]
        load_predictor = cache(load_run_predictor)
        examples = render_examples(task, outcomes, dataset, lambda row: load_predictor(run_by_row[row], "cpu"))
    write_page(output_directory / REPORT_FILE, "report", render_run_report(task, folds, outcomes, score, examples))
    with write_output(output_directory / METRICS_FILE, _POOLED_RESULT) as temporary_path:
        temporary_path.write_bytes(format_json({"test": score}).encode())
    write_outcomes(outcomes, outcomes_path, _POOLED_RESULT)  # last, because it marks the other two as up to date
