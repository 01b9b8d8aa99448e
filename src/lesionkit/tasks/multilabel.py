"""Multi-label classification: any number of labels for each image, each with its own threshold."""

from collections.abc import Mapping

import numpy as np

from lesionkit.data.class_names import resolve_class_index
from lesionkit.data.dataset import TargetType
from lesionkit.metrics import odir
from lesionkit.metrics.bootstrap import BootstrapSamples
from lesionkit.metrics.calibration import fit_temperature_scaling
from lesionkit.tasks.label_scores import LabelScore
from lesionkit.tasks.labels import LabelTask
from lesionkit.tasks.outcomes import get_groups
from lesionkit.tasks.prediction_tables import compute_submission_scores
from lesionkit.tasks.types import DecisionPolicy, Outcomes, Tensor


class MultilabelTask(LabelTask):
    name = "multilabel"
    target_type = TargetType.MULTI_LABEL
    distillation_temperature = 1.0
    report_template = "multilabel.html"
    _baseline_template = "the baseline that predicts each label's majority value"

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(logits.float(), targets)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def build_report_context(self, outcomes: Outcomes, score: LabelScore) -> Mapping[str, object]:
        """Return "label_counts": each label's true positives, false negatives, false positives and true negatives."""
        cells = 2 * self._get_matrix(outcomes, "true") + self._get_matrix(outcomes, "decided")
        counts = (np.bincount(column, minlength=4)[::-1].tolist() for column in cells.T)
        return {"label_counts": dict(zip(self.classes, counts, strict=True))}

    def _fit_calibration(
        self, logits: np.ndarray, labels: np.ndarray, training_labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Calibrate each label as two classes, absent and present, of which the first has the logit 0."""
        fits = [
            fit_temperature_scaling(np.c_[np.zeros_like(x), x], np.c_[~y, y], np.bincount(training_y, minlength=2))
            for x, y, training_y in zip(logits.T, labels.T, training_labels.T, strict=True)
        ]
        return np.array([scale for scale, _ in fits]), np.array([shift[1] - shift[0] for _, shift in fits])

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        from scipy.special import expit

        return expit(logits)

    def _select_most_probable(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities >= 0.5

    def _apply_policy(self, probabilities: np.ndarray, policy: DecisionPolicy) -> np.ndarray:
        thresholds = np.array(policy.thresholds)
        if policy.operating_class is not None:
            thresholds[self.classes.index(policy.operating_class)] = policy.operating_threshold
        decisions = probabilities >= thresholds
        if policy.normal_class not in (None, policy.operating_class) and decisions.sum() > 1:
            decisions[self.classes.index(policy.normal_class)] = False
        return decisions

    def _find_normal_class(self, training_labels: np.ndarray) -> str | None:
        """Return the label "normal" if it never occurs with another. A predicted disease then suppresses it."""
        index = resolve_class_index("normal", self.classes)
        if index is None or (training_labels[training_labels[:, index]].sum(1) > 1).any():
            return None
        return self.classes[index]

    def _select_confidences(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probabilities.ravel(), targets.ravel()

    def _estimate_metrics(
        self, outcomes: Outcomes, prefix: str, auc: BootstrapSamples, resample_count: int
    ) -> dict[str, object]:
        """Add the ODIR challenge's per-patient score if the labels are ODIR's and every patient is known."""
        metrics = super()._estimate_metrics(outcomes, prefix, auc, resample_count)
        order = odir.find_label_order(self.classes)
        if order is None or (outcomes["patient"] == "").any():
            return metrics
        patients, decisions = list(outcomes.groupby("patient").indices.values()), self._get_matrix(outcomes, prefix)
        probabilities = decisions if prefix == "trivial" else self._get_matrix(outcomes, "p")
        scores = compute_submission_scores(probabilities, decisions)
        patient_targets, patient_scores = (
            np.stack([odir.merge_eyes(matrix[np.ix_(rows, order)]) for rows in patients])
            for matrix in (self._get_matrix(outcomes, "true"), scores)
        )
        groups = get_groups(outcomes)[[rows[0] for rows in patients]]
        estimates = odir.compute_challenge_score(patient_targets, patient_scores, groups, resample_count)
        return metrics | {"odir": {"patients": len(patients), **estimates}}
