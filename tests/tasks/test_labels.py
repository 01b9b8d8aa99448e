import json
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter
from sklearn import metrics

from lesionkit.config.options import DecisionOptions
from lesionkit.errors import LesionkitError
from lesionkit.tasks.outcomes import read_outcomes, write_outcomes
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import DecisionPolicy, Prediction
from tests.tasks.synthetic import (
    HAM_CLASSES,
    HAM_FREQUENCIES,
    ODIR_CLASSES,
    create_dataset,
    fit_task,
    predict_from_logits,
    simulate_dataset,
    simulate_outcomes,
)

both_tasks = pytest.mark.parametrize("task_name", ["classify", "multilabel"])


@pytest.fixture(scope="module")
def ham_results():
    task, policy = fit_task("classify", HAM_CLASSES, frequencies=HAM_FREQUENCIES)
    outcomes = simulate_outcomes(
        task, policy, 1500, HAM_FREQUENCIES, sex=["Male", "female", ""] * 500, age=["35.0", "80"] * 750
    )
    return task, policy, outcomes, task.compute_score(outcomes)


def get_matrix(outcomes, prefix):
    return outcomes.filter(regex=f"^{prefix}:").to_numpy()


def test_single_label_score_equals_scikit_learn(ham_results):
    _, _, outcomes, score = ham_results
    targets = outcomes["truth"]
    for part, decisions in (
        (score, outcomes["prediction"]),
        (score["most_probable"], outcomes["most_probable"]),
        (score["trivial"], ["nv"] * len(targets)),
    ):
        assert part["balanced_accuracy"]["value"] == pytest.approx(metrics.balanced_accuracy_score(targets, decisions))
        assert part["accuracy"]["value"] == pytest.approx(metrics.accuracy_score(targets, decisions))
        expected = metrics.precision_recall_fscore_support(targets, decisions, average="macro", zero_division=0)[:3]
        assert [part["macro"][key]["value"] for key in ("precision", "recall", "f1")] == pytest.approx(expected)
    auc = metrics.roc_auc_score(get_matrix(outcomes, "true"), get_matrix(outcomes, "p"))
    assert score["macro"]["auc"]["value"] == pytest.approx(auc)
    assert score["confusion"] == metrics.confusion_matrix(targets, outcomes["prediction"]).tolist()


def test_default_policy_is_calibrated_balanced_and_reaches_its_coverage(ham_results):
    task, policy, _, score = ham_results
    assert score["ece"] < 0.05
    assert score["balanced_accuracy"]["value"] > score["most_probable"]["balanced_accuracy"]["value"]
    assert score["accuracy"]["value"] < score["most_probable"]["accuracy"]["value"]
    assert 0.87 < score["conformal"]["coverage"]["value"] < 0.96 and score["conformal"]["size"] < 4
    assert "mel" in policy.covered_classes and "df" not in policy.covered_classes and "df" in policy.notes[0]
    assert "against 14.3% for the majority-class baseline, nv" in task.describe_score(score)


def test_subgroups_are_normalized_and_scored_on_their_own_rows(ham_results):
    _, _, outcomes, score = ham_results
    names = {column: [part["name"] for part in parts] for column, parts in score["subgroups"].items()}
    assert names == {"sex": ["female", "male", "unknown"], "age": ["20 to 39", "80 and over"]}
    male_rows = outcomes[outcomes["sex"] == "Male"]
    assert score["subgroups"]["sex"][1]["accuracy"]["value"] == pytest.approx(
        (male_rows.truth == male_rows.prediction).mean()
    )


def test_examples_are_the_most_confident_errors(ham_results):
    task, _, outcomes, _ = ham_results
    errors = outcomes[outcomes.truth != outcomes.prediction]
    confidence = (get_matrix(errors, "p") * get_matrix(errors, "decided")).sum(1)
    rows = [row for row, _ in task.select_examples(outcomes)]
    assert len(rows) == 12 and set(rows) <= set(errors.index) and rows[0] == errors.index[confidence.argmax()]


