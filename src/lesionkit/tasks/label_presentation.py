"""The terminal tables and report plots of a classification score."""

import numpy as np

from lesionkit.metrics.calibration import compute_reliability_bins
from lesionkit.metrics.classification import CLASS_METRICS, compute_class_curves
from lesionkit.tasks.label_scores import LabelScore
from lesionkit.tasks.types import Plot, Series, get_metric
from lesionkit.utils.text import TextTable, format_estimate

METRIC_LABELS = {
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "f1": "F1",
    "auc": "AUC",
}
_MAX_COLORED_CLASSES = 10
_HIGHLIGHTED_CLASSES = 5  # if there are more classes than that


def format_label_score(score: LabelScore) -> list[str | TextTable]:
    rows = {"balanced accuracy": ["balanced_accuracy"], "accuracy": ["accuracy"]}
    rows |= {f"macro {metric}": ["macro", metric] for metric in CLASS_METRICS}
    rows |= {"ODIR score, per patient": ["odir", "score"]} if "odir" in score else {}
    parts = score, score["most_probable"], score["trivial"]
    blocks: list[str | TextTable] = [
        TextTable(
            ["", "decision (95% CI)", "most probable class", f"always {score['trivial']['answer']}"],
            ([name, *(format_estimate(get_metric(part, *keys)) for part in parts)] for name, keys in rows.items()),
        ),
        TextTable(
            ["class", "images", *CLASS_METRICS],
            (
                [name, metrics["images"], *(format_estimate(get_metric(metrics, metric)) for metric in CLASS_METRICS)]
                for name, metrics in score["per_class"].items()
            ),
        ),
        f"Expected calibration error: {score['ece']:.3f}.",
    ]
    if sets := score["conformal"]:
        blocks.append(
            f"Conformal sets guarantee {sets['promised']:.0%} coverage, reached {format_estimate(sets['coverage'])}, "
            f"and have {sets['size']:.1f} classes on average."
        )
    if point := score["operating_point"]:
        blocks.append(
            f"Requested {point['asked']:.0%} sensitivity for {point['class']}: sensitivity "
            f"{format_estimate(point['sensitivity'])}, specificity {format_estimate(point['specificity'])}."
        )
    return blocks


def build_label_plots(
    score: LabelScore, targets: np.ndarray, probabilities: np.ndarray, confidences: tuple[np.ndarray, np.ndarray]
) -> list[Plot]:
    """Return the ROC, precision-recall and reliability plots. `targets` and `probabilities` are [images,classes]."""
    all_curves = zip(score["classes"], map(compute_class_curves, targets.T, probabilities.T), strict=True)
    curves, bins = {name: curve for name, curve in all_curves if curve}, compute_reliability_bins(*confidences)
    colored, color_note = list(curves), ""
    if len(curves) > _MAX_COLORED_CLASSES:
        colored = sorted(curves, key=lambda name: score["per_class"][name]["auc"]["value"] or 0)[:_HIGHLIGHTED_CLASSES]
        color_note = " The classes with the lowest AUC are colored, and all others gray."

    def build_series(x: str, y: str) -> list[Series]:
        faint = [Series(curve[x], curve[y], style="faint") for name, curve in curves.items() if name not in colored]
        return faint + [Series(curves[name][x], curves[name][y], name) for name in colored]

    diagonal = Series((0, 1), (0, 1), style="baseline")
    fractions = np.divide(bins["count"], sum(bins["count"])).tolist()
    return [
        Plot(
            "ROC",
            "1 − specificity",
            "Sensitivity",
            [diagonal, *build_series("false_positive_rate", "recall")],
            f"Each class against the rest. The dashed line is chance.{color_note}",
        ),
        Plot(
            "Precision and recall",
            "Sensitivity (recall)",
            "Precision",
            build_series("recall", "precision"),
            "Chance is each class's prevalence, where its curve ends.",
        ),
        Plot(
            "Reliability",
            "Predicted probability",
            "Observed frequency",
            [
                diagonal,
                Series(bins["confidence"], fractions, style="bars"),
                Series(bins["confidence"], bins["observed"], style="points"),
            ],
            "Calibrated probabilities lie on the dashed line. Gray bars show the fraction of the probabilities in "
            f"each bin. Expected calibration error: {score['ece']:.3f}.",
        ),
    ]
