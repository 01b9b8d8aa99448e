"""Estimates over several runs that differ only in their seed and were scored on the same images."""

import math
from collections.abc import Sequence

import numpy as np

from lesionkit.metrics.bootstrap import BootstrapSamples, estimate_difference
from lesionkit.utils.text import MetricEstimate


def get_seed_values(runs: Sequence[BootstrapSamples]) -> np.ndarray:
    """Return the observed metric of each run, [runs]."""
    return np.array([np.nanmean(run.values[:, 0]) for run in runs])


def estimate_seed_mean(runs: Sequence[BootstrapSamples]) -> MetricEstimate:
    """Estimate the mean of `runs`. The confidence interval covers only the test images, which more seeds do not add."""
    return _average_runs(runs).estimate_mean()


def estimate_seed_difference(first: Sequence[BootstrapSamples], second: Sequence[BootstrapSamples]) -> MetricEstimate:
    """Estimate the mean of the runs `first` minus that of the runs `second`.

    The test images and the seeds are independent sources of error, so the margins of the paired bootstrap and of
    Welch's t interval over the seeds are added in quadrature. With a single run on either side, only the former counts.
    """
    estimate = estimate_difference(_average_runs(first), _average_runs(second))
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None or high is None or min(len(first), len(second)) < 2:
        return estimate
    margin = _compute_welch_margin(get_seed_values(first), get_seed_values(second))
    low, high = value - math.hypot(value - low, margin), value + math.hypot(high - value, margin)
    limit = 1.0 if first[0].is_fraction else math.inf
    return {"value": value, "low": max(low, -limit), "high": min(high, limit)}


def _average_runs(runs: Sequence[BootstrapSamples]) -> BootstrapSamples:
    values, support = np.mean([run.values for run in runs], 0), np.mean([run.effective_group_counts for run in runs], 0)
    return BootstrapSamples(values, support, runs[0].is_fraction)


def _compute_welch_margin(first: np.ndarray, second: np.ndarray) -> float:
    from scipy.stats import ttest_ind

    # The margin is shift-invariant. Without the shift, SciPy warns of precision loss for seeds with equal values.
    low, high = ttest_ind(first - first[0], second - second[0], equal_var=False).confidence_interval()
    return float(np.nan_to_num(high - low)) / 2  # NaN if both variances are 0
