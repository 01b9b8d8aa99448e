"""Temperature scaling of logits to probabilities at the data's class frequencies, and the calibration error."""

import numpy as np

# The standard deviations of the Gaussian priors, which regularize a fit on few validation images.
_LOG_SCALE_STD, _REBALANCING_STD, _SHIFT_STD = 1.0, 0.5, 0.5
_PRIOR_IMAGE_COUNT = 20  # the weight of the training frequencies in `estimate_class_frequencies`
_BIN_COUNT = 15


def clip_infinite_logits(logits: np.ndarray) -> np.ndarray:
    """Return `logits` in float64, with ±30 for the infinite logit of a capsule of length 0 or 1."""
    return np.nan_to_num(np.asarray(logits, np.float64), posinf=30.0, neginf=-30.0)


def fit_temperature_scaling(
    logits: np.ndarray, labels: np.ndarray, training_counts: np.ndarray
) -> tuple[float, np.ndarray]:
    """Fit one scale and a shift per class, such that softmax(scale * logits + shift) is calibrated.

    A model trained on balanced classes needs the shift log(frequencies); one trained without balancing needs none. So
    the shift is a fitted multiple of log(frequencies), which all images inform, plus a small term per class. A class
    with few validation images, or none, thereby gets the shift that its training frequency implies.

    Args:
        logits: [images,classes], of the validation images.
        labels: [images,classes], one-hot.
        training_counts: [classes], the number of training images of each class.

    Returns:
        The scale, and the shift [classes].
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    image_count, class_count = logits.shape
    frequencies = (training_counts + 0.5) / (training_counts + 0.5).sum()
    log_frequencies = np.log(frequencies) - np.log(frequencies).mean()
    # As in Platt scaling, label smoothing by one image keeps the scale finite if the classes separate perfectly.
    targets = (labels * (image_count + 1) + frequencies) / (image_count + 2)
    prior_mean = np.r_[0.0, 1.0, np.zeros(class_count)]
    prior_std = np.r_[_LOG_SCALE_STD, _REBALANCING_STD, np.full(class_count, _SHIFT_STD)]

    def unpack_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        return float(np.exp(parameters[0])), parameters[1] * log_frequencies + parameters[2:]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale, shift = unpack_parameters(parameters)
        log_probabilities = log_softmax(scale * logits + shift, axis=-1)
        residuals = np.exp(log_probabilities) - targets
        shift_gradient, z_scores = residuals.sum(0), (parameters - prior_mean) / prior_std
        gradient = np.r_[scale * (residuals * logits).sum(), shift_gradient @ log_frequencies, shift_gradient]
        return z_scores @ z_scores / 2 - (targets * log_probabilities).sum(), gradient + z_scores / prior_std

    bounds = [(-10, 10)] + [(None, None)] * (class_count + 1)
    solution = minimize(compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds)
    return unpack_parameters(solution.x)


def estimate_class_frequencies(probabilities: np.ndarray, training_frequencies: np.ndarray) -> np.ndarray:
    """Return the class frequencies that the calibrated `probabilities` [images,classes] imply.

    Dividing the probabilities by them maximizes balanced accuracy.
    """
    prior_counts = _PRIOR_IMAGE_COUNT * training_frequencies
    return (probabilities.sum(0) + prior_counts) / (len(probabilities) + _PRIOR_IMAGE_COUNT)


def compute_reliability_bins(confidence: np.ndarray, is_correct: np.ndarray) -> dict[str, list[float]]:
    """Return the mean "confidence", the "observed" accuracy and the "count" of each nonempty bin of 15 equal ones."""
    bin_indices = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    nonempty, counts = np.unique(bin_indices, return_counts=True)
    means, observed = (np.bincount(bin_indices, values)[nonempty] / counts for values in (confidence, is_correct))
    return {"confidence": means.tolist(), "observed": observed.tolist(), "count": counts.tolist()}


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error: the weighted mean of |confidence - accuracy| over the bins."""
    bins = compute_reliability_bins(confidence, is_correct)
    return float(np.average(np.abs(np.subtract(bins["confidence"], bins["observed"])), weights=bins["count"]))
