"""Scaling of time and memory from 10,000 to 100,000 images, through the command line.

    LESIONKIT_DATA=... python benchmarks/scale.py DIRECTORY

The images are random crops of HAM10000's, written to DIRECTORY (0.7 GB) and kept there for the next run. The model is a
small one, so that the data handling is what is timed. Memory is the peak that the system cannot reclaim, which leaves
out the memory-mapped cache. Needs Linux.
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from lesionkit.data.io.listing import list_images
from lesionkit.runs.directory import RunDirectory
from lesionkit.utils.threads import map_in_threads

IMAGE_COUNTS = (10_000, 100_000)
MODEL_ARGUMENTS = ["--model=invcnet", "--set=input_size=64", "--set=channels=32", "--set=grid=10", "--epochs=1"]


def write_images(directory, count):
    source = Path(os.environ["LESIONKIT_DATA"], "ham10000")
    paths = {path.stem: path for path in list_images(source)}
    with (source / "HAM10000_metadata.csv").open() as table:
        rows = list(csv.DictReader(table))[: IMAGE_COUNTS[0]]
    (directory / "images").mkdir(parents=True, exist_ok=True)

    def write_crops(row):
        image, rng, lines = Image.open(paths[row["image_id"]]), random.Random(row["image_id"]), []
        for crop in range(count // len(rows)):
            left, top = rng.randrange(100), rng.randrange(75)
            image.crop((left, top, left + 200, top + 150)).save(directory / "images" / f"{row['image_id']}_{crop}.jpg")
            lines.append(f"{row['image_id']}_{crop},{row['dx']},{row['lesion_id']}_{crop}\n")
        return "".join(lines)

    (directory / "labels.csv").write_text("image,diagnosis,lesion_id\n" + "".join(map_in_threads(write_crops, rows)))


def measure_process(*arguments):
    """Run Python with `arguments`, and return its duration in seconds and its peak anonymous memory in GB."""
    start_time, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    assert process.returncode == 0
    return time.monotonic() - start_time, peak / 1e9


def run_jobs(data, output_directory):
    os.environ["LESIONKIT_CACHE"] = str(output_directory / "cache")
    cache_script = (
        "import sys\n"
        "from lesionkit.config.options import DataOptions\n"
        "from lesionkit.data import cache, dataset, loading\n"
        "from lesionkit.data.io.images import Preprocessing\n"
        "loaded = loading.load_data(sys.argv[1], DataOptions(), {'classify': dataset.TargetType.SINGLE_LABEL})\n"
        "cache.load_cached_images(loaded.dataset, Preprocessing(64))"
    )
    run, cli = output_directory / "run", ("-m", "lesionkit")
    results = {
        "check, cold": measure_process(*cli, "check", data),
        "caching": measure_process("-c", cache_script, data),
        "an epoch, the test and the report": measure_process(*cli, "train", data, *MODEL_ARGUMENTS, "--out", run),
    }
    results["the epoch alone"] = RunDirectory(run).record().training.seconds, None
    return results | {"predict": measure_process(*cli, "predict", run, data, "--out", output_directory / "p.csv")}


if __name__ == "__main__":
    columns = []
    for size in IMAGE_COUNTS:
        data = Path(sys.argv[1], str(size))
        if not (data / "labels.csv").exists():
            write_images(data, size)
        with tempfile.TemporaryDirectory() as output_directory:
            columns.append(run_jobs(data, Path(output_directory)))
    print(f"| Job | {IMAGE_COUNTS[0]:,} images | {IMAGE_COUNTS[1]:,} | Ratio | Memory at the larger |")
    print("|---|---|---|---|---|")
    for job, (small_seconds, _) in columns[0].items():
        large_seconds, memory = columns[1][job]
        ratio, memory_text = large_seconds / small_seconds, f"{memory:.2f} GB" if memory else ""
        print(f"| {job} | {small_seconds:.1f} s | {large_seconds:.1f} s | {ratio:.1f} | {memory_text} |")
