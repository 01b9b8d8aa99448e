import json

import pytest
import typer
from sklearn.metrics import balanced_accuracy_score
from typer.testing import CliRunner

from lesionkit.api.compare import compare
from lesionkit.cli.compare import compare as compare_command
from lesionkit.errors import LesionkitError
from lesionkit.tasks.outcomes import read_outcomes, write_outcomes
from tests.reporting.pages import Page, create_scored_run, render_report


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    separations = {"weak": (0.3, 0.3), "close & 近": (2.25, 6), "first": (2.5, 1)}
    return [create_scored_run(directory / name, skill=separation).path for name, separation in separations.items()]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_balanced_accuracy(path, split):
    outcomes = read_outcomes(path / f"outcomes-{split}.csv")
    return balanced_accuracy_score(outcomes["truth"], outcomes["prediction"])


def test_compare_ranks_by_validation_score_when_test_scores_disagree(runs, tmp_path):
    result = compare(runs)
    (ranking,) = json.loads(json.dumps(result))["rankings"]
    assert [row["run"] for row in ranking["runs"]] == [str(run) for run in reversed(runs)]
    first, close, weak = ranking["runs"]
    for split in ("val", "test"):
        assert first[f"{split}_difference"] is None
        expected = compute_balanced_accuracy(runs[0], split) - compute_balanced_accuracy(runs[2], split)
        assert weak[f"{split}_difference"]["value"] == pytest.approx(expected)
    differences = [close["val_difference"], close["test_difference"], weak["val_difference"]]
    assert [difference["verdict"] for difference in differences] == ["within noise", "better", "worse"]
    assert f"its lead over {runs[1]} is not statistically significant" in result["sentence"]
    page = Page(tmp_path / "comparison.html")
    assert result["sentence"] in page.text and page.get_row(f"2. {runs[1]}")[-1] == "not statistically significant"


@pytest.mark.parametrize(
    ("condition", "changes"),
    [
        ("split", {"seed": 8}),
        ("set of classes", {"classes": ("a", "b")}),
        ("task", {"task": "multilabel"}),
        ("set of images", {"digests": {"the content of the images": "other"}}),
        ("labeling", {"classes": ("c", "a", "b")}),
    ],
)
def test_compare_ranks_runs_with_different_conditions_separately(condition, changes, runs, tmp_path):
    other = create_scored_run(tmp_path / "other", **changes).path
    result = compare([runs[0], other, runs[2]], tmp_path / "pages" / "custom.html")
    ranked = [[row["run"] for row in ranking["runs"]] for ranking in result["rankings"]]
    assert ranked == [[str(runs[2]), str(runs[0])], [str(other)]]
    assert f"{other} has a different {condition} than" in Page(tmp_path / "pages" / "custom.html").text


def test_difference_uses_the_coarser_groups_if_one_run_ignored_them(runs, tmp_path):
    ungrouped = create_scored_run(tmp_path / "ungrouped", skill=(0.3, 0.3)).path
    outcomes = read_outcomes(ungrouped / "outcomes-val.csv")
    write_outcomes(outcomes.assign(group=outcomes["image"]), ungrouped / "outcomes-val.csv")
    _, grouped_row, ungrouped_row = compare([runs[2], runs[0], ungrouped])["rankings"][0]["runs"]
    assert grouped_row["val_difference"] == ungrouped_row["val_difference"]


def test_compare_overwrites_only_an_earlier_comparison(runs, tmp_path):
    compare(runs[:2])
    compare(runs)
    assert str(runs[2]) in Page(tmp_path / "comparison.html").text
    (tmp_path / "comparison.html").write_text("custom")
    render_report(run := create_scored_run(tmp_path / "run"))
    for out in (None, run.path / "report.html"):
        with pytest.raises(LesionkitError, match="not a lesionkit comparison page"):
            compare(runs, out)
    with pytest.raises(LesionkitError, match="is a directory"):
        compare(runs, tmp_path)
    assert (tmp_path / "comparison.html").read_text() == "custom"


def test_compare_requires_two_different_runs(runs, tmp_path):
    with pytest.raises(LesionkitError, match="two or more"):
        compare([runs[0], runs[0] / ".." / runs[0].name])
    with pytest.raises(LesionkitError, match="not a run directory"):
        compare([runs[0], tmp_path])


def test_compare_command_prints_a_table_or_json(runs):
    app = typer.Typer()
    app.command()(compare_command)
    table, json_output = (CliRunner().invoke(app, [*map(str, runs), *flags]).stdout for flags in ([], ["--json"]))
    assert all(expected in table for expected in (json.loads(json_output)["sentence"], ") worse", "(baseline)"))
