"""`check`: the content of a dataset, and its problems."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from lesionkit.config.options import DataOptions, PathLike, SplitKeywords, SplitOptions
from lesionkit.data.cache_store import compute_entry_name, get_cache_directory, load_or_create_entry
from lesionkit.data.dataset import DataSummary
from lesionkit.data.loading import load_split
from lesionkit.errors import LesionkitError
from lesionkit.reporting.check_page import render_check_page
from lesionkit.reporting.page import get_page_type, write_page
from lesionkit.tasks.registry import create_task, get_target_types
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.outputs import require_replaceable


class CheckResult(DataSummary):
    problems: list[str]  # each would stop training
    unreadable: dict[str, str]  # the cause, by image
    copies: list[list[str]]  # pairs of duplicate images
    copies_with_different_labels: list[list[str]]
    page: str | None


@validate_arguments
def check(
    data: PathLike, out: PathLike | None = None, photographs: bool = True, **keywords: Unpack[SplitKeywords]
) -> CheckResult:
    """Read and split the data as `train` would.

    Args:
        data: A directory, a label table, or "fashion-mnist", "cifar10" or "svhn".
        out: An HTML page with all findings. Without it, any duplicates are shown unnamed on a page in the cache.
        photographs: Whether the page shows images.
        **keywords: The command's options `task`, `classes`, `versus_rest`, `target`, `group`, `labels`, `images`,
            `masks`, `kind`, `split`, `split_seed` and `protocol`.

    Returns:
        The layout, task, classes and counts, with the `problems` that would stop training and the path of the `page`.
    """
    data_options, split_options = DataOptions.from_keywords(keywords), SplitOptions.from_keywords(keywords)
    path = None if out is None else Path(out)
    if path:
        require_replaceable(path, get_page_type("check"))
    split_data = load_split(os.fspath(data), data_options, split_options, get_target_types(), strict=False)
    loaded = split_data.loaded
    try:
        create_task(loaded.task, loaded.dataset.classes, loaded.dataset.mask_values)
    except LesionkitError as error:  # the task refuses these classes
        split_data = replace(split_data, problems=(*split_data.problems, str(error)))
    if path:
        write_page(path, "check", render_check_page(os.fspath(data), split_data, photographs))
    elif photographs and len(loaded.duplicates):
        path = _write_cached_page(render_check_page(os.fspath(data), split_data, photographs, is_anonymous=True))
    images = loaded.dataset.rows["image"].to_numpy()
    return {
        **split_data.create_summary(),
        "problems": list(split_data.problems),
        "unreadable": loaded.unreadable,
        "copies": images[loaded.duplicates].tolist(),
        "copies_with_different_labels": images[loaded.conflicting_duplicates].tolist(),
        "page": str(path) if path else None,
    }


def _write_cached_page(page: bytes) -> Path:
    """Write `page` to the cache, where an unrequested page is private and `clear_cache` removes it."""
    name = compute_entry_name("check page", [np.frombuffer(page, np.uint8)])
    path = (get_cache_directory() / name).with_suffix(".html")
    load_or_create_entry(path.name, len(page), lambda file: file.write(page))
    return path
