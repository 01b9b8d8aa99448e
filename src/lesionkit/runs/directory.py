"""Locking, reading and writing a run directory."""

import csv
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lesionkit.errors import LesionkitError
from lesionkit.runs.manifest import History, RunManifest
from lesionkit.runs.schema import parse_manifest, parse_metrics
from lesionkit.tasks.outcomes import read_outcomes
from lesionkit.tasks.types import Outcomes, Score
from lesionkit.utils.files import PARTIAL_SUFFIX, make_private_directory, write_bytes, write_text
from lesionkit.utils.spreadsheet import write_csv

MANIFEST_FILE = "run.json"
WEIGHTS_FILE = "model.safetensors"
REFERENCE_FILE = "reference.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
SPLIT_FILE = "split.csv"
HISTORY_FILE = "history.csv"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
OUTCOME_FILES = {"val": "outcomes-val.csv", "test": "outcomes-test.csv"}
_LOCK_FILE = ".lock"


@dataclass(frozen=True)
class RunDirectory:
    """The directory that `train` wrote. It is accepted wherever a path is.

    Attributes:
        path: The directory. For a cross-validation, it holds one run directory for each fold.
    """

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def record(self) -> RunManifest:
        """Return the content of run.json."""
        if self.get_fold(0).is_started:
            raise LesionkitError(
                f"{self.path} holds a cross-validation. Give one run, such as {self.get_fold(0).path}."
            )
        if not self.is_started:
            raise LesionkitError(
                f"{self.path} is not a run directory: it has no {MANIFEST_FILE}. "
                "Give a directory that `train --out` wrote."
            )
        with self.translate_read_errors(MANIFEST_FILE) as path:
            return parse_manifest(path.read_bytes(), self.path)

    def metrics(self) -> dict[str, Score]:
        """Return the scores in metrics.json: "test" and, except for a cross-validation, "val"."""
        with self.translate_read_errors(METRICS_FILE) as path:
            scores = parse_metrics(path.read_bytes(), ("test", "val") if self.is_started else ("test",))
            return {"test": scores["test"], **scores}

    def history(self) -> History:
        """Return the rows of history.csv, one for each epoch."""
        with self.translate_read_errors(HISTORY_FILE) as path, path.open(encoding="utf-8", newline="") as file:
            return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]

    @property
    def is_started(self) -> bool:
        return (self.path / MANIFEST_FILE).exists()

    @property
    def is_finished(self) -> bool:
        return self.is_started and self.record().training is not None

    def get_fold(self, index: int) -> Self:
        return type(self)(self.path / f"fold-{index}")

    def require_available(self, resume: bool) -> None:
        """Raise `LesionkitError` unless the directory is missing or empty, or holds a run and `resume` is set."""
        if not self.is_started:
            require_empty(self.path)
        elif not resume:
            raise LesionkitError(
                f"{self.path} already holds a run, and a run is never overwritten. "
                "Choose another --out, or add --resume to continue an interrupted run."
            )

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Create the directory, and hold a lock that excludes other writers."""
        self.require_available(resume)
        if not self.is_finished:  # a finished run keeps the permissions that its owner has set
            make_private_directory(self.path)
        with lock_directory(
            self.path, f"Another process is training in {self.path}. Wait for it to end, or choose another --out."
        ):
            self.require_available(resume)
            for temporary_path in self.path.glob(f".*.[0-9]*{PARTIAL_SUFFIX}"):
                temporary_path.unlink()
            yield

    @contextmanager
    def translate_read_errors(self, name: str) -> Iterator[Path]:
        """Yield the path of the file `name`, and convert an error in reading it to a `LesionkitError`."""
        try:
            yield self.path / name
        except LesionkitError:
            raise
        except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
            raise LesionkitError(
                f"The run directory {self.path} is damaged: {name} {cause}. Restore it from a backup, or train again."
            ) from error

    def read_finished_manifest(self) -> RunManifest:
        """Return the content of run.json, or raise `LesionkitError` if the run is unfinished."""
        manifest = self.record()
        if manifest.training is None:
            raise LesionkitError(f"The run in {self.path} has not finished. Continue it: {manifest.command} --resume")
        return manifest

    def read_weights(self) -> bytes:
        """Return the best weights; in an unfinished run, the best so far."""
        training = self.record().training
        with self.translate_read_errors(WEIGHTS_FILE) as path:
            content = path.read_bytes()
            if training and hashlib.sha256(content).hexdigest() != training.weights_sha256:
                raise ValueError(f"it differs from the file that {MANIFEST_FILE} describes")
        return content

    def read_checkpoint(self) -> bytes:
        """Return the checkpoint, or b"" before the first epoch has ended."""
        path = self.path / CHECKPOINT_FILE
        return path.read_bytes() if path.exists() else b""

    def read_reference(self) -> dict[str, np.ndarray]:
        """Return the perceptual hashes "train" and "val", and the arrays of the OOD detector and of the task."""
        with self.translate_read_errors(REFERENCE_FILE) as path:
            return safetensors.numpy.load(path.read_bytes())

    def read_seen_hashes(self) -> np.ndarray:
        """Return the perceptual hashes of all images that the model was trained or validated on."""
        reference = self.read_reference()
        return np.concatenate([reference["train"], reference["val"]])

    def read_outcomes(self, split: str) -> Outcomes:
        with self.translate_read_errors(OUTCOME_FILES[split]) as path:
            return read_outcomes(path)

    def write_bytes(self, name: str, content: bytes) -> None:
        write_bytes(self.path / name, content)

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        write_text(self.path / name, format_json(content))

    def write_reference(self, arrays: dict[str, np.ndarray]) -> None:
        self.write_bytes(REFERENCE_FILE, safetensors.numpy.save(arrays))

    def write_history(self, history: History) -> None:
        header = list(history[0]) if history else []
        write_csv(self.path / HISTORY_FILE, header, (list(row.values()) for row in history))


@contextmanager
def lock_directory(directory: Path, message: str) -> Iterator[None]:
    """Hold the lock of `directory`, or raise `LesionkitError(message)` if another process does."""
    try:
        lock = FileLock(directory / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise LesionkitError(message) from None
    with lock:
        yield


def format_json(content: Mapping[str, object]) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def require_empty(directory: Path) -> None:
    """Raise `LesionkitError` if `directory` has files. Hidden ones, as file managers and killed runs leave, pass."""
    if directory.is_file() or (directory.exists() and any(not p.name.startswith(".") for p in directory.iterdir())):
        raise LesionkitError(f"{directory} exists and holds other files. Give --out a new or empty directory.")
