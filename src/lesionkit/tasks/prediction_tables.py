"""Writing predictions as CSV: our own table, and the submission formats of the ISIC and ODIR challenges."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

import numpy as np

from lesionkit.errors import LesionkitError
from lesionkit.metrics import odir
from lesionkit.tasks.types import Prediction
from lesionkit.utils.outputs import OutputType, require_replaceable
from lesionkit.utils.progress import logger
from lesionkit.utils.spreadsheet import write_csv
from lesionkit.utils.text import format_truncated_list

_ISIC_2018_CLASSES = {"MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"}
_ISIC_2019_CLASSES = {"MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"}
_PREDICTIONS_FILE = OutputType("predictions file")

Row = list[str | float]


def write_prediction_table(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    if path.is_dir():
        raise LesionkitError(
            f"{path} is a directory, and this model's predictions are a table. Give --out a .csv name."
        )
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv", ".json", ".parquet"):
        raise LesionkitError(f"Predictions are written as CSV, which spreadsheets open. Use --out {path.stem}.csv.")
    require_replaceable(path, _PREDICTIONS_FILE)  # before the first prediction; `write_csv` checks after the last
    write_csv(path, header, rows, _PREDICTIONS_FILE)


def write_submission(predictions: Iterable[Prediction], classes: Sequence[str], path: Path, format: str) -> None:
    """Write class predictions as the official scorer of `format`, "isic" or "odir", reads them."""
    if format == "isic":
        columns = _get_isic_columns(classes)
        padding = [0.0] * (len(columns) - len(classes))
        rows = ([stem, *scores.tolist(), *padding] for stem, scores in _iterate_scores(predictions, classes))
        write_prediction_table(path, ["image", *columns], rows)
    elif format == "odir":
        if (order := odir.find_label_order(classes)) is None:
            raise LesionkitError(
                f"--format odir needs a model with the labels {', '.join(odir.LABELS)}, and this one has "
                f"{format_truncated_list(classes, 10)}. Train on all of ODIR's labels, or leave out --format."
            )
        scores = _iterate_scores(predictions, [classes[index] for index in order])
        write_prediction_table(path, ["ID", *odir.LABELS], _build_odir_rows(scores))
    else:
        raise LesionkitError(f"There is no format '{format}'. Use table, isic or odir.")


def compute_submission_scores(probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """Map predicted classes above 0.5 and all others below it, keeping the order of `probabilities` within each.

    A scorer's argmax and its threshold of 0.5 then both reproduce `decisions`, without ties.
    """
    return np.minimum(0.499 * probabilities + 0.501 * decisions, 1.0)


def _iterate_scores(predictions: Iterable[Prediction], classes: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the id and the submission scores of each readable image."""
    images_by_stem: dict[str, str] = {}
    for prediction in predictions:
        if prediction.probabilities is None:
            logger.warning(f"The submission has no row for {prediction.image}, which could not be read.")
            continue
        stem = PurePath(prediction.image).stem
        if stem in images_by_stem:
            raise LesionkitError(
                f"{images_by_stem[stem]} and {prediction.image} would both be '{stem}' in the submission. "
                "Give only one of them."
            )
        images_by_stem[stem] = prediction.image
        probabilities = np.array([prediction.probabilities[name] for name in classes])
        yield stem, compute_submission_scores(probabilities, np.array([name in prediction.labels for name in classes]))


def _get_isic_columns(classes: Sequence[str]) -> list[str]:
    """ISIC writes HAM10000's classes in upper case. Its 2019 challenge adds UNK, which has no training images."""
    upper_names = [name.upper() for name in classes]
    if set(upper_names) == _ISIC_2019_CLASSES:
        return [*upper_names, "UNK"]
    return upper_names if set(upper_names) == _ISIC_2018_CLASSES else list(classes)


def _build_odir_rows(image_scores: Iterable[tuple[str, np.ndarray]]) -> Iterator[Row]:
    patients: dict[str, list[np.ndarray]] = {}
    for stem, scores in image_scores:
        if not (match := re.fullmatch(r"(.+)_(?:left|right)", stem, re.IGNORECASE)):
            raise LesionkitError(f"Cannot tell the patient of '{stem}'. Name the files as ODIR does: 12_left.jpg.")
        patients.setdefault(match[1], []).append(scores)
    for patient in sorted(patients, key=lambda name: (len(name), name)):  # numeric order, as in the ground truth
        yield [patient, *odir.merge_eyes(np.stack(patients[patient])).tolist()]
