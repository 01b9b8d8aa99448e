"""A run's result, and the example images of its report, which are rendered from the dataset."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from typing import TypedDict

import pandas as pd

from lesionkit.data.dataset import Dataset
from lesionkit.data.io.images import UnreadableImageError
from lesionkit.data.io.masks import read_mask
from lesionkit.inference.predictor import Predictor
from lesionkit.reporting.caveats import list_caveats
from lesionkit.reporting.run_report import FoldResult, list_policy_notes
from lesionkit.reporting.thumbnails import Thumbnail, get_image_source, render_thumbnail
from lesionkit.runs.directory import RunDirectory
from lesionkit.runs.manifest import RunManifest
from lesionkit.tasks.base import Task
from lesionkit.tasks.types import Score


class RunResult(TypedDict):
    run: str
    sentence: str
    score: Score
    notes: list[str]


def read_fold(run: RunDirectory, manifest: RunManifest) -> FoldResult:
    return FoldResult(run.path.resolve().name, manifest, run.history(), run.metrics()["test"])


def read_result(run: RunDirectory) -> RunResult:
    """Return the test result of a finished run or of a pooled cross-validation."""
    runs = [run] if run.is_started else takewhile(lambda fold: fold.is_started, map(run.get_fold, count()))
    folds = [read_fold(fold, fold.read_finished_manifest()) for fold in runs]
    manifest, score = folds[0].manifest, run.metrics()["test"]
    notes = [] if run.is_started else [f"This pools the test images of {len(folds)} folds."]
    notes += [*list_caveats(manifest), *list_policy_notes(folds)]
    return RunResult(run=str(run.path), sentence=manifest.create_task().describe_score(score), score=score, notes=notes)


def render_examples(
    task: Task, outcomes: pd.DataFrame, dataset: Dataset, get_predictor: Callable[[int], Predictor]
) -> list[Thumbnail]:
    """Render the task's examples. `get_predictor` returns the model that predicted a row of `outcomes`.

    An image that has since been removed keeps its caption, so that it cannot fail a finished training.
    """
    indices = {image: index for index, image in enumerate(dataset.rows["image"].tolist())}
    thumbnails = []
    for row, caption in task.select_examples(outcomes):
        image, uri = outcomes["image"].iloc[row], ""
        if image in indices and task.is_dense:
            uri = _render_outlines(dataset, indices[image], get_predictor(row))
        elif image in indices:
            uri = render_thumbnail(get_image_source(dataset, indices[image]))
        thumbnails.append(Thumbnail(image, caption, uri))
    return thumbnails


def _render_outlines(dataset: Dataset, index: int, predictor: Predictor) -> str:
    """Predict the mask again, since masks are too large to keep for every test image."""
    source = get_image_source(dataset, index)
    (prediction,) = predictor.predict_prepared([predictor.prepare_image("", source)])
    with suppress(UnreadableImageError):
        if prediction.mask is not None:
            target = read_mask(dataset.rows["mask"].iloc[index], dataset.mask_values, prediction.geometry)
            return render_thumbnail(source, (target, prediction.mask))
    return ""
