import csv
import json
import os
import shutil

import numpy as np
import pytest
from sklearn.metrics import recall_score
from typer import Typer
from typer.testing import CliRunner

from lesionkit.api import study as study_module
from lesionkit.api.study import study
from lesionkit.cli.study import study as study_command
from lesionkit.errors import LesionkitError
from lesionkit.runs.directory import RunDirectory, lock_directory

STUDY = """
title = "A synthetic study"
source = "nowhere"
measures = ["recall", "parameters"]
percent = true
seeds = 2
steps = 4
set = { input_size = 32, grid = 10, channels = 16, batch_size = 16 }

[[row]]
name = "No weights"
model = "timm/test_resnet"
set = { weights = "absent.safetensors" }

[[row]]
name = "Ours"
model = "invcnet"
published = { recall = 90.5 }

[[row]]
name = "Theirs"
published = { recall = 70 }
"""


def invoke_command(*arguments):
    app = Typer()
    app.command()(study_command)
    return CliRunner().invoke(app, list(map(str, arguments)))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def study_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "custom.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def finished_directory(study_file, class_dataset):
    result = invoke_command(study_file, class_dataset, "--out", study_file.parent / "out")
    assert result.exit_code and "These rows failed: No weights" in str(result.exception)
    return study_file.parent / "out"


@pytest.fixture
def output_directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "out")


def test_table_has_the_mean_and_published_value_although_a_row_failed(finished_directory):
    failed, ours, quoted, baseline = read_csv_rows(finished_directory / "table.csv")
    assert [row["status"] for row in (failed, ours, quoted, baseline)] == ["failed", "rerun", "quoted", "trivial"]
    assert "absent.safetensors" in failed["note"] and "absent.safetensors" in (
        finished_directory / "table.tex"
    ).read_text("utf-8")
    recalls = []
    for seed in (0, 1):
        rows = read_csv_rows(finished_directory / "runs" / f"ours-seed{seed}" / "outcomes-test.csv")
        recalls.append(100 * recall_score([r["truth"] for r in rows], [r["prediction"] for r in rows], average="macro"))
    values = [float(ours[f"recall_{statistic}"]) for statistic in ("published", "mean", "sd")]
    assert values == pytest.approx([90.5, np.mean(recalls), np.std(recalls, ddof=1)], abs=0.01)
    assert (quoted["recall_published"], quoted["recall_mean"]) == ("70.0", "")
    assert float(baseline["recall_mean"]) == pytest.approx(100 / 3, abs=0.01)
    assert all(
        text in (finished_directory / "table.md").read_text("utf-8") for text in ("4 steps per run", "| baseline |")
    )


def test_stored_settings_have_the_released_format(finished_directory):
    options = {"input_size": 32, "grid": 10, "channels": 16, "batch_size": 16}
    settings = json.loads((finished_directory / "study.json").read_bytes())["lesionkit_study_rows"]
    assert settings["ours"] == {"model": "invcnet", "recipe": "default", "steps": 4, **options}


def test_study_raises_while_the_directory_is_locked(study_file, class_dataset, output_directory):
    with lock_directory(output_directory, ""), pytest.raises(LesionkitError, match="Another study is running"):
        study(study_file, class_dataset, output_directory)


def test_interrupted_study_resumes_without_retraining_finished_runs(
    study_file, class_dataset, output_directory, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_history", interrupt)
        study(study_file, class_dataset, output_directory, seeds=3, rows="ours")
    assert read_csv_rows(output_directory / "table.csv")[1]["seeds"] == "2"
    trained_seeds, train = [], study_module.train
    monkeypatch.setattr(study_module, "train", lambda *a, **k: (trained_seeds.append(k["seed"]), train(*a, **k)))
    assert len(study(study_file, class_dataset, output_directory, seeds=3, rows="Ours").rows[1].runs) == 3
    assert trained_seeds == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 5}, "steps was 4 and is now 5"),
        ({"options": {"grid": "11"}, "rows": "no-weights"}, "grid was 10 and is now 11"),
        ({"seeds": 0}, "must be >= 1, got seeds=0"),
        ({"rows": "Theirs"}, "Choose from: no-weights, ours"),
        ({"options": {"gird": 1}}, "Did you mean grid"),
    ],
)
def test_changed_or_invalid_setting_raises_and_keeps_the_table(
    study_file, class_dataset, finished_directory, output_directory, change, message
):
    with pytest.raises(LesionkitError, match=message):
        study(study_file, class_dataset, output_directory, **change)
    assert (output_directory / "table.csv").read_bytes() == (finished_directory / "table.csv").read_bytes()


@pytest.mark.parametrize("name", ["table.md", "table.tex", "table.csv"])
def test_edited_table_raises_before_any_training(name, study_file, class_dataset, output_directory):
    edited = (output_directory / name).read_bytes().replace(b"Ours", b"Proposed")
    (output_directory / name).write_bytes(edited)
    with pytest.raises(LesionkitError, match=f"{name} exists"):
        study(study_file, class_dataset, output_directory, seeds=3, rows="ours")
    assert (output_directory / name).read_bytes() == edited and not (output_directory / "runs" / "ours-seed2").exists()


