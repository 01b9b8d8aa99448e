import json
import shutil
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import safetensors.torch

import lesionkit
from lesionkit.runs.directory import RunDirectory
from lesionkit.training.distributed import DistributedContext
from tests.tiny import TINY, format_cli_arguments, start_process, wait_for_process
from tests.training.distributed_worker import compute_gradients_and_buffers
from tests.training.instrumentation import NARROW_SEGMENTER

FIXED_BUDGET = [*format_cli_arguments(TINY), "--epochs", 6]
TIME_BUDGET = ["--minutes", 0.01, "--json"]


@pytest.fixture(scope="module")
def killed_job(class_dataset, tmp_path_factory):
    """The directory and exit status of a job whose rank 1 was killed after the first checkpoint."""
    path = tmp_path_factory.mktemp("killed")
    job = start_process("-m", "lesionkit", "train", class_dataset, *FIXED_BUDGET, "--out", path, process_count=2)
    while not (path / "checkpoint.safetensors").exists() and job.poll() is None:
        time.sleep(0.01)
    next(worker for worker in psutil.Process(job.pid).children() if worker.environ().get("RANK") == "1").kill()
    return path, wait_for_process(job)[0]


@pytest.fixture(scope="module")
def job_directory(killed_job, class_dataset, multilabel_dataset, mask_dataset, tmp_path_factory):
    """The output of `distributed_worker.py` with two processes: gradients, and a run and logs for each command."""
    directory = tmp_path_factory.mktemp("job")
    shutil.copytree(killed_job[0], directory / "resumed")
    commands = {
        "uninterrupted": ["train", class_dataset, *FIXED_BUDGET],
        "resumed": ["train", class_dataset, *FIXED_BUDGET, "--resume"],
        "multilabel": ["train", multilabel_dataset, *format_cli_arguments(TINY), *TIME_BUDGET],
        "segment": ["train", mask_dataset, *format_cli_arguments(NARROW_SEGMENTER), *TIME_BUDGET],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[2])  # the worker imports from `tests`
        worker = ["-m", "tests.training.distributed_worker", directory, json.dumps(commands, default=str)]
        status, _, errors = wait_for_process(start_process(*worker, process_count=2))
    assert status == 0, errors
    return directory


def test_two_processes_compute_the_gradients_and_buffers_of_one(job_directory):
    results = safetensors.torch.load_file(job_directory / "gradients.safetensors")
    assert len(results) == 6
    for name, expected in compute_gradients_and_buffers(DistributedContext()).items():
        assert (results[name] - expected).norm() < 1e-4 * expected.norm(), name


@pytest.mark.parametrize("task", ["multilabel", "segment"])
def test_timed_run_with_two_processes_logs_once_and_scores_each_test_image_once(task, job_directory):
    run, split = RunDirectory(job_directory / task), pd.read_csv(job_directory / task / "split.csv")
    expected = sorted(split["image"][split["split"] == "test"])
    assert (job_directory / f"{task}.stderr").read_text().count("epoch 1:") == 1
    assert sorted(run.read_outcomes("test")["image"]) == expected
    assert json.loads((job_directory / f"{task}.stdout").read_text())["score"]["images"] == len(expected)
    assert run.record().machine["ranks"] == 2


def test_killed_process_fails_the_job_and_leaves_an_unfinished_run(killed_job):
    path, status = killed_job
    assert status != 0
    with pytest.raises(lesionkit.LesionkitError, match="not finished"):
        lesionkit.load(path)


def test_resumed_job_gives_the_weights_of_an_uninterrupted_one(job_directory):
    assert "Resuming after epoch" in (job_directory / "resumed.stderr").read_text()
    resumed, expected = (RunDirectory(job_directory / name) for name in ("resumed", "uninterrupted"))
    assert resumed.read_weights() == expected.read_weights()
