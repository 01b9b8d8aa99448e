"""Curves and challenge metrics against independent references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from lesionkit.metrics.classification import compute_class_curves
from lesionkit.metrics.odir import compute_challenge_score
from lesionkit.metrics.segmentation import compute_overlap_metrics


@pytest.mark.parametrize("image_count", [30, 5000])
def test_curve_points_equal_a_direct_count_at_each_threshold(image_count):
    rng = np.random.default_rng(0)
    is_positive = rng.random(image_count) < 0.2
    scores = (is_positive + rng.normal(size=image_count)).round(2)
    masks = [scores >= threshold for threshold in np.unique(scores)[::-1]]
    expected = [(mask[~is_positive].mean(), mask[is_positive].mean(), is_positive[mask].mean()) for mask in masks]
    expected = list(map(tuple, np.round([(0, 0, expected[0][2]), *expected], 4).tolist()))
    curves = compute_class_curves(is_positive, scores)
    points = list(zip(curves["false_positive_rate"], curves["recall"], curves["precision"], strict=True))
    assert len(points) <= 200 and (points[0], points[-1]) == (expected[0], expected[-1])
    assert points == [point for point in expected if image_count == 30 or point in points]


@pytest.mark.parametrize("is_positive", [False, True])
def test_class_with_one_label_has_no_curves(is_positive):
    assert compute_class_curves(np.full(5, is_positive), np.arange(5.0)) is None


def test_odir_score_equals_the_challenge_formula():
    rng = np.random.default_rng(0)
    targets = rng.random((50, 8)) < 0.15
    scores = 0.3 * targets + 0.7 * rng.random(targets.shape)
    flat_targets, decisions = targets.ravel(), scores.ravel() > 0.5
    expected = {
        "kappa": metrics.cohen_kappa_score(flat_targets, decisions),
        "f1": metrics.f1_score(flat_targets, decisions, average="micro"),
        "auc": metrics.roc_auc_score(flat_targets, scores.ravel()),
    }
    expected["score"] = np.mean(list(expected.values()))
    estimates = compute_challenge_score(targets, scores, np.arange(50), 100)
    assert {name: estimate["value"] for name, estimate in estimates.items()} == pytest.approx(expected)


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_overlap_metrics_equal_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    target = rng.integers(class_count, size=(9, 13))
    prediction = np.where(rng.random(target.shape) < rng.random(), target, rng.integers(class_count, size=(9, 13)))
    for index, row in enumerate(compute_overlap_metrics(target, prediction, class_count), 1):
        masks = is_target, is_predicted = target.ravel() == index, prediction.ravel() == index
        jaccard = metrics.jaccard_score(*masks)
        others = [metric(*masks) for metric in (metrics.f1_score, metrics.accuracy_score, metrics.recall_score)]
        assert row == pytest.approx([jaccard, jaccard * (jaccard >= 0.65), *others, (~is_predicted[~is_target]).mean()])


def test_two_empty_masks_score_one():
    assert (compute_overlap_metrics(np.zeros((3, 3)), np.zeros((3, 3)), 2) == 1).all()
