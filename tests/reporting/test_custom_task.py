"""A task that is only registered works in reports, comparisons and studies."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import lesionkit
from lesionkit.data.dataset import TargetType
from lesionkit.errors import LesionkitError
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.mean_metrics import MeanMetricTask
from lesionkit.tasks.registry import TASKS
from lesionkit.tasks.types import Prediction
from tests.reporting.pages import Page

STUDY = """
title = "Regression"
measures = ["absolute_error"]
train = { task = "class-index" }
seeds = 1
steps = 2
set = { input_size = 32, pretrained = false, batch_size = 16 }
row = [
    { name = "a", model = "timm/test_resnet", published = { absolute_error = 7.5 } },
    { name = "b", model = "timm/test_resnet", set = { learning_rate = 0.05 } },
]
"""


class ClassIndexTask(MeanMetricTask):
    """Regresses ten times the class index."""

    name = "class-index"
    target_type = TargetType.SINGLE_LABEL
    metric_labels: ClassVar = {"absolute_error": "Absolute error"}
    primary_metric = "absolute_error"
    is_higher_better = False
    has_fraction_metrics = False
    output_names = ("value",)

    def encode_targets(self, dataset, masks):
        return 10 * dataset.labels.argmax(1)[:, None].astype(np.float32)

    def compute_loss(self, logits, targets):
        return (logits - targets).abs().mean()

    def apply_activation(self, logits):
        return logits

    def create_prediction(self, outputs, policy, geometry=None):
        return Prediction(prediction=f"{outputs[0]:.4f}")

    def compute_metrics(self, prediction, target):
        return {"absolute_error": abs(float(prediction.prediction) - float(target[0]))}


@pytest.fixture(scope="module", autouse=True)
def registered_task():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, ClassIndexTask.name, f"{__name__}:ClassIndexTask")
        yield


@pytest.fixture(scope="module")
def table(class_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("regression")
    (directory / "study.toml").write_text(STUDY)
    table = lesionkit.study(directory / "study.toml", class_dataset, directory / "out")
    assert [row.error for row in table.rows] == [""] * 3
    return table


def has_bars(page):
    return any(attributes.get("class") == "bar" for attributes in page.list_attributes("span"))


def test_study_tabulates_a_metric_above_one(table):
    row, _, baseline = table.rows
    score, cell = RunDirectory(Path(row.runs[0])).metrics()["test"], row.cells["absolute_error"]
    assert cell.published == 7.5 and cell.mean == pytest.approx(score["absolute_error"]["value"])
    assert 1 < cell.low < cell.mean < cell.high
    assert baseline.cells["absolute_error"].mean == score["trivial"]["absolute_error"]["value"]


def test_study_rejects_percent_for_metrics_that_are_not_fractions(class_dataset, tmp_path):
    (tmp_path / "study.toml").write_text(f"percent = true\n{STUDY}")
    with pytest.raises(LesionkitError, match="Remove `percent`"):
        lesionkit.study(tmp_path / "study.toml", class_dataset, tmp_path / "out")


def test_report_shows_the_metric_and_examples_without_unit_bars(table):
    page = Page(Path(table.rows[0].runs[0], "report.html"))
    assert page.get_row("Absolute error")[0].startswith(f"{table.rows[0].cells['absolute_error'].mean:.3f}")
    assert len(page.pictures) == 9 and not has_bars(page)


def test_compare_ranks_the_lowest_error_first_without_unit_bars(table, tmp_path):
    result = lesionkit.compare([row.runs[0] for row in table.rows[:2]], tmp_path / "page.html")
    first, second = result["rankings"][0]["runs"]
    assert first["val"]["value"] < second["val"]["value"] and second["val_difference"]["verdict"] != "better"
    assert not has_bars(Page(tmp_path / "page.html"))
