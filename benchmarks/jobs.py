"""End-to-end timings, as Markdown tables.

    LESIONKIT_DATA=... python -m benchmarks.jobs epoch [WORKERS] timm/resnet18 at 224 px against a standard PyTorch loop
    LESIONKIT_DATA=... python -m benchmarks.jobs commands RUN    the commands that use a HAM10000 run, from a cold start

The images are HAM10000's, and the large ones are those enlarged: repeats of one image would be detected as duplicates
and excluded. The labels are arbitrary, since only time is measured.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from PIL import Image

import lesionkit
from benchmarks.timing import measure_median_seconds, run_in_new_process
from lesionkit.data.io.listing import list_images
from lesionkit.runs.directory import REPORT_FILE, RunDirectory
from lesionkit.utils.threads import map_in_threads

SPLIT_SIZES = {"train": 384, "val": 64, "test": 16}
BATCH_SIZE = 16  # of the default recipe
DATA = Path(os.environ["LESIONKIT_DATA"])


def write_dataset(directory, write_image):
    """Call `write_image(index, path)` for each image of a dataset with two classes and `SPLIT_SIZES`."""
    paths = [
        directory / split / "ab"[index % 2] / f"{split}{index}.jpg"
        for split, count in SPLIT_SIZES.items()
        for index in range(count)
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    list(map_in_threads(lambda item: write_image(*item), enumerate(paths)))
    return directory


def record_durations(owner, method_name, durations):
    """Return a patch that appends the seconds of each call of `owner.method_name` to `durations`."""
    method = getattr(owner, method_name)

    def call_timed(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        durations.append(time.perf_counter() - start)
        return result

    return patch.object(owner, method_name, call_timed)


def time_lesionkit_epoch(data):
    """Return the second epoch's seconds, validation included, its image count, and the fraction spent on batches."""
    from lesionkit.hardware import configure_allocator
    from lesionkit.training.batch_loader import BatchLoader
    from lesionkit.training.step import TrainingStep

    configure_allocator()
    durations = []
    with record_durations(TrainingStep, "load_inputs", durations), record_durations(BatchLoader, "augment", durations):
        run = lesionkit.train(data, f"{data}-run", model="timm/resnet18", epochs=2, options={"pretrained": False})
    first_end, second_end = (float(row["seconds"]) for row in run.history())
    seconds, image_count = second_end - first_end, BATCH_SIZE * run.record().training.steps // 2
    return seconds, image_count, sum(durations[len(durations) // 2 :]) / seconds


def time_baseline_epoch(data, worker_count):
    from benchmarks.epoch_baseline import measure_epoch_seconds

    return measure_epoch_seconds(data, worker_count)


def benchmark_epoch(directory, *worker_counts):
    sources = list_images(DATA / "ham10000")[::20]
    small = write_dataset(directory / "small", lambda i, path: shutil.copy(sources[i], path))
    large = write_dataset(directory / "large", lambda i, path: Image.open(sources[i]).resize((3000, 2250)).save(path))
    print("| Images | Loop | Training images per second | Speedup of lesionkit | Fraction spent on batches |")
    print("|---|---|--:|--:|--:|")
    for name, data in (("3,000×2,250", large), ("300×225", small)):
        seconds, image_count, batch_fraction = run_in_new_process(time_lesionkit_epoch, data)
        rate = image_count / seconds
        print(f"| {name} | lesionkit | {rate:.1f} | | {batch_fraction:.1%} |", flush=True)
    for worker_count in map(int, worker_counts or (0, 1, 2)):
        baseline_rate = SPLIT_SIZES["train"] / run_in_new_process(time_baseline_epoch, small, worker_count)
        cells = f"standard, {worker_count} workers | {baseline_rate:.1f} | {rate / baseline_rate:.1f}×"
        print(f"| 300×225 | {cells} | |", flush=True)


def benchmark_commands(directory, run):
    data, export_path, table_path = DATA / "ham10000", directory / "m.onnx", directory / "p.csv"
    images, second_run = list_images(data), RunDirectory(shutil.copytree(run, directory / "second-run"))
    commands = {
        "`--help`": ["--help"],
        "`check`, HAM10000, empty cache": ["check", data],
        "`check` again": ["check", data],
        "`models`": ["models"],
        "`evaluate RUN`": ["evaluate", run],
        "`compare`, two runs": ["compare", run, second_run, "--out", directory / "c.html"],
        "`predict RUN`, one image": ["predict", run, images[0], "--out", table_path],
        "`predict RUN`, 1,000 images": ["predict", run, *images[:1000], "--out", table_path],
        "`explain`, one image": ["explain", run, images[0], "--out", directory / "one"],
        "`explain`, 100 images": ["explain", run, *images[:100], "--out", directory / "many"],
        "`export`": ["export", run, "--out", export_path],
        "`predict` from the export, 1,000 images": ["predict", export_path, *images[:1000], "--out", table_path],
    }
    print("| Job | Seconds |\n|---|--:|")
    for name, arguments in commands.items():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lesionkit", *arguments], check=True, capture_output=True)
        print(f"| {name} | {time.perf_counter() - start:.2f} |", flush=True)
    seconds = measure_median_seconds(lambda: score_and_write_report(second_run), 0)
    print(f"| Both splits' confidence intervals, and the report | {seconds:.2f} |")
    seconds = run_in_new_process(measure_first_report_overhead, second_run)
    print(f"| Extra time for the first report in a process | {seconds:.2f} |")


def measure_first_report_overhead(run):
    """Return the seconds by which this process's first report exceeds a later one. Imports account for them."""
    start = time.perf_counter()
    score_and_write_report(run)
    return time.perf_counter() - start - measure_median_seconds(lambda: score_and_write_report(run), 0)


def score_and_write_report(run):
    from lesionkit.reporting.run_report import render_run_report
    from lesionkit.workflows.reporting import read_fold

    manifest = run.read_finished_manifest()
    task = manifest.create_task()
    for split in ("val", "test"):
        score = task.compute_score(outcomes := run.read_outcomes(split))
    run.write_bytes(REPORT_FILE, render_run_report(task, [read_fold(run, manifest)], outcomes, score, None))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["LESIONKIT_CACHE"] = f"{temporary_directory}/cache"
        benchmark = {"epoch": benchmark_epoch, "commands": benchmark_commands}[sys.argv[1]]
        benchmark(Path(temporary_directory), *sys.argv[2:])
