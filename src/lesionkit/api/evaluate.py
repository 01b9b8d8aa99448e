"""`evaluate`: a model's score on its own test split, or on other labeled data."""

from pathlib import Path
from typing import NotRequired, TypedDict, Unpack

import numpy as np

from lesionkit.api.load import load
from lesionkit.config.options import DataKeywords, DataOptions, PathLike
from lesionkit.errors import LesionkitError
from lesionkit.inference.predictor import Predictor
from lesionkit.tasks.base import Task
from lesionkit.tasks.registry import get_target_types
from lesionkit.tasks.types import Score
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.progress import track_progress
from lesionkit.utils.threads import map_in_threads

_MAX_EXPECTED_OOD_FRACTION = 0.05


class EvaluationResult(TypedDict):
    task: str
    sentence: str  # the primary metric and its baseline
    score: Score
    notes: list[str]
    seen_images: NotRequired[int]
    seen_score: NotRequired[Score]


@validate_arguments
def evaluate(
    model: PathLike, data: PathLike | None = None, *, device: str = "auto", **keywords: Unpack[DataKeywords]
) -> EvaluationResult:
    """Score a model.

    Args:
        model: A run directory or an exported .onnx file.
        data: Other labeled data. Without it, the result is the stored score of the run's own test split.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        **keywords: The command's options `classes`, `versus_rest`, `target`, `group`, `labels`, `images` and `masks`.

    Returns:
        The `task`, the `score`, a `sentence` and `notes`. The `seen_images` of `data`, which share a group with an
        image that the model was trained or validated on, are excluded from `score` and have their own `seen_score`.
    """
    options = DataOptions.from_keywords(keywords)
    if data is None and options != DataOptions():
        raise LesionkitError("The options for reading data require `data`. Give it after the model, or omit them.")
    predictor = load(model, device)
    if data is not None:
        return _evaluate_dataset(predictor, Path(data), options)
    return _build_result(predictor.task, predictor.metrics, ["This is the run's own test split.", *predictor.notes])


def _build_result(task: Task, score: Score, notes: list[str]) -> EvaluationResult:
    return {"task": task.name, "sentence": task.describe_score(score), "score": score, "notes": notes}


def _evaluate_dataset(predictor: Predictor, data: Path, options: DataOptions) -> EvaluationResult:
    from lesionkit.data.loading import load_data
    from lesionkit.data.splitting.duplicates import match_duplicates

    task = predictor.task
    loaded = load_data(data, options, get_target_types(task.evaluation_tasks))
    dataset = task.align_dataset(loaded.dataset)
    is_seen = np.isin(loaded.groups, loaded.groups[match_duplicates(loaded.perceptual_hashes, predictor.seen_hashes)])
    if is_seen.all():
        raise LesionkitError(
            f"The model was trained or validated on all {len(dataset):,} images of {data}, or on others of the same "
            "lesions or patients, so none can be scored. Give other data, or omit it for the run's own test score."
        )
    names = dataset.rows["image"].tolist()
    sources = [Path(path) for path in dataset.rows["path"]] if dataset.packed_images is None else dataset.packed_images
    prepared = map_in_threads(lambda row: predictor.prepare_image(names[row], sources[row]), range(len(dataset)))
    predictions = track_progress(predictor.predict_prepared(prepared), "predicting", len(dataset))
    outcomes = task.build_outcomes(predictions, dataset, predictor.card.rule, {})
    score = task.compute_score(outcomes[~is_seen].reset_index(drop=True))
    result = _build_result(task, score, list(dataset.notes))
    result["seen_images"] = int(is_seen.sum())
    if score["unfamiliar"] > _MAX_EXPECTED_OOD_FRACTION:
        result["notes"].append(
            f"{score['unfamiliar']:.0%} of these images are out-of-distribution, so the model's calibration and "
            "coverage guarantee may not hold for them. They count in the score."
        )
    if is_seen.any():
        result["seen_score"] = task.compute_score(outcomes[is_seen].reset_index(drop=True))
        result["notes"].append(
            f"{is_seen.sum():,} of {len(dataset):,} images are excluded from this score: the model was trained or "
            "validated on them, on duplicates of them, or on other images of the same lesion or patient."
        )
    return result
