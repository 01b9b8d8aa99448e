"""The values that tasks exchange with the rest of the package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, cast

import numpy as np
from pydantic import AfterValidator

from lesionkit.data.io.images import Geometry
from lesionkit.utils.text import MetricEstimate

if TYPE_CHECKING:
    import pandas as pd
    import torch

# These aliases are evaluated lazily, so annotations import neither pandas nor PyTorch.
type Outcomes = pd.DataFrame  # one row per image; see `tasks.outcomes`
type Tensor = torch.Tensor
# What a model returns: logits [B,outputs], capsule activations [B,outputs] in [0, 1], or logits [B,outputs,H,W].
ModelOutput = Literal["logits", "activations", "pixel_logits"]


@dataclass(frozen=True)
class DecisionPolicy:
    """The calibration and thresholds that were fitted on validation data. run.json and exports store it as `rule`."""

    scale: tuple[float, ...]  # calibrated logits are scale * logits + shift, per output
    shift: tuple[float, ...]
    notes: tuple[str, ...] = ()  # which guarantees could not be given, and why
    decision: str = "balanced"
    # Single-label: the class with the highest probability / threshold. Multi-label: each label that reaches its own.
    thresholds: tuple[float, ...] = ()
    frequencies: tuple[float, ...] = ()  # of each class among the training images, for the baseline
    coverage: float | None = None  # the guarantee of the conformal sets; None if there are no sets
    set_thresholds: tuple[float, ...] = ()  # a class is in the conformal set at or above its threshold
    covered_classes: tuple[str, ...] = ()  # the guarantee holds for each of these, and jointly for the others
    normal_class: str | None = None  # multi-label: the label that any other label suppresses
    operating_class: str | None = None  # predicted if and only if its probability reaches `operating_threshold`
    operating_threshold: float = 0.0
    operating_sensitivity: float | None = None  # the requested value
    operating_promised: bool = False  # whether there were enough calibration images for a guarantee


@dataclass(frozen=True)
class Prediction:
    """A model's prediction for one image.

    Attributes:
        image: The image's path or name.
        prediction: The decision as text. Several labels are joined by "; ".
        probabilities: The calibrated probability of each class. None for masks.
        mask: From a segmentation model, class indices [H,W] at the size of the upright image.
        unfamiliar: Whether the image is out-of-distribution.
        error: Why the file could not be read, or "".
        labels: The classes in `prediction`.
        most_probable: The most probable class, which the decision rule may overrule.
        conformal_set: The classes of the conformal set, most probable first. None without a coverage guarantee.
        geometry: With a mask, the part of the image that the model saw.
    """

    image: str = ""
    prediction: str = ""
    probabilities: dict[str, float] | None = None
    mask: np.ndarray | None = None
    unfamiliar: bool = False
    error: str = ""
    labels: tuple[str, ...] = ()
    most_probable: str = ""
    conformal_set: tuple[str, ...] | None = None
    geometry: Geometry | None = None


@dataclass(frozen=True)
class Series:
    x: Sequence[float]
    y: Sequence[float]
    label: str = ""  # for the legend
    style: Literal["line", "points", "baseline", "faint", "bars"] = "line"


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    caption: str = ""
    has_unit_axes: bool = True  # both axes run from 0 to 1


def _check_bounds(estimate: MetricEstimate) -> MetricEstimate:
    if (estimate["low"] is None) != (estimate["high"] is None):
        raise ValueError("low and high must both be numbers or both be null")
    return estimate


def _check_interval(estimate: MetricEstimate) -> MetricEstimate:
    if (estimate["value"] is None) != (estimate["low"] is None):
        raise ValueError("value, low and high must all be numbers or all be null")
    return estimate


Metric = Annotated[MetricEstimate, AfterValidator(_check_bounds)]  # a baseline has no confidence interval
PrimaryMetric = Annotated[Metric, AfterValidator(_check_interval)]


class Subgroup(TypedDict):
    """Also holds a `MetricEstimate` for each of the task's `subgroup_metrics`."""

    name: str
    images: int
    groups: int


class Score(TypedDict):
    """The keys that every task's score has. It also holds the task's metrics, and the baseline's under "trivial"."""

    task: str
    headline: str  # the key of the primary metric
    classes: list[str]
    images: int
    groups: int
    unfamiliar: float  # the fraction of the images that are out-of-distribution
    subgroups: dict[str, list[Subgroup]]  # by "sex", "age" and "site", where the data records them


def get_metric(score: Mapping[str, object], *keys: str) -> MetricEstimate:
    """Return `score[keys[0]][keys[1]]...`, or an undefined estimate if a key is missing or its value is None."""
    for key in keys:
        score = cast(Mapping[str, object], score.get(key) or {})
    return cast(MetricEstimate, score or {"value": None, "low": None, "high": None})
