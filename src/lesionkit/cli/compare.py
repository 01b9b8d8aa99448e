"""`lesionkit compare`."""

from typing import Annotated, Any

from typer import Argument, Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import print_json, print_table
from lesionkit.reporting.text import VERDICT_LABELS
from lesionkit.utils.text import format_estimate

_HEADER = ("run", "model", "validation (95% CI)", "minus the first", "test (95% CI)", "minus the first")


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Two or more run directories.")],
    out: Annotated[str | None, Option(metavar="PAGE", help="The page to write. By default comparison.html.")] = None,
    json: options.Json = False,
) -> None:
    """Rank runs on validation data, and show their test scores and paired differences."""
    result = lesionkit.compare(runs, out)
    if json:
        print_json(result)
        return
    if len(result["rankings"]) > 1:
        print(result["sentence"], *result["notes"], "", sep="\n")
    for ranking in result["rankings"]:
        rows = [*ranking["runs"], {"run": "(baseline)", "model": "", **ranking["trivial"]}]
        print(ranking["sentence"])
        print_table(_HEADER, map(_format_row, rows))
        for note in ranking["notes"]:
            print(note)
    print(*result["how_to_read"], f"Page: {result['page']}", sep="\n")


def _format_row(row: Any) -> list[str]:
    cells = [row["run"], row["model"]]
    for split in ("val", "test"):
        difference = row.get(f"{split}_difference") or {"value": None}
        template = "" if difference["value"] is None else "{value:+.3f} ({low:+.3f} to {high:+.3f}) {label}"
        cells += [
            format_estimate(row[split]),
            template.format(**difference, label=VERDICT_LABELS.get(difference.get("verdict", ""))),
        ]
    return cells
