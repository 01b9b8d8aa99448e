import errno
import json
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import lesionkit
from lesionkit import LesionkitError
from lesionkit.cli import main
from lesionkit.runs.directory import RunDirectory
from tests.tiny import TINY, format_cli_arguments, start_process, wait_for_process
from tests.training.instrumentation import interrupt_after_epoch

SHORT = TINY | {"epochs": 3}


@pytest.fixture(scope="module")
def short_run(class_dataset, tmp_path_factory):
    return lesionkit.train(class_dataset, tmp_path_factory.mktemp("short"), **SHORT)


def train_first_epoch(data, output_directory):
    with interrupt_after_epoch(1), pytest.raises(KeyboardInterrupt):
        lesionkit.train(data, output_directory, **SHORT)


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT], ids=lambda value: value.name)
def test_process_holds_the_lock_until_killed_and_resumes_to_the_same_weights(
    stop_signal, class_dataset, trained_run, tmp_path
):
    arguments = ["train", class_dataset, *format_cli_arguments(TINY), "--epochs", 12, "--out", tmp_path]
    process = start_process("-m", "lesionkit", *arguments)
    while not (tmp_path / "history.csv").exists() and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(LesionkitError, match="Another process"):
            lesionkit.train(class_dataset, tmp_path, epochs=12, resume=True, **TINY)
    finally:
        process.send_signal(stop_signal)
        process.send_signal(signal.SIGCONT)
        status, _, errors = wait_for_process(process)
    assert status != 0
    assert "Traceback" not in errors
    assert not RunDirectory(tmp_path).is_finished
    resumed = lesionkit.train(class_dataset, tmp_path, epochs=12, resume=True, **TINY)
    assert resumed.read_weights() == trained_run.read_weights()
    assert resumed.metrics() == trained_run.metrics()


@pytest.mark.parametrize("write_count", [0, 1, 2, 3, 6])
def test_run_resumes_to_the_same_weights_after_a_full_disk(
    write_count, class_dataset, short_run, tmp_path, monkeypatch
):
    successful_writes, write_bytes = iter(range(write_count)), Path.write_bytes

    def write_until_full(path, content):
        if next(successful_writes, None) is None:
            write_bytes(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_until_full)
        lesionkit.train(class_dataset, tmp_path, **SHORT)
    assert lesionkit.train(class_dataset, tmp_path, resume=True, **SHORT).read_weights() == short_run.read_weights()


def test_resume_with_changed_settings_or_data_raises_and_names_the_change(class_dataset, tmp_path):
    data, output_directory = shutil.copytree(class_dataset, tmp_path / "data"), tmp_path / "run"
    train_first_epoch(data, output_directory)

    def assert_resume_raises(message, **changes):
        with pytest.raises(LesionkitError, match=message):
            lesionkit.train(data, output_directory, resume=True, **SHORT | changes)

    assert_resume_raises("epochs was 3 and is now 4", epochs=4)
    assert_resume_raises("seed was 0 and is now 1", seed=1)
    assert_resume_raises("channels was 16 and is now 32", options=TINY["options"] | {"channels": 32})
    image_path = min(data.glob("*/*.*"))
    Image.open(image_path).rotate(10).save(image_path)
    assert_resume_raises("the content of the images changed")
    image_path.unlink()
    assert_resume_raises("the set of images changed")


def test_command_exits_without_writing_to_a_locked_directory(class_dataset, tmp_path, monkeypatch):
    arguments = ["train", str(class_dataset), *format_cli_arguments(TINY), "--out", str(tmp_path), "--resume"]
    monkeypatch.setattr(sys, "argv", ["lesionkit", *arguments])
    with RunDirectory(tmp_path).acquire_lock(resume=False), pytest.raises(SystemExit, match="Another process"):
        main()  # an exit with a message has the status 1
    assert not RunDirectory(tmp_path).is_started


def test_resume_of_a_finished_run_changes_no_file(class_dataset, trained_run):
    expected = {path: path.read_bytes() for path in trained_run.path.glob("*.*")}
    lesionkit.train(class_dataset, trained_run.path, epochs=12, resume=True, **TINY)
    assert {path: path.read_bytes() for path in trained_run.path.glob("*.*")} == expected


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "reference.safetensors", "metrics.json"])
@pytest.mark.parametrize("corruption", ["truncated", "deleted", "replaced"])
def test_load_raises_and_names_a_corrupt_file(name, corruption, trained_run, tmp_path):
    path = shutil.copytree(trained_run.path, tmp_path / "run") / name
    if corruption == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:200] if corruption == "truncated" else b"{}")
    with pytest.raises(LesionkitError, match=name):
        lesionkit.load(tmp_path / "run")


def test_load_raises_for_one_flipped_bit_in_the_weights(trained_run, tmp_path):
    path = shutil.copytree(trained_run.path, tmp_path / "run") / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(LesionkitError, match="damaged"):
        lesionkit.load(tmp_path / "run")


def test_resume_raises_for_a_corrupt_checkpoint(class_dataset, tmp_path):
    train_first_epoch(class_dataset, tmp_path)
    (tmp_path / "checkpoint.safetensors").write_bytes(b"not a checkpoint")
    with pytest.raises(LesionkitError, match=r"damaged: checkpoint"):
        lesionkit.train(class_dataset, tmp_path, resume=True, **SHORT)


def test_load_raises_for_a_newer_format_and_suggests_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(LesionkitError, match=r"newer lesionkit.*Upgrade"):
        lesionkit.load(tmp_path)
