"""Single-label classification: exactly one class for each image."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from lesionkit.data.class_names import REST_CLASS
from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.errors import LesionkitError
from lesionkit.metrics.calibration import fit_temperature_scaling
from lesionkit.tasks.base import Task
from lesionkit.tasks.label_scores import ClassificationScore, LabelScore
from lesionkit.tasks.labels import LabelTask
from lesionkit.tasks.types import DecisionPolicy, Outcomes, Tensor


class ClassificationTask(LabelTask):
    name = "classify"
    target_type = TargetType.SINGLE_LABEL
    distillation_temperature = 2.0  # exposes the order of the improbable classes
    report_template = "classify.html"
    _score_type = ClassificationScore
    _baseline_template = "the majority-class baseline, {}"

    @property
    def evaluation_tasks(self) -> tuple[str, ...]:
        """One class against the rest is determined by all of an image's labels, as in training."""
        return (self.name, "multilabel") if self.classes[1:] == (REST_CLASS,) else (self.name,)

    def align_dataset(self, dataset: Dataset) -> Dataset:
        dataset = super().align_dataset(dataset)
        if (dataset.labels.sum(1) != 1).any():
            raise LesionkitError(
                "The model predicts one class per image, and the data has several. Add --task classify."
            )
        return dataset

    def match_outputs(self, source: Task, modality: str) -> dict[int, int]:
        matches = super().match_outputs(source, modality)
        if self.classes[1:] == (REST_CLASS,) and matches.get(0) != 0:
            matches.pop(1, None)  # the complement of a different class
        return matches

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(logits.float(), targets)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def compute_score(self, outcomes: Outcomes) -> ClassificationScore:
        targets, decisions = (self._get_matrix(outcomes, prefix).astype(float) for prefix in ("true", "decided"))
        confusion = (targets.T @ decisions).astype(int).tolist()
        return cast(ClassificationScore, {**super().compute_score(outcomes), "confusion": confusion})

    def build_report_context(self, outcomes: Outcomes, score: LabelScore) -> Mapping[str, object]:
        """Return "confusions": the nonzero cells, largest first, each with its fraction of the true class."""
        counts = np.array(cast(ClassificationScore, score)["confusion"])
        totals = counts.sum(1)
        cells = [
            {"true": true, "predicted": predicted, "count": count, "fraction": count / totals[true]}
            for (true, predicted), count in zip(np.argwhere(counts).tolist(), counts[counts > 0].tolist(), strict=True)
        ]
        return {"confusions": sorted(cells, key=lambda cell: -cell["count"])}

    def _fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, training_labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        scale, shift = fit_temperature_scaling(logits, labels, training_labels.sum(0))
        return np.full(len(shift), scale), shift

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import softmax

        return softmax(logits, axis=-1)

    def _select_most_probable(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(-1)[..., None] == np.arange(len(self.classes))

    def _apply_policy(self, probabilities: np.ndarray, policy: DecisionPolicy) -> np.ndarray:
        ratios = probabilities / policy.thresholds
        if policy.operating_class is not None:
            index = self.classes.index(policy.operating_class)
            ratios[index] = np.inf if probabilities[index] >= policy.operating_threshold else -np.inf
        return self._select_most_probable(ratios)

    def _select_confidences(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mask = self._select_most_probable(probabilities)
        return probabilities[mask], targets[mask]
