"""The label tables of HAM10000, the ISIC challenges and the ISIC Archive, detected by their columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lesionkit.config.options import Modality
from lesionkit.data.io.tables import Table
from lesionkit.data.readers.columns import Labels, read_flag_labels
from lesionkit.data.readers.flags import is_boolean_column

_ISIC_2017 = ("melanoma", "seborrheic_keratosis")
_ISIC_2018 = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
_ISIC_2019 = ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC")
ARCHIVE_LEVELS = ("diagnosis_1", "diagnosis_2", "diagnosis_3", "diagnosis_4", "diagnosis_5")


@dataclass(frozen=True)
class DatasetFormat:
    """The label table of a known dataset.

    Attributes:
        layout: The name that `check` and run.json show.
        matches: Returns whether a table has this format.
        read_labels: Returns the labels of a matching table.
        modality: The modality of the dataset's images.
    """

    layout: str
    matches: Callable[[Table], bool]
    read_labels: Callable[[Table], Labels]
    modality: Modality = "skin"


def _read_column(table: Table, header: str) -> Labels:
    return Labels([(cell,) if cell else None for cell in table.get_column(header)], (header,))


def _read_one_hot(table: Table, classes: tuple[str, ...]) -> Labels:
    """Read one-hot columns. An all-zero row, such as an UNK row of ISIC 2019's test set, has no label."""
    labels = read_flag_labels(table, classes)
    return replace(labels, rows=[row or None for row in labels.rows])


def _read_isic_2017(table: Table) -> Labels:
    labels = read_flag_labels(table, _ISIC_2017)
    return replace(labels, rows=[("nevus",) if row == () else row for row in labels.rows], class_order=())


def _read_isic_2020(table: Table) -> Labels:
    rows = read_flag_labels(table, ("target",)).rows
    return Labels([None if row is None else ("malignant" if row else "benign",) for row in rows], ("target",))


def read_archive_labels(table: Table, level: str = "diagnosis_3") -> Labels:
    """Read the diagnosis at `level` or, if a row has none, at the most specific level above it."""
    if not table.find_header(*ARCHIVE_LEVELS):
        return _read_column(table, table.find_header("diagnosis") or "benign_malignant")
    levels = ARCHIVE_LEVELS[ARCHIVE_LEVELS.index(level) :: -1]
    diagnoses = (next(filter(None, row), "") for row in zip(*map(table.get_column, levels), strict=True))
    return Labels([(name,) if name else None for name in diagnoses], (level,))


def _is_ham10000(table: Table) -> bool:
    return table.has_columns("lesion_id", "image_id", "dx", "dx_type")


def _is_isic_2020(table: Table) -> bool:
    has_marker = table.path.name.upper().startswith("ISIC_2020") or table.has_columns("patient_id", "benign_malignant")
    return has_marker and table.has_columns("image_name", "target")


def _is_archive(table: Table) -> bool:
    has_diagnosis = table.find_header("diagnosis", "benign_malignant", *ARCHIVE_LEVELS) is not None
    return has_diagnosis and table.has_columns("isic_id", "attribution", "copyright_license")


def _has_only_flags(table: Table, classes: tuple[str, ...]) -> bool:
    """Return whether `classes` are the only 0/1 columns of `table`. With another one, it is a custom table."""
    other_headers = table.columns.keys() - map(table.find_header, classes)
    return table.has_columns(*classes) and not any(is_boolean_column(table.columns[header]) for header in other_headers)


DATASET_FORMATS = (
    DatasetFormat("HAM10000", _is_ham10000, lambda t: _read_column(t, "dx")),
    DatasetFormat("ISIC 2017", lambda t: t.has_columns("image_id") and _has_only_flags(t, _ISIC_2017), _read_isic_2017),
    DatasetFormat("ISIC 2018", lambda t: _has_only_flags(t, _ISIC_2018), lambda t: _read_one_hot(t, _ISIC_2018)),
    DatasetFormat("ISIC 2019", lambda t: t.has_columns("image", *_ISIC_2019), lambda t: _read_one_hot(t, _ISIC_2019)),
    DatasetFormat("ISIC 2020", _is_isic_2020, _read_isic_2020),
    DatasetFormat("ISIC Archive", _is_archive, read_archive_labels),
)
