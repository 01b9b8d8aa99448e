"""The thresholds of a decision policy that carry a guarantee: conformal sets and the operating point."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lesionkit.data.class_names import resolve_class_index
from lesionkit.errors import LesionkitError
from lesionkit.metrics.conformal import compute_conformal_threshold, compute_set_thresholds
from lesionkit.tasks.types import DecisionPolicy
from lesionkit.utils.text import format_truncated_list


def parse_operating_point(text: str, classes: Sequence[str]) -> tuple[int, float]:
    """Parse 'mel=0.95' or 'MEL=95%' into the class index and the sensitivity."""
    name, _, number = (part.strip() for part in str(text).rpartition("="))
    try:
        sensitivity = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
    except ValueError:
        sensitivity = np.nan
    if not name or not 0 < sensitivity < 1:
        raise LesionkitError(
            f"Cannot use --sensitivity '{text}'. Give a class and a number above 0 and below 1: '{classes[0]}=0.95'."
        )
    if (index := resolve_class_index(name, classes)) is None:
        known = format_truncated_list(classes, 20)
        raise LesionkitError(f"--sensitivity names '{name}', which is not a class. Use one of {known}.")
    return index, sensitivity


def add_conformal_sets(
    policy: DecisionPolicy,
    classes: Sequence[str],
    probabilities: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    coverage: float,
) -> DecisionPolicy:
    """Return `policy` with set thresholds. `probabilities` and `labels` [N,classes] are of the calibration images."""
    # Scores are relative to the class frequency, so that a shared threshold does not always exclude the rare class.
    frequencies = np.maximum(policy.frequencies, 1e-6)
    fitted = compute_set_thresholds(probabilities / frequencies, labels, groups, coverage)
    percent = f"{100 * coverage:g}%"
    if fitted is None:
        return _add_note(policy, f"There are too few validation images for conformal sets with {percent} coverage.")
    thresholds, is_covered = fitted
    is_covered = is_covered | ((~is_covered).sum() == 1)  # a threshold that only one class shares is its own
    names = np.array(classes)
    policy = replace(
        policy,
        coverage=coverage,
        set_thresholds=tuple((thresholds * frequencies).tolist()),
        covered_classes=tuple(names[is_covered].tolist()),
    )
    if is_covered.all():
        return policy
    return _add_note(
        policy,
        f"The {percent} coverage of the sets holds for {format_truncated_list(names[~is_covered], 10)} taken "
        "together, not for each: there are too few validation images for that.",
    )


def add_operating_point(
    policy: DecisionPolicy,
    class_name: str,
    sensitivity: float,
    scores: np.ndarray,
    groups: np.ndarray,
    calibration_mask: np.ndarray,
) -> DecisionPolicy:
    """Return `policy` with a threshold for `class_name`. The arrays [N] are of that class's validation images."""
    target = f"{100 * sensitivity:g}% sensitivity for {class_name}"
    if not len(scores):
        return _add_note(policy, f"No threshold was set for {target}: the validation images hold none of that class.")
    threshold = compute_conformal_threshold(scores[calibration_mask], groups[calibration_mask], sensitivity)
    policy = replace(policy, operating_class=class_name, operating_sensitivity=sensitivity)
    if threshold is not None:
        return replace(policy, operating_threshold=threshold, operating_promised=True)
    return _add_note(
        replace(policy, operating_threshold=float(np.quantile(scores, 1 - sensitivity, method="lower"))),
        f"{target} is a target, not a guarantee: the validation images hold only {len(scores):,} of that class.",
    )


def _add_note(policy: DecisionPolicy, note: str) -> DecisionPolicy:
    return replace(policy, notes=(*policy.notes, note))
