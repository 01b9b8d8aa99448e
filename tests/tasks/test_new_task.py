"""The task in docs/architecture.md works in every call, given only its module and its line in the registry."""

import csv
import json
import sys
from types import ModuleType

import numpy as np
import pytest
from typer.testing import CliRunner

import lesionkit
from lesionkit.cli import app
from lesionkit.tasks.registry import TASKS
from tests.docs.pages import list_examples

NUMBERS = {"synthetic-dark-ragged": "1", "synthetic-red-spotted": "2.5", "synthetic-tan-round": "4"}
OPTIONS = {"pretrained": False, "input_size": 32, "batch_size": 16, "learning_rate": 0.02}


@pytest.fixture(scope="module", autouse=True)
def number_task():
    module = ModuleType("number_task")
    exec(list_examples("architecture.md", "python")[0], vars(module))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        patch.setitem(TASKS, "number", "number_task:NumberTask")
        yield


def write_table(path, dataset, numbers):
    images = sorted(dataset.glob("*/*.jpg"))
    rows = (f"{image},{numbers[image.parent.name]},{['male', 'female'][i % 2]}" for i, image in enumerate(images))
    path.write_text("\n".join(["image,label,sex", *rows]))
    return path


@pytest.fixture(scope="module")
def runs(class_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("number")
    table = write_table(directory / "labels.csv", class_dataset, NUMBERS)
    arguments = {"task": "number", "model": "timm/test_resnet", "options": OPTIONS}
    return [lesionkit.train(table, directory / f"steps-{steps}", steps=steps, **arguments) for steps in (2, 100)]


def test_score_equals_mean_error_of_predictions_and_beats_baseline(runs, class_dataset):
    score = runs[1].metrics()["test"]
    with (runs[1].path / "outcomes-test.csv").open() as file:
        rows = list(csv.DictReader(file))
    errors = [abs(float(row["truth"]) - float(row["prediction"])) for row in rows]
    assert score["mae"]["value"] == pytest.approx(np.mean(errors), abs=1e-5)
    assert score["trivial"]["mae"]["value"] == pytest.approx(1.0)  # the mean is 2.5, and the classes are balanced
    assert score["mae"]["high"] < score["trivial"]["mae"]["value"]
    assert "Absolute error" in (runs[1].path / "report.html").read_text()


def test_checkpoint_and_ranking_prefer_lower_error(runs, tmp_path):
    history = runs[1].history()
    assert 0 > history[runs[1].record().training.best_epoch - 1]["validation_score"] > history[0]["validation_score"]
    best, worst = lesionkit.compare(runs, tmp_path / "page.html")["rankings"][0]["runs"]
    assert best["run"] == str(runs[1].path)
    assert worst["val_difference"]["verdict"] == "worse"


def test_export_and_run_write_the_same_numbers(runs, class_dataset, tmp_path):
    images = [min(directory.iterdir()) for directory in sorted(class_dataset.iterdir())]
    lesionkit.export(runs[1], tmp_path / "model.onnx")
    expected = [float(prediction.prediction) for prediction in lesionkit.load(runs[1]).predict(images)]
    lesionkit.predict(tmp_path / "model.onnx", images, tmp_path / "numbers.csv")
    with (tmp_path / "numbers.csv").open() as file:
        assert [float(row["prediction"]) for row in csv.DictReader(file)] == pytest.approx(expected, abs=2e-3)
    assert expected == sorted(expected)


def test_evaluate_accepts_numbers_absent_from_training(runs, tmp_path):
    from lesionkit.data.synthetic import write_synthetic_lesions

    dataset = write_synthetic_lesions(tmp_path / "new", images_per_class=4, seed=5, size=80)
    table = write_table(tmp_path / "labels.csv", dataset, {name: float(x) + 10 for name, x in NUMBERS.items()})
    result = CliRunner().invoke(app, ["evaluate", str(runs[1].path), str(table), "--json"])
    assert json.loads(result.stdout)["score"]["mae"]["value"] == pytest.approx(10, abs=1)
    assert "Absolute error  " in CliRunner().invoke(app, ["evaluate", str(runs[1].path)]).stdout


def test_check_lists_classes_that_the_task_refuses(class_dataset):
    assert "needs numeric labels" in lesionkit.check(class_dataset, task="number")["problems"][0]


def test_explain_draws_the_single_output(runs, class_dataset, tmp_path):
    (row,) = lesionkit.explain(runs[1], min(class_dataset.rglob("*.jpg")), tmp_path / "maps")
    assert (row.explained_class, row.error) == ("number", "")
