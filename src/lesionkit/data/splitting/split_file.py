"""Reading of split.csv, which assigns each image to a split."""

from pathlib import Path

import numpy as np

from lesionkit.data.dataset import Dataset
from lesionkit.data.io.tables import IMAGE_HEADERS, Table, normalize_header, read_tables
from lesionkit.data.readers.file_index import FileIndex
from lesionkit.data.readers.split_names import infer_split
from lesionkit.errors import LesionkitError
from lesionkit.utils.spreadsheet import escape_formula

EXCLUDED_SPLIT = "left-out"


def is_run_split(table: Table) -> bool:
    """Return whether a run wrote `table`, judging by its headers and the group names of `assign_groups`."""
    has_headers = set(map(normalize_header, table.columns)) == {"image", "group", "split"}
    return has_headers and all(
        group.startswith(("patient ", "lesion ", "image ")) for group in table.get_column("group")
    )


def read_split(path: Path, dataset: Dataset) -> tuple[np.ndarray, list[str]]:
    """Return the split of each image ("" if the file lacks it), and the file's ids that match no image."""
    path = path / "split.csv" if path.is_dir() else path
    table = next(
        (table for table in read_tables(path) if table.has_columns("split") and table.find_header(*IMAGE_HEADERS)), None
    )
    if table is None or not len(table):
        raise LesionkitError(f"{path} is not a split file. It needs columns 'image' and 'split', and a row per image.")
    cells = table.get_column("image", *IMAGE_HEADERS)
    split = np.full(len(dataset), "", dtype=object)
    unknown = []
    for cell, row, value in zip(cells, _find_rows(cells, dataset), table.get_column("split"), strict=True):
        if row is None:
            unknown.append(cell or "(blank)")
            continue
        name = EXCLUDED_SPLIT if normalize_header(value) == normalize_header(EXCLUDED_SPLIT) else infer_split(value)
        if not name:
            raise LesionkitError(f"{path.name} assigns {cell} to '{value}'. Use train, val, test or {EXCLUDED_SPLIT}.")
        if split[row] not in ("", name):
            raise LesionkitError(f"{path.name} assigns {cell} to both {split[row]} and {name}. Keep one of the rows.")
        split[row] = name
    if len(unknown) == len(cells):
        raise LesionkitError(
            f"No row of {path} names an image of this data: its ids look like '{cells[0]}' and the data's like "
            f"'{dataset.rows['image'].iloc[0]}'. Use a split that was made for this data."
        )
    return split, unknown


def _find_rows(cells: list[str], dataset: Dataset) -> list[int | None]:
    images = dataset.rows["image"].tolist()
    row_by_name = {name: row for encode in (str, escape_formula) for row, name in enumerate(map(encode, images))}
    rows = [row_by_name.get(cell) for cell in cells]
    if None not in rows or dataset.packed_images is not None:
        return rows
    # A manually written file may name images in any way that a label table can.
    row_by_path = {path: row for row, path in enumerate(dataset.rows["path"].tolist())}
    files = FileIndex(row_by_path).match_files([cell.removeprefix("'") for cell in cells])
    return [row_by_path.get(file) if row is None else row for row, file in zip(rows, files, strict=True)]
