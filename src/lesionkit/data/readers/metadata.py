"""Patient, lesion, split, sex, age and site, from tables, file names and lists of images."""

import re
from collections import defaultdict
from pathlib import Path

from lesionkit.data.class_names import normalize_name
from lesionkit.data.io.tables import Table, read_lines
from lesionkit.data.readers.columns import METADATA_HEADERS, find_metadata_column
from lesionkit.data.readers.file_index import FileIndex
from lesionkit.data.readers.flags import normalize_integer
from lesionkit.data.readers.records import ImageRecord
from lesionkit.data.readers.sheets import Sheet, find_split_column
from lesionkit.data.readers.split_names import SPLIT_WORDS, SPLITS, infer_split

_EYE_FILE_PATTERN = re.compile(r"[/\\](\d+)_(left|right)\.\w+$")  # the file names of ODIR and EyePACS
_MISSING_VALUES = frozenset(("na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "--", "?"))


def add_metadata(records: list[ImageRecord], sheets: list[Sheet], group: str | None) -> None:
    """Set each metadata field of `records` from the first of `sheets` that has it. `group` is --group."""
    records_by_path = defaultdict(list)
    for record in records:
        records_by_path[record.path].append(record)
    for sheet in sheets:
        headers = {field: find_metadata_column(sheet.table, field) for field in METADATA_HEADERS}
        if group == "none":
            headers["patient"] = headers["lesion"] = None
        elif group:
            headers["patient"] = sheet.table.find_header(group)
        for field, header in headers.items():
            cells = sheet.table.columns[header] if header else []
            values = {cell: _parse_value(field, cell) for cell in set(cells)}
            for file, cell in zip(sheet.files, cells, strict=False):
                for record in records_by_path[file]:
                    setattr(record, field, getattr(record, field) or values[cell])
    # The first split column overrides directory names. A file with several rows has as many records, in that order.
    split_columns = [(s.files, s.table.columns[name]) for s in sheets if (name := find_split_column(s.table))]
    if split_columns:
        for file, cell in zip(*split_columns[0], strict=True):
            if records_by_path[file]:
                records_by_path[file].pop(0).split = infer_split(cell)
    for record in records if not group else ():
        if not record.patient and (match := _EYE_FILE_PATTERN.search(record.path)):
            record.patient = match[1]


def _parse_value(field: str, cell: str) -> str:
    value = normalize_name(cell).removesuffix(".")
    if value in _MISSING_VALUES:
        return ""
    if field == "sex":
        return {"m": "male", "f": "female", "男": "male", "女": "female"}.get(value, value)
    return normalize_integer(cell if field in ("patient", "lesion") else value)


def add_patients_by_lesion(records: list[ImageRecord], tables: list[Table]) -> None:
    """Set the missing patients of `records` from those `tables` that map lesions to patients."""
    for table in tables:
        lesion_header, patient_header = find_metadata_column(table, "lesion"), find_metadata_column(table, "patient")
        if lesion_header and patient_header:
            lesions = (normalize_name(_parse_value("lesion", cell)) for cell in table.columns[lesion_header])
            patients = dict(zip(lesions, table.columns[patient_header], strict=True))
            for record in (record for record in records if record.lesion and not record.patient):
                record.patient = _parse_value("patient", patients.get(normalize_name(record.lesion), ""))


def add_listed_splits(records: list[ImageRecord], directory: Path) -> None:
    """Set the splits from files such as train.txt, whose lines start with an image. Held-out splits take precedence."""
    lists = [
        (SPLIT_WORDS[normalize_name(path.stem)], path)
        for path in sorted(directory.iterdir())
        if normalize_name(path.stem) in SPLIT_WORDS and path.suffix.lower() in (".txt", ".csv") and path.is_file()
    ]
    records_by_path = {record.path: record for record in records}
    index = FileIndex(records_by_path if lists else ())
    splits_by_path: dict[str, str] = {}
    for split, path in sorted(lists, key=lambda item: SPLITS.index(item[0])):
        cells = [line.split(",")[0].strip().strip('"') for line in read_lines(path) if line.strip()]
        splits_by_path |= dict.fromkeys(filter(None, index.match_files(cells, split=split)), split)
    if set(splits_by_path.values()) != {"train"}:  # train.csv alone is only the label table
        for file, split in splits_by_path.items():
            records_by_path[file].split = split
