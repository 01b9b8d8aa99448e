"""The report of one run, or of the pooled folds of a cross-validation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from lesionkit.config.run_config import NO_PHOTOGRAPHS
from lesionkit.data.class_names import get_full_name
from lesionkit.reporting.caveats import list_caveats
from lesionkit.reporting.page import get_page_type, render_page
from lesionkit.reporting.thumbnails import OUTLINE_COLORS, Thumbnail
from lesionkit.runs.manifest import History, RunManifest
from lesionkit.tasks.base import Task
from lesionkit.tasks.types import Plot, Score, Series

_MAX_MARKED_EPOCHS = 20
# The gallery with its legend, then any image that an editor has moved out of it. Released reports must match too.
_GALLERY = re.compile(rb'(?:<(?:div class="legend"|p class="aside")>[^\n]*\n)?<div class="gallery.*?</div>', re.DOTALL)
_IMAGE = re.compile(rb"<img\b[^>]*\bdata:image/[^>]*>", re.IGNORECASE)
_COMMAND = re.compile(rb"(<pre>lesionkit train [^<]*)(?<! %b)</pre>" % NO_PHOTOGRAPHS.encode())


@dataclass(frozen=True)
class FoldResult:
    """One trained model. An ordinary run is a single fold."""

    name: str
    manifest: RunManifest
    history: History
    score: Score  # on its own test images


def list_policy_notes(folds: Sequence[FoldResult]) -> list[str]:
    return _merge_notes(folds, lambda manifest: manifest.create_card().rule.notes)


def render_run_report(
    task: Task, folds: Sequence[FoldResult], outcomes: pd.DataFrame, score: Score, examples: list[Thumbnail] | None
) -> bytes:
    """Render the report. `outcomes` and `score` cover all `folds`, and `examples` is None for a page without images."""
    manifest = folds[0].manifest
    full_names = {name: get_full_name(name, manifest.data["kind"]) for name in task.classes}
    return render_page(
        "report",
        task.report_template,
        **task.build_report_context(outcomes, score),
        task=task,
        folds=folds,
        manifest=manifest,
        score=score,
        sentence=task.describe_score(score),
        caveats=list_caveats(manifest),
        full_names={name: full_name for name, full_name in full_names.items() if full_name.lower() != name.lower()},
        data_notes=_merge_notes(folds, lambda manifest: manifest.data["notes"]),
        policy_notes=list_policy_notes(folds),
        plots=task.build_plots(outcomes, score),
        training_plots=_build_training_plots(folds, task.selection_metric_label),
        examples=examples,
        outline_colors=OUTLINE_COLORS,
    )


def remove_report_images(page: bytes) -> bytes:
    """Return the report `page` without its images. It is edited, not rendered again, so a user's changes remain.

    The result has a valid checksum only if `page` had one.
    """
    page_type = get_page_type("report")
    body = page_type.strip_checksum(page)
    html = _IMAGE.sub(b"", _GALLERY.sub(b"<p>This page was written without photographs.</p>", body or page))
    html = _COMMAND.sub(rb"\1 %b</pre>" % NO_PHOTOGRAPHS.encode(), html)
    return page_type.append_checksum(html) if body else html


def _build_training_plots(folds: Sequence[FoldResult], selection_metric_label: str) -> list[Plot]:
    """Return the loss and the validation score by epoch, with one series for each of `folds`."""

    def build_series(fold: FoldResult, column: str) -> Series:
        epochs, values = ([row[key] for row in fold.history] for key in ("epoch", column))
        label = fold.name if len(folds) > 1 else ""
        return Series(epochs, values, label, "points" if len(epochs) <= _MAX_MARKED_EPOCHS else "line")

    losses, scores = ([build_series(fold, column) for fold in folds] for column in ("loss", "validation_score"))
    caption = (
        f"The {selection_metric_label}, which selected the checkpoint. It is computed without test-time augmentation "
        "and calibration, so it differs from the final validation score."
    )
    return [
        Plot("Training loss", "Epoch", "Loss", losses, "On augmented training images.", has_unit_axes=False),
        Plot("Validation score", "Epoch", "Score", scores, caption, has_unit_axes=False),
    ]


def _merge_notes(folds: Sequence[FoldResult], get_notes: Callable[[RunManifest], Sequence[str]]) -> list[str]:
    """Return each distinct note, prefixed with the names of its folds unless all `folds` have it."""
    fold_names: dict[str, list[str]] = {}
    for fold in folds:
        for note in dict.fromkeys(get_notes(fold.manifest)):
            fold_names.setdefault(note, []).append(fold.name)
    return [note if len(names) == len(folds) else f"{', '.join(names)}: {note}" for note, names in fold_names.items()]
