from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lesionkit.metrics.bootstrap import Bootstrap
from lesionkit.metrics.seeds import estimate_seed_difference, estimate_seed_mean

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sample_runs(values):
    """Return the bootstrap samples of the mean of each row of `values` [seeds,images]."""
    bootstrap = Bootstrap(np.arange(values.shape[1]), 200)
    return [bootstrap.sample_ratios({"mean": (row, np.ones(len(row)))})["mean"] for row in values]


def create_runs(accuracies, image_count=20_000):
    return sample_runs(np.arange(image_count) < image_count * np.array(accuracies)[:, None])


def compute_welch_interval(first, second):
    """Return the 95% interval from the Welch-Satterthwaite equation."""
    counts = np.array([len(first), len(second)])
    variances = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / counts
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    margin = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variances.sum())
    return [np.mean(first) - np.mean(second) + sign * margin for sign in (-1, 1)]


@pytest.mark.parametrize("second", [[0.6, 0.62, 0.55, 0.65], [0.6, 0.6, 0.6]])
def test_interval_on_a_large_test_set_equals_the_welch_interval(second):
    first = [0.8, 0.7, 0.9]
    estimate = estimate_seed_difference(create_runs(first), create_runs(second))
    assert [estimate["low"], estimate["high"]] == pytest.approx(compute_welch_interval(first, second), abs=1e-3)


def test_interval_of_fractions_is_clipped_to_the_possible_range():
    estimate = estimate_seed_difference(create_runs([0.2, 0.9], 100), create_runs([0.5, 0.5], 100))
    assert (estimate["low"], estimate["high"]) == (-1, 1)


def test_interval_of_unbounded_metrics_is_not_clipped():
    means = [20.0, 31.0, 24.0], [5.0, 9.0]
    runs = ([replace(run, is_fraction=False) for run in sample_runs(np.outer(row, np.ones(10)))] for row in means)
    estimate = estimate_seed_difference(*runs)
    assert [estimate["low"], estimate["high"]] == pytest.approx(compute_welch_interval(*means))


def test_identical_seeds_give_the_interval_of_the_test_set():
    first, second = create_runs([0.8], 100), create_runs([0.7], 100)
    assert estimate_seed_mean(first * 3) == pytest.approx(first[0].estimate_mean())
    assert estimate_seed_difference(first * 2, second * 3) == pytest.approx(estimate_seed_difference(first, second))


@pytest.mark.parametrize(("seed_noise", "model_noise"), [(0.5, 0), (0, 1), (0.2, 0.5)])
def test_difference_of_equal_models_is_rarely_significant(seed_noise, model_noise):
    """Each synthetic model has its own per-image margins, and each seed shifts them all."""
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(200):
        margins = rng.normal(1, 1, 150) + rng.normal(0, model_noise, (2, 1, 150))
        is_correct = margins + rng.normal(0, seed_noise, (2, 3, 1)) + rng.normal(0, 0.3, (2, 3, 150)) > 0
        estimate = estimate_seed_difference(*map(sample_runs, is_correct))
        false_positive_count += not estimate["low"] <= 0 <= estimate["high"]
    assert false_positive_count <= 14
