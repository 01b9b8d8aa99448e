"""The default `--set` values and time budget, for a run without `--model`."""

import math

import torch

from lesionkit.config.options import Modality, OptionValue
from lesionkit.data.dataset import Dataset
from lesionkit.hardware import select_precision

# The keys are compute budgets, in core-minutes: minutes of one CPU core in int8. The highest that is reached applies.
OPTIONS_BY_BUDGET: dict[str, dict[float, dict[str, OptionValue]]] = {
    "dino": {
        0: {"input_size": 112, "frozen": 6, "drop": 0.4},
        1.5: {"input_size": 168, "frozen": 6, "drop": 0.6},
        12: {"input_size": 168, "frozen": 4, "drop": 0.5},
        60: {"input_size": 224, "frozen": 4, "drop": 0.5},
        300: {"input_size": 224, "frozen": 2, "drop": 0.0},
    },
    "dino-masks": {
        0: {"input_size": 112, "start_size": 0, "depth": 6, "frozen": 1},
        12: {"input_size": 140, "start_size": 112, "depth": 8, "frozen": 2},
        60: {"input_size": 168, "start_size": 140, "depth": 12, "frozen": 2},
        300: {"input_size": 224, "start_size": 0, "depth": 12, "frozen": 2, "batch_size": 16},
    },
}
_STUDENT_OPTIONS: dict[str, dict[str, OptionValue]] = {
    "dino": {"depth": 8, "frozen": 3, "compact": True},
    "dino-masks": {"depth": 3, "frozen": 0, "compact": True},
}
_DINO_OPTIONS_BY_MODALITY: dict[Modality, dict[str, OptionValue]] = {
    "skin": {"constancy": True},
    "upright": {"drop": 0.0},  # the border patches of these two are informative
    "digits": {"drop": 0.0},
}

MAX_MINUTES = 10
_TARGET_EPOCHS = 30  # so that a small dataset gets a smaller budget
_TRAINED_IMAGES_PER_CORE_MINUTE = 1500
_SCORED_IMAGES_PER_CORE_MINUTE = 550  # at 168 px through 12 blocks, in float32 with test-time augmentation
_CORE_SPEED = {"int8": 1.0, "bfloat16": 1.0, "float32": 0.45}
_MAX_CORES = 16  # one batch does not saturate more
_DEVICE_SPEED = {"cuda": 100.0, "mps": 6.0}  # estimates
_SMALL_IMAGE_SIZE, _SMALL_IMAGE_INPUT_SIZE = 32, 70


def select_minutes(training_image_count: int, device: torch.device) -> float:
    """Return the default time budget, in whole minutes."""
    core_minutes = _TARGET_EPOCHS * training_image_count / _TRAINED_IMAGES_PER_CORE_MINUTE
    return float(min(MAX_MINUTES, math.ceil(core_minutes / _get_training_speed(device))))


def estimate_scoring_minutes(image_count: int, input_size: int, depth: int, device: torch.device) -> int:
    """Estimate the time for scoring `image_count` held-out images after training."""
    rate = _SCORED_IMAGES_PER_CORE_MINUTE * (168 / input_size) ** 2 * 12 / depth
    return math.ceil(image_count / rate / _DEVICE_SPEED.get(device.type, min(torch.get_num_threads(), _MAX_CORES)))


def select_options(
    model: str, dataset: Dataset, minutes: float, device: torch.device, has_teacher: bool
) -> dict[str, OptionValue]:
    """Return the `--set` values for `model`, a key of `OPTIONS_BY_BUDGET`, that suit `minutes` on `device`."""
    core_minutes = minutes * _get_training_speed(device)
    options = [row for minimum, row in OPTIONS_BY_BUDGET[model].items() if core_minutes >= minimum][-1]
    options = options | _STUDENT_OPTIONS[model] if has_teacher else options
    if dataset.packed_images is not None and dataset.packed_images.shape[1] <= _SMALL_IMAGE_SIZE:
        options = options | {"input_size": _SMALL_IMAGE_INPUT_SIZE}
    return options | _DINO_OPTIONS_BY_MODALITY.get(dataset.modality, {}) if model == "dino" else options


def _get_training_speed(device: torch.device) -> float:
    """Return core-minutes per minute. It comes from a table, not from a timing, so the selection is deterministic."""
    if device.type != "cpu":
        return _DEVICE_SPEED.get(device.type, 1.0)
    precision = select_precision("auto", device, is_mostly_linear=True)
    return min(torch.get_num_threads(), _MAX_CORES) * _CORE_SPEED[precision]
