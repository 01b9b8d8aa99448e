"""The tasks by name. Each is imported at its first use, so the command line starts without NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from lesionkit.utils.text import create_unknown_name_error

if TYPE_CHECKING:
    from lesionkit.data.dataset import TargetType
    from lesionkit.tasks.base import Task

# Without `--task`, the first task that fits the dataset's target type and the model is selected.
TASKS = {
    "classify": "lesionkit.tasks.classify:ClassificationTask",
    "multilabel": "lesionkit.tasks.multilabel:MultilabelTask",
    "segment": "lesionkit.tasks.segment:SegmentationTask",
}


def get_task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise create_unknown_name_error("task", name, TASKS, f"Choose from: {', '.join(TASKS)}.")
    return resolve_name(TASKS[name])


def create_task(name: str, classes: Sequence[str], mask_values: Sequence[int] = ()) -> Task:
    return get_task_class(name)(tuple(classes), tuple(mask_values))


def get_target_types(names: Iterable[str] = TASKS) -> dict[str, TargetType]:
    """Return the target type of each task in `names`, as `data.loading` takes them."""
    return {name: get_task_class(name).target_type for name in names}
