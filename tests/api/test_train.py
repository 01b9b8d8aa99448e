import json
import re
import shlex
import shutil

import pandas as pd
import pytest
import safetensors.torch
import torch

import lesionkit
from lesionkit import LesionkitError
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.classify import ClassificationTask
from lesionkit.tasks.segment import SegmentationTask
from lesionkit.training.step import TrainingStep
from lesionkit.training.tensorboard import write_curves
from tests.reporting.pages import Page
from tests.tiny import TINY
from tests.training.instrumentation import NARROW_SEGMENTER, invoke_cli, register_spy_model


def read_split(run):
    return pd.read_csv(run.path / "split.csv", dtype=str)


def test_classification_beats_the_baseline_and_writes_the_run_directory(trained_run):
    names = {path.name for path in trained_run.path.iterdir()}
    assert names >= {"run.json", "model.safetensors", "split.csv", "history.csv", "metrics.json", "report.html"}
    assert "checkpoint.safetensors" not in names
    score = trained_run.metrics()["test"]
    assert score["balanced_accuracy"]["value"] > 0.8
    assert score["trivial"]["balanced_accuracy"]["value"] == pytest.approx(1 / 3)
    scores = [row["validation_score"] for row in trained_run.history()]
    assert scores[trained_run.record().training.best_epoch - 1] == max(scores)
    assert list(read_split(trained_run)) == ["image", "group", "split"]


def test_segmentation_beats_the_mean_mask_baseline(mask_dataset, tmp_path):
    options = NARROW_SEGMENTER["options"] | {"learning_rate": 0.01}
    run = lesionkit.train(mask_dataset, tmp_path, epochs=5, model=NARROW_SEGMENTER["model"], options=options)
    score = run.metrics()["test"]
    assert score["jaccard"]["value"] > score["trivial"]["jaccard"]["value"]


def test_segmentation_selects_its_checkpoint_on_all_validation_images(tmp_path, monkeypatch):
    data = write_synthetic_lesions(tmp_path / "data", images_per_class=22, size=72, with_masks=True)
    names = sorted(path.name for path in data.glob("images/*"))
    splits = ["train", "train", "train", "test", "test", "test", *["val"] * 60]
    (tmp_path / "split.csv").write_text("image,split\n" + "\n".join(map(",".join, zip(names, splits, strict=True))))
    scored_counts, compute_selection_score = [], SegmentationTask.compute_selection_score

    def record_count(task, values, targets):
        scored_counts.append(len(targets))
        return compute_selection_score(task, values, targets)

    monkeypatch.setattr(SegmentationTask, "compute_selection_score", record_count)
    with register_spy_model(is_dense=True):
        run = lesionkit.train(data, tmp_path / "run", model="spy", steps=1, split=tmp_path / "split.csv")
    assert sum(scored_counts) == run.record().data["groups"]["val"] == 60


def test_multilabel_classification_is_learned(multilabel_dataset, tmp_path):
    score = lesionkit.train(multilabel_dataset, tmp_path, epochs=8, **TINY).metrics()["test"]
    assert score["task"] == "multilabel"
    assert score["macro"]["auc"]["value"] > 0.8


def test_steps_load_only_training_images_and_the_split_ignores_the_seed(
    class_dataset, trained_run, tmp_path, monkeypatch
):
    loaded_indices, load_inputs = set(), TrainingStep.load_inputs

    def record_indices(step, indices, *arguments):
        loaded_indices.update(indices)
        return load_inputs(step, indices, *arguments)

    monkeypatch.setattr(TrainingStep, "load_inputs", record_indices)
    split = read_split(lesionkit.train(class_dataset, tmp_path, epochs=1, seed=5, **TINY))
    assert split.equals(read_split(trained_run))
    assert loaded_indices == set(split.index[split["split"] == "train"])


def test_recorded_command_of_a_timed_run_gives_the_same_weights(class_dataset, tmp_path):
    run = lesionkit.train(class_dataset, tmp_path / "timed", minutes=0.015, **TINY)
    arguments = shlex.split(run.record().command)[1:]
    assert "--steps" in arguments
    arguments[arguments.index("--out") + 1] = tmp_path / "repeated"
    invoke_cli(*arguments)
    assert RunDirectory(tmp_path / "repeated").read_weights() == run.read_weights()


def test_training_stops_early_after_patience_epochs_without_improvement(class_dataset, tmp_path, monkeypatch):
    scores = iter([0.5, 0.7, 0.6, 0.65, 0.9])
    monkeypatch.setattr(ClassificationTask, "compute_selection_score", lambda *_: next(scores))
    with register_spy_model():
        run = lesionkit.train(class_dataset, tmp_path, model="spy", epochs=9, options={"patience": 2})
    assert (run.record().training.epochs, run.record().training.best_epoch) == (4, 2)


def test_train_raises_instead_of_overwriting_a_run_or_other_files(class_dataset, trained_run, tmp_path):
    with pytest.raises(LesionkitError, match="never overwritten"):
        lesionkit.train(class_dataset, trained_run.path, **TINY)
    (tmp_path / "history.csv").write_text("unrelated")
    with pytest.raises(LesionkitError, match="holds other files"):
        lesionkit.train(class_dataset, tmp_path, resume=True, **TINY)
    assert [path.name for path in tmp_path.iterdir()] == ["history.csv"]


