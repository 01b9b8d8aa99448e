"""Measure the coverage of confidence intervals, conformal sets and operating points on SYNTHETIC scores.

    python benchmarks/intervals.py [--trials 400]

The images of a group share a class and most of their noise, and large groups are harder, as in HAM10000. The model is
overconfident and was trained on balanced classes. The population values are computed from a million groups.
"""

import argparse
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.special import softmax

from lesionkit.config.options import DecisionOptions
from lesionkit.data.dataset import COLUMNS, Dataset, TargetType
from lesionkit.metrics.bootstrap import RESAMPLE_COUNT, Bootstrap, BootstrapSamples, estimate_difference
from lesionkit.metrics.calibration import compute_calibration_error
from lesionkit.metrics.classification import sample_decision_metrics
from lesionkit.tasks.registry import create_task
from lesionkit.utils.text import MetricEstimate

CLASSES = ("nv", "mel", "bkl", "bcc", "akiec", "vasc", "df")
FREQUENCIES = np.array([6705, 1113, 1099, 514, 327, 142, 115]) / 10015
SEPARATION = np.array([2.2, 1.8, 1.8, 2.2, 2.0, 3.5, 2.0])
GROUP_SIZES, GROUP_SIZE_FRACTIONS = (1, 2, 3, 6), (0.6, 0.25, 0.1, 0.05)
SHARED_NOISE = 0.7
MEL, DF, VASC = (CLASSES.index(name) for name in ("mel", "df", "vasc"))


