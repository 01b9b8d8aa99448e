"""Run directories and exports that a release wrote open, whole, and give their stored predictions."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image

import lesionkit
from tests.compatibility.create_fixtures import INVCNET, RECIPE

CLASSIFIERS = ["invcnet", "multilabel", "sk-capsnet", "em-capsnet", "abinn", "dino", "timm", "folds/fold-0"]
SEGMENTERS = ["dino-masks", "mcpunet", "unet", "smp"]
PROBABILITY_TOLERANCE = 2e-3


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def fixture_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def working_directory(fixture_directory, monkeypatch):
    monkeypatch.chdir(fixture_directory)


def resume_run(name, **arguments):
    options = INVCNET | RECIPE
    return lesionkit.train("classes", f"runs/{name}", model="invcnet", options=options, resume=True, **arguments)


def assert_same_table(path, name):
    expected = pd.read_csv(f"predictions/{name}.csv")
    assert expected.select_dtypes(float).std().max() > 10 * PROBABILITY_TOLERANCE
    pd.testing.assert_frame_equal(pd.read_csv(path), expected, atol=PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("name", [*CLASSIFIERS, "invcnet.onnx", "multilabel.onnx"])
def test_classifier_gives_its_stored_predictions(name, tmp_path):
    lesionkit.predict(f"runs/{name}", "new", tmp_path / "predictions.csv")
    assert_same_table(tmp_path / "predictions.csv", name)


@pytest.mark.parametrize("name", [*SEGMENTERS, "unet.onnx"])
def test_segmenter_gives_its_stored_masks(name, tmp_path):
    lesionkit.predict(f"runs/{name}", "new", tmp_path / "masks")
    actual, expected = (
        np.stack([np.asarray(Image.open(path)) for path in sorted(directory.glob("*.png"))])
        for directory in (tmp_path / "masks", Path("predictions", name))
    )
    assert 0.02 < (expected > 0).mean() < 0.98
    assert (actual == expected).mean() > 0.999


@pytest.mark.parametrize("name", [*CLASSIFIERS, *SEGMENTERS])
def test_run_gives_its_stored_test_score(name):
    stored = json.loads(Path("runs", name, "metrics.json").read_text())["test"]
    assert stored.items() <= lesionkit.evaluate(f"runs/{name}")["score"].items()


def test_run_exports_with_its_stored_predictions(tmp_path):
    lesionkit.export("runs/invcnet", tmp_path / "model.onnx")
    lesionkit.predict(tmp_path / "model.onnx", "new", tmp_path / "predictions.csv")
    assert_same_table(tmp_path / "predictions.csv", "invcnet")


def test_runs_can_be_compared(tmp_path):
    lesionkit.compare(["runs/invcnet", "runs/timm"], out=tmp_path / "comparison.html")
    assert "timm/test_resnet" in (tmp_path / "comparison.html").read_text()


def test_cross_validation_resumes_with_its_pooled_score():
    stored = json.loads(Path("runs/folds/metrics.json").read_text())["test"]
    assert stored.items() <= resume_run("folds", epochs=15, folds=2).metrics()["test"].items()


def test_unfinished_run_resumes_to_the_weights_of_an_uninterrupted_one(capsys):
    resume_run("unfinished", epochs=2, kind="skin")
    assert "Resuming after epoch 1" in capsys.readouterr().err
    actual, expected = (
        np.concatenate([tensor.ravel() for _, tensor in sorted(safetensors.numpy.load_file(path).items())])
        for path in (f"runs/{name}/model.safetensors" for name in ("unfinished", "uninterrupted"))
    )
    assert np.abs(actual - expected).mean() < 1e-4  # other processors round differently
