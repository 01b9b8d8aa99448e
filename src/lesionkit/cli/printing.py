"""The output that several commands share."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lesionkit.errors import LesionkitError
from lesionkit.tasks.registry import create_task
from lesionkit.utils.text import format_truncated_list

if TYPE_CHECKING:
    from lesionkit.api.evaluate import EvaluationResult
    from lesionkit.workflows.reporting import RunResult

OOD_REASON = "the image is out-of-distribution (unlike the training data)"


def print_json(result: object) -> None:
    print(json.dumps(result, indent=1))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. They are never truncated or wrapped, so piped output is complete."""
    from rich.cells import cell_len, set_cell_size

    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    print("", *("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells), "", sep="\n")


def print_result(result: "RunResult | EvaluationResult") -> None:
    score = result["score"]
    print(result["sentence"])
    for block in create_task(score["task"], score["classes"]).format_score(score):
        print(block) if isinstance(block, str) else print_table(*block)
    print(f"Flagged as out-of-distribution: {score['unfamiliar']:.1%} of these images.", *result["notes"], sep="\n")


def raise_for_unreadable(errors: Sequence[str], total: int) -> None:
    """Raise `LesionkitError` if there are `errors`, each of which is about one of `total` files."""
    if errors:
        raise LesionkitError(f"{len(errors):,} of {total:,} files could not be read: {format_truncated_list(errors)}")
