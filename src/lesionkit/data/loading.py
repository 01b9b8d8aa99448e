"""Reading, validation, grouping and splitting of a dataset."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import cast, get_args

import numpy as np

from lesionkit.config.options import DataOptions, Modality, SplitOptions
from lesionkit.data.class_names import normalize_name
from lesionkit.data.classes import keep_classes, select_classes
from lesionkit.data.dataset import Dataset, DataSummary, SplitCounts, TargetType
from lesionkit.data.readers.discovery import read_dataset
from lesionkit.data.readers.records import describe_excluded
from lesionkit.data.readers.split_names import SPLITS
from lesionkit.data.scan import scan_dataset
from lesionkit.data.splitting.duplicates import find_duplicates
from lesionkit.data.splitting.groups import assign_groups
from lesionkit.data.splitting.perceptual_hash import compute_exact_hashes
from lesionkit.data.splitting.protocols import apply_protocol_options, split_by_protocol
from lesionkit.data.splitting.splits import SplitAssignment, split_dataset
from lesionkit.errors import LesionkitError
from lesionkit.utils.spreadsheet import write_csv
from lesionkit.utils.text import format_count, format_truncated_list

_DUPLICATES_ONLY = "copies only"  # `grouped_by` without ids: one lesion may then occur in several splits


@dataclass(frozen=True)
class LoadedData:
    """The readable images and their groups. All arrays follow the rows of `dataset`."""

    dataset: Dataset
    task: str  # the name of the task that the data was read for
    grouped_by: str  # such as "lesion and copies"
    digests: tuple[str, ...]
    perceptual_hashes: np.ndarray
    duplicates: np.ndarray  # int [pairs,2]: row indices of duplicate images
    unreadable: dict[str, str]  # image -> cause
    conflicting_duplicates: np.ndarray  # int [pairs,2]: the duplicates whose labels differ

    @cached_property
    def groups(self) -> np.ndarray:
        return self.dataset.rows["group"].to_numpy(str)


@dataclass(frozen=True, kw_only=True)
class SplitData(SplitAssignment):
    loaded: LoadedData
    problems: tuple[str, ...] = ()  # errors that prevent training, collected if `strict` is False

    @property
    def class_counts(self) -> dict[str, dict[str, int]]:
        """The number of images by split and class. Empty for masks."""
        dataset = self.loaded.dataset
        counts = {} if dataset.has_masks else {name: dataset.labels[self.split == name].sum(axis=0) for name in SPLITS}
        return {name: dict(zip(dataset.classes, row.tolist(), strict=True)) for name, row in counts.items()}

    @property
    def small_classes(self) -> tuple[str, ...]:
        """The classes that are missing from at least one split."""
        splits = self.class_counts.values()
        return tuple(name for name in self.loaded.dataset.classes if not all(counts[name] for counts in splits))

    def write_csv(self, path: Path) -> None:
        """Write the split to `path` in the CSV format that `--split` reads."""
        rows = zip(self.loaded.dataset.rows["image"], self.loaded.groups.tolist(), self.split.tolist(), strict=True)
        write_csv(path, ["image", "group", "split"], rows)

    def create_summary(self) -> DataSummary:
        loaded, dataset = self.loaded, self.loaded.dataset
        return {
            "layout": dataset.layout,
            "task": loaded.task,
            "kind": dataset.modality,
            "classes": list(dataset.classes),
            "images": cast(SplitCounts, {name: int(np.sum(self.split == name)) for name in SPLITS}),
            "groups": cast(SplitCounts, {name: np.unique(loaded.groups[self.split == name]).size for name in SPLITS}),
            "class_counts": self.class_counts,
            "small_classes": list(self.small_classes),
            "grouped_by": loaded.grouped_by,
            "ungrouped": loaded.grouped_by == _DUPLICATES_ONLY,
            "description": self.description,
            "copy_links": len(loaded.duplicates),
            "left_out_for_leaks": self.leaked_count,
            "notes": [*dataset.notes, *self.notes],
        }


def load_data(
    data: str | Path, options: DataOptions, tasks: Mapping[str, TargetType], strict: bool = True
) -> LoadedData:
    """Read a dataset, exclude its unreadable images, find its duplicates and group its images.

    Args:
        data: A directory, a label table or a benchmark's name.
        options: How the data is read.
        tasks: The target type of each permitted task. The first task that matches the data is selected.
        strict: Whether an image with conflicting labels is an error. If False, it is excluded and listed in
            `dataset.label_conflicts`.

    Returns:
        The data. `dataset.notes` counts everything that was excluded.
    """
    if options.kind not in (None, *get_args(Modality)):
        raise LesionkitError(f"`kind` must be one of {', '.join(get_args(Modality))}, got '{options.kind}'.")
    if options.task and options.task not in tasks:
        raise LesionkitError(f"--task {options.task} is not possible here. Choose from: {', '.join(tasks)}.")
    requested_tasks = {options.task: tasks[options.task]} if options.task else tasks
    dataset = read_dataset(data, options, set(requested_tasks.values()))
    dataset = select_classes(replace(dataset, modality=options.kind or dataset.modality), options)
    # --versus-rest gives single labels, whichever task was requested.
    task = next((name for name, type_ in {**requested_tasks, **tasks}.items() if type_ is dataset.target_type), None)
    if task is None:
        raise LesionkitError(f"--versus-rest is not possible for the task {', '.join(tasks)}. Omit it.")
    if not len(dataset):
        raise LesionkitError(_describe_label_conflicts(dataset) or f"{data} has no labelled image. Check the path.")
    scan = scan_dataset(dataset)
    unreadable = {dataset.rows["image"].iloc[row]: cause for row, cause in scan.unreadable.items()}
    causes = [f"{image} ({cause})" for image, cause in unreadable.items()]
    dataset, kept_rows, notes = _select_unique_files(dataset, scan.digests)
    if dataset.label_conflicts and (strict or not len(kept_rows)):
        raise LesionkitError(_describe_label_conflicts(dataset))
    if not len(kept_rows):
        raise LesionkitError(f"No image can be read: {format_truncated_list(causes, 3)}. Copy or download them again.")
    notes += describe_excluded(causes, "image", "that cannot be read")
    notes += describe_excluded(list(dataset.label_conflicts), "image", "with two different labels")
    if len(kept_rows) < len(dataset):
        dataset = dataset.take(kept_rows)
    if not dataset.has_masks and not options.versus_rest:
        dataset = keep_classes(dataset, np.flatnonzero(dataset.labels.any(axis=0)).tolist())
    if not (options.kind or dataset.is_modality_known):
        dataset = replace(dataset, modality=scan.modality)

    digests = tuple(scan.digests[row] for row in kept_rows.tolist())
    # Distinct thumbnails often have similar perceptual hashes, so benchmark images match only if they are identical.
    hashes = compute_exact_hashes(digests) if dataset.is_benchmark else scan.perceptual_hashes[kept_rows]
    duplicates = np.zeros((0, 2), np.intp) if dataset.is_benchmark else find_duplicates(hashes)
    conflicts = duplicates[np.diff(dataset.labels[duplicates], axis=1).any(axis=(1, 2))]
    grouped_by = _name_grouping(dataset, options)
    notes += _describe_groups(dataset, duplicates, conflicts, is_ungrouped=grouped_by == _DUPLICATES_ONLY)
    dataset = replace(dataset, notes=(*dataset.notes, *notes))
    dataset = replace(dataset, rows=dataset.rows.assign(group=assign_groups(dataset.rows, duplicates)))
    return LoadedData(dataset, task, grouped_by, digests, hashes, duplicates, unreadable, conflicts)


def load_split(
    data: str | Path,
    options: DataOptions,
    split_options: SplitOptions,
    tasks: Mapping[str, TargetType],
    strict: bool = True,
) -> SplitData:
    """Call `load_data` and split the result according to `split_options`.

    Errors that prevent training are raised or, if `strict` is False, returned in `problems`.
    """
    sources = {"--split": split_options.split, "--protocol": split_options.protocol, "--folds": split_options.folds}
    if len(given_options := [option for option, value in sources.items() if value is not None]) > 1:
        raise LesionkitError(f"{' and '.join(given_options)} each define the split. Pass only one of them.")
    if split_options.split_seed < 0:
        raise LesionkitError(f"`split_seed` must be >= 0, got {split_options.split_seed}.")
    if split_options.fold and split_options.folds is None:
        raise LesionkitError(f"--fold {split_options.fold} selects one of the folds. Pass --folds too.")
    if split_options.protocol:
        options = apply_protocol_options(split_options.protocol, options)
    loaded = load_data(data, options, tasks, strict)
    if split_options.protocol:
        base = split_by_protocol(split_options.protocol, loaded.dataset, loaded.groups, split_options.split_seed)
    else:
        base = split_dataset(loaded.dataset, loaded.groups, loaded.grouped_by, split_options)
    result = SplitData(base.split.astype(str), base.description, base.notes, base.leaked_count, loaded=loaded)
    problems = _list_problems(result)
    if strict and problems:
        raise LesionkitError(problems[0])
    if small_classes := format_truncated_list(result.small_classes, 30):
        result = replace(result, notes=(*result.notes, f"Too few images to appear in every split: {small_classes}."))
    return replace(result, problems=problems)


def _select_unique_files(dataset: Dataset, digests: tuple[str, ...]) -> tuple[Dataset, np.ndarray, list[str]]:
    """Return `dataset` with updated `label_conflicts`, the indices of the readable rows to keep, and notes.

    Files with the same name and digest are one image, which must have one label. Those that differ in split, patient
    or lesion are all kept, so that they link their groups.
    """
    rows_by_file = defaultdict(list)
    images = dataset.rows["image"].tolist()
    for row, (image, digest) in enumerate(zip(images, digests, strict=True)):
        if digest:
            name = image if dataset.is_benchmark else normalize_name(image.rpartition("/")[2])
            rows_by_file[name, digest].append(row)
    metadata = list(zip(*(dataset.rows[column].tolist() for column in ("split", "patient", "lesion")), strict=True))
    kept_rows: list[int] = []
    label_conflicts, repeat_count = dict(dataset.label_conflicts), 0
    for rows in rows_by_file.values():
        if len(rows) > 1 and (dataset.labels[rows] != dataset.labels[rows[0]]).any():
            label_conflicts[images[rows[0]]] = " and ".join(compress(dataset.classes, dataset.labels[rows].any(axis=0)))
            continue
        distinct_rows = {metadata[row]: row for row in reversed(rows)}
        kept_rows += distinct_rows.values()
        repeat_count += len(rows) - len(distinct_rows)
    notes = [f"Ignored {format_count(repeat_count, 'file')} duplicated in another directory."] if repeat_count else []
    return replace(dataset, label_conflicts=label_conflicts), np.array(sorted(kept_rows), dtype=np.intp), notes


def _describe_label_conflicts(dataset: Dataset) -> str:
    images = format_truncated_list(f"{image} ({labels})" for image, labels in dataset.label_conflicts.items())
    return f"One image has two different labels: {images}. Keep one label for each." if images else ""


def _name_grouping(dataset: Dataset, options: DataOptions) -> str:
    """Return `grouped_by`, a value that runs store and studies match."""
    if dataset.is_benchmark:
        return "image"
    names = {"patient": options.group or "patient", "lesion": "lesion"}
    id_names = [name for column, name in names.items() if (dataset.rows[column] != "").any()]
    return f"{', '.join(id_names)} and copies" if id_names else _DUPLICATES_ONLY


def _describe_groups(dataset: Dataset, duplicates: np.ndarray, conflicts: np.ndarray, is_ungrouped: bool) -> list[str]:
    notes = []
    if len(duplicates):
        notes.append(f"Found {format_count(len(duplicates), 'pair')} of duplicates; each pair is in one group.")
    if len(conflicts):
        pairs = format_truncated_list(map(" and ".join, dataset.rows["image"].to_numpy()[conflicts]), 3)
        notes.append(f"Labels differ within {format_count(len(conflicts), 'pair')} of duplicates: {pairs}.")
    count = int(((dataset.rows["patient"] == "") & (dataset.rows["lesion"] == "")).sum())
    if is_ungrouped:
        notes.append("There are no patient or lesion ids: two images of one lesion may be in different splits.")
    elif count and not dataset.is_benchmark:
        notes.append(f"{format_count(count, 'image')} without a patient or lesion id can be grouped only by content.")
    return notes


def _list_problems(data: SplitData) -> tuple[str, ...]:
    dataset = data.loaded.dataset
    problems = [_describe_label_conflicts(dataset)] if dataset.label_conflicts else []
    if dataset.target_type is TargetType.SINGLE_LABEL and len(dataset.classes) < 2:
        problems.append(f"All images are of the class '{dataset.classes[0]}'. Training needs two classes or more.")
    if empty_splits := [name for name in SPLITS if not np.any(data.split == name)]:
        groups = format_count(len(set(data.loaded.groups.tolist())), "group")
        leakage = f", with {data.leaked_count:,} excluded for data leakage" if data.leaked_count else ""
        problems.append(
            f"No image is left for {' or '.join(empty_splits)}: the data has {format_count(len(dataset), 'image')} in "
            f"{groups}{leakage}. Add images of other patients and lesions: at least three for each class."
        )
    elif missing_classes := [name for name, count in data.class_counts.get("train", {}).items() if not count]:
        names = format_truncated_list(missing_classes, 30)
        problems.append(f"No training image has the class {names}. Add some, or select the others with --classes.")
    return tuple(problems)
