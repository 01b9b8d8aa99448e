import numpy as np
import pytest
from scipy.special import softmax

from lesionkit.metrics.calibration import compute_calibration_error, fit_temperature_scaling


@pytest.mark.parametrize("is_balanced", [True, False])
def test_temperature_scaling_recovers_the_true_posterior(is_balanced):
    rng, frequencies = np.random.default_rng(0), np.array([0.7, 0.25, 0.05])
    labels = np.eye(3, dtype=bool)[rng.choice(3, 4000, p=frequencies)]
    log_likelihood = 1.5 * (1.5 * labels + rng.normal(size=labels.shape))  # up to a constant
    posterior = log_likelihood + np.log(frequencies)
    logits = 4 * (log_likelihood if is_balanced else posterior)
    scale, shift = fit_temperature_scaling(logits, labels, 1000 * frequencies)
    assert np.abs(softmax(scale * logits + shift, 1) - softmax(posterior, 1)).mean() < 0.01


def test_temperature_scaling_stays_finite_for_few_separable_images():
    labels = np.eye(3, dtype=bool)[[0, 0, 1, 1]]
    scale, shift = fit_temperature_scaling(40.0 * labels, labels, np.array([10, 10, 10]))
    probabilities = softmax(scale * 40 * np.eye(3) + shift, 1)
    assert probabilities.argmax(1).tolist() == [0, 1, 2] and probabilities.max() < 0.99


def test_calibration_error_equals_a_loop_over_bins():
    rng = np.random.default_rng(0)
    confidence, is_correct = np.r_[rng.random(300), 1], rng.random(301) < 0.6
    bins = [(confidence > edge / 15) & (confidence <= (edge + 1) / 15) for edge in range(15)]
    expected = sum(mask.mean() * abs(confidence[mask].mean() - is_correct[mask].mean()) for mask in bins)
    assert compute_calibration_error(confidence, is_correct) == pytest.approx(expected)
