"""Splitting of images into training, validation and test sets that share no group."""

from dataclasses import dataclass

import numpy as np

from lesionkit.config.options import SplitOptions
from lesionkit.data.dataset import Dataset
from lesionkit.data.readers.records import describe_excluded
from lesionkit.data.readers.split_names import SPLITS
from lesionkit.data.splitting.split_file import EXCLUDED_SPLIT, read_split
from lesionkit.data.splitting.stratification import assign_groups_to_splits
from lesionkit.errors import LesionkitError
from lesionkit.utils.files import expand_user
from lesionkit.utils.text import format_count

_HOLDOUT_FRACTION = 0.15
_BENCHMARK_VALIDATION_IMAGES = 5000
_LONG_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class SplitAssignment:
    split: np.ndarray  # str [N]: "train", "val", "test" or "left-out"
    description: str
    notes: tuple[str, ...] = ()  # on the split; those on the images are in `Dataset.notes`
    leaked_count: int = 0  # images excluded for sharing a group with a held-out image, or with one that --init has seen


def split_dataset(dataset: Dataset, groups: np.ndarray, grouped_by: str, options: SplitOptions) -> SplitAssignment:
    """Split `dataset` by cross-validation, a split file, its predefined split, or else 70/15/15."""
    criteria = grouped_by.replace("copies", "duplicates")  # `grouped_by` is a stored value, in the released spelling
    grouping = f"{'' if dataset.has_masks else 'stratified and '}grouped by {criteria}"
    seed, split = options.split_seed, get_predefined_split(dataset)
    is_predefined = len(set(split)) > 1
    if options.folds is not None:
        split = _create_fold_split(dataset, groups, options.folds, options.fold, seed)
        description = f"Fold {options.fold} of {options.folds} (from 0) is the test set, {grouping}, seed {seed}."
        warnings = ("The folds cover all images: the predefined split is not used.",) if is_predefined else ()
        return SplitAssignment(split, description, warnings)
    notes = []
    if options.split:
        split, unknown = read_split(expand_user(options.split), dataset)
        notes += describe_excluded(dataset.rows["image"][split == ""].tolist(), "image", "that the split file lacks")
        notes += describe_excluded(unknown, "row", "of the split file without an image")
        split[split == ""] = EXCLUDED_SPLIT
        source = f"The split is from {options.split}"
    elif is_predefined:
        source = "The dataset's predefined split is used"
    else:
        split = np.full(len(dataset), "train", dtype=object)
        create_holdout(split, dataset, groups, seed)
        return SplitAssignment(split, f"Split 70/15/15, {grouping}, seed {seed}.")
    if dataset.is_benchmark:
        fraction = min(_HOLDOUT_FRACTION, _BENCHMARK_VALIDATION_IMAGES / max(1, np.sum(split == "train")))
        created = create_holdout(split, dataset, groups, seed, fraction)
        source = source if options.split else "The benchmark's split is kept as published, not checked for data leakage"
        return SplitAssignment(split, f"{source}{describe_holdout(created, seed)}.", tuple(notes))
    is_leaked = find_leaked_images(split, groups)
    for name, later in (("train", "validation or test"), ("val", "test")):
        images = dataset.rows["image"][is_leaked & (split == name)].tolist()
        reason = f"with the same patient, lesion or content as a {later} image"
        notes += describe_excluded(images, f"{_LONG_NAMES[name]} image", reason)
    split[is_leaked] = EXCLUDED_SPLIT
    created = create_holdout(split, dataset, groups, seed)
    leaked_count = int(is_leaked.sum())
    exclusion = f", with {format_count(leaked_count, 'image')} excluded for data leakage" if leaked_count else ""
    description = f"{source}{exclusion}{describe_holdout(created, seed, grouping)}."
    return SplitAssignment(split, description, tuple(notes), leaked_count)


def get_predefined_split(dataset: Dataset) -> np.ndarray:
    """Return the dataset's predefined split. Images without one are assigned to "train"."""
    return np.array([name or "train" for name in dataset.rows["split"].tolist()], dtype=object)


def find_leaked_images(split: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a boolean mask [N] of the images whose group also has an image in a later one of `SPLITS`."""
    rank = {name: index for index, name in enumerate(SPLITS)}
    pairs = [(group, rank.get(name, -1)) for group, name in zip(groups.tolist(), split.tolist(), strict=True)]
    latest = dict(sorted(set(pairs)))
    return np.array([0 <= index < latest[group] for group, index in pairs], dtype=bool)


def create_holdout(
    split: np.ndarray, dataset: Dataset, groups: np.ndarray, seed: int, fraction: float = _HOLDOUT_FRACTION
) -> list[str]:
    """Move `fraction` of "train", in whole groups, to each empty held-out split, in place. Return their names."""
    missing = [name for name in ("test", "val") if not np.any(split == name)]
    pool = np.flatnonzero(split == "train")
    if missing and len(pool):
        fractions = [1 - fraction * len(missing)] + [fraction] * len(missing)
        indices = assign_groups_to_splits(groups[pool], dataset.labels[pool], fractions, seed)
        split[pool] = np.array(["train", *missing], dtype=object)[indices]
    return missing


def describe_holdout(created: list[str], seed: int, grouping: str = "") -> str:
    if not created:
        return ""
    sets = " and ".join(_LONG_NAMES[name] for name in reversed(created))
    return f"; {sets} images are held out from the training images{f', {grouping}' if grouping else ''}, seed {seed}"


def _create_fold_split(dataset: Dataset, groups: np.ndarray, folds: int, fold: int, seed: int) -> np.ndarray:
    count = len(set(groups.tolist()))
    if not 2 <= folds <= count:
        raise LesionkitError(f"--folds must be from 2 to the number of groups ({count:,}), got {folds}.")
    if not 0 <= fold < folds:
        raise LesionkitError(f"--fold must be from 0 to {folds - 1}, got {fold}.")
    split = np.full(len(dataset), "train", dtype=object)
    split[assign_groups_to_splits(groups, dataset.labels, [1.0] * folds, seed) == fold] = "test"
    create_holdout(split, dataset, groups, seed)
    return split
