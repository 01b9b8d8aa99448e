"""Overlap metrics of two masks, as the ISIC challenge's scorer defines them."""

import numpy as np

OVERLAP_METRICS = ("jaccard", "thresholded_jaccard", "dice", "accuracy", "sensitivity", "specificity")
_JACCARD_THRESHOLD = 0.65


def compute_overlap_metrics(target: np.ndarray, prediction: np.ndarray, class_count: int) -> np.ndarray:
    """Return [class_count-1,OVERLAP_METRICS] for two masks of class indices: each foreground class against the rest."""
    return np.array([_compute_binary_metrics(target == index, prediction == index) for index in range(1, class_count)])


def _compute_binary_metrics(target: np.ndarray, prediction: np.ndarray) -> tuple[float, ...]:
    intersection, target_area, predicted_area = map(np.count_nonzero, (target & prediction, target, prediction))
    union = target_area + predicted_area - intersection
    jaccard = _divide_or_one(intersection, union)
    return (
        jaccard,
        jaccard if jaccard >= _JACCARD_THRESHOLD else 0.0,
        _divide_or_one(2 * intersection, target_area + predicted_area),
        _divide_or_one(target.size - union + intersection, target.size),
        _divide_or_one(intersection, target_area),
        _divide_or_one(target.size - union, target.size - target_area),
    )


def _divide_or_one(numerator: int | np.integer, denominator: int | np.integer) -> float:
    """Return `numerator / denominator`, or 1.0 if `denominator` is 0, so that two empty masks match perfectly."""
    return float(numerator / denominator) if denominator else 1.0
