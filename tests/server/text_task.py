"""A task whose predictions have only their text: no probabilities, labels or mask."""

import numpy as np

from lesionkit.data.dataset import TargetType
from lesionkit.tasks.mean_metrics import MeanMetricTask
from lesionkit.tasks.types import Prediction


class GradeTask(MeanMetricTask):
    """Regresses the class index."""

    name = "grade"
    target_type = TargetType.SINGLE_LABEL
    metric_labels = {"absolute_error": "absolute error"}  # noqa: RUF012
    primary_metric = "absolute_error"
    is_higher_better = has_fraction_metrics = False
    output_names = ("grade",)
    model_outputs = ("logits", "activations")

    def encode_targets(self, dataset, masks):
        return dataset.labels.argmax(1).astype(np.float32)[:, None]

    def compute_loss(self, logits, targets):
        return (logits.float() - targets).square().mean()

    def apply_activation(self, logits):
        return logits

    def create_prediction(self, outputs, policy, geometry=None):
        return Prediction(prediction=f"{outputs[0]:.2f}")

    def compute_metrics(self, prediction, target):
        return {"absolute_error": abs(float(prediction.prediction) - float(target[0]))}
