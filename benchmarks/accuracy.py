"""Test scores of the default recipe and two baselines at an equal training time, as a Markdown table.

    LESIONKIT_DATA=... python -m benchmarks.accuracy OUT --minutes 10 --seeds 0 1 2

Each result is stored in OUT, so the command resumes after an interruption. `--jobs` and `--recipes` select a subset.
"""

import argparse
import itertools
import json
import os
import statistics
from pathlib import Path

import torch

import lesionkit
from benchmarks import accuracy_baselines
from lesionkit.config.options import DataOptions, SplitOptions
from lesionkit.data.loading import load_split
from lesionkit.hardware import configure_allocator
from lesionkit.tasks.registry import get_target_types

JOBS = {
    "ham10000": {"task": "classify"},
    "isic2017": {"task": "segment"},
    "odir": {"task": "classify", "classes": tuple("NDGCAHM")},
}
SMALL_JOB = "ham10000-small"  # the training and validation splits of a 300-image dataset, with a larger test split
SMALL_PER_CLASS = {"train": 30, "val": 6, "test": 80}
BASELINES = {"usual": accuracy_baselines.train_resnet_baseline, "trial": accuracy_baselines.train_dino_baseline}
RECIPES = (*BASELINES, "default")


def write_small_split(data, path):
    split_data = load_split(data, DataOptions(), SplitOptions(), get_target_types())
    dataset = split_data.loaded.dataset
    rows = dataset.rows[["image"]].assign(split=split_data.split, label=dataset.labels.argmax(1))
    rows = rows.sample(frac=1, random_state=0)
    is_selected = rows.groupby(["split", "label"]).cumcount() < rows["split"].map(SMALL_PER_CLASS)
    rows[is_selected].to_csv(path, columns=["image", "split"], index=False)
    return str(path)


def run_job(job, recipe, minutes, seed, run_path):
    """Return the primary metric on the test split, and the number of images that training processed."""
    data = Path(os.environ["LESIONKIT_DATA"]) / job.removesuffix("-small")
    options = JOBS[data.name]
    split = write_small_split(data, run_path.parent / "small.csv") if job == SMALL_JOB else None
    if recipe in BASELINES:
        torch.manual_seed(seed)
        split_data = load_split(data, DataOptions(**options), SplitOptions(split), get_target_types())
        return BASELINES[recipe](split_data, minutes)
    run = lesionkit.train(
        data, run_path, minutes=minutes, seed=seed, photographs=False, resume=True, split=split, **options
    )
    score, manifest = run.metrics()["test"], run.record()
    return score[score["headline"]]["value"], manifest.training.steps * manifest.settings.options["batch_size"]


def format_cell(results):
    if not results:
        return ""
    scores, image_counts = zip(*results, strict=True)
    scores_by_seed = ", ".join(f"{score:.3f}" for score in scores)
    return f"{statistics.mean(scores):.3f} ({scores_by_seed}); {statistics.mean(image_counts):,.0f} images"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, SMALL_JOB], default=list(JOBS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    arguments = parser.parse_args()
    configure_allocator()
    directory = arguments.out / f"{arguments.minutes:g}-minutes-{torch.get_num_threads()}-threads"
    directory.mkdir(parents=True, exist_ok=True)
    for seed, job, recipe in itertools.product(arguments.seeds, arguments.jobs, arguments.recipes):
        path = directory / f"{job}-{recipe}-{seed}.json"
        if not path.exists():
            path.write_text(json.dumps(run_job(job, recipe, arguments.minutes, seed, path.with_suffix(""))))
    print("| Data | " + " | ".join(RECIPES) + " |\n|---" + "|---" * len(RECIPES) + "|")
    for job in (*JOBS, SMALL_JOB):
        paths_by_recipe = [sorted(directory.glob(f"{job}-{recipe}-*.json")) for recipe in RECIPES]
        cells = [format_cell([json.loads(path.read_text()) for path in paths]) for paths in paths_by_recipe]
        if any(cells):
            print(f"| {job} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
