"""Split conformal prediction: the calibration images, and thresholds with a coverage guarantee."""

import numpy as np

_MIN_GROUP_COUNT = 60  # with fewer, each half is too small for checkpoint selection and for a guarantee


def select_calibration_groups(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a boolean mask [images] of the validation images that are held out for conformal calibration.

    It deterministically selects half of each class's groups, or none if there are fewer than 60 groups. A group is
    stratified by its rarest class. `labels` is boolean [images,classes], and `groups` is [images].
    """
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    is_selected = np.zeros(len(group_ids), bool)
    if len(group_ids) >= _MIN_GROUP_COUNT:
        has_class = np.zeros((len(group_ids), labels.shape[1]), bool)
        np.logical_or.at(has_class, group_indices, labels)
        strata = np.where(has_class.any(1), np.where(has_class, has_class.sum(0), np.inf).argmin(1), -1)
        rng = np.random.default_rng(0)
        for stratum in np.unique(strata):
            members = rng.permutation(np.flatnonzero(strata == stratum))
            is_selected[members[: len(members) // 2]] = True
    return is_selected[group_indices]


def count_allowed_misses(groups: np.ndarray, coverage: float) -> int:
    """Return how many of the images in `groups` may score below a threshold for `coverage`; negative if too few.

    Conformal prediction counts the next image as a miss. The images of a group may all miss together, so here the next
    image's whole group counts, at the size-weighted mean group size. For groups of one image, that is the exact rule.
    """
    if not len(groups):
        return -1
    sizes = np.unique(groups, return_counts=True)[1]
    next_group_size = (sizes**2).sum() / sizes.sum()
    return int(np.floor((1 - coverage) * (len(groups) + next_group_size) - next_group_size + 1e-9))


def compute_conformal_threshold(scores: np.ndarray, groups: np.ndarray, coverage: float) -> float | None:
    """Return the highest threshold that the fraction `coverage` of new scores reaches, or None for too few `scores`."""
    miss_count = count_allowed_misses(groups, coverage)
    return None if miss_count < 0 else float(np.sort(scores)[miss_count])


def compute_set_thresholds(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, coverage: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Compute the score at or above which each class is in the conformal set.

    A class gets a separate threshold if that need not be its lowest score. The other classes share one, and while they
    have too few images together, the next rarest class joins them. So the guarantee always holds over all images.

    Args:
        scores: [images,classes], of the calibration images.
        labels: Boolean [images,classes].
        groups: [images], the group id of each image.
        coverage: The fraction of the true labels that the sets must contain.

    Returns:
        The thresholds [classes] and a boolean mask [classes] of the separate ones, or None if no guarantee is possible.
    """
    is_separate = np.array([count_allowed_misses(groups[is_positive], coverage) >= 1 for is_positive in labels.T])

    def compute_threshold(class_mask: np.ndarray) -> float | None:
        rows, columns = np.nonzero(labels & class_mask)
        return compute_conformal_threshold(scores[rows, columns], groups[rows], coverage)

    while not is_separate.all() and compute_threshold(~is_separate) is None:
        if not is_separate.any():
            return None
        is_separate[np.where(is_separate, labels.sum(0), np.inf).argmin()] = False
    class_masks = np.where(is_separate[:, None], np.eye(len(is_separate), dtype=bool), ~is_separate)
    return np.array([compute_threshold(class_mask) for class_mask in class_masks]), is_separate
