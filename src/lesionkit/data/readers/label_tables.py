"""The layout with one or more label tables."""

from collections.abc import Set
from pathlib import Path

from lesionkit.config.options import DataOptions
from lesionkit.data.class_names import normalize_name
from lesionkit.data.dataset import TargetType
from lesionkit.data.io.tables import Table, normalize_header
from lesionkit.data.readers import columns
from lesionkit.data.readers.dataset_formats import ARCHIVE_LEVELS, DATASET_FORMATS, DatasetFormat, read_archive_labels
from lesionkit.data.readers.odir import ODIR
from lesionkit.data.readers.records import ImageRecord, ParsedDataset, describe_excluded
from lesionkit.data.readers.sheets import Sheet
from lesionkit.data.readers.split_names import infer_split
from lesionkit.errors import LesionkitError
from lesionkit.utils.text import format_truncated_list


def detect_format(table: Table) -> DatasetFormat | None:
    return next((candidate for candidate in (ODIR, *DATASET_FORMATS) if candidate.matches(table)), None)


def select_label_sheets(sheets: list[Sheet], options: DataOptions) -> list[Sheet]:
    """Return the sheets that hold labels. If one has a known format, the others only add metadata."""
    known_sheets = [] if options.target else [sheet for sheet in sheets if detect_format(sheet.table)]
    return known_sheets or [sheet for sheet in sheets if columns.find_label_candidates(sheet, options)]


def read_sheets(sheets: list[Sheet], root: Path, options: DataOptions, target_types: Set[TargetType]) -> ParsedDataset:
    sheets = _select_dataset_sheets(sheets, options)
    format_ = detect_format(sheets[0].table)
    sheet_labels = [_read_sheet_labels(sheet, options, target_types) for sheet in sheets]
    is_multilabel = TargetType.MULTI_LABEL in target_types and any(labels.is_multilabel for labels in sheet_labels)
    is_multilabel |= TargetType.SINGLE_LABEL not in target_types
    # An ODIR eye's single label is its first diagnostic keyword. --versus-rest uses all keywords, with any model.
    max_labels = 1 if format_ is ODIR and not is_multilabel and (options.task or not options.versus_rest) else None
    records, unlabeled = [], []
    for sheet, labels in zip(sheets, sheet_labels, strict=True):
        split = _infer_table_split(sheet.table, root) if len(sheets) > 1 else ""
        if not format_ or format_.layout in ("ISIC 2017", "ISIC 2018"):  # a clinic may reuse the headers
            columns.check_unassigned_ids(sheet, options, labels.columns)
        for file, classes in zip(sheet.files, labels.rows, strict=True):
            path = Path(file)
            if classes is None:
                unlabeled.append(path.name)
                continue
            image_split = split or infer_split(*path.parts[len(root.parts) : -1])
            records.append(ImageRecord(file, classes[:max_labels], path.stem if format_ else "", split=image_split))
    tables = format_truncated_list(dict.fromkeys(sheet.table.path.name for sheet in sheets))
    headers = format_truncated_list(sheet_labels[0].columns, 30)
    if not records:
        raise LesionkitError(f"No image has a label in {tables}. Fill in {headers}, or pass --target.")
    notes = [] if format_ and not options.target else [f"Labels are from {headers} in {tables}."]
    notes += describe_excluded([name for sheet in sheets for name in sheet.missing_ids], "row", "without an image")
    notes += describe_excluded(unlabeled, "image", "whose row gives no class")
    layout, modality = (format_.layout, format_.modality) if format_ else ("label table", None)
    target_type = TargetType.MULTI_LABEL if is_multilabel else TargetType.SINGLE_LABEL
    return ParsedDataset(layout, target_type, records, modality, sheet_labels[0].class_order, notes=notes)


def _infer_table_split(table: Table, root: Path) -> str:
    directories = table.path.relative_to(root).parts[:-1] if table.path.is_relative_to(root) else ()
    return infer_split(table.sheet, table.path.stem, *directories)


def _select_dataset_sheets(sheets: list[Sheet], options: DataOptions) -> list[Sheet]:
    """Return the sheets to read together. Raise an error unless they are parts of one dataset."""
    layouts = {format_.layout if (format_ := detect_format(sheet.table)) else "" for sheet in sheets}
    if layouts == {"ODIR"}:  # Kaggle's full_df.csv repeats the workbook beside it
        return [sheet for sheet in sheets if sheet.table.path.name == "full_df.csv"][:1] or sheets
    if layouts == {"HAM10000", "ISIC 2018"} or (len(layouts) == 1 and layouts != {""}):
        return sheets
    candidates = {frozenset(map(normalize_header, columns.find_label_candidates(sheet, options))) for sheet in sheets}
    paths = list(dict.fromkeys(sheet.table.path for sheet in sheets))
    is_one_per_split = all(infer_split(path.stem, path.parent.name) for path in paths)
    if layouts == {""} and len(candidates) == 1 and (len(paths) == 1 or is_one_per_split):
        return sheets
    if len(paths) == 1:
        raise LesionkitError(f"Several sheets of {paths[0].name} could hold the labels. Name the column with --target.")
    names = format_truncated_list(path.name for path in paths)
    raise LesionkitError(f"Several tables could hold the labels: {names}. Choose one with --labels FILE.")


def _read_sheet_labels(sheet: Sheet, options: DataOptions, target_types: Set[TargetType]) -> columns.Labels:
    format_ = detect_format(sheet.table)
    if format_ and not options.target:
        return format_.read_labels(sheet.table)
    if format_ and normalize_name(options.target or "") in ARCHIVE_LEVELS:
        return read_archive_labels(sheet.table, normalize_name(options.target or ""))
    return columns.read_labels(sheet, options, target_types)
