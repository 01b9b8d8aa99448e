import json
import shutil
import sys

import pandas as pd
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

import lesionkit
from lesionkit.cli import app, main
from lesionkit.utils import limits
from tests.tiny import TINY, TINY_SEGMENTER, format_cli_arguments, start_process, wait_for_process


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs a command in this process, and returns its exit status or message and its output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lesionkit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run_command


def test_train_prints_its_score_with_the_majority_class_baseline(cli, class_dataset, tmp_path):
    status, output = cli("train", class_dataset, *format_cli_arguments(TINY), "--steps", 2, "--out", tmp_path)
    assert status == 0
    assert "against 33.3% for the majority-class baseline" in output
    assert "No patient or lesion ids" in output
    assert "No patient or lesion ids" in cli("evaluate", tmp_path)[1]


def test_predict_writes_every_row_and_fails_for_an_unreadable_file(cli, class_dataset, trained_run, tmp_path):
    readable_path = shutil.copy(sorted(class_dataset.glob("*/*.*"))[0], tmp_path)
    (tmp_path / "text.jpg").write_text("not an image")
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "blue.png")
    status, output = cli("predict", trained_run.path, tmp_path, "--out", tmp_path / "p.csv")
    assert "text.jpg" in status
    assert "blue.png: no prediction" in output
    table = pd.read_csv(tmp_path / "p.csv", index_col="image")
    classes = list(trained_run.read_finished_manifest().create_card().classes)
    assert list(table)[:4] == ["prediction", *classes]
    assert table["error"].notna().sum() == 1
    assert table.loc[str(tmp_path / "blue.png"), classes].sum() == pytest.approx(1)
    (expected,) = lesionkit.load(trained_run.path).predict(readable_path)
    assert table.loc[readable_path, classes].tolist() == pytest.approx(list(expected.probabilities.values()), abs=1e-5)


def test_predicted_mask_has_the_size_of_the_upright_image(cli, mask_dataset, tmp_path):
    status, _ = cli("train", mask_dataset, *format_cli_arguments(TINY_SEGMENTER), "--steps", 2, "--out", tmp_path / "r")
    assert status == 0
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(sorted(mask_dataset.glob("images/*"))[0]).resize((90, 50)).save(tmp_path / "a.jpg", exif=exif)
    assert cli("predict", tmp_path / "r", tmp_path / "a.jpg", "--out", tmp_path / "masks")[0] == 0
    assert Image.open(tmp_path / "masks" / "a_segmentation.png").size == (50, 90)


def test_check_evaluate_and_models_print_json(cli, class_dataset, trained_run):
    assert json.loads(cli("check", class_dataset, "--json")[1])["images"] == trained_run.record().data["images"]
    assert json.loads(cli("evaluate", trained_run.path, "--json")[1])["score"] == trained_run.metrics()["test"]
    parameter_count = sum(parameter.numel() for parameter in lesionkit.create_model("invcnet").parameters())
    assert json.loads(cli("models", "invcnet", "--json")[1])["parameters"] == parameter_count


def test_models_lists_every_model_and_one_models_keys(cli):
    listing = cli("models")[1]
    assert all(name in listing for name in lesionkit.list_models())
    assert "gam-spatial-first" in cli("models", "invcnet")[1]


def test_cache_clear_removes_every_entry(cli, class_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("LESIONKIT_CACHE", str(tmp_path))
    cli("check", class_dataset)
    assert json.loads(cli("cache", "--json")[1])["bytes"] > 0
    assert json.loads(cli("cache", "--clear", "--json")[1])["bytes"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "missing", "--out", "r", "--model", "invcnet"], "missing"),
        (["train", ".", "--out", "r", "--model", "invcnett"], "invcnet?"),
        (["train", ".", "--out", "r", "--model", "invcnet", "--set", "atention=se"], "attention"),
        (["evaluate", "."], "run.json"),
    ],
)
def test_invalid_argument_exits_with_one_error_message(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = cli(*arguments)
    assert status.startswith("Error: ")
    assert message in status
    assert output == ""


def test_demo_learns_and_its_report_names_the_synthetic_data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = cli("demo", "--json")
    assert status == 0
    assert json.loads(output)["score"]["balanced_accuracy"]["value"] > 0.9
    assert "synthetic" in (tmp_path / "runs/demo/run/report.html").read_text(encoding="utf-8")


def test_more_classes_than_the_limit_exit_before_images_are_read(cli, tmp_path):
    indices = range(2 * limits.MAX_CLASSES)
    for index in indices:
        (tmp_path / f"{index}.png").write_bytes(b"never opened")
    (tmp_path / "labels.csv").write_text("image,label\n" + "".join(f"{i}.png,class {i}\n" for i in indices))
    assert f"{limits.MAX_CLASSES:,}" in cli("check", tmp_path / "labels.csv")[0]


@pytest.mark.parametrize(("option", "value"), [("--set", "epochs"), ("--steps", "many")])
def test_malformed_option_value_is_a_usage_error(option, value):
    result = CliRunner().invoke(app, ["train", ".", "--out", "r", option, value])
    assert result.exit_code == 2
    assert f"{option}: expected" in result.output and f"got '{value}'" in result.output


def test_version_option_prints_the_version(cli):
    assert cli("--version") == (0, f"lesionkit {lesionkit.__version__}\n")


def test_help_imports_no_heavy_library():
    status, output, import_log = wait_for_process(start_process("-X", "importtime", "-m", "lesionkit", "--help"))
    assert status == 0 and "Usage: lesionkit" in output
    imported = {line.split()[-1] for line in import_log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pandas", "pydantic"}
