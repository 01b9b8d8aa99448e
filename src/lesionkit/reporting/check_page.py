"""The page that `check` writes: the problems of a dataset, before any training."""

import numpy as np

from lesionkit.data.loading import SplitData
from lesionkit.data.splitting.split_file import EXCLUDED_SPLIT
from lesionkit.reporting.page import render_page
from lesionkit.reporting.thumbnails import Thumbnail, get_image_source, render_thumbnail
from lesionkit.utils.text import format_count, join_labels

MAX_PAIRS = 40


def render_check_page(path: str, data: SplitData, show_images: bool, is_anonymous: bool = False) -> bytes:
    """Render all findings, or if `is_anonymous` only the duplicate images, without their names or labels."""
    loaded, is_excluded = data.loaded, data.split == EXCLUDED_SPLIT
    images = loaded.dataset.rows["image"].to_numpy()
    status = "Training cannot start until the problems are fixed" if data.problems else "Training can start"
    counts = f"{format_count(len(images), 'usable image')} in {format_count(len(np.unique(loaded.groups)), 'group')}"
    if is_excluded.any():
        counts += f", and the split excludes {format_count(int(is_excluded.sum()), 'image')}"
    conflicts_by_used_count: list[list[list[str]]] = [[], [], []]
    for pair in loaded.conflicting_duplicates:
        used_first = pair[np.argsort(is_excluded[pair], kind="stable")]
        conflicts_by_used_count[np.count_nonzero(~is_excluded[pair])].append(images[used_first].tolist())
    return render_page(
        "check",
        "check.html",
        path=path,
        data=data.create_summary(),
        is_anonymous=is_anonymous,
        sentence=f"{status}: the data has {counts}.",
        problems=data.problems,
        pairs=_build_pairs(data, show_images, is_anonymous),
        conflicts_by_used_count=conflicts_by_used_count,
        label_conflicts=list(loaded.dataset.label_conflicts.items()),
        unreadable=list(loaded.unreadable.items()),
        excluded=list(zip(images[is_excluded], loaded.groups[is_excluded], strict=True)),
    )


def _build_pairs(data: SplitData, show_images: bool, is_anonymous: bool) -> list[tuple[list[Thumbnail], bool, str]]:
    """Return the thumbnails of up to `MAX_PAIRS` duplicate pairs, whether their labels conflict, and their splits.

    Pairs with conflicting labels come first, then pairs that span two splits.
    """
    dataset, conflicts = data.loaded.dataset, set(map(tuple, data.loaded.conflicting_duplicates.tolist()))

    def create_thumbnail(index: int) -> Thumbnail:
        caption = str(data.split[index])
        if not dataset.has_masks and not is_anonymous:
            caption = f"{join_labels([dataset.classes[i] for i in np.flatnonzero(dataset.labels[index])])} · {caption}"
        uri = render_thumbnail(get_image_source(dataset, index)) if show_images else ""
        return Thumbnail("" if is_anonymous else dataset.rows["image"].iloc[index], caption, uri)

    pairs = sorted(data.loaded.duplicates.tolist(), key=lambda p: (tuple(p) not in conflicts, -len(set(data.split[p]))))
    return [
        (list(map(create_thumbnail, pair)), tuple(pair) in conflicts, _describe_splits(*data.split[pair]))
        for pair in pairs[:MAX_PAIRS]
    ]


def _describe_splits(first_split: str, second_split: str) -> str:
    if first_split == second_split:
        return "both excluded" if first_split == EXCLUDED_SPLIT else ""
    return "one excluded" if EXCLUDED_SPLIT in (first_split, second_split) else "in different splits"
