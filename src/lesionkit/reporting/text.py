"""Text that the command line and the pages share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lesionkit.data.dataset import DataSummary

UNGROUPED_CAVEAT = "No patient or lesion ids were used, so data leakage between the splits may inflate this score."
VERDICT_LABELS = {"better": "better", "worse": "worse", "within noise": "not statistically significant"}


def describe_data(summary: "DataSummary") -> list[str]:
    """Return the layout, task, split and notes of `summary` as sentences."""
    group_counts, class_count = dict(summary["groups"]), len(summary["classes"])
    sizes = ", ".join(f"{split} {count:,} in {group_counts[split]:,}" for split, count in summary["images"].items())
    return [
        f"Layout: {summary['layout']}. Task: {summary['task']}, with {class_count} class{'es' * (class_count != 1)}. "
        f"Modality: {summary['kind']}.",
        f"{summary['description']} Images in groups: {sizes}.",
        *summary["notes"],
    ]
