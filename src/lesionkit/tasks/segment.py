"""Semantic segmentation: one class for each pixel. Class 0 is the background."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, cast, get_type_hints

import numpy as np
from PIL import Image
from pydantic import AfterValidator

from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.io.images import Geometry
from lesionkit.data.io.masks import BINARY_MASK_VALUES, read_mask, restore_mask, write_mask
from lesionkit.errors import LesionkitError
from lesionkit.metrics.segmentation import OVERLAP_METRICS, compute_overlap_metrics
from lesionkit.tasks.base import Task
from lesionkit.tasks.mask_files import write_masks
from lesionkit.tasks.mean_metrics import MeanMetricTask
from lesionkit.tasks.prediction_tables import Row
from lesionkit.tasks.types import DecisionPolicy, Metric, Outcomes, Prediction, Score, Tensor
from lesionkit.utils.text import join_labels

_METRIC_LABELS = {
    "jaccard": "Jaccard",
    "thresholded_jaccard": "Thresholded Jaccard",
    "dice": "Dice",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}


class SegmentationTask(MeanMetricTask):
    """Metrics are computed at the ground-truth mask's own size, and averaged over the foreground classes."""

    name = "segment"
    target_type = TargetType.MASK
    metric_labels = _METRIC_LABELS
    primary_metric = "jaccard"
    model_outputs = ("pixel_logits",)
    default_model = "dino-masks"
    distillation_temperature = 1.0
    report_template = "segment.html"
    baseline_label = "the mean training mask"
    _baseline_key = "mean_mask"

    def __init__(self, classes: tuple[str, ...], mask_values: tuple[int, ...] = ()) -> None:
        if len(mask_values) not in (0, len(classes)):
            raise ValueError(f"mask_values must have {len(classes)} values, one for each class")
        default_values = BINARY_MASK_VALUES if len(classes) == 2 else tuple(range(len(classes)))
        super().__init__(classes, mask_values or default_values)
        self.subgroup_metrics = ("jaccard", "dice")

    def match_outputs(self, source: Task, modality: str) -> dict[int, int]:
        matches = super().match_outputs(source, modality)
        if len(self.classes) == len(source.classes) and len(matches) <= 1:
            return {index: index for index in range(len(self.classes))}  # other mask values: 0/1/2 and 0/128/255
        return matches

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        from torch.nn import functional

        from lesionkit.nn import IoULoss

        return functional.cross_entropy(logits.float(), targets) + IoULoss()(logits, targets)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def reduce_validation_logits(self, logits: np.ndarray, target: np.ndarray) -> float:
        """Return the Jaccard index at the model's input size."""
        return float(compute_overlap_metrics(target, logits.argmax(0), len(self.classes))[:, 0].mean())

    def create_prediction(
        self, outputs: np.ndarray, policy: DecisionPolicy, geometry: Geometry | None = None
    ) -> Prediction:
        assert geometry is not None
        mask = restore_mask(outputs, geometry)
        labels = tuple(name for index, name in enumerate(self.classes) if index and (mask == index).any())
        return Prediction(prediction=join_labels(labels), mask=mask, labels=labels, geometry=geometry)

    def select_explained_output(self, prediction: Prediction) -> str:
        return (prediction.labels or self.classes[1:])[0]

    def compute_reference(self, training_targets: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        indices = np.arange(len(self.classes))[:, None, None]
        mean_mask = sum((mask == indices) / len(training_targets) for mask in training_targets)
        return {self._baseline_key: np.asarray(mean_mask, np.float32)}

    def compute_metrics(self, prediction: Prediction, target: np.ndarray) -> dict[str, float]:
        """Return each metric and, if there are several foreground classes, also `METRIC:CLASS`."""
        assert prediction.mask is not None
        mask = prediction.mask
        if mask.shape != target.shape:
            height, width = target.shape
            mask = np.asarray(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))
        per_class = compute_overlap_metrics(target, mask, len(self.classes))
        metrics = dict(zip(OVERLAP_METRICS, per_class.mean(0), strict=True))
        if len(per_class) > 1:
            for name, values in zip(self.classes[1:], per_class, strict=True):
                metrics |= {f"{metric}:{name}": value for metric, value in zip(OVERLAP_METRICS, values, strict=True)}
        return metrics

    def compute_score(self, outcomes: Outcomes) -> Score:
        """Add "per_class": the metrics of each foreground class."""
        score, names = super().compute_score(outcomes), self.classes[1:]
        if len(names) > 1:
            per_class: object = {n: self._estimate_means(outcomes, OVERLAP_METRICS, suffix=f":{n}") for n in names}
        else:
            per_class = {names[0]: {metric: score.get(metric) for metric in OVERLAP_METRICS}}
        return cast(Score, {**score, "per_class": per_class})

    @classmethod
    def get_score_schema(cls) -> object:
        metrics = TypedDict("ClassMetrics", dict.fromkeys(OVERLAP_METRICS, Metric))  # type: ignore[misc]
        keys = get_type_hints(super().get_score_schema(), include_extras=True) | {"per_class": dict[str, metrics]}
        return Annotated[TypedDict("SegmentationScore", keys), AfterValidator(_check_score)]  # type: ignore[operator]

    @property
    def value_columns(self) -> list[str]:
        return [f"{name} {unit}" for name in self.classes[1:] for unit in ("pixels", "share")]

    def format_values(self, prediction: Prediction) -> Row:
        return [value for area in self._measure_areas(prediction).values() for value in area.values()]

    def build_response_fields(self, prediction: Prediction, score: Score) -> Mapping[str, object]:
        assert prediction.mask is not None
        write_mask(prediction.mask, self.mask_values, file := io.BytesIO())
        return {"areas": self._measure_areas(prediction), "mask": base64.b64encode(file.getvalue()).decode()}

    def write_predictions(self, predictions: Iterable[Prediction], path: Path, format: str = "table") -> None:
        if format not in ("table", "isic"):
            raise LesionkitError(f"Masks cannot be written in the format '{format}'. Use isic, or leave out --format.")
        if format == "isic" and len(self.classes) > 2:
            raise LesionkitError("ISIC takes masks of one class, and this model has several. Leave out --format.")
        values = BINARY_MASK_VALUES if format == "isic" else self.mask_values
        write_masks(predictions, values, path, allow_renaming=format == "table")

    def _create_target_loader(self, dataset: Dataset) -> Callable[[int, Prediction], np.ndarray]:
        paths, values = dataset.rows["mask"].tolist(), dataset.mask_values
        return lambda index, prediction: read_mask(paths[index], values, prediction.geometry, prediction.image)

    def _get_score_columns(self, score: Score) -> dict[str, tuple[str, ...]]:
        per_class = {name: ("per_class", name) for name in self.classes[1:]} if len(self.classes) > 2 else {}
        return super()._get_score_columns(score) | per_class

    def _measure_areas(self, prediction: Prediction) -> dict[str, dict[str, float]]:
        mask = prediction.mask
        assert mask is not None
        counts = {name: int(np.count_nonzero(mask == index)) for index, name in enumerate(self.classes) if index}
        return {name: {"pixels": count, "share": float(f"{count / mask.size:.7g}")} for name, count in counts.items()}


def _check_score(score: Mapping[str, Any]) -> object:
    if not score["per_class"] or set(score["per_class"]) != set(score["classes"][1:]):
        raise ValueError("per_class must have one entry for each of classes")
    if any(None in part["jaccard"].values() for part in (score, score["trivial"], *score["per_class"].values())):
        raise ValueError("jaccard's value, low and high must all be numbers")
    return score
