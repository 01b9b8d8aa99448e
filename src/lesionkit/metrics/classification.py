"""Metrics of single-label and multi-label classification."""

import numpy as np

from lesionkit.metrics.bootstrap import Bootstrap, BootstrapSamples

CLASS_METRICS = ("precision", "recall", "specificity", "f1", "auc")
MAX_CURVE_POINTS = 200


def sample_decision_metrics(
    bootstrap: Bootstrap, targets: np.ndarray, decisions: np.ndarray, is_multilabel: bool
) -> dict[str, BootstrapSamples]:
    """Sample the metrics of boolean `decisions` against boolean `targets`, both [images,classes].

    Returns:
        "precision", "recall", "specificity" and "f1" with one row per class, and "accuracy" and "balanced_accuracy"
        with the rows whose mean is that metric.
    """
    true_positives, is_correct = targets & decisions, targets == decisions
    ratios = {
        "accuracy": (is_correct.mean(1) if is_multilabel else is_correct.all(1), np.ones(len(targets))),
        "precision": (true_positives, decisions),
        "recall": (true_positives, targets),
        "specificity": (~targets & ~decisions, ~targets),
        "f1": (true_positives, targets / 2 + decisions / 2),
    }
    samples, is_present = bootstrap.sample_ratios(ratios), targets.any(0)
    samples["precision"].values[~is_present] = samples["f1"].values[~is_present] = np.nan
    # If it were undefined, never predicting a class would raise the macro mean.
    samples["precision"].values[is_present & ~decisions.any(0)] = 0
    recall, specificity = samples["recall"], samples["specificity"][is_present]
    return samples | {"balanced_accuracy": recall.concatenate(specificity) if is_multilabel else recall}


def compute_class_curves(is_positive: np.ndarray, scores: np.ndarray) -> dict[str, list[float]] | None:
    """Return up to `CURVE_POINTS` ROC and precision-recall points of one class, or None if all images have one label.

    Only reports may call this, because the lite installation has no scikit-learn. Both arrays are [images].
    """
    from sklearn.metrics import precision_recall_curve, roc_curve

    if is_positive.all() or not is_positive.any():
        return None
    false_positive_rate, recall, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    precision = precision_recall_curve(is_positive, scores)[0][::-1]
    precision[0] = precision[1]  # undefined before the first threshold, where scikit-learn gives 1
    # The points are spaced evenly along the ROC curve, since a rare class's recall rises within a few images.
    indices = np.unique(np.searchsorted(recall + false_positive_rate, np.linspace(0, 2, MAX_CURVE_POINTS)))
    points = {"recall": recall, "false_positive_rate": false_positive_rate, "precision": precision}
    return {name: values[indices].round(4).tolist() for name, values in points.items()}
