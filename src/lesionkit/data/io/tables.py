"""Reading of CSV files and workbooks as tables of strings."""

import csv
import io
import re
import unicodedata
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Self

from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook

from lesionkit.data.class_names import normalize_name
from lesionkit.errors import LesionkitError
from lesionkit.utils import limits
from lesionkit.utils.text import format_truncated_list

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *WORKBOOK_SUFFIXES)

# Normalized headers of a column that names the image, the most specific first.
IMAGE_HEADERS = (
    *("imagepath", "filepath", "path", "filename", "imagefile", "file", "imagename", "imageid", "isicid", "image"),
    *("imgid", "img", "idcode", "photo", "picture", "文件名", "图片", "图像"),
)

Grid = list[list[str]]

_ENCODINGS = ["utf_8", "utf_16", "gb2312", "gb18030", "cp1252"]
# A table has too little text for statistical detection, but few files are valid in one of these by chance.
_ENCODING_PRIORITY = {"utf_8": 0, "gb2312": 1}
_SAMPLE_ROWS = 200  # enough to find the delimiter and the header


def normalize_header(header: str) -> str:
    """Return a key that is the same for 'Image ID', 'image_id' and 'IMAGE-ID'."""
    return re.sub(r"[\W_]+", "", normalize_name(header))


@dataclass(frozen=True)
class Table:
    """One sheet of a workbook, or a CSV file.

    Attributes:
        path: The file.
        columns: The cells under each header, as strings without surrounding whitespace.
        sheet: The sheet's name in a workbook.
    """

    path: Path
    columns: dict[str, list[str]]
    sheet: str = ""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find_header(self, *headers: str) -> str | None:
        """Return the first of `headers` that the table has, in the table's spelling, or None."""
        by_key = {normalize_header(header): header for header in reversed(self.columns)}
        matches = (header if header in self.columns else by_key.get(normalize_header(header)) for header in headers)
        return next(filter(None, matches), None)

    def has_columns(self, *headers: str) -> bool:
        """Return whether the table has all of `headers`, ignoring letter case and punctuation."""
        return all(self.find_header(header) for header in headers)

    def require_header(self, header: str, option: str) -> str:
        """Return `header` in the table's spelling, or raise an error that names the command-line `option`."""
        if match := self.find_header(header):
            return match
        choices = format_truncated_list(self.columns, 30)
        raise LesionkitError(f"{self.path.name} has no column '{header}'. Set {option} to one of: {choices}.")

    def get_column(self, *headers: str) -> list[str]:
        """Return the cells under the first of `headers` that the table has, or empty strings if it has none."""
        header = self.find_header(*headers)
        return self.columns[header] if header else [""] * len(self)

    def demote_header(self) -> Self:
        """Return the table with its header as the first data row, for a file that has no header."""
        columns = enumerate(self.columns.items(), start=1)
        return replace(self, columns={f"column {number}": [first, *cells] for number, (first, cells) in columns})


