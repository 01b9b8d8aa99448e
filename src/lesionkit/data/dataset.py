"""The dataset type that every reader returns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, TypedDict

from lesionkit.config.options import Modality

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

PIXELS = "pixels"  # the name of the image among a model's inputs


class TargetType(StrEnum):
    """The annotation that each image has. Readers produce one of these, and each task consumes one."""

    SINGLE_LABEL = "single_label"
    MULTI_LABEL = "multi_label"
    MASK = "mask"


# Every cell is a string, and "" if the value is unknown.
COLUMNS = (
    "image",  # unique in the dataset, and independent of the directory's location
    "path",  # absolute; "" for packed images
    "mask",  # absolute
    "patient",
    "lesion",
    "split",  # "train", "val" or "test" if the dataset has a predefined split
    "sex",
    "age",
    "site",
)


@dataclass(frozen=True)
class Dataset:
    """Labeled images, one row each, in an order that does not depend on the file system."""

    layout: str
    target_type: TargetType
    modality: Modality
    classes: tuple[str, ...]  # for masks, the background comes first
    rows: pd.DataFrame  # COLUMNS, indexed from 0; `load_data` adds the column "group"
    labels: np.ndarray  # bool [images, classes]; for masks, [images, 0]
    packed_images: np.ndarray | None = None  # uint8 [images, H, W, 1 or 3] if one file holds all images
    mask_values: tuple[int, ...] = ()  # the pixel value of each class
    is_benchmark: bool = False  # its published split is used unchanged
    is_modality_known: bool = True  # False while `modality` is a placeholder, until it is detected from the images
    label_conflicts: dict[str, str] = field(default_factory=dict)  # excluded image -> its conflicting labels
    notes: tuple[str, ...] = ()  # messages for the terminal and the report, such as on rows without an image

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_masks(self) -> bool:
        return self.target_type is TargetType.MASK

    def take(self, indices: np.ndarray) -> Dataset:
        """Return the subset at `indices`, which may also be a boolean mask."""
        return replace(
            self,
            rows=self.rows.iloc[indices].reset_index(drop=True),
            labels=self.labels[indices],
            packed_images=None if self.packed_images is None else self.packed_images[indices],
        )


class SplitCounts(TypedDict):
    train: int
    val: int
    test: int


class DataSummary(TypedDict):
    """The counts and notes of a split dataset, as `check` returns them and run.json stores them."""

    layout: str
    task: str
    kind: Modality
    classes: list[str]
    images: SplitCounts
    groups: SplitCounts
    class_counts: dict[str, dict[str, int]]
    small_classes: list[str]
    grouped_by: str
    ungrouped: bool
    description: str
    copy_links: int
    left_out_for_leaks: int
    notes: list[str]
