import shlex
import shutil

import pytest
from typer.main import get_command

import lesionkit
from lesionkit import LesionkitError
from lesionkit.cli import app
from lesionkit.config.options import DataOptions, DecisionOptions, SplitOptions
from lesionkit.config.run_config import RunConfig
from lesionkit.data.synthetic import write_synthetic_lesions
from tests.tiny import TINY
from tests.training.instrumentation import invoke_cli


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_synthetic_lesions(tmp_path_factory.mktemp("small-dataset"), images_per_class=8, size=72)


def resume_recorded_command(run):
    invoke_cli(*shlex.split(run.record().command)[1:], "--resume")


@pytest.mark.parametrize("value", ["default", "-x", "--resume", "two words", "it's", "None"])
def test_recorded_command_round_trips_every_string_value(value):
    data_names = ("versus_rest", "target", "group", "labels", "images", "masks")
    data_options, split_options = DataOptions(**dict.fromkeys(data_names, value)), SplitOptions(split=value)
    config = RunConfig(
        value, "dino", "default", {}, None, (), 0, value, value, data_options, split_options, DecisionOptions()
    )
    arguments = shlex.split(config.format_command(value, {}, show_images=True))
    parsed = get_command(app).commands["train"].make_context("train", arguments[2:]).params
    assert {parsed[name] for name in (*data_names, "split", "init", "teacher", "out")} == {value}
    assert parsed["data"].removeprefix("./") == value and "--recipe" not in arguments


@pytest.mark.parametrize("folds", [None, 2])
def test_finished_timed_run_resumes_with_its_minutes_or_recorded_steps_only(folds, small_dataset, tmp_path):
    run = lesionkit.train(small_dataset, tmp_path, minutes=0.002, folds=folds, **TINY)
    run = run.get_fold(1) if folds else run
    expected = (run.path / "run.json").read_bytes()
    resume_recorded_command(run)
    lesionkit.train(small_dataset, tmp_path, minutes=0.002, folds=folds, resume=True, **TINY)
    assert (run.path / "run.json").read_bytes() == expected
    with pytest.raises(LesionkitError, match="minutes was"):
        lesionkit.train(small_dataset, tmp_path, steps=[1] * 19, folds=folds, resume=True, **TINY)


def test_recorded_command_resumes_with_a_comma_in_a_class_name_and_an_explicit_start_size(
    small_dataset, tmp_path, capsys
):
    copy = shutil.copytree(small_dataset, tmp_path / "data")
    first, second, _ = sorted(copy.iterdir())
    first.rename(copy / "Melanoma, NOS")
    options = TINY["options"] | {"input_size": 112, "start_size": 112}
    classes = ["Melanoma, NOS", second.name]
    run = lesionkit.train(copy, tmp_path / "run", model="invcnet", steps=1, classes=classes, options=options)
    resume_recorded_command(run)
    assert "has already finished" in capsys.readouterr().err
