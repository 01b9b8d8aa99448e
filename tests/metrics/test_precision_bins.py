"""The precision of comparable decisions, on synthetic scores."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.metrics.precision_bins import compute_precision_bins, find_precision_bin
from tests.tasks.synthetic import HAM_CLASSES, HAM_FREQUENCIES, fit_task, predict_from_logits, simulate_dataset


def get_bin_key(task_name, prediction, class_name):
    probability = prediction.probabilities[class_name]
    threshold = 0.5 if task_name == "multilabel" else max(prediction.probabilities.values())
    return class_name, sum(probability >= edge for edge in (0.1, 0.25, 0.5, 0.75, 0.9)), probability >= threshold


@pytest.mark.parametrize("task_name", ["classify", "multilabel"])
@pytest.mark.parametrize(
    "options", [{}, {"decision": "argmax"}, {"sensitivity": "mel=0.95"}, {"sensitivity": "nv=0.5"}]
)
def test_each_decision_gets_the_precision_of_a_direct_count(task_name, options):
    task, policy = fit_task(task_name, HAM_CLASSES, frequencies=HAM_FREQUENCIES, **options)
    dataset, logits, groups = simulate_dataset(task_name, HAM_CLASSES, 1000, 3, HAM_FREQUENCIES)
    predictions = [
        replace(prediction, unfamiliar=index % 7 == 0)
        for index, prediction in enumerate(predict_from_logits(task, policy, logits))
    ]
    score = task.complete_score({}, lambda: task.build_outcomes(predictions, dataset, policy, {}))
    decisions = {}
    for prediction, targets, group in zip(predictions, dataset.labels, groups, strict=True):
        for name in () if prediction.unfamiliar else prediction.labels:
            decisions.setdefault(get_bin_key(task_name, prediction, name), []).append(
                (targets[HAM_CLASSES.index(name)], group)
            )
    most_probable_flags = set()
    for prediction in predictions:
        expected = {}
        for name in () if prediction.unfamiliar else prediction.labels:
            is_correct, bin_groups = zip(*decisions[get_bin_key(task_name, prediction, name)], strict=True)
            if len(set(bin_groups)) >= 10:
                expected[name] = (len(is_correct), pytest.approx(np.mean(is_correct)))
        bins = task.build_response_fields(prediction, score).get("precision_bins", {})
        assert {name: (entry["images"], entry["precision"]["value"]) for name, entry in bins.items()} == expected
        most_probable_flags |= {entry["most_probable"] for entry in bins.values()}
    assert most_probable_flags == {True, False}


@given(st.floats(0, 1) | st.sampled_from([0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0]), st.booleans())
def test_decision_finds_the_bin_that_counted_it(probability, is_most_probable):
    bins = compute_precision_bins(np.full(10, probability), np.full(10, is_most_probable), np.ones(10), np.arange(10))
    assert [find_precision_bin(bins, probability, is_most_probable)] == bins
    assert find_precision_bin(bins, probability, not is_most_probable) is None


@pytest.mark.parametrize(("group_count", "bin_count"), [(1, 0), (9, 0), (10, 1)])
def test_bin_needs_ten_groups_and_holds_only_aggregates(group_count, bin_count):
    indices = np.arange(100)
    bins = compute_precision_bins(0.3 + indices / 1000, indices < 0, indices < 28, indices % group_count)
    assert len(bins) == bin_count
    for precision_bin in bins:
        precision = precision_bin.pop("precision")
        assert precision["low"] < precision["value"] == 0.28 < precision["high"]
        assert precision_bin == {"min_probability": 0.25, "max_probability": 0.5, "most_probable": False, "images": 100}
