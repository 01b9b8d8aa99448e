"""The output of a reader, one record per image, and its conversion to a `Dataset`."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from lesionkit.config.options import Modality
from lesionkit.data.class_names import get_full_name, normalize_name
from lesionkit.data.dataset import COLUMNS, Dataset, TargetType
from lesionkit.errors import LesionkitError
from lesionkit.utils import limits
from lesionkit.utils.text import format_count, format_truncated_list

_SPLIT_RANK = {"": 0, "train": 1, "val": 2, "test": 3}


@dataclass(slots=True)
class ImageRecord:
    path: str
    labels: tuple[str, ...] = ()
    image: str = ""
    mask: str = ""
    patient: str = ""
    lesion: str = ""
    split: str = ""
    sex: str = ""
    age: str = ""
    site: str = ""


@dataclass
class ParsedDataset:
    """The output of a reader, before repeated records are merged and labels are encoded."""

    layout: str
    target_type: TargetType
    records: list[ImageRecord]
    modality: Modality | None = None  # None: detect it from the images
    class_order: tuple[str, ...] = ()  # if the layout defines one
    mask_values: tuple[int, ...] = ()
    notes: list[str] = field(default_factory=list)


def describe_excluded(names: list[str], noun: str, reason: str) -> list[str]:
    """Return a list with one note that counts and names the excluded `names`, or an empty list."""
    return [f"Excluded {format_count(len(names), noun)} {reason}: {format_truncated_list(names, 3)}."] if names else []


def build_dataset(parsed: ParsedDataset, root: Path) -> Dataset:
    records, label_conflicts, notes = _merge_repeated_records(parsed.records)
    _name_images(records, root)
    records.sort(key=lambda record: record.image)
    classes, labels = _encode_labels(records, parsed.class_order)
    return Dataset(
        layout=parsed.layout,
        target_type=parsed.target_type,
        modality=parsed.modality or "skin",
        is_modality_known=parsed.modality is not None,
        classes=classes,
        rows=pd.DataFrame({name: [getattr(record, name) for record in records] for name in COLUMNS}, dtype=str),
        labels=labels[:, :0] if parsed.target_type is TargetType.MASK else labels,
        mask_values=parsed.mask_values,
        label_conflicts=label_conflicts,
        notes=(*parsed.notes, *notes),
    )


def _merge_repeated_records(records: list[ImageRecord]) -> tuple[list[ImageRecord], dict[str, str], list[str]]:
    """Merge the records of one file into the later split. Return the records, the label conflicts and notes.

    Files with conflicting labels are excluded from the records.
    """
    kept: dict[str, ImageRecord] = {}
    conflicts: dict[str, str] = {}
    moved = set()
    for record in records:
        first = kept.setdefault(record.path, record)
        if first is record:
            continue
        if set(map(_get_class_key, first.labels)) != set(map(_get_class_key, record.labels)):
            conflicts[record.path] = " and ".join("+".join(item.labels) or "nothing" for item in (first, record))
        if first.split and record.split and first.split != record.split:
            moved.add(record.path)
        first.split = max(first.split, record.split, key=_SPLIT_RANK.__getitem__)
    notes = [f"Kept {format_count(len(moved), 'image')} listed in two splits in the held-out one."] if moved else []
    label_conflicts = {Path(path).name: labels for path, labels in conflicts.items()}
    return [record for path, record in kept.items() if path not in conflicts], label_conflicts, notes


def _name_images(records: list[ImageRecord], root: Path) -> None:
    """Name each image that has no unique id by its path relative to `root`.

    The extension is kept, so that a spreadsheet does not convert the name to a number or a date.
    """
    counts = Counter(record.image for record in records)
    for record in records:
        if not record.image or counts[record.image] > 1:
            record.image = Path(record.path).relative_to(root).as_posix()


def _encode_labels(records: list[ImageRecord], order: tuple[str, ...]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the classes and the boolean labels [N,C]. Aliases are merged under their most frequent spelling."""
    counts = Counter(label for record in records for label in record.labels)
    spelling = {_get_class_key(name): name for name in sorted(counts, key=lambda n: (n.isascii(), counts[n], n))}
    if len(spelling) > limits.MAX_CLASSES:
        raise LesionkitError(
            f"The data has {len(spelling):,} classes ({format_truncated_list(spelling.values(), 3)}), and the limit is "
            f"{limits.MAX_CLASSES:,}. If these are ids and not classes, name the label's column with --target."
        )
    ordered = {_get_class_key(name): name for name in order}
    others = sorted(spelling.keys() - ordered.keys(), key=lambda key: _get_sort_key(normalize_name(spelling[key])))
    indices = {key: column for column, key in enumerate([*ordered, *others])}
    labels = np.zeros((len(records), len(indices)), dtype=bool)
    rows = [row for row, record in enumerate(records) for _ in record.labels]
    labels[rows, [indices[_get_class_key(label)] for record in records for label in record.labels]] = True
    return (*ordered.values(), *(spelling[key] for key in others)), labels


@lru_cache(maxsize=4096)
def _get_class_key(name: str) -> str:
    return normalize_name(get_full_name(name.removesuffix("."), "skin"))


def _get_sort_key(name: str) -> tuple[int, str]:
    """Return a key that sorts numeric grades by value, followed by other names in alphabetical order."""
    return (len(name) if name.isdecimal() else 1000, name)
