"""Class-balanced sampling of the training images."""

import numpy as np


def compute_sampling_weights(labels: np.ndarray, balance: float) -> np.ndarray:
    """Return, for boolean `labels` [N,classes], the count of each image's rarest label to the power of `-balance`."""
    unlabeled_count = max(1, int((~labels.any(axis=1)).sum()))
    rarest_counts = np.where(labels, labels.sum(axis=0), np.inf).min(axis=1, initial=np.inf)
    return np.where(np.isinf(rarest_counts), unlabeled_count, rarest_counts) ** -balance


def sample_indices(weights: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Return `count` shuffled indices by systematic sampling: each has its expected frequency, rounded up or down."""
    order = generator.permutation(len(weights))
    edges = np.cumsum(weights[order])
    points = (np.arange(count) + generator.random()) * (edges[-1] / count)
    return generator.permutation(order[np.searchsorted(edges[:-1], points, side="right")])
