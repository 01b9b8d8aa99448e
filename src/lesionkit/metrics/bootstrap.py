"""95% confidence intervals from a bootstrap over groups.

The errors on one patient's images are correlated, so each resample gives one random weight to a whole group. The
weights are exponential (Rubin's Bayesian bootstrap), so that a rare class never drops out of a resample.

A resample contains only observed errors: 8 correct of 8 would get the interval 100% to 100%. So for a fraction, the
lower bound includes a pseudo-count of half a group with the value 0, and the upper bound half a group with the value 1.
This widens an interval that is based on few groups, and vanishes for many.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lesionkit.utils.text import MetricEstimate

RESAMPLE_COUNT = 2000
_PSEUDO_GROUP_COUNT = 0.5
_MAX_BLOCK_WEIGHTS = 2_000_000  # bounds the memory of one block of resamples


@dataclass(frozen=True)
class BootstrapSamples:
    """Metrics on the observed data and in every resample.

    Attributes:
        values: [metrics,1+resamples], with the observed value in column 0. NaN where a metric is undefined.
        support: [metrics], the effective number of groups of each metric.
        is_fraction: Whether the metrics lie in [0, 1]. Other metrics get a percentile interval, without a pseudo-count.
    """

    values: np.ndarray
    effective_group_counts: np.ndarray
    is_fraction: bool = True

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return replace(self, values=self.values[indices], effective_group_counts=self.effective_group_counts[indices])

    def concatenate(self, other: Self) -> Self:
        return replace(
            self,
            values=np.r_[self.values, other.values],
            effective_group_counts=np.r_[self.effective_group_counts, other.effective_group_counts],
        )

    def estimate_each(self) -> list[MetricEstimate]:
        """Return one estimate for each row of `values`."""
        return [self[index : index + 1].estimate_mean() for index in range(len(self.values))]

    def estimate_mean(self, pseudo_count_exponent: float = 0.5) -> MetricEstimate:
        """Estimate the mean of the metrics that are defined.

        A full pseudo-count in every metric would add up to a bias, while sampling error grows only with the square
        root of their number. So each metric's pseudo-count is divided by that number ** `pseudo_count_exponent`.
        """
        defined = self[~np.isnan(self.values[:, 0])]
        if not len(defined.values):
            return {"value": None, "low": None, "high": None}
        value, resampled = float(defined.values[:, 0].mean()), defined.values[:, 1:]
        if not resampled.size:
            return {"value": value, "low": None, "high": None}
        if not self.is_fraction:
            low, high = np.quantile(resampled.mean(0), [0.025, 0.975])
            return {"value": value, "low": float(low), "high": float(high)}
        pseudo_count = _PSEUDO_GROUP_COUNT / len(resampled) ** pseudo_count_exponent
        weights = np.random.default_rng(1).beta(
            pseudo_count, np.maximum(defined.effective_group_counts, 1)[:, None], resampled.shape
        )
        shrunk = resampled * (1 - weights)
        low, high = np.quantile(shrunk.mean(0), 0.025), np.quantile((shrunk + weights).mean(0), 0.975)
        return {"value": value, "low": min(float(low), value), "high": min(max(float(high), value), 1.0)}


def estimate_difference(first: BootstrapSamples, second: BootstrapSamples) -> MetricEstimate:
    """Estimate the mean of `first` minus that of `second`. Both must have the same groups, and so the same weights."""
    differences = first.values - second.values
    if not first.is_fraction:
        return replace(first, values=differences).estimate_mean()
    # A pseudo-group has the value -1 or 1 here, which is twice the range, so all metrics share one pseudo-count.
    rescaled = replace(first, values=(differences + 1) / 2).estimate_mean(pseudo_count_exponent=1)
    value, low, high = (x if x is None else 2 * x - 1 for x in (rescaled["value"], rescaled["low"], rescaled["high"]))
    return {"value": value, "low": low, "high": high}


class Bootstrap:
    """The resamples of one set of images. Every method uses the same weights.

    Args:
        groups: [images], the group id of each image.
        resample_count: The number of resamples. With 0, estimates have no confidence interval.
    """

    def __init__(self, groups: np.ndarray, resample_count: int = RESAMPLE_COUNT) -> None:
        group_ids, self._group_indices = np.unique(groups, return_inverse=True)
        self._group_count, self._resample_count = len(group_ids), resample_count

    def sample_ratios(self, ratios: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, BootstrapSamples]:
        """Sample sum(numerator) / sum(denominator) for each pair in `ratios`, of shape [images] or [images,metrics]."""
        numerators, denominators = (list(map(self._sum_by_group, part)) for part in zip(*ratios.values(), strict=True))
        columns = np.concatenate(numerators + denominators, 1)
        sums = np.concatenate([columns.T @ weights for weights in self._iterate_weights()], 1)
        quotients = np.split(_divide_or_nan(*np.split(sums, 2)), np.cumsum([part.shape[1] for part in numerators])[:-1])
        samples = map(BootstrapSamples, quotients, map(_count_effective_groups, denominators))
        return dict(zip(ratios, samples, strict=True))

    def sample_auc(self, labels: np.ndarray, scores: np.ndarray) -> BootstrapSamples:
        """Sample each class's ROC AUC from boolean `labels` and `scores`, both [images,classes]. A tie counts half."""
        from scipy.sparse import csr_array

        groups, histograms = self._group_indices, []
        for is_positive, class_scores in zip(labels.T, scores.T, strict=True):
            # Only the scores of the positives are thresholds, so a resample needs no sorting.
            thresholds, positive_bins = np.unique(class_scores[is_positive], return_inverse=True)
            shape, negative_scores = (len(thresholds) + 1, self._group_count), class_scores[~is_positive]
            bins = np.concatenate([np.searchsorted(thresholds, negative_scores, side) for side in ("left", "right")])
            positives = csr_array((np.ones(len(positive_bins)), (positive_bins, groups[is_positive])), shape)
            negatives = csr_array((np.ones(len(bins)), (bins, np.tile(groups[~is_positive], 2))), shape)
            histograms.append((positives, negatives))
        blocks = [
            np.stack([_compute_auc(positives @ weights, negatives @ weights) for positives, negatives in histograms])
            for weights in self._iterate_weights()
        ]
        group_counts = (_count_effective_groups(self._sum_by_group(mask)) for mask in (labels, ~labels))
        return BootstrapSamples(np.concatenate(blocks, 1), np.minimum(*group_counts))

    def _sum_by_group(self, values: np.ndarray) -> np.ndarray:
        columns = values.reshape(len(values), -1).T
        return np.stack([np.bincount(self._group_indices, column, self._group_count) for column in columns], 1)

    def _iterate_weights(self) -> Iterator[np.ndarray]:
        """Yield blocks [groups,resamples]. The first block is one column of ones, for the observed data."""
        yield np.ones((self._group_count, 1))
        rng, block_size = np.random.default_rng(0), max(_MAX_BLOCK_WEIGHTS // self._group_count, 1)
        for start in range(0, self._resample_count, block_size):
            yield rng.standard_exponential((self._group_count, min(block_size, self._resample_count - start)))


def _compute_auc(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the AUC [resamples] from the weighted score histograms [bins,resamples] of both classes."""
    negatives_below = np.cumsum(negatives, 0)
    return _divide_or_nan(np.einsum("br,br->r", positives, negatives_below), positives.sum(0) * negatives_below[-1])


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0)


def _count_effective_groups(sizes: np.ndarray) -> np.ndarray:
    """Return Kish's effective number of groups for each column of `sizes` [groups,metrics]."""
    return np.nan_to_num(_divide_or_nan(sizes.sum(0) ** 2, (sizes**2).sum(0)))
