"""The score of single-label and multi-label classification, as metrics.json stores it."""

from typing import NotRequired, TypedDict

from lesionkit.metrics.precision_bins import PrecisionBin
from lesionkit.tasks.types import Metric, PrimaryMetric, Score


class ClassMetrics(TypedDict):
    precision: Metric
    recall: Metric
    specificity: Metric
    f1: Metric
    auc: Metric


class PerClassMetrics(ClassMetrics):
    images: int


class OdirMetrics(TypedDict):
    patients: int
    score: Metric
    kappa: Metric
    f1: Metric
    auc: Metric


class DecisionMetrics(TypedDict):
    accuracy: Metric
    macro: ClassMetrics  # over the classes that occur
    per_class: dict[str, PerClassMetrics]
    odir: NotRequired[OdirMetrics]  # only for ODIR's labels, if every patient is known


class ModelMetrics(DecisionMetrics):
    balanced_accuracy: PrimaryMetric


class BaselineMetrics(DecisionMetrics):
    balanced_accuracy: Metric
    answer: str  # the majority class


class ConformalMetrics(TypedDict):
    promised: float
    coverage: Metric
    size: float  # the mean number of classes in a set
    per_class: dict[str, Metric]


OperatingPoint = TypedDict(
    "OperatingPoint", {"class": str, "asked": float, "promised": bool, "sensitivity": Metric, "specificity": Metric}
)


class LabelScore(Score, ModelMetrics):
    most_probable: ModelMetrics  # of predicting the most probable class, in place of the decision rule
    trivial: BaselineMetrics
    ece: float  # expected calibration error
    conformal: ConformalMetrics | None
    operating_point: OperatingPoint | None
    precision_bins: NotRequired[dict[str, list[PrecisionBin]]]


class ClassificationScore(LabelScore):
    confusion: list[list[int]]  # [true class][predicted class]


def check_label_score(score: LabelScore) -> LabelScore:
    """Raise `ValueError` if the parts of a stored `score` contradict each other."""
    classes = set(score["classes"])
    parts: list[DecisionMetrics] = [score, score["most_probable"], score["trivial"]]
    if not classes or any(part["per_class"].keys() != classes for part in parts):
        raise ValueError("per_class must have one entry for each of classes")
    if "precision_bins" in score and score["precision_bins"].keys() != classes:
        raise ValueError("precision_bins must have one entry for each of classes")
    if len({"odir" in part for part in parts}) > 1:
        raise ValueError("odir must be in the score, in most_probable and in trivial, or in none of them")
    return score
