"""CSV files that both spreadsheets and scripts read correctly, without formula injection."""

import csv
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from lesionkit.utils.files import write_atomically
from lesionkit.utils.outputs import OutputType, write_output

# Apostrophes may precede, so that `unescape_formula` can distinguish the added one from the user's own.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r\n])")
_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and escape_formula(text[1:]) == text else text


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], output_type: OutputType | None = None
) -> None:
    """Write `header` and `rows` to `path` atomically, in constant memory.

    Excel reads UTF-8 only after a byte-order mark, which some parsers misread, so only non-ASCII files get one.
    With an `output_type`, an existing file is protected as in `outputs.write_output`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="", dir=path.parent) as body:
        writer, is_ascii = csv.writer(body), True
        for row in chain([header], rows):
            is_ascii = is_ascii and all(cell.isascii() for cell in row if isinstance(cell, str))
            writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
        body.seek(0)
        encoding = "utf-8" if is_ascii else "utf-8-sig"
        destination = write_atomically(path) if output_type is None else write_output(path, output_type)
        with destination as temporary_path, temporary_path.open("w", encoding=encoding, newline="") as file:
            shutil.copyfileobj(body, file)
