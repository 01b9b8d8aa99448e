import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import lesionkit
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.errors import LesionkitError
from lesionkit.models.serialization import pack_weights, unpack_weights
from lesionkit.tasks.classify import ClassificationTask
from tests.tiny import TINY, TINY_SEGMENTER
from tests.training.instrumentation import register_spy_model

STUDENT = {"model": "invcnet", "options": TINY["options"] | {"input_size": 40}}


def test_student_with_shuffled_labels_learns_from_the_teacher(class_dataset, trained_run, tmp_path, monkeypatch):
    """The teacher has another class order and another input size."""
    # Shuffled labels cannot select a checkpoint. With equal scores, the last epoch is selected.
    monkeypatch.setattr(ClassificationTask, "compute_selection_score", lambda *_: 0.5)
    paths = sorted(write_synthetic_lesions(tmp_path / "new", images_per_class=40, seed=5, size=72).glob("*/*.*"))
    data, shuffled_labels = tmp_path / "shuffled", np.random.default_rng(0).permutation([p.parent.name for p in paths])
    for index, (path, label) in enumerate(zip(paths, shuffled_labels, strict=True)):
        (data / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, data / label / f"{index}{path.suffix}")
    keywords = {"teacher": trained_run, "classes": trained_run.record().classes[::-1], "decision": "argmax"}
    run = lesionkit.train(data, tmp_path / "run", epochs=12, **keywords, **STUDENT)
    unseen_paths = sorted(class_dataset.glob("*/*.*"))
    predictions = [prediction.prediction for prediction in lesionkit.load(run.path).predict(unseen_paths)]
    assert np.mean(np.array(predictions) == [path.parent.name for path in unseen_paths]) > 0.7
    assert f"--teacher {trained_run.path}" in run.record().command
    assert len(run.read_seen_hashes()) == len(trained_run.read_seen_hashes()) + 120 - run.metrics()["test"]["images"]


def test_teacher_that_has_seen_resized_duplicates_of_held_out_images_is_rejected(class_dataset, trained_run, tmp_path):
    for path in class_dataset.glob("*/*.*"):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).resize((96, 96)).save(tmp_path / "data" / path.parent.name / f"duplicate-{path.stem}.png")
    with pytest.raises(LesionkitError, match=r"has seen [1-9]\d* of the validation images and [1-9]\d* of the test"):
        lesionkit.train(tmp_path / "data", tmp_path / "run", teacher=trained_run, steps=1, split_seed=7, **STUDENT)
    assert not (tmp_path / "run").exists()
    run = lesionkit.train(class_dataset, tmp_path / "run", teacher=trained_run, split=trained_run, steps=1, **STUDENT)
    assert run.is_finished


def test_teacher_with_another_task_or_other_classes_is_rejected(class_dataset, mask_dataset, trained_run, tmp_path):
    with pytest.raises(LesionkitError, match="has the task classify"):
        lesionkit.train(mask_dataset, tmp_path / "run", teacher=trained_run, steps=1, **TINY_SEGMENTER)
    data = shutil.copytree(class_dataset, tmp_path / "data")
    (data / trained_run.record().classes[0]).rename(data / "other")
    with pytest.raises(LesionkitError, match="lacks the classes other"):
        lesionkit.train(data, tmp_path / "run", teacher=trained_run, steps=1, **STUDENT)
    with pytest.raises(LesionkitError, match="not a run directory"):
        lesionkit.train(class_dataset, tmp_path / "run", teacher=data, steps=1, **STUDENT)


@pytest.mark.parametrize(("dataset_name", "is_dense"), [("mask_dataset", True), ("multilabel_dataset", False)])
def test_soft_targets_of_masks_and_multiple_labels_include_the_ground_truth(dataset_name, is_dense, request, tmp_path):
    data, settings = request.getfixturevalue(dataset_name), {"model": "spy", "steps": 1}
    with register_spy_model(is_dense=is_dense) as calls:
        teacher = lesionkit.train(data, tmp_path / "teacher", options={"input_size": 16}, **settings)
        lesionkit.train(data, tmp_path / "baseline", **settings)  # the same seed gives the student the same batch
        lesionkit.train(data, tmp_path / "student", teacher=teacher, **settings)
    _, targets, soft_targets = (batch.targets for batch in calls.batches)
    probabilities = soft_targets[:, 1] if is_dense else soft_targets
    assert (probabilities[targets == 1] > 0.25).all() and (probabilities[targets == 0] < 0.75).all()
    assert (probabilities != targets).all()


def test_teacher_classifies_each_training_image_once(class_dataset, tmp_path):
    with register_spy_model("spy-teacher") as calls, register_spy_model("spy-student"):
        teacher = lesionkit.train(class_dataset, tmp_path / "teacher", model="spy-teacher", steps=1)
        calls.inference_images.clear()
        run = lesionkit.train(class_dataset, tmp_path / "run", model="spy-student", teacher=teacher, epochs=3)
    assert len(calls.inference_images) == run.record().data["images"]["train"]


def test_compact_weights_have_a_quarter_of_the_size_and_half_a_quantization_step_of_error():
    weights = {"large": torch.randn(300, 4, 8, 8) * torch.rand(300, 1, 1, 1), "small": torch.randn(9, 9)}
    weights["large"][5] = 0
    assert len(pack_weights(weights, compact=True)) < 0.26 * len(pack_weights(weights, compact=False))
    restored = unpack_weights(pack_weights(weights, compact=True))
    assert restored.keys() == weights.keys() and torch.equal(restored["small"], weights["small"])
    assert ((restored["large"] - weights["large"]).abs() <= weights["large"].abs().amax((1, 2, 3), True) / 253).all()