def read_tables(path: Path) -> list[Table]:
    """Return each sheet of the workbook or text file at `path` that has at least two columns."""
    try:
        _check_size(path, _get_uncompressed_size(path), limits.MAX_TABLE_BYTES, "bytes")
        grids = _read_workbook(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else {"": _read_delimited_text(path)}
        tables = {name: _parse_grid(path, grid) for name, grid in grids.items()}
    except OSError as error:
        raise LesionkitError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (CalamineError, csv.Error, zipfile.BadZipFile) as error:
        raise LesionkitError(f"Cannot read {path} as a table: {error}. Save it again as CSV or .xlsx.") from error
    return [replace(table, sheet=name) for name, table in tables.items() if table is not None]


def _get_uncompressed_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as workbook:
        return sum(member.file_size for member in workbook.infolist() if member.filename.endswith((".xml", ".bin")))


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise LesionkitError(f"{path} exceeds the limit of {limit:,} {unit} for a table. Remove unused data from it.")


def _read_workbook(path: Path) -> dict[str, Grid]:
    has_merged_cells = path.suffix.lower() != ".ods"  # calamine does not report merged cells for this format
    with CalamineWorkbook.from_path(path) as book:
        sheets = [book.get_sheet_by_name(name, load_merged_cells=has_merged_cells) for name in book.sheet_names]
    grids = {}
    for sheet in filter(lambda sheet: sheet.height, sheets):
        _check_size(path, sheet.total_height * sheet.total_width, limits.MAX_TABLE_BYTES, "cells")
        grid = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
        for (top, column), (bottom, right) in sheet.merged_cell_ranges if has_merged_cells else ():
            if column == right < len(grid[0]):  # a vertically merged cell, such as a patient id, applies to each row
                for row in grid[top + 1 : bottom + 1]:
                    row[column] = grid[top][column]
        grids[sheet.name] = grid
    return grids


def _format_cell(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def read_lines(path: Path) -> list[str]:
    content = path.read_bytes()
    _check_size(path, max(map(content.count, (b"\n", b"\r"))) - _SAMPLE_ROWS, limits.MAX_TABLE_ROWS, "rows")
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=10.0)
    text = min(
        matches,
        key=lambda match: min(_ENCODING_PRIORITY.get(name, 2) for name in match.could_be_from_charset),
        default=None,
    )
    if text is None:
        raise LesionkitError(f"{path} is not text in a known encoding. Save it as 'CSV UTF-8' or .xlsx.")
    return io.StringIO(str(text), newline=None).readlines()


def _read_delimited_text(path: Path) -> Grid:
    lines = read_lines(path)
    delimiter = max("\t;,|", key=lambda candidate: _score_delimiter(lines[:_SAMPLE_ROWS], candidate))
    *rows, last = csv.reader([*lines, "\n"], delimiter=delimiter, skipinitialspace=True)
    if last:  # the appended empty line has become part of a quoted cell
        raise LesionkitError(f"In {path.name}, the row starting with {last[0][:40]!r} has an unclosed quote. Close it.")
    return rows


def _score_delimiter(lines: list[str], delimiter: str) -> int:
    """Return the largest number of `lines` that `delimiter` splits into the same number of cells."""
    widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if len(row) > 1]
    return max(map(widths.count, set(widths)), default=0)


def _clean_cell(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\xa0", " ").replace("\u200b", "").strip("\ufeff").strip()


def _parse_grid(path: Path, grid: Grid) -> Table | None:
    cleaned = ([cell.strip() if cell.isascii() else _clean_cell(cell) for cell in row] for row in grid)
    rows = list(filter(any, cleaned))
    start = _find_header_row(rows[:_SAMPLE_ROWS])
    if start is None:
        return None
    header = rows[start]
    body = [row for row in rows[start + 1 :] if row != header]  # concatenated tables repeat their header
    _check_size(path, len(body), limits.MAX_TABLE_ROWS, "rows")
    if long_row := next((row for row in body if any(row[len(header) :])), None):
        raise LesionkitError(
            f"In {path.name}, the row {format_truncated_list(long_row, 12)} has more cells than the header, "
            f"{format_truncated_list(header, 12)}. Quote cells that contain the delimiter, or name every column."
        )
    columns: dict[str, list[str]] = {}
    for index, name in enumerate(header):
        cells = [row[index] if index < len(row) else "" for row in body]
        name = " ".join(name.split())
        if name in columns and cells != columns[name]:
            name = f"{name} ({index + 1})"
        if name or any(cells):
            columns[name or f"column {index + 1}"] = cells
    return Table(path, columns)


def _find_header_row(rows: list[list[str]]) -> int | None:
    """Return the index of the header row, or None. Titles above it have fewer non-empty cells than the table."""
    widths = [sum(map(bool, row)) for row in rows]
    table_widths = [width for width in widths if width > 1]
    if not table_widths:
        return None
    # One header cell may be blank: that of an index column.
    candidates = [row for row, width in enumerate(widths) if width >= max(2, median_low(table_widths) - 1)]
    rows_with_id = (row for row in candidates if {*IMAGE_HEADERS, "id"} & set(map(normalize_header, rows[row])))
    full_rows = (row for row in candidates if widths[row] + (not rows[row][0]) >= median_low(table_widths))
    return next(rows_with_id, next(full_rows))
