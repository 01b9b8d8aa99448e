"""A study's table as Markdown, LaTeX and CSV. Each format escapes the user's text."""

import re
from dataclasses import astuple, fields
from pathlib import Path

from lesionkit.studies.declaration import SIZE_LABELS
from lesionkit.studies.results import Cell, ResultRow, StudyTable
from lesionkit.utils.outputs import OutputType, write_output
from lesionkit.utils.spreadsheet import write_csv
from lesionkit.utils.text import format_count

MARKDOWN_FILE, LATEX_FILE, CSV_FILE = "table.md", "table.tex", "table.csv"
_STUDY_TABLE = OutputType("study table")
_CAPITALIZED_WORDS = {"f1": "F1", "auc": "AUC", "jaccard": "Jaccard", "dice": "Dice"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # The \\ that ends a line would parse these as its options.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"`": r"\textasciigrave{}", "<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$"}
)


def write_tables(table: StudyTable, directory: Path) -> None:
    """Write `table` to `directory` in each format. Raise `OverwriteError` for a file that has been edited."""
    for name, text in ((MARKDOWN_FILE, format_markdown(table)), (LATEX_FILE, format_latex(table))):
        with write_output(directory / name, _STUDY_TABLE) as temporary_path:
            temporary_path.write_bytes(text.encode())
    metric_columns = [f"{metric}_{field.name}" for metric in table.measures for field in fields(Cell)]
    header = ["row", "status", "model", "input_size", "seeds", *metric_columns, "note", "conditions"]
    rows = (
        [row.name, row.status, row.model, row.input_size, len(row.runs)]
        + [value for cell in row.cells.values() for value in astuple(cell)]
        + [_format_note(row), " ".join(table.facts)]
        for row in table.rows
    )
    write_csv(directory / CSV_FILE, header, rows, _STUDY_TABLE)


def format_grid(table: StudyTable) -> list[list[str]]:
    """Return the header and the rows as plain text. A metric has a published column only if some row has a value."""
    columns = [["row", *(row.name for row in table.rows)], ["status", *map(_format_status, table.rows)]]
    for metric in table.measures:
        title = SIZE_LABELS.get(metric) or " ".join(_CAPITALIZED_WORDS.get(word, word) for word in metric.split("_"))
        format_spec = ".2f" if table.percent or metric in SIZE_LABELS else ".3f"
        cells = [row.cells[metric] for row in table.rows]
        if any(published := ["" if cell.published is None else format(cell.published, format_spec) for cell in cells]):
            columns.append([f"{title}, published", *published])
        columns.append([f"{title}, ours", *(_format_mean(cell, format_spec) for cell in cells)])
    return [list(line) for line in zip(*columns, strict=True)]


def list_notes(table: StudyTable) -> list[str]:
    return [*table.facts, *(f"{row.name}: {_format_note(row)}" for row in table.rows if _format_note(row))]


def format_markdown(table: StudyTable) -> str:
    header, *rows = ([_escape_markdown(cell) for cell in line] for line in format_grid(table))
    separator = ["---", "---", *["---:"] * (len(header) - 2)]
    lines = [f"| {' | '.join(line)} |" for line in (header, separator, *rows)]
    bullets = [f"- {_escape_markdown(note)}" for note in list_notes(table)]
    return "\n".join([f"# {_escape_markdown(table.title)}", "", *lines, "", *bullets, ""])


def format_latex(table: StudyTable) -> str:
    header, *rows = (" & ".join(map(_escape_latex, line)) + r" \\" for line in format_grid(table))
    lines = [
        r"% Needs \usepackage{booktabs,adjustbox}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.title)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{ll{'r' * (len(format_grid(table)[0]) - 2)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{adjustbox}",
        rf"\par\smallskip{{\footnotesize\raggedright {_escape_latex(' '.join(list_notes(table)))}\par}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _format_mean(cell: Cell, format_spec: str) -> str:
    mean = " ± ".join(format(value, format_spec) for value in (cell.mean, cell.sd) if value is not None)
    return mean if cell.low is None else f"{mean} ({cell.low:{format_spec}} to {cell.high:{format_spec}})"


def _format_status(row: ResultRow) -> str:
    status = "baseline" if row.status == "trivial" else row.status
    return f"{status}: {format_count(len(row.runs), 'seed')}, {row.input_size} px" if row.runs else status


def _format_note(row: ResultRow) -> str:
    return " ".join(filter(None, [row.note, row.error and f"Failed: {row.error}"]))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#]|^[-+])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)