def simulate_scores(rng: np.random.Generator, group_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, logits and group id of each image, for `group_count` groups."""
    sizes = rng.choice(GROUP_SIZES, group_count, p=GROUP_SIZE_FRACTIONS)
    groups = np.repeat(np.arange(group_count), sizes)
    labels = np.eye(len(CLASSES), dtype=bool)[rng.choice(len(CLASSES), group_count, p=FREQUENCIES)][groups]
    group_noise, image_noise = rng.normal(size=(group_count, len(CLASSES)))[groups], rng.normal(size=labels.shape)
    noise = np.sqrt(SHARED_NOISE) * group_noise + np.sqrt(1 - SHARED_NOISE) * image_noise
    return labels, 4 * (labels * SEPARATION * np.where(sizes > 1, 0.85, 1.15)[groups, None] + noise), groups


def estimate_metrics(
    rng: np.random.Generator, group_count: int, resample_count: int, should_group: bool = True
) -> dict[str, MetricEstimate]:
    labels, logits, groups = simulate_scores(rng, group_count)
    bootstrap = Bootstrap(groups if should_group else np.arange(len(groups)), resample_count)

    def sample_metrics(scores: np.ndarray) -> dict[str, BootstrapSamples]:
        return sample_decision_metrics(bootstrap, labels, scores == scores.max(1, keepdims=True), is_multilabel=False)

    samples, other_samples = sample_metrics(logits), sample_metrics(logits + rng.normal(0, 2, logits.shape))
    auc = bootstrap.sample_auc(labels, softmax(logits, 1))
    group_noise, image_noise = rng.normal(size=group_count)[groups], rng.normal(size=len(groups))
    jaccard = 1 / (1 + np.exp(-1.5 - group_noise - 0.6 * image_noise))  # skewed, as real per-image scores are
    return {
        "Balanced accuracy": samples["balanced_accuracy"].estimate_mean(),
        "Accuracy": samples["accuracy"].estimate_mean(),
        "Macro F1": samples["f1"].estimate_mean(),
        "Macro AUC": auc.estimate_mean(),
        "Recall of a class of 11%": samples["recall"].estimate_each()[MEL],
        "Precision of that class": samples["precision"].estimate_each()[MEL],
        "AUC of that class": auc.estimate_each()[MEL],
        "Recall of a class of 1%": samples["recall"].estimate_each()[DF],
        "Recall of an easy class of 1%": samples["recall"].estimate_each()[VASC],
        "Paired difference in balanced accuracy": estimate_difference(
            samples["balanced_accuracy"], other_samples["balanced_accuracy"]
        ),
        "Mean Jaccard": bootstrap.sample_ratios({"mean": (jaccard, np.ones(len(groups)))})["mean"].estimate_mean(),
    }


def measure_interval_coverage(rng: np.random.Generator, trial_count: int) -> dict[str, dict[str, float]]:
    population = estimate_metrics(rng, 1_000_000, resample_count=0)
    columns = {"900 groups": (900, True), "150 groups": (150, True), "900 groups, resampling images": (900, False)}
    table = {}
    for title, (group_count, should_group) in columns.items():
        is_covered = defaultdict(list)
        for _ in range(trial_count):
            for name, estimate in estimate_metrics(rng, group_count, RESAMPLE_COUNT, should_group).items():
                if estimate["value"] is not None:
                    is_covered[name].append(estimate["low"] <= population[name]["value"] <= estimate["high"])
        table[title] = {name: np.mean(is_covered[name]) for name in population}
    return table


def create_dataset(labels: np.ndarray) -> Dataset:
    return Dataset(
        "synthetic", TargetType.SINGLE_LABEL, "skin", CLASSES, pd.DataFrame("", range(len(labels)), COLUMNS), labels
    )


def measure_guarantees(rng: np.random.Generator, trial_count: int, group_count: int) -> dict[str, float]:
    """Return means over trials with new validation and test images. A guarantee counts only where it was given."""
    task, training = create_task("classify", CLASSES), create_dataset(simulate_scores(rng, 4200)[0])
    results = defaultdict(list)
    for _ in range(trial_count):
        labels, logits, groups = simulate_scores(rng, group_count)
        validation = create_dataset(labels)
        validation.rows["group"] = groups
        options = DecisionOptions(sensitivity="mel=0.9")
        policy = task.fit_policy(logits, validation, training, options)
        labels, logits, _ = simulate_scores(rng, 900)
        probabilities = softmax(logits * policy.scale + policy.shift, 1)
        sets = [task.create_prediction(row, policy).conformal_set or () for row in probabilities]
        is_covered = np.array(
            [CLASSES[target] in members for target, members in zip(labels.argmax(1), sets, strict=True)]
        )
        if policy.coverage:
            results["Coverage of 90% sets"].append(is_covered.mean())
        if "mel" in policy.covered_classes:
            results["Coverage of 90% sets, class of 11%"].append(is_covered[labels[:, MEL]].mean())
        if policy.operating_promised:
            is_detected = probabilities[labels[:, MEL], MEL] >= policy.operating_threshold
            results["Sensitivity where 90% was guaranteed"].append(is_detected.mean())
        error = compute_calibration_error(probabilities.max(1), probabilities.argmax(1) == labels.argmax(1))
        results["Expected calibration error"].append(error)
        results["Trials where that is at most 5%"].append(error <= 0.05)
    return {name: np.mean(values) for name, values in results.items()}


def print_table(title: str, table: dict[str, dict[str, float]]) -> None:
    print(f"\n| {title} | {' | '.join(table)} |\n|{'---|' * (len(table) + 1)}")
    for name in next(iter(table.values())):
        cells = (f"{column[name]:.1%}" if name in column else "not guaranteed" for column in table.values())
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=400)
    trial_count, rng = parser.parse_args().trials, np.random.default_rng(0)
    print(f"Synthetic data, {trial_count} trials per column; 900 groups are about 1,500 images.")
    print_table(
        "95% confidence intervals that contained the population value", measure_interval_coverage(rng, trial_count)
    )
    print_table(
        "Mean on new images",
        {
            f"{group_count} validation groups": measure_guarantees(rng, trial_count, group_count)
            for group_count in (900, 150)
        },
    )


if __name__ == "__main__":
    main()