def test_paired_difference_equals_the_difference_of_scores_in_any_row_order(ham_results):
    task, policy, outcomes, score = ham_results
    probable_outcomes = simulate_outcomes(task, replace(policy, thresholds=(1.0,) * 7), 1500, HAM_FREQUENCIES)
    difference = task.estimate_paired_difference(outcomes, probable_outcomes.iloc[::-1])
    gain = score["balanced_accuracy"]["value"] - score["most_probable"]["balanced_accuracy"]["value"]
    assert difference["value"] == pytest.approx(gain) and difference["low"] < gain < difference["high"]
    self_difference = task.estimate_paired_difference(outcomes, outcomes)
    assert -0.03 < self_difference["low"] < 0 < self_difference["high"] < 0.03
    with pytest.raises(LesionkitError, match="same images"):
        task.estimate_paired_difference(outcomes, probable_outcomes.iloc[1:])


@both_tasks
def test_argmax_policy_decides_on_the_raw_logits(task_name):
    task, policy = fit_task(task_name, HAM_CLASSES, 300, HAM_FREQUENCIES, decision="argmax")
    logits = simulate_dataset(task_name, HAM_CLASSES, 300, 4)[1]
    expected = logits == logits.max(1, keepdims=True) if task_name == "classify" else logits > 0
    assert [prediction.labels for prediction in predict_from_logits(task, policy, logits)] == [
        tuple(np.array(HAM_CLASSES)[row]) for row in expected
    ]


@both_tasks
def test_probable_policy_predicts_the_most_probable_class(task_name):
    outcomes = simulate_outcomes(*fit_task(task_name, HAM_CLASSES, 300, HAM_FREQUENCIES, decision="probable"), 200)
    assert (outcomes["prediction"] == outcomes["most_probable"]).all()


@both_tasks
@pytest.mark.parametrize("sensitivity", [0.5, 0.95])
def test_operating_point_reaches_the_requested_sensitivity(task_name, sensitivity):
    task, policy = fit_task(task_name, ("nv", "mel", "bkl"), 6000, sensitivity=f" MEL = {sensitivity:.0%}")
    point = task.compute_score(simulate_outcomes(task, policy, 3000))["operating_point"]
    assert (point["class"], point["asked"], point["promised"]) == ("mel", sensitivity, True)
    assert point["sensitivity"]["value"] == pytest.approx(sensitivity, abs=0.1 * (1 - sensitivity) + 0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitivity": "psoriasis=0.9"}, "not a class.*mel"),
        ({"sensitivity": "mel=95"}, "below 1"),
        ({"sensitivity": "0.9"}, "Give a class"),
        ({"coverage": 90}, "`coverage` must be > 0 and < 1"),
        ({"decision": "best"}, "balanced"),
    ],
)
def test_validate_options_raises_for_invalid_values(options, message):
    with pytest.raises(LesionkitError, match=message):
        create_task("classify", HAM_CLASSES).validate_options(DecisionOptions(**options))


@both_tasks
@pytest.mark.parametrize("image_count", [1, 2, 30])
def test_tiny_dataset_gives_no_guarantee_and_no_nan(task_name, image_count):
    task, policy = fit_task(task_name, HAM_CLASSES, image_count, HAM_FREQUENCIES, sensitivity="nv=0.95")
    assert policy.coverage is None and not policy.operating_promised and len(policy.notes) == 2
    assert TypeAdapter(DecisionPolicy).validate_json(json.dumps(asdict(policy), allow_nan=False)) == policy
    test_dataset, logits, _ = simulate_dataset(task_name, HAM_CLASSES, image_count, 0)
    logits[0, 0] = -np.inf  # a capsule of length zero
    assert 0 <= task.compute_selection_score(logits, test_dataset.labels) <= 1
    outcomes = simulate_outcomes(task, policy, image_count)
    score = task.compute_score(outcomes)
    plots = [asdict(plot) for plot in task.build_plots(outcomes, score)]
    json.dumps([score, plots, task.select_examples(outcomes), task.describe_score(score)], allow_nan=False)
    assert score["conformal"] is None


def test_selection_score_equals_scikit_learn():
    test_dataset, logits, _ = simulate_dataset("multilabel", ODIR_CLASSES, 200, 0)
    balanced_accuracy = np.mean(list(map(metrics.balanced_accuracy_score, test_dataset.labels.T, logits.T > 0)))
    expected = (balanced_accuracy + metrics.roc_auc_score(test_dataset.labels, logits)) / 2
    assert create_task("multilabel", ODIR_CLASSES).compute_selection_score(
        logits, test_dataset.labels
    ) == pytest.approx(expected)