def test_table_edited_during_a_study_is_kept_and_training_continues(study_file, class_dataset, tmp_path, monkeypatch):
    train = study_module.train

    def edit_and_train(*arguments, **options):
        (tmp_path / "table.tex").write_text("edited")
        return train(*arguments, **options)

    monkeypatch.setattr(study_module, "train", edit_and_train)
    with pytest.raises(LesionkitError, match=r"table\.tex exists"):
        study(study_file, class_dataset, tmp_path, rows="ours")
    assert (tmp_path / "table.tex").read_text() == "edited" and RunDirectory(
        tmp_path / "runs" / "ours-seed1"
    ).is_finished


def test_no_photographs_applies_to_earlier_and_later_runs(study_file, class_dataset, output_directory):
    def count_images():
        return [path.read_text("utf-8").count("<img") for path in sorted(output_directory.glob("runs/*/report.html"))]

    assert all(count_images())
    invoke_command(study_file, class_dataset, "--out", output_directory, "--rows", "no-weights", "--no-photographs")
    assert count_images() == [0, 0]
    study(study_file, class_dataset, output_directory, seeds=3, rows="ours")
    assert count_images() == [0, 0, 0]


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_study_directory_is_owner_only(finished_directory):
    paths = [
        finished_directory,
        finished_directory / "table.csv",
        finished_directory / "study.json",
        finished_directory / "runs" / "ours-seed0",
    ]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4


def test_study_rejects_changed_data_and_an_unrelated_directory(study_file, class_dataset, output_directory, tmp_path):
    data = shutil.copytree(class_dataset, tmp_path / "data")
    next(data.glob("*/*.jpg")).unlink()
    with pytest.raises(LesionkitError, match="images changed"):
        study(study_file, data, output_directory)
    with pytest.raises(LesionkitError, match="holds other files"):
        study(study_file, data, data)


def test_other_data_requires_leak_free_and_hides_published_values(class_dataset, tmp_path):
    options = {"input_size": 32, "grid": 10, "channels": 16}
    arguments = {"seeds": 1, "steps": 1, "rows": "3x3", "options": options}
    with pytest.raises(LesionkitError, match="HAM10000"):
        study("invcnet-involution-size", class_dataset, tmp_path, **arguments)
    table = study("invcnet-involution-size", class_dataset, tmp_path, leak_free=True, **arguments)
    assert [row.status for row in table.rows] == ["rerun", *["not run"] * 3, "trivial"]
    assert table.title.startswith("On other data")
    assert all(row.cells["accuracy"].published is None for row in table.rows)


def test_interval_of_a_single_seed_equals_that_of_its_run(study_file, class_dataset, output_directory):
    # A finished run is kept although `seeds` is now lower.
    assert len(study(study_file, class_dataset, output_directory, seeds=1, rows="ours").rows[1].runs) == 2
    shutil.rmtree(output_directory / "runs" / "ours-seed1")
    cell = study(study_file, class_dataset, output_directory, seeds=1, rows="ours").rows[1].cells["recall"]
    estimate = RunDirectory(output_directory / "runs" / "ours-seed0").metrics()["test"]["macro"]["recall"]
    assert [cell.mean, cell.low, cell.high] == pytest.approx([100 * estimate[key] for key in ("value", "low", "high")])


def test_compare_adds_a_difference_row_for_each_other_row(study_file, class_dataset, output_directory, tmp_path):
    plain = '[[row]]\nname = "Plain"\nmodel = "invcnet"\nset = { attention = "none" }'
    (tmp_path / "pair.toml").write_text(f'compare = "Ours"\n{STUDY}\n{plain}')
    _, ours, _, other, _, difference = study(tmp_path / "pair.toml", class_dataset, output_directory, rows="plain").rows
    assert (difference.name, difference.status) == ("Ours minus Plain", "difference")
    cell = difference.cells["recall"]
    assert cell.low < cell.mean == pytest.approx(ours.cells["recall"].mean - other.cells["recall"].mean)
    assert cell.high > cell.mean and difference.cells["parameters"].mean is None


def test_teacher_applies_to_every_run_and_cannot_be_added_on_resume(
    study_file, class_dataset, trained_run, output_directory, tmp_path
):
    table = study(study_file, class_dataset, tmp_path / "distilled", seeds=1, rows="ours", teacher=trained_run)
    assert RunDirectory(tmp_path / "distilled" / "runs" / "ours-seed0").record().settings.teacher == str(
        trained_run.path
    )
    assert any(str(trained_run.path) in condition for condition in table.facts)
    moved = shutil.copytree(trained_run.path, tmp_path / "moved")
    assert (
        study(study_file, class_dataset, tmp_path / "distilled", seeds=1, rows="ours", teacher=moved).rows == table.rows
    )
    with pytest.raises(LesionkitError, match="teacher was not set and is now"):
        study(study_file, class_dataset, output_directory, teacher=trained_run)


def test_study_names_an_unknown_train_key(class_dataset, tmp_path):
    (tmp_path / "s.toml").write_text(f'train = {{ teacher = "a" }}\n{STUDY}')
    with pytest.raises(LesionkitError, match=r"no key teacher.*--teacher"):
        study(tmp_path / "s.toml", class_dataset, tmp_path / "out")


def test_study_command_lists_the_studies_without_a_name():
    assert "mcpunet-wiring" in invoke_command().stdout
