"""Inference of the role of each table column. An ambiguity that could invalidate a result is an error."""

# ruff: noqa: SIM905
import re
from collections.abc import Set
from dataclasses import dataclass, replace

from lesionkit.config.options import DataOptions
from lesionkit.data.class_names import normalize_name
from lesionkit.data.dataset import TargetType
from lesionkit.data.io.tables import IMAGE_HEADERS, Table, normalize_header
from lesionkit.data.readers.flags import has_no_false_cell, is_boolean_column, normalize_integer, parse_boolean
from lesionkit.data.readers.sheets import Sheet, find_split_column
from lesionkit.data.readers.split_names import extract_words
from lesionkit.errors import LesionkitError
from lesionkit.utils.text import format_truncated_list

METADATA_HEADERS = {
    "patient": ("patient_id", "patient", "patient no", "patient number", "subject_id", "subject", "患者编号"),
    "lesion": ("lesion_id", "lesion no", "lesion number", "lesion"),
    "sex": ("sex", "gender", "patient sex", "性别"),
    "age": ("age", "age_approx", "age_approximate", "patient age", "age years", "年龄"),
    "site": (
        *("localization", "localisation", "anatom_site_general", "anatom_site_general_challenge", "anatom_site_1"),
        *("anatomical site", "body site", "site", "location", "region", "部位"),
    ),
}
_LABEL_WORDS = frozenset(
    "label labels class classes diagnosis dx target category grade level disease finding 诊断 标签 类别".split()
)
_ID_WORDS = frozenset(
    "id mrn case no nr number record patient subject participant person pid visit name surname initials volunteer "
    "donor animal 编号 病历号 姓名".split()
)
_REMARK_WORDS = frozenset(
    "date time year note notes comment comments remark remarks description url license attribution camera device eye "
    "width height size diameter mm cm px mask fold 日期 备注".split()
)
_PROCEDURE_WORDS = frozenset(
    "biopsy biopsied confirmed verified reviewed checked excised referred treated consent consented exclude excluded "
    "include included smoker histology followup follow urgent".split()
)
_SHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|\?+|[Nn]/[Aa]")  # a spreadsheet error, or an uncertain value
_MEASUREMENT = re.compile(r"[-+]?\d*[.,]\d+|\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*")  # a decimal or a date


@dataclass(frozen=True)
class Labels:
    """The labels that a table holds.

    Attributes:
        rows: The class names of each row, or None if the row has no label.
        columns: The headers that the labels were read from.
        class_order: The order of the classes, if it is not alphabetical.
        is_multilabel: Whether an image may have several classes.
    """

    rows: list[tuple[str, ...] | None]
    columns: tuple[str, ...]
    class_order: tuple[str, ...] = ()
    is_multilabel: bool = False


def find_metadata_column(table: Table, field: str) -> str | None:
    header = table.find_header(*METADATA_HEADERS[field])
    if header and normalize_header(header) == "lesion" and not any(map(_has_digit, table.columns[header])):
        return None  # the column holds diagnoses, not ids
    return header


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def is_label_header(header: str) -> bool:
    return bool(extract_words(header) & _LABEL_WORDS)


def _is_id_column(header: str, cells: list[str]) -> bool:
    if is_label_header(header) or is_boolean_column(cells):
        return False
    values = _get_categorical_values(cells)
    are_codes = len(values) > 2 and all(len(value) > 2 and " " not in value and _has_digit(value) for value in values)
    return bool(extract_words(header) & _ID_WORDS) or are_codes or len(values) > max(20, len(cells) / 20)


def _get_unassigned_columns(sheet: Sheet, options: DataOptions) -> dict[str, list[str]]:
    """Return the non-empty columns that have no known role."""
    table = sheet.table
    assigned = {sheet.image_column, find_split_column(table), table.find_header(options.group or "")}
    assigned.update(find_metadata_column(table, field) for field in METADATA_HEADERS)
    assigned.update(map(table.find_header, IMAGE_HEADERS))
    columns = {header: cells for header, cells in table.columns.items() if header not in assigned and any(cells)}
    return {header: cells for header, cells in columns.items() if not _is_remark_column(header, cells)}


def _is_remark_column(header: str, cells: list[str]) -> bool:
    is_binary = len(set(cells) - {""}) > 1 and is_boolean_column(cells)
    return bool(extract_words(header) & _REMARK_WORDS) and not is_label_header(header) and not is_binary


def find_label_candidates(sheet: Sheet, options: DataOptions) -> list[str]:
    """Return the headers of the possible label columns: by name, 0/1 columns, and those with few repeated values."""
    table, target = sheet.table, options.target
    if target:
        names = [target] if table.has_columns(target) else target.split(",")
        return [table.require_header(name.strip(), "--target") for name in names] if table.has_columns(names[0]) else []
    columns = _get_unassigned_columns(sheet, options)
    candidates = [header for header, cells in columns.items() if _can_be_label_column(header, cells)]
    is_only_choice = len(table.columns) == 2 and not any(extract_words(header) & _ID_WORDS for header in columns)
    return list(columns) if is_only_choice else candidates


def _can_be_label_column(header: str, cells: list[str]) -> bool:
    if is_label_header(header) or is_boolean_column(cells):
        return True
    return _has_repeats(cells) and bool(_get_categorical_values(cells)) and not _is_id_column(header, cells)


def _has_repeats(cells: list[str]) -> bool:
    return 1 < len(set(cells) - {""}) < sum(map(bool, cells))


def _get_categorical_values(cells: list[str]) -> set[str]:
    return {value for value in map(normalize_integer, set(cells) - {""}) if not _MEASUREMENT.fullmatch(value)}


