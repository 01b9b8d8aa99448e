"""`train` leaves the random state and the environment of the calling program unchanged."""

import os
import random

import numpy as np
import pytest
import torch

import lesionkit
from tests.tiny import TINY
from tests.training.instrumentation import register_spy_model


def get_process_state():
    _, keys, *position = np.random.get_state()
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": (keys.tolist(), position),
        "python": random.getstate(),
        "environment": dict(os.environ),
    }


@pytest.fixture(autouse=True)
def imported_libraries(trained_run):
    """Train once beforehand, because PyTorch sets environment variables when its modules are first imported."""


@pytest.mark.parametrize(
    "settings",
    [TINY, {"model": "timm/test_resnet", "options": {"pretrained": False, "input_size": 40, "start_size": 32}}],
    ids=["built-in model", "library model that is built once more to check start_size"],
)
def test_finished_run_leaves_process_state_unchanged(settings, class_dataset, tmp_path):
    expected = get_process_state()
    lesionkit.train(class_dataset, tmp_path, steps=2, seed=7, **settings)
    assert get_process_state() == expected


def test_cross_validation_that_reloads_its_models_leaves_process_state_unchanged(mask_dataset, tmp_path):
    expected = get_process_state()
    with register_spy_model(is_dense=True):
        lesionkit.train(mask_dataset, tmp_path, model="spy", steps=1, folds=2)
    assert get_process_state() == expected


@pytest.mark.parametrize("exception", [ZeroDivisionError, KeyboardInterrupt])
def test_exception_in_a_step_leaves_process_state_unchanged(exception, class_dataset, tmp_path):
    def fail_in_late_phase(loss, batch):
        if batch.is_late:
            raise exception
        return loss * torch.rand(())

    expected, expected_models = get_process_state(), lesionkit.list_models()
    with register_spy_model(modify_loss=fail_in_late_phase), pytest.raises(exception):
        lesionkit.train(class_dataset, tmp_path, model="spy", steps=4)
    assert get_process_state() == expected
    assert lesionkit.list_models() == expected_models
