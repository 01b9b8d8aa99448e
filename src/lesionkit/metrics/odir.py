"""The ODIR challenge's score, which is computed per patient and over all eight labels at once."""

from collections.abc import Sequence

import numpy as np

from lesionkit.metrics.bootstrap import Bootstrap, BootstrapSamples
from lesionkit.utils.text import MetricEstimate

LABELS = ("N", "D", "G", "C", "A", "H", "M", "O")


def find_label_order(classes: Sequence[str]) -> list[int] | None:
    """Return the index in `classes` of each of `LABELS`, or None if `classes` are not ODIR's."""
    names = [name.upper() for name in classes]
    return [names.index(label) for label in LABELS] if sorted(names) == sorted(LABELS) else None


def merge_eyes(eyes: np.ndarray) -> np.ndarray:
    """Reduce [eyes,8] to [8]: a patient has a disease if either eye has it, and is normal only if both are."""
    return np.r_[eyes[:, 0].min(), eyes[:, 1:].max(0)]


def compute_challenge_score(
    targets: np.ndarray, scores: np.ndarray, groups: np.ndarray, resample_count: int
) -> dict[str, MetricEstimate]:
    """Estimate Cohen's "kappa", the challenge's "f1" (the accuracy over all labels), "auc" and their mean, "score".

    `targets` and `scores` are [patients,8], and `groups` is [patients].
    """
    bootstrap = Bootstrap(np.repeat(groups, len(LABELS)), resample_count)
    targets, scores = targets.reshape(-1, 1), scores.reshape(-1, 1)
    indicators = np.hstack([targets == (scores > 0.5), targets, scores > 0.5])
    rates = bootstrap.sample_ratios({"rates": (indicators, np.ones(indicators.shape))})["rates"]
    accuracy, target_rate, predicted_rate = rates.values
    chance_accuracy = target_rate * predicted_rate + (1 - target_rate) * (1 - predicted_rate)
    kappa = (accuracy - chance_accuracy) / np.maximum(1 - chance_accuracy, 1e-12)
    auc = bootstrap.sample_auc(targets, scores).values[0]
    values = np.stack([(kappa + accuracy + auc) / 3, kappa, accuracy, auc])
    estimates = BootstrapSamples(values, np.full(4, rates.effective_group_counts[0])).estimate_each()
    return dict(zip(("score", "kappa", "f1", "auc"), estimates, strict=True))
