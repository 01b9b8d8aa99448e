"""Discovery of the tables in a data directory, and matching of their rows with image files."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from lesionkit.data.class_names import normalize_name
from lesionkit.data.io.tables import IMAGE_HEADERS, TABLE_SUFFIXES, Table, normalize_header
from lesionkit.data.readers.file_index import FileIndex
from lesionkit.data.readers.flags import has_no_false_cell, is_boolean_column, parse_boolean
from lesionkit.data.readers.split_names import SPLIT_WORDS, infer_split
from lesionkit.errors import LesionkitError

_SPLIT_HEADERS = ("split", "subset", "set", "partition", "usage", "phase", "dataset", "fold", "划分")
_IGNORED_PREFIXES = (".", "~$", "__macosx", "hmnist_", "sample_submission")  # Kaggle's hmnist files hold pixels
_MAX_DEPTH = 4
_SPLIT_FLAGS = {
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("val", "train")),
    "istest": ("test", "train"),
    "istrain": ("train", "test"),
}


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows of a table that match an image file."""

    table: Table
    image_column: str
    files: list[str]  # one for each row
    missing_ids: list[str]  # of the rows without a file


def find_table_files(directory: Path, depth: int = _MAX_DEPTH) -> list[Path]:
    """Return the possible label tables down to `depth` levels below `directory`, skipping run directories."""
    with os.scandir(directory) as scan:
        entries = sorted((e for e in scan if not e.name.lower().startswith(_IGNORED_PREFIXES)), key=lambda e: e.name)
    if any(entry.name == "run.json" for entry in entries):
        return []
    paths = []
    for entry in entries:
        if entry.is_dir():
            if depth > 1 and os.access(entry.path, os.R_OK | os.X_OK):
                paths += find_table_files(Path(entry.path), depth - 1)
        elif entry.name.lower().endswith(TABLE_SUFFIXES) or entry.name == "HAM10000_metadata":  # Dataverse's name
            paths.append(Path(entry.path))
    return paths


def match_table(table: Table, index: FileIndex) -> Sheet | None:
    """Return the rows of `table` with their files, or None if no column names a file."""
    if not table.find_header(*IMAGE_HEADERS) and index.count_matches(list(table.columns)):
        table = table.demote_header()
    table = _convert_split_flags(table)
    column = _find_image_column(table, index)
    if column is None:
        return None
    cells = table.columns[column]
    # Files with the same name may be in directories that the row or the table's path mentions.
    table_name = f"{table.path.parent.as_posix()}/{table.path.stem}"
    hints = ["/".join((table_name, *row)) for row in zip(*table.columns.values(), strict=True)]
    files = index.match_files(cells, hints, infer_split(table.sheet, table.path.stem))
    rows = [row for row, file in enumerate(files) if file]
    missing_ids = [cell or "(blank)" for cell, file in zip(cells, files, strict=True) if not file]
    columns = {header: [values[row] for row in rows] for header, values in table.columns.items()}
    return Sheet(replace(table, columns=columns), column, [files[row] for row in rows], missing_ids)


def _convert_split_flags(table: Table) -> Table:
    """Return `table` with a 0/1 column such as fastai's `is_valid` converted to split names."""
    header = table.find_header(*_SPLIT_FLAGS)
    if header is None or not is_boolean_column(cells := table.columns[header]):
        return table
    if_true, if_false = _SPLIT_FLAGS[normalize_header(header)]
    splits = {True: if_true, False: if_false, None: if_false if has_no_false_cell(cells) else ""}
    return replace(table, columns=table.columns | {header: [splits[parse_boolean(cell)] for cell in cells]})


def _find_image_column(table: Table, index: FileIndex) -> str | None:
    image_headers = filter(None, map(table.find_header, IMAGE_HEADERS))
    hits = {header: index.count_matches(table.columns[header]) for header in image_headers}
    if any(hits.values()):
        return max(hits, key=hits.__getitem__)
    # Labels such as 0 and 1 may match 0.jpg and 1.jpg, but unlike ids they repeat often.
    id_columns = {header: cells for header, cells in table.columns.items() if 2 * len(set(cells)) > len(cells)}
    hits = {header: index.count_matches(cells) for header, cells in id_columns.items()}
    max_hits = max(hits.values(), default=0)
    best = [header for header, count in hits.items() if count == max_hits > 0]
    if len(best) > 1 and len({tuple(index.match_files(table.columns[header])) for header in best}) > 1:
        names = " and ".join(best)
        raise LesionkitError(f"In {table.path.name}, {names} could each name the image. Rename one column to 'image'.")
    return best[0] if best else None


def find_split_column(table: Table) -> str | None:
    """Return the header of a column of split names, or None. A column named 'split' must hold nothing else."""
    for header, cells in table.columns.items():
        key = normalize_header(header)
        values = {normalize_name(cell) for cell in set(cells)} - {""}
        if values and (values <= SPLIT_WORDS.keys() or (key in _SPLIT_HEADERS and all(map(infer_split, values)))):
            return header
        if key == "split" and values:
            invalid = min(value for value in values if not infer_split(value))
            raise LesionkitError(
                f"Column '{header}' of {table.path.name} contains '{invalid}'. Use train, val or test, or rename it."
            )
    return None


def create_no_match_error(table: Table, example: str) -> LesionkitError:
    column = table.find_header(*IMAGE_HEADERS, "id") or next(iter(table.columns))
    if not any(table.columns[column]):
        return LesionkitError(f"{table.path.name} has no rows that name an image. Add a row for each image.")
    return LesionkitError(
        f"No row of {table.path.name} names an image: its ids look like '{next(filter(None, table.columns[column]))}' "
        f"and the files like '{Path(example).name}'. Make them match, or set --images to the right directory. "
        "If the directory names are the labels, pass --labels none."
    )
