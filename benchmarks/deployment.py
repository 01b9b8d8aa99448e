"""Startup time, latency, throughput and memory of a run's export, against a PyTorch baseline, as a Markdown table.

    python -m benchmarks.deployment RUN

The 12-megapixel JPEGs are the images in $LESIONKIT_DATA/full-size, upscaled and with added noise so that their file
size is that of a camera's. Each throughput is measured in a new process, after the model has loaded.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import lesionkit
from benchmarks.timing import get_peak_bytes, measure_median_seconds, run_in_new_process
from lesionkit.data.dataset import PIXELS
from lesionkit.inference.loop import stack_inputs

IMAGE_SIZE = (4000, 3000)
IMAGE_COUNT = 96


def write_images(directory, count):
    sources = sorted((Path(os.environ["LESIONKIT_DATA"]) / "full-size").glob("*.jpg"))
    noise = np.random.default_rng(0).normal(0, 3, (*IMAGE_SIZE[::-1], 1)).round().astype(np.int16)
    directory.mkdir()
    paths = [directory / f"{index:04d}.jpg" for index in range(count)]
    for source, path in zip(sources, paths, strict=False):
        upscaled = np.asarray(Image.open(source).convert("RGB").resize(IMAGE_SIZE, Image.Resampling.BICUBIC))
        Image.fromarray((upscaled + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    for index in range(len(sources), count):
        os.link(paths[index % len(sources)], paths[index])
    return paths


def measure_export(model_path, paths, output_path):
    """Return the images per second, including writing the predictions, and the process's peak memory in MB."""
    predictor = lesionkit.load(model_path)
    predictor.predict(paths[:2])
    start = time.perf_counter()
    predictor.task.write_predictions(predictor.stream(paths), output_path)
    return len(paths) / (time.perf_counter() - start), get_peak_bytes() / 1e6


def measure_baseline(run_path, paths, size, worker_count):
    """Return the images per second of Pillow, torchvision and a DataLoader, with the same model in eager PyTorch."""
    import torch
    from torchvision.transforms import v2

    from lesionkit.inference.pipeline import load_pipeline
    from lesionkit.runs.directory import RunDirectory

    model = load_pipeline(RunDirectory(run_path)).model  # includes the test-time augmentation
    transform = v2.Compose([v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    loader = torch.utils.data.DataLoader(
        paths,
        batch_size=8,
        num_workers=worker_count,
        collate_fn=lambda batch: torch.stack([transform(Image.open(path).convert("RGB")) for path in batch]),
        multiprocessing_context="fork" if worker_count else None,
    )
    with torch.inference_mode():
        model({PIXELS: torch.rand(8, 3, size, size)})
        start = time.perf_counter()
        for images in loader:
            model({PIXELS: images}).softmax(dim=1)
    return len(paths) / (time.perf_counter() - start)


def print_results(run_path, directory):
    model_path, core_count = directory / "model.onnx", len(os.sched_getaffinity(0))
    lesionkit.export(run_path, model_path)
    all_paths = write_images(directory / "images", 5 * IMAGE_COUNT)
    paths, predictor = all_paths[:IMAGE_COUNT], lesionkit.load(model_path)
    size, suffix = predictor.card.preprocessing.size, "" if predictor.task.is_dense else ".csv"
    megabytes = statistics.mean(path.stat().st_size for path in paths) / 1e6
    print(f"{predictor.card.model} at {size} px on {core_count} cores. JPEGs of {megabytes:.1f} MB on average.\n")
    print("| Metric | Result | Target |\n|---|---|---|")

    def run_predict_command():
        with tempfile.TemporaryDirectory() as output_directory:
            arguments = ["predict", model_path, paths[0], "--out", Path(output_directory) / f"predictions{suffix}"]
            subprocess.run([sys.executable, "-m", "lesionkit", *arguments], check=True, capture_output=True)

    print(f"| One image from a cold start | {measure_median_seconds(run_predict_command, 5):.2f} s | under 1 s |")
    samples = [predictor.prepare_image("", path).inputs for path in all_paths[: predictor.batch_size]]
    for batch in (samples[:1], samples):
        seconds = measure_median_seconds(partial(predictor.backend, stack_inputs(batch)), 2) / len(batch)
        print(f"| The model, per image, at batch size {len(batch)} | {1000 * seconds:.1f} ms | InvCNet: under 15 ms |")

    rate, memory = run_in_new_process(measure_export, model_path, paths, directory / f"subset{suffix}")
    print(f"| A directory of 12-megapixel JPEGs | {rate:.1f} images/s | |")
    for worker_count in (0, core_count):
        baseline = run_in_new_process(measure_baseline, run_path, paths, size, worker_count)
        print(f"| Baseline, {worker_count} workers | {baseline:.1f} images/s; speedup {rate / baseline:.1f}× | 2× |")
    _, full_memory = run_in_new_process(measure_export, model_path, all_paths, directory / f"all{suffix}")
    print(f"| Peak memory, {len(paths)} and {len(all_paths)} images | {memory:.0f} and {full_memory:.0f} MB | flat |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    with tempfile.TemporaryDirectory() as directory:
        print_results(parser.parse_args().run, Path(directory))


if __name__ == "__main__":
    main()
