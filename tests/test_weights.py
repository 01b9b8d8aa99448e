"""The trained models in weights/."""

from pathlib import Path

import pytest

import lesionkit
from lesionkit import LesionkitError
from lesionkit.runs.directory import RunDirectory
from lesionkit.utils.text import format_estimate

WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"
RUN_NAMES = ("ham10000", "isic2017")


def test_weights_directory_is_small_and_contains_no_images():
    files = [path for path in WEIGHTS_DIRECTORY.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 25e6
    assert {path.suffix for path in files} <= {".md", ".csv", ".json", ".html", ".safetensors"}
    assert not any("<img" in (WEIGHTS_DIRECTORY / name / "report.html").read_text("utf-8") for name in RUN_NAMES)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_model_card_states_the_stored_test_score(name):
    score = RunDirectory(WEIGHTS_DIRECTORY / name).metrics()["test"]
    assert format_estimate(score[score["headline"]]) in (WEIGHTS_DIRECTORY / "README.md").read_text("utf-8")


def test_compare_raises_and_suggests_evaluate(trained_run):
    with pytest.raises(LesionkitError, match="lesionkit evaluate"):
        lesionkit.compare([trained_run, WEIGHTS_DIRECTORY / "ham10000"])


def test_classifier_accuracy_on_real_test_images_exceeds_60_percent(real_data):
    import pandas as pd

    split = pd.read_csv(WEIGHTS_DIRECTORY / "ham10000/split.csv")
    metadata = pd.read_csv(real_data / "ham10000/HAM10000_metadata.csv")
    sample = metadata[metadata["image_id"].isin(split["image"][split["split"] == "test"])].groupby("dx").head(6)
    paths = [next((real_data / "ham10000").glob(f"*/{name}.jpg")) for name in sample["image_id"]]
    predictions = lesionkit.load(WEIGHTS_DIRECTORY / "ham10000").predict(paths)
    assert (sample["dx"] == [prediction.prediction for prediction in predictions]).mean() > 0.6
