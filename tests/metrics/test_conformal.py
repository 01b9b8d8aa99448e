import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.metrics.conformal import (
    compute_conformal_threshold,
    compute_set_thresholds,
    count_allowed_misses,
    select_calibration_groups,
)


@given(st.integers(0, 300), st.sampled_from([80, 90, 95]))
def test_ungrouped_images_get_the_standard_conformal_rank(image_count, percent):
    rank = math.ceil((image_count + 1) * Fraction(percent, 100))
    assert count_allowed_misses(np.arange(image_count), percent / 100) == image_count - rank


def test_many_images_in_few_groups_give_no_threshold():
    assert compute_conformal_threshold(np.arange(400.0), np.repeat(np.arange(8), 50), 0.9) is None


def test_threshold_keeps_its_coverage_for_perfectly_correlated_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(24), 5)
    coverage = np.mean([1 - compute_conformal_threshold(rng.random(24)[groups], groups, 0.9) for _ in range(2000)])
    assert 0.9 <= coverage <= 0.93


@pytest.mark.parametrize(
    ("counts", "expected_separate"),
    [((50, 30, 19), [1, 1, 1]), ((50, 6, 5), [1, 0, 0]), ((50, 30, 0), [1, 0, 0]), ((4, 4, 4), [0, 0, 0])],
)
def test_rare_classes_share_a_threshold(counts, expected_separate):
    labels = np.eye(3, dtype=bool)[np.repeat(np.arange(3), counts)]
    scores = np.random.default_rng(0).random(labels.shape)
    thresholds, is_separate = compute_set_thresholds(scores, labels, np.arange(len(labels)), 0.9)
    assert is_separate.tolist() == expected_separate and len(set(thresholds[~is_separate])) <= 1
    assert (scores >= thresholds)[labels].mean() >= 0.9


def test_calibration_mask_takes_half_of_each_class_in_whole_groups():
    group_classes = np.repeat(np.arange(3), (100, 10, 1))
    groups = np.repeat(np.arange(111), 2)
    labels = np.eye(3, dtype=bool)[group_classes[groups]]
    calibration_mask = select_calibration_groups(labels, groups)
    assert labels[calibration_mask].sum(0).tolist() == [100, 10, 0]
    assert not set(groups[calibration_mask]) & set(groups[~calibration_mask])
    assert (select_calibration_groups(labels[::-1], groups[::-1])[::-1] == calibration_mask).all()
    assert not select_calibration_groups(labels[:100], groups[:100]).any()
