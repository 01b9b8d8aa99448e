"""Synthetic validation and test data, with the logits of an overconfident model trained on balanced classes."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from lesionkit.config.options import DecisionOptions
from lesionkit.data.dataset import COLUMNS, Dataset
from lesionkit.tasks.registry import create_task, get_task_class

HAM_CLASSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")
HAM_FREQUENCIES = np.array([327, 514, 1099, 115, 1113, 6705, 142]) / 10015
ODIR_CLASSES = tuple("NDGCAHMO")


def create_dataset(task_name, classes, labels=None, images=None, mask_values=(), **columns):
    """Return a dataset without image files. `images` is the row count if there are no `labels`."""
    labels = np.zeros((images, 0), bool) if labels is None else labels
    rows = dict.fromkeys(COLUMNS, "") | {"image": [f"{index:05}" for index in range(len(labels))]}
    rows |= {"group": range(len(labels))} | columns
    target_type = get_task_class(task_name).target_type
    return Dataset("synthetic", target_type, "skin", tuple(classes), pd.DataFrame(rows), labels, None, mask_values)


def simulate_dataset(task_name, classes, image_count, seed, frequencies=None, separation=2.0, **columns):
    """Return a dataset, its logits and its groups, each of two images."""
    rng = np.random.default_rng(seed)
    frequencies = np.full(len(classes), 1 / len(classes)) if frequencies is None else frequencies
    groups = np.arange(image_count) // 2
    if task_name == "classify":
        labels = np.eye(len(classes), dtype=bool)[rng.choice(len(classes), image_count, p=frequencies)][groups]
    else:
        labels = (rng.random((image_count, len(classes))) < frequencies)[groups]
    noise = (rng.normal(size=labels.shape)[groups] + rng.normal(size=labels.shape)) / np.sqrt(2)
    logits = 2 * separation * (separation * (labels - 0.5) + noise)
    return create_dataset(task_name, classes, labels, group=groups, **columns), logits.astype(np.float32), groups


def fit_task(task_name, classes, images=1500, frequencies=None, separation=2.0, **options):
    """Return a task and its decision policy, fitted on `images` validation images."""
    task = create_task(task_name, classes)
    validation, logits, _ = simulate_dataset(task_name, classes, images, 1, frequencies, separation)
    training = simulate_dataset(task_name, classes, 5000, 2, frequencies)[0]
    return task, task.fit_policy(logits, validation, training, DecisionOptions(**options))


def predict_from_logits(task, policy, logits, names=None):
    """Return the predictions for `logits`, calibrated in float32 as in an export."""
    calibrated = (logits * policy.scale + policy.shift).astype(np.float32)
    probabilities = softmax(calibrated, 1) if task.name == "classify" else expit(calibrated)
    names = names or [f"{index:05}.jpg" for index in range(len(logits))]
    return [
        replace(task.create_prediction(row, policy), image=name) for name, row in zip(names, probabilities, strict=True)
    ]


def simulate_outcomes(task, policy, images=1500, frequencies=None, seed=3, **columns):
    """Return the outcome table of `images` new test images."""
    test_dataset, logits, _ = simulate_dataset(task.name, task.classes, images, seed, frequencies, **columns)
    return task.build_outcomes(predict_from_logits(task, policy, logits), test_dataset, policy, {})