def read_labels(sheet: Sheet, options: DataOptions, target_types: Set[TargetType]) -> Labels:
    """Return the labels of a table that matches no known dataset format."""
    table = sheet.table
    headers = find_label_candidates(sheet, options)
    are_flags = all(is_boolean_column(table.columns[header]) for header in headers)
    if len(headers) == 1:
        if are_flags and not options.target and extract_words(headers[0]) & _PROCEDURE_WORDS:
            raise create_no_label_error(table)
        return _read_label_column(table, headers[0], target_types)
    names = format_truncated_list(headers, 30)
    if are_flags:
        labels = read_flag_labels(table, tuple(headers))
        if options.target or not _has_non_class_flags(labels):
            return _resolve_all_zero_rows(table, labels, target_types)
    elif options.target:
        raise LesionkitError(f"--target takes one column, or several 0/1 columns; {names} are not all 0/1.")
    raise LesionkitError(
        f"In {table.path.name}, several columns could be the label: {names}. "
        "Name it with --target COLUMN, or name one 0/1 column for each class with --target A,B,C."
    )


def create_no_label_error(table: Table) -> LesionkitError:
    names = format_truncated_list(table.columns, 30)
    return LesionkitError(f"No column of {table.path.name} looks like a label. Name one with --target: {names}.")


def _read_label_column(table: Table, header: str, target_types: Set[TargetType]) -> Labels:
    cells = ["" if _SHEET_ERROR.fullmatch(cell) else cell for cell in table.columns[header]]
    if is_boolean_column(table.columns[header]) and not is_label_header(header) and not header.startswith("column "):
        negative, is_blank_false = (f"not {header}",), has_no_false_cell(cells)
        rows = read_flag_labels(table, (header,)).rows
        return Labels([row or (negative if is_blank_false or row == () else None) for row in rows], (header,))
    texts = {cell: normalize_integer(cell) for cell in set(cells)}
    values = set(map(normalize_name, texts.values()))
    # A comma may also be part of one name, as in "Melanoma, NOS".
    known = [normalize_name(name) in values for text in texts.values() if "," in text for name in text.split(",")]
    separators = "[;|,]" if (all if TargetType.SINGLE_LABEL in target_types else any)(known) else "[;|]"
    parts = {cell: tuple(filter(None, map(str.strip, re.split(separators, text)))) for cell, text in texts.items()}
    has_lists = any(len(names) > 1 and normalize_name(name) in values for names in parts.values() for name in names)
    if not has_lists and TargetType.SINGLE_LABEL in target_types:
        parts = {cell: (" ".join(text.split()),) if text else () for cell, text in texts.items()}
    return Labels([parts[cell] or None for cell in cells], (header,), is_multilabel=has_lists)


def read_flag_labels(table: Table, headers: tuple[str, ...]) -> Labels:
    """Read one 0/1 column per class, named by its header in `headers`. A row that is blank in all has no label."""
    columns = [table.get_column(header) for header in headers]
    flags = {cell: parse_boolean(cell) for cells in columns for cell in set(cells)}
    for header, cells in zip(headers, columns, strict=True):
        if any(cells) and not is_boolean_column(cells):
            invalid = next(cell for cell in cells if cell and flags[cell] is None)
            raise LesionkitError(f"The column '{header}' of {table.path.name} contains '{invalid}'. Use 0 or 1.")
    rows = [
        tuple(header for header, cell in zip(headers, row, strict=True) if flags[cell]) if any(row) else None
        for row in zip(*columns, strict=True)
    ]
    return Labels(rows, headers, headers, is_multilabel=any(row and len(row) > 1 for row in rows))


def _has_non_class_flags(labels: Labels) -> bool:
    """Return whether a column of `labels` may record something other than a class, such as 'biopsied'."""
    patterns = {frozenset(row) for row in labels.rows if row is not None}
    if all(len(pattern) == 1 for pattern in patterns):
        return False
    if any(extract_words(name) & _PROCEDURE_WORDS or normalize_header(name) in _LABEL_WORDS for name in labels.columns):
        return True
    # Columns that are never set alone, next to others that give each row exactly one class.
    classes = frozenset().union(*(pattern for pattern in patterns if len(pattern) == 1))
    return len(classes) > 1 and all(len(pattern & classes) == 1 for pattern in patterns)


def _resolve_all_zero_rows(table: Table, labels: Labels, target_types: Set[TargetType]) -> Labels:
    if labels.is_multilabel or () not in labels.rows:
        return labels
    if TargetType.SINGLE_LABEL not in target_types:
        return replace(labels, is_multilabel=True)
    if TargetType.MULTI_LABEL not in target_types:
        return replace(labels, rows=[("none",) if row == () else row for row in labels.rows])
    raise LesionkitError(
        f"Some rows of {table.path.name} have 0 in all of {format_truncated_list(labels.columns, 30)}. Pass --task "
        "classify to make them a class 'none', --task multilabel for independent columns, or --target for one column."
    )


def check_unassigned_ids(sheet: Sheet, options: DataOptions, label_columns: tuple[str, ...]) -> None:
    """Raise an error if an unassigned column holds repeated ids, since ignoring them would cause data leakage."""
    if options.group or find_metadata_column(sheet.table, "patient"):
        return
    columns = _get_unassigned_columns(sheet, options)
    repeating = [header for header, cells in columns.items() if header not in label_columns and _has_repeats(cells)]
    if headers := [header for header in repeating if _is_id_column(header, columns[header])]:
        raise LesionkitError(
            f"In {sheet.table.path.name}, values repeat like patient or lesion ids: {format_truncated_list(headers)}. "
            f'Pass --group "{headers[0]}" to keep each id in one split, or --group none if these are not ids.'
        )
