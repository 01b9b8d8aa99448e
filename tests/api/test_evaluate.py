import json
import shutil

import pandas as pd
import pytest
from PIL import Image

import lesionkit
from lesionkit import LesionkitError
from lesionkit.data.synthetic import write_synthetic_lesions
from tests.tiny import TINY


@pytest.fixture
def unseen_dataset(tmp_path):
    return write_synthetic_lesions(tmp_path / "unseen", images_per_class=6, seed=3, size=80)


def test_evaluate_without_data_returns_the_stored_test_score(trained_run):
    assert lesionkit.evaluate(trained_run.path)["score"] == trained_run.metrics()["test"]


def test_notes_mention_synthetic_data_and_redact_only_the_split_file_path(trained_run, tmp_path):
    run = shutil.copytree(trained_run.path, tmp_path / "run")
    manifest = json.loads((run / "run.json").read_bytes())
    manifest["settings"]["split_options"]["split"] = "split"
    manifest["data"]["description"] = "The split is from split."
    (run / "run.json").write_text(json.dumps(manifest))
    notes = lesionkit.evaluate(run)["notes"]
    assert "The split is from a given split file." in notes
    assert any("are synthetic" in note for note in notes)


def test_evaluate_on_the_training_dataset_reproduces_the_test_score(class_dataset, trained_run):
    result, expected = lesionkit.evaluate(trained_run.path, class_dataset), trained_run.metrics()["test"]
    assert (result["score"]["images"], result["seen_images"]) == (expected["images"], 120 - expected["images"])
    assert result["score"]["confusion"] == expected["confusion"]
    assert result["score"]["ece"] == pytest.approx(expected["ece"], abs=1e-5)


def test_near_duplicate_of_a_training_image_is_excluded_from_the_score(class_dataset, trained_run, unseen_dataset):
    split = pd.read_csv(trained_run.path / "split.csv")
    name = split["image"][split["split"] == "train"].iloc[0]
    original = next(class_dataset.glob(f"{name}*"))
    near_duplicate = Image.open(original).transpose(Image.Transpose.ROTATE_90).resize((128, 128))
    near_duplicate.save(unseen_dataset / original.parent.name / "new.jpg", quality=90)
    result = lesionkit.evaluate(trained_run.path, unseen_dataset)
    assert (result["score"]["images"], result["seen_images"]) == (18, 1)


def test_classes_are_matched_by_name_and_an_absent_class_has_undefined_recall(trained_run, unseen_dataset):
    expected = lesionkit.evaluate(trained_run.path, unseen_dataset)["score"]["per_class"]
    first, second, third = sorted(unseen_dataset.iterdir())
    shutil.rmtree(first)
    third.rename(third.with_name(third.name.upper()))
    actual = lesionkit.evaluate(trained_run.path, unseen_dataset)["score"]["per_class"]
    assert actual[first.name]["recall"]["value"] is None
    for directory in (second, third):
        assert actual[directory.name]["recall"]["value"] == expected[directory.name]["recall"]["value"]


def test_evaluate_raises_for_a_class_unknown_to_the_model(trained_run, unseen_dataset):
    sorted(unseen_dataset.iterdir())[0].rename(unseen_dataset / "freckle")
    with pytest.raises(LesionkitError, match="freckle"):
        lesionkit.evaluate(trained_run.path, unseen_dataset)


def test_one_versus_rest_model_is_scored_on_all_labels_of_each_image(multilabel_dataset, unseen_dataset, tmp_path):
    run = lesionkit.train(multilabel_dataset, tmp_path / "run", versus_rest="dark", steps=1, photographs=False, **TINY)
    paths = sorted(unseen_dataset.glob("*/*.*"))
    rows = [
        f"{path.relative_to(unseen_dataset).as_posix()},{int(i % 2 == 0)},{int(i < 6)}" for i, path in enumerate(paths)
    ]
    (unseen_dataset / "labels.csv").write_text("\n".join(["image,coloured,dark", *rows]))
    classes = lesionkit.evaluate(run.path, unseen_dataset / "labels.csv")["score"]["per_class"]
    assert (classes["dark"]["images"], classes["rest"]["images"]) == (6, 12)


def test_evaluate_raises_for_data_options_without_data(trained_run):
    with pytest.raises(LesionkitError, match="require `data`"):
        lesionkit.evaluate(trained_run.path, versus_rest="dark")
