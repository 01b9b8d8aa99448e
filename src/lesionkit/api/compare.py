"""`compare`: rank runs on validation data, so that model selection does not bias the test scores."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from lesionkit.config.options import PathLike
from lesionkit.errors import LesionkitError
from lesionkit.reporting.caveats import list_caveats
from lesionkit.reporting.page import get_page_type, render_page, write_page
from lesionkit.reporting.text import VERDICT_LABELS
from lesionkit.runs.directory import OUTCOME_FILES, RunDirectory
from lesionkit.tasks.types import get_metric
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.outputs import require_replaceable
from lesionkit.utils.text import MetricEstimate, format_truncated_list

_INTERPRETATION = (
    "Runs are ranked on the validation images. These also selected each run's checkpoint and fitted any decision rule, "
    "so their scores are slightly optimistic. Report the test scores, but do not select a run by them.",
    "A difference is that run minus the first, on the same images, with a 95% confidence interval from a bootstrap "
    "over groups. If the interval includes 0, it is not statistically significant. The intervals are not corrected for "
    "multiple comparisons, and exclude the variance between training runs, which other values of --seed would show.",
)


class Difference(MetricEstimate):
    verdict: Literal["better", "worse", "within noise"]


class RankedRun(TypedDict):
    run: str
    model: str
    parameters: int
    training_seconds: float
    prediction_milliseconds: float
    command: str
    val: MetricEstimate
    val_difference: Difference | None  # this run minus the first; None for the first
    test: MetricEstimate
    test_difference: Difference | None


class Ranking(TypedDict):
    sentence: str
    task: str
    classes: list[str]
    layout: str
    headline: str  # the key of the primary metric
    images: dict[str, int]  # by split
    trivial: dict[str, MetricEstimate]  # the baseline, by split
    runs: list[RankedRun]  # the best first
    notes: list[str]


class Comparison(TypedDict):
    sentence: str
    rankings: list[Ranking]
    notes: list[str]
    page: str
    how_to_read: list[str]


class _Run:
    def __init__(self, path: Path) -> None:
        directory = RunDirectory(path)
        self.name, self.manifest = str(path), directory.read_finished_manifest()
        if not any((path / name).exists() for name in OUTCOME_FILES.values()):
            raise LesionkitError(
                f"{path} has no per-image outcomes, as is usual for a bundled model, so it cannot be ranked. "
                f"Score it on your data instead: lesionkit evaluate {path} DATA"
            )
        self.task, self.scores = self.manifest.create_task(), directory.metrics()
        self.outcomes = {split: directory.read_outcomes(split) for split in OUTCOME_FILES}
        self.estimates = {split: get_metric(self.scores[split], self.task.primary_metric) for split in OUTCOME_FILES}
        # Runs are ranked together if all of these are equal.
        self.conditions = {
            "task": self.task.name,
            "set of classes": frozenset(self.task.classes),
            # Two datasets may have the same file names. For segmentation, the digest covers the masks too.
            "set of images": self.manifest.digests["the content of the images"],
            "split": self._collect_rows(["image"]),
            "labeling": self._collect_rows(["image", *sorted(self.task.target_columns)]),
        }

    def _collect_rows(self, columns: list[str]) -> tuple[frozenset[object], ...]:
        return tuple(frozenset(table[columns].itertuples(index=False, name=None)) for table in self.outcomes.values())


@validate_arguments
def compare(runs: PathLike | Iterable[PathLike], out: PathLike | None = None) -> Comparison:
    """Rank finished runs by their primary metric on the validation images, and write the result as an HTML page.

    Args:
        runs: Two or more run directories.
        out: The page. By default comparison.html in the working directory.

    Returns:
        A summary `sentence`, `notes`, the path of the `page`, and `rankings`: one for each set of runs that have the
        same task, classes, images and split, with its `runs` from best to worst.
    """
    runs = [runs] if isinstance(runs, str | os.PathLike) else runs
    paths, page = {Path(run).resolve(): Path(run) for run in runs}.values(), Path(out or "comparison.html")
    if len(paths) < 2:
        raise LesionkitError(f"`runs` must be two or more different run directories, got {len(paths)}.")
    require_replaceable(page, get_page_type("comparison"))
    groups: dict[object, list[_Run]] = {}
    for run in map(_Run, paths):
        groups.setdefault(tuple(run.conditions.values()), []).append(run)
    rankings = [_rank_runs(group) for group in groups.values()]
    first, *others = (group[0] for group in groups.values())
    sentence, notes = rankings[0]["sentence"], [_describe_mismatch(first, other) for other in others]
    if others:
        sentence = f"These {len(paths)} runs cannot be ranked together: they were evaluated under different conditions."
        notes.append("To rank runs together, train them on the same data and classes, with --split RUN.")
    how_to_read = list(_INTERPRETATION) if len(groups) < len(paths) else []
    result = Comparison(sentence=sentence, rankings=rankings, notes=notes, page=str(page), how_to_read=how_to_read)
    tasks = {run.task.name: run.task for run in (first, *others)}
    html = render_page("comparison", "comparison.html", **result, tasks=tasks, verdict_labels=VERDICT_LABELS)
    write_page(page, "comparison", html)
    return result


def _describe_mismatch(first: _Run, other: _Run) -> str:
    condition = next(name for name, value in first.conditions.items() if other.conditions[name] != value)
    return f"{other.name} has a different {condition} than {first.name}, so their scores are not comparable."


def _rank_runs(runs: list[_Run]) -> Ranking:
    sign = -1 if runs[0].task.is_higher_better else 1
    ranked = sorted(runs, key=lambda run: math.inf if (x := run.estimates["val"]["value"]) is None else sign * x)
    best, task = ranked[0], ranked[0].task
    rows = [_build_row(run, best) for run in ranked]
    notes = list(dict.fromkeys(caveat for run in runs for caveat in list_caveats(run.manifest)))
    decision_options = [run.manifest.settings.decision_options for run in runs]
    if len({(options.decision, options.sensitivity) for options in decision_options}) > 1:
        notes.append("The runs use different decision rules, which contributes to any difference between them.")
    if len({run.manifest.data["images"]["train"] for run in runs}) > 1:
        notes.append("The runs were trained on different numbers of images.")
    return {
        "sentence": _describe_ranking(rows, task.metric_labels[task.primary_metric]),
        "task": task.name,
        "classes": list(task.classes),
        "layout": best.manifest.data["layout"],
        "headline": task.primary_metric,
        "images": {split: best.scores[split]["images"] for split in OUTCOME_FILES},
        "trivial": {
            split: task.get_baseline_metric(best.scores[split], task.primary_metric) for split in OUTCOME_FILES
        },
        "runs": rows,
        "notes": notes,
    }


def _build_row(run: _Run, best: _Run) -> RankedRun:
    assert run.manifest.training is not None
    return {
        "run": run.name,
        "model": run.manifest.settings.model,
        "parameters": run.manifest.training.parameters,
        "training_seconds": run.manifest.training.seconds,
        "prediction_milliseconds": run.manifest.training.prediction_milliseconds,
        "command": run.manifest.command,
        "val": run.estimates["val"],
        "val_difference": None if run is best else _estimate_difference(run, best, "val"),
        "test": run.estimates["test"],
        "test_difference": None if run is best else _estimate_difference(run, best, "test"),
    }


def _estimate_difference(run: _Run, best: _Run, split: str) -> Difference:
    # The bootstrap uses the groups of `outcomes`. One run may have ignored the ids, so the coarser groups are used.
    outcomes, best_outcomes = run.outcomes[split], best.outcomes[split]
    if best_outcomes["group"].nunique() < outcomes["group"].nunique():
        outcomes = outcomes.assign(group=outcomes["image"].map(best_outcomes.set_index("image")["group"]))
    estimate = run.task.estimate_paired_difference(outcomes, best_outcomes)
    low, high = estimate["low"] or 0, estimate["high"] or 0
    low, high = (low, high) if run.task.is_higher_better else (-high, -low)
    return {**estimate, "verdict": "better" if low > 0 else "worse" if high < 0 else "within noise"}


def _describe_ranking(rows: list[RankedRun], metric_label: str) -> str:
    def list_runs(key: Literal["val_difference", "test_difference"], verdict: str) -> str:
        return format_truncated_list((r["run"] for r in rows if (delta := r[key]) and delta["verdict"] == verdict), 3)

    if len(rows) == 1:
        return f"{rows[0]['run']} is not ranked: no other run was evaluated under the same conditions."
    tied, better = list_runs("val_difference", "within noise"), list_runs("test_difference", "better")
    lead = f"but its lead over {tied} is not" if tied else "and its lead is"
    sentence = (
        f"{metric_label} on the validation images ranks {rows[0]['run']} first, {lead} statistically significant."
    )
    return f"{sentence} On the test images, {better} performed better." if better else sentence
