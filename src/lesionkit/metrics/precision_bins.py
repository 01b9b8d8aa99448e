"""The precision of a class's decisions, by the decided class's probability and by whether it was the most probable.

A class's overall precision describes no single decision: it pools those at 99% with those that the decision rule
made at 12%. Exports store the bins, so the edges are fixed and each bin aggregates many groups.
"""

from collections.abc import Iterable
from typing import Annotated, TypedDict

import numpy as np
from pydantic import AfterValidator

from lesionkit.metrics.bootstrap import Bootstrap
from lesionkit.utils.text import MetricEstimate

_BIN_EDGES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
_MIN_GROUP_COUNT = 10


def _require_defined(estimate: MetricEstimate) -> MetricEstimate:
    if None in estimate.values():
        raise ValueError("value, low and high must all be numbers")
    return estimate


class PrecisionBin(TypedDict):
    min_probability: float  # inclusive
    max_probability: float  # exclusive, except for 1
    most_probable: bool
    images: int
    precision: Annotated[MetricEstimate, AfterValidator(_require_defined)]


def compute_precision_bins(
    probabilities: np.ndarray, is_most_probable: np.ndarray, is_correct: np.ndarray, groups: np.ndarray
) -> list[PrecisionBin]:
    """Return the bins with at least 10 groups. Each array has one value per decision for one class."""
    bin_indices = np.digitize(probabilities, _BIN_EDGES[1:-1])
    bins: list[PrecisionBin] = []
    for index, most_probable in sorted(set(zip(bin_indices.tolist(), is_most_probable.tolist(), strict=True))):
        mask = (bin_indices == index) & (is_most_probable == most_probable)
        if len(np.unique(groups[mask])) >= _MIN_GROUP_COUNT:
            samples = Bootstrap(groups[mask]).sample_ratios({"precision": (is_correct[mask], mask[mask])})
            bins.append(
                {
                    "min_probability": _BIN_EDGES[index],
                    "max_probability": _BIN_EDGES[index + 1],
                    "most_probable": most_probable,
                    "images": int(mask.sum()),
                    "precision": samples["precision"].estimate_mean(),
                }
            )
    return bins


def find_precision_bin(bins: Iterable[PrecisionBin], probability: float, is_most_probable: bool) -> PrecisionBin | None:
    """Return the bin that a decision falls into, or None if that bin was not stored."""
    for candidate in bins:
        upper_bound = candidate["max_probability"] if candidate["max_probability"] < 1 else np.inf
        if candidate["min_probability"] <= probability < upper_bound and candidate["most_probable"] == is_most_probable:
            return candidate
    return None
