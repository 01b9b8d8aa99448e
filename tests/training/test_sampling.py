import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.training.sampling import compute_sampling_weights, sample_indices


@given(st.lists(st.integers(1, 60), min_size=2, max_size=5), st.integers(0, 99))
def test_balanced_sampling_draws_each_image_with_its_expected_frequency(class_counts, seed):
    classes = np.repeat(np.arange(len(class_counts)), class_counts)
    weights = compute_sampling_weights(np.eye(len(class_counts), dtype=bool)[classes], 1)
    indices = sample_indices(weights, 600, np.random.default_rng(seed))
    expected = 600 / len(class_counts) / np.array(class_counts)[classes]
    assert np.abs(np.bincount(indices, minlength=len(classes)) - expected).max() < 1 + 1e-6


def test_zero_balance_draws_each_image_once():
    labels = np.array([[True, False]] * 9 + [[True, True], [False, False]])
    assert sorted(sample_indices(compute_sampling_weights(labels, 0), 11, np.random.default_rng(0))) == list(range(11))
