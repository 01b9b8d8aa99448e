from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from lesionkit.metrics.bootstrap import Bootstrap, estimate_difference
from lesionkit.metrics.classification import sample_decision_metrics


def sample_mean(values, groups, resample_count, is_fraction=True):
    samples = Bootstrap(groups, resample_count).sample_ratios({"mean": (values, np.ones(values.shape))})["mean"]
    return replace(samples, is_fraction=is_fraction)


def estimate_accuracy(is_correct, groups):
    return sample_mean(is_correct, groups, 20_000).estimate_mean()


@given(st.integers(0, 10_000), st.integers(2, 5))
def test_each_resample_equals_scikit_learn_with_the_group_weights(seed, class_count):
    rng = np.random.default_rng(seed)
    targets = np.r_[np.arange(class_count), rng.integers(class_count, size=40)]
    scores = rng.integers(4, size=(len(targets), class_count)) / 4  # many ties
    decisions, groups = scores.argmax(1), np.r_[np.arange(15), rng.integers(15, size=len(targets) - 15)]
    one_hot, bootstrap = np.eye(class_count, dtype=bool), Bootstrap(groups, 1)
    samples = sample_decision_metrics(bootstrap, one_hot[targets], one_hot[decisions], False)
    auc = bootstrap.sample_auc(one_hot[targets], scores)
    image_weights = sample_mean(np.eye(len(targets)), groups, 1).values  # the mean of an indicator is its weight
    assert np.ptp(image_weights[:, 0]) == 0 and len(set(image_weights[:, 1].round(12))) == 15
    for column, weights in enumerate(image_weights.T):
        expected = metrics.precision_recall_fscore_support(
            targets, decisions, average=None, sample_weight=weights, zero_division=0
        )
        for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
            np.testing.assert_allclose(samples[name].values[:, column], values)
        for index in range(class_count):
            expected_auc = metrics.roc_auc_score(targets == index, scores[:, index], sample_weight=weights)
            specificity = metrics.recall_score(targets != index, decisions != index, sample_weight=weights)
            assert auc.values[index, column] == pytest.approx(expected_auc)
            assert samples["specificity"].values[index, column] == pytest.approx(specificity)


@pytest.mark.parametrize(("correct_count", "image_count"), [(8, 8), (30, 40), (700, 1000)])
def test_interval_of_ungrouped_images_equals_the_beta_interval(correct_count, image_count):
    estimate = estimate_accuracy(np.arange(image_count) < correct_count, np.arange(image_count))
    error_count = image_count - correct_count
    assert estimate["low"] == pytest.approx(stats.beta.ppf(0.025, correct_count, error_count + 0.5), abs=0.01)
    if error_count:
        assert estimate["high"] == pytest.approx(stats.beta.ppf(0.975, correct_count + 0.5, error_count), abs=0.01)


def test_duplicates_within_a_group_do_not_narrow_the_interval():
    is_correct, groups = np.arange(60) < 45, np.arange(60)
    expected = estimate_accuracy(is_correct, groups)
    assert estimate_accuracy(np.repeat(is_correct, 10), np.repeat(groups, 10)) == pytest.approx(expected)


def test_single_group_gives_a_wide_interval():
    assert estimate_accuracy(np.ones(500), np.zeros(500))["low"] < 0.1


def test_several_weight_blocks_give_all_resamples_and_no_repeats():
    indices = np.arange(300_000)  # 6 resamples fit in one block
    samples = Bootstrap(indices, 20).sample_auc(indices[:, None] % 2 == 0, indices[:, None] % 7)
    assert samples.values.shape == (1, 21) and len(set(samples.values[0])) == 21


def simulate_absolute_errors(rng, groups):
    """Return skewed errors with the mean 8, of which half comes from the image's group."""
    return rng.exponential(4, groups.max() + 1)[groups] + rng.exponential(4, len(groups))


def test_percentile_interval_covers_the_mean_and_the_paired_difference_in_95_percent_of_trials():
    rng, groups, is_covered = np.random.default_rng(0), np.repeat(np.arange(150), [1, 2, 3] * 50), []
    for _ in range(600):
        errors = simulate_absolute_errors(rng, groups)
        other_errors = errors + simulate_absolute_errors(rng, groups) / 4
        first, second = (sample_mean(values, groups, 500, is_fraction=False) for values in (errors, other_errors))
        mean, difference = first.estimate_mean(), estimate_difference(first, second)
        is_covered.append([mean["low"] <= 8 <= mean["high"], difference["low"] <= -2 <= difference["high"]])
    assert np.mean(is_covered, 0) == pytest.approx([0.95, 0.95], abs=0.03)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e6])
def test_percentile_difference_equals_the_estimate_of_the_per_image_differences(scale):
    rng, groups = np.random.default_rng(0), np.arange(80) // 2
    first, second = scale * rng.normal([[30], [25]], 5, (2, 80))
    difference = estimate_difference(*(sample_mean(values, groups, 500, False) for values in (first, second)))
    assert difference == pytest.approx(sample_mean(first - second, groups, 500, False).estimate_mean(), abs=0, rel=1e-9)
    assert scale < difference["low"] < difference["value"] < difference["high"]


def test_indexing_and_concatenation_keep_the_percentile_interval():
    samples = sample_mean(np.full(10, -3.0), np.arange(10), 50, is_fraction=False)
    assert samples.concatenate(samples).estimate_each() == [pytest.approx({"value": -3, "low": -3, "high": -3})] * 2
