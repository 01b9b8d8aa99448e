"""From class logits to decisions: calibration, the decision rule and the predictions table."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lesionkit.config.options import DecisionOptions
from lesionkit.data.dataset import Dataset
from lesionkit.data.io.images import Geometry
from lesionkit.errors import LesionkitError
from lesionkit.metrics.calibration import clip_infinite_logits, estimate_class_frequencies
from lesionkit.metrics.conformal import select_calibration_groups
from lesionkit.tasks.base import Task
from lesionkit.tasks.label_scores import LabelScore
from lesionkit.tasks.label_thresholds import add_conformal_sets, add_operating_point, parse_operating_point
from lesionkit.tasks.outcomes import get_groups
from lesionkit.tasks.prediction_tables import Row, write_submission
from lesionkit.tasks.types import DecisionPolicy, Prediction
from lesionkit.utils.text import join_labels

_DECISION_RULES = ("balanced", "probable", "argmax")
_FIXED_COLUMNS = ("image", "prediction", "most_probable", "set", "unfamiliar", "error")


class LabelDecisions(Task[LabelScore]):
    """The part of `LabelTask` that fits and applies the decision policy."""

    model_outputs = ("logits", "activations")
    uses_decision_options = True

    @abstractmethod
    def _fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, training_labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the shift, each [classes]."""

    @abstractmethod
    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Apply `apply_activation` to an array [...,classes]."""

    @abstractmethod
    def _select_most_probable(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a boolean mask in the shape of `probabilities`, [...,classes]."""

    @abstractmethod
    def _apply_policy(self, probabilities: np.ndarray, policy: DecisionPolicy) -> np.ndarray:
        """Return a boolean mask [classes] of the decisions for one image."""

    def _find_normal_class(self, training_labels: np.ndarray) -> str | None:
        return None

    def validate_options(self, options: DecisionOptions) -> None:
        if options.decision not in _DECISION_RULES:
            raise LesionkitError(f"`decision` must be one of {', '.join(_DECISION_RULES)}, got '{options.decision}'.")
        if not 0 < options.coverage < 1:
            raise LesionkitError(f"`coverage` must be > 0 and < 1, such as 0.9, got {options.coverage:g}.")
        if options.sensitivity:
            parse_operating_point(options.sensitivity, self.classes)

    def select_calibration_images(self, validation: Dataset) -> np.ndarray:
        return select_calibration_groups(validation.labels, get_groups(validation.rows))

    def fit_policy(
        self, logits: np.ndarray | None, validation: Dataset, training: Dataset, options: DecisionOptions
    ) -> DecisionPolicy:
        assert logits is not None
        logits, groups = clip_infinite_logits(logits), get_groups(validation.rows)
        held_out = self.select_calibration_images(validation)
        labels, training_labels = self.align_dataset(validation).labels, self.align_dataset(training).labels
        scale, shift = self._fit_calibration(logits[~held_out], labels[~held_out], training_labels)
        probabilities, frequencies = self._compute_probabilities(scale * logits + shift), training_labels.mean(0)
        # "argmax" undoes the shift: its thresholds are the probabilities of an image whose logits are all zero.
        thresholds = {
            "balanced": estimate_class_frequencies(
                probabilities[~held_out], np.maximum(frequencies, 0.5 / len(training))
            ),
            "probable": self._compute_probabilities(np.zeros_like(shift)),
            "argmax": self._compute_probabilities(shift),
        }[options.decision]
        policy = DecisionPolicy(
            scale=tuple(scale.tolist()),
            shift=tuple(shift.tolist()),
            decision=options.decision,
            thresholds=tuple(thresholds.tolist()),
            frequencies=tuple(frequencies.tolist()),
            normal_class=self._find_normal_class(training_labels),
        )
        policy = add_conformal_sets(
            policy, self.classes, probabilities[held_out], labels[held_out], groups[held_out], options.coverage
        )
        if not options.sensitivity:
            return policy
        index, sensitivity = parse_operating_point(options.sensitivity, self.classes)
        rows = labels[:, index]
        return add_operating_point(
            policy, self.classes[index], sensitivity, probabilities[rows, index], groups[rows], held_out[rows]
        )

    def validate_policy(self, policy: DecisionPolicy) -> None:
        super().validate_policy(policy)
        self._require_value_per_output(policy, "thresholds", "frequencies")

    def create_prediction(
        self, outputs: np.ndarray, policy: DecisionPolicy, geometry: Geometry | None = None
    ) -> Prediction:
        probabilities = np.asarray(outputs, np.float64)
        decisions, conformal_set = self._apply_policy(probabilities, policy), None
        if policy.set_thresholds:
            # The decision always belongs to the set, which can only raise its coverage.
            members = decisions | (probabilities >= policy.set_thresholds)
            conformal_set = tuple(self.classes[i] for i in np.argsort(-probabilities, kind="stable") if members[i])
        return Prediction(
            prediction=join_labels(self._get_names(decisions)),
            probabilities=dict(zip(self.classes, probabilities.tolist(), strict=True)),
            labels=self._get_names(decisions),
            most_probable=join_labels(self._get_names(self._select_most_probable(probabilities))),
            conformal_set=conformal_set,
        )

    @property
    def value_columns(self) -> list[str]:
        class_columns = [f"{name} (class)" if name in _FIXED_COLUMNS else name for name in self.classes]
        return [*class_columns, "most_probable", "set"]

    def format_values(self, prediction: Prediction) -> Row:
        probabilities = (float(f"{value:.7g}") for value in (prediction.probabilities or {}).values())
        conformal_set = "" if prediction.conformal_set is None else join_labels(prediction.conformal_set)
        return [*probabilities, prediction.most_probable, conformal_set]

    def write_predictions(self, predictions: Iterable[Prediction], path: Path, format: str = "table") -> None:
        if format == "table":
            super().write_predictions(predictions, path)
        else:
            write_submission(predictions, self.classes, path, format)

    def _get_names(self, class_mask: np.ndarray) -> tuple[str, ...]:
        return tuple(self.classes[index] for index in np.flatnonzero(class_mask))