def test_nan_loss_raises_and_keeps_the_last_finite_weights(class_dataset, tmp_path):
    with register_spy_model(modify_loss=lambda loss, batch: loss * (torch.nan if batch.progress > 0.5 else 1)):
        with pytest.raises(LesionkitError, match=r"NaN.*epoch 2 is kept"):
            lesionkit.train(class_dataset, tmp_path / "nan", model="spy", epochs=4)
        assert lesionkit.train(class_dataset, tmp_path / "next", init=tmp_path / "nan", steps=1).is_finished
    for name in ("model.safetensors", "checkpoint.safetensors"):
        assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(tmp_path / "nan" / name).values())


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_tiny_dataset_trains_at_any_batch_size_without_a_coverage_guarantee(batch_size, tmp_path):
    data = write_synthetic_lesions(tmp_path / "数据 directory", images_per_class=3, size=72)
    options = TINY["options"] | {"batch_size": batch_size}
    run = lesionkit.train(data, tmp_path / "结果 1", model="invcnet", epochs=2, options=options)
    assert run.metrics()["test"]["conformal"] is None
    assert any(re.match(r"With fewer than \d+ validation groups", note) for note in run.record().rule.notes)


def test_fine_tuning_initializes_only_the_weights_of_new_classes(trained_run, tmp_path):
    data = write_synthetic_lesions(tmp_path / "new", images_per_class=8, seed=1, size=72)
    parent_weights = safetensors.torch.load(trained_run.read_weights())
    parent_head = parent_weights["classes.weight"]

    def fine_tune_head(name, **keywords):
        options = {"learning_rate": 1e-12}
        run = lesionkit.train(data, tmp_path / name, init=trained_run.path, steps=1, options=options, **keywords)
        weights = safetensors.torch.load(run.read_weights())
        torch.testing.assert_close(weights["primary.conv.weight"], parent_weights["primary.conv.weight"])
        return weights["classes.weight"]

    torch.testing.assert_close(fine_tune_head("same"), parent_head)
    torch.testing.assert_close(fine_tune_head("subset", classes=trained_run.record().classes[1:]), parent_head[1:])
    min(data.iterdir()).rename(data / "zebra")
    head = fine_tune_head("renamed")
    torch.testing.assert_close(head[:2], parent_head[1:])
    assert not torch.allclose(head[2], parent_head[0], atol=1e-3)


def test_fine_tuning_excludes_held_out_images_that_the_parent_has_seen(class_dataset, trained_run, tmp_path):
    data = shutil.copytree(class_dataset, tmp_path / "data")
    with pytest.raises(LesionkitError, match=r"has already seen every image of \S.* in this data's"):
        lesionkit.train(data, tmp_path / "run", init=trained_run.path, steps=1, split_seed=7)
    write_synthetic_lesions(data, images_per_class=30, seed=9, size=80)
    run = lesionkit.train(data, tmp_path / "run", init=trained_run.path, steps=1, split_seed=7)
    parent_split, split = (read_split(item).set_index("image")["split"] for item in (trained_run, run))
    excluded_count, split = (split == "left-out").sum(), split[parent_split.index]
    assert set(parent_split[split == "test"]) <= {"test"} and (split == "left-out").any()
    assert "train" not in set(parent_split[split == "val"])
    assert any("--init has seen them" in note for note in run.record().data["notes"])
    assert len(run.read_seen_hashes()) > len(trained_run.read_seen_hashes())
    assert f"Excluded for data leakage{excluded_count} images" in Page(run.path / "report.html").text


def test_cross_validation_tests_every_image_once(class_dataset, tmp_path):
    run = lesionkit.train(class_dataset, tmp_path, folds=3, steps=2, **TINY)
    assert (sum(read_split(run.get_fold(index))["split"] == "test" for index in range(3)) == 1).all()
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["images"] == 120
    with pytest.raises(LesionkitError, match="--resume"):
        lesionkit.train(class_dataset, tmp_path, folds=3, steps=2, **TINY)


def test_tensorboard_gets_the_history_and_keeps_other_event_files(class_dataset, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = lesionkit.train(class_dataset, tmp_path, epochs=2, tensorboard=True, **TINY)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in run.history()])
    other_file = tmp_path / "tensorboard" / "events.out.tfevents.other"
    other_file.touch()
    write_curves(other_file.parent, run.history())
    assert other_file.exists() and len(list(other_file.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 1, "minutes": 1}, "only one"),
        ({"minutes": 0}, "`minutes` must be finite and > 0, got 0"),
        ({"seed": -1}, "`seed` must be >= 0"),
        ({"device": "abacus"}, "--device"),
        ({"sensitivity": "unknown-class=0.9"}, "unknown-class"),
        ({"batch_size": 4}, "options="),
    ],
)
def test_invalid_argument_raises_before_anything_is_written(arguments, message, class_dataset, tmp_path):
    with pytest.raises(LesionkitError, match=message):
        lesionkit.train(class_dataset, tmp_path / "run", **TINY, **arguments)
    assert not (tmp_path / "run").exists()