def test_classes_are_matched_by_name_and_an_absent_class_is_undefined():
    task, policy = fit_task("classify", ("a", "b", "c"), 40)
    predictions = predict_from_logits(task, policy, 20 * np.eye(3)[[2, 0, 1]])
    labels = np.eye(3, dtype=bool)[[0, 1, 1]]

    def build_outcomes(predictions, classes):
        return task.build_outcomes(predictions, create_dataset("classify", classes, labels), policy, {})

    score = task.compute_score(build_outcomes(predictions, ("C", "A", "empty")))
    assert [score["per_class"][name]["recall"]["value"] for name in "abc"] == [0.5, None, 1]
    assert score["balanced_accuracy"]["value"] == 0.75 and score["per_class"]["c"]["recall"]["low"] < 0.2
    with pytest.raises(LesionkitError, match="lacks: scc"):
        build_outcomes(predictions, ("a", "scc", "c"))
    with pytest.raises(LesionkitError, match=r"x\.jpg: it is empty"):
        build_outcomes([Prediction("x.jpg", error="it is empty")], "abc")


@both_tasks
def test_outcomes_round_trip_through_csv_and_can_be_concatenated(task_name, tmp_path):
    classes = ("007", "NA", "image", "=1+1", "'=x", "黑色素瘤", "a; b")
    task, policy = fit_task(task_name, classes, 200)
    original = simulate_outcomes(task, policy, 60, site=["NA", "-left, upper"] * 30)
    write_outcomes(original, tmp_path / "outcomes.csv")
    restored = read_outcomes(tmp_path / "outcomes.csv")
    pd.testing.assert_frame_equal(restored, original, check_dtype=False, check_exact=True)
    assert task.compute_score(restored) == task.compute_score(original)
    without_sets = simulate_outcomes(*fit_task(task_name, classes, 20), 40, seed=9)
    pooled = pd.concat([restored, without_sets.assign(group="b" + without_sets["group"])])
    score = task.compute_score(pooled)
    assert (score["images"], score["groups"]) == (100, 50)
    assert score["conformal"] == task.compute_score(original)["conformal"]


def test_multilabel_score_equals_scikit_learn():
    task, policy = fit_task("multilabel", ODIR_CLASSES)
    outcomes = simulate_outcomes(task, policy, 1000)
    score = task.compute_score(outcomes)
    targets, decisions = get_matrix(outcomes, "true"), get_matrix(outcomes, "decided")
    balanced_accuracy = np.mean(list(map(metrics.balanced_accuracy_score, targets.T, decisions.T)))
    assert score["balanced_accuracy"]["value"] == pytest.approx(balanced_accuracy)
    assert score["accuracy"]["value"] == pytest.approx(1 - metrics.hamming_loss(targets, decisions))
    assert score["macro"]["f1"]["value"] == pytest.approx(metrics.f1_score(targets, decisions, average="macro"))
    assert score["trivial"]["balanced_accuracy"]["value"] == 0.5 and "odir" not in score
    assert score["ece"] < 0.03 and 0.88 < score["conformal"]["coverage"]["value"] < 0.96


def test_deciding_and_writing_import_no_heavy_library(tmp_path):
    script = """
import pathlib, sys
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import DecisionPolicy
task, policy = create_task("classify", "ab"), DecisionPolicy((1, 1), (0, 0), thresholds=(0.5, 0.5))
task.write_predictions([task.create_prediction([0.2, 0.8], policy)], pathlib.Path("p.csv"))
create_task("segment", "ab")
print(sorted({"pandas", "scipy", "sklearn", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "[]"


def test_predicted_disease_suppresses_the_normal_label():
    task = create_task("multilabel", ("N", "G", "C"))
    validation, logits, _ = simulate_dataset("classify", task.classes, 300, 0, separation=0.5)
    policy = task.fit_policy(logits, validation, validation, DecisionOptions())
    predictions = {prediction.prediction for prediction in predict_from_logits(task, policy, logits)}
    assert {"N", "G; C"} <= predictions and not any(prediction.startswith("N;") for prediction in predictions)
