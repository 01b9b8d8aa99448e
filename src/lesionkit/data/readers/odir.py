"""The ODIR format: one row per patient. Columns N to O cover both eyes, so each eye is labeled by its keywords."""

import re

from lesionkit.data.io.tables import Table
from lesionkit.data.readers.columns import Labels
from lesionkit.data.readers.dataset_formats import DatasetFormat
from lesionkit.data.readers.flags import normalize_integer

CLASSES = ("N", "D", "G", "C", "A", "H", "M", "O")
_EYES = ("Left", "Right")

_QUALITY_REMARK = re.compile(r"lens dust|image|photograph|exposure")
_CLASS_PATTERNS = (
    ("N", re.compile(r"^normal\b")),
    ("D", re.compile(r"diabet|proliferative retinopathy")),
    ("G", re.compile(r"glaucoma")),
    ("C", re.compile(r"cataract")),
    ("A", re.compile(r"age.related")),
    ("H", re.compile(r"hypertens")),
    ("M", re.compile(r"myopi")),
)


def classify_keyword(keyword: str) -> str | None:
    """Return the class of one diagnostic `keyword`, or None for a remark on image quality."""
    keyword = " ".join(keyword.casefold().split())
    if not keyword or _QUALITY_REMARK.search(keyword):
        return None
    return next((name for name, pattern in _CLASS_PATTERNS if pattern.search(keyword)), "O")


def _parse_keywords(keywords: str) -> tuple[str, ...]:
    """Return an eye's classes in the order of its `keywords`. An eye with a finding is not normal."""
    classes = dict.fromkeys(filter(None, map(classify_keyword, re.split("[,，]", keywords))))
    return tuple(name for name in classes if name != "N" or len(classes) == 1)


def expand_eye_rows(table: Table) -> Table:
    """Return an ODIR `table` with one row per eye, and any other table unchanged.

    Kaggle's full_df.csv repeats a patient's row for each eye that it includes, under 'filename'.
    """
    if not all(table.has_columns(f"{eye}-Fundus", f"{eye}-Diagnostic Keywords") for eye in _EYES):
        return table
    rows = [
        (image, keywords, normalize_integer(patient) or image.partition("_")[0], sex, age)
        for eye in _EYES
        for image, keywords, patient, sex, age, filename in zip(
            *map(table.get_column, (f"{eye}-Fundus", f"{eye}-Diagnostic Keywords", "ID", "Patient Sex", "Patient Age")),
            table.get_column("filename"),
            strict=True,
        )
        if image and filename.casefold() in ("", image.casefold())
    ]
    headers = ("image", "Diagnostic Keywords", "patient", "sex", "age")
    columns = {header: [row[index] for row in rows] for index, header in enumerate(headers)}
    # Kaggle's archive has each image twice. This column names the directory that belongs to the table.
    directory = "preprocessed_images" if table.has_columns("filename") else "Training Images"
    return Table(table.path, {**columns, "ODIR directory": [directory] * len(rows)})


def _read_labels(table: Table) -> Labels:
    rows = [_parse_keywords(keywords) or None for keywords in table.get_column("Diagnostic Keywords")]
    return Labels(rows, ("Diagnostic Keywords",), CLASSES, is_multilabel=True)


ODIR = DatasetFormat("ODIR", lambda table: table.has_columns("ODIR directory"), _read_labels, modality="fundus")
