"""The served models: their loading, their ids, and the conversion of their predictions to responses."""

import csv
import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from lesionkit.api.load import load
from lesionkit.config.options import PathLike
from lesionkit.data.class_names import get_full_name
from lesionkit.errors import LesionkitError
from lesionkit.inference.loading import complete_metrics
from lesionkit.inference.predictor import Predictor
from lesionkit.runs.directory import MANIFEST_FILE, METRICS_FILE, REFERENCE_FILE, RunDirectory
from lesionkit.runs.redaction import redact_score
from lesionkit.server.schemas import ModelInfo, PredictionResult
from lesionkit.tasks.types import Prediction
from lesionkit.utils.spreadsheet import escape_formula

if TYPE_CHECKING:
    from lesionkit.explanation.explainer import Explainer

# The manifest holds the digest of the weights, which loading verifies.
_HASHED_FILES = (MANIFEST_FILE, REFERENCE_FILE, METRICS_FILE)
_ID_LENGTH = 32


@dataclass(frozen=True, eq=False)
class HostedModel:
    name: str
    predictor: Predictor
    explainer: "Explainer | None" = None
    id: str = field(default_factory=lambda: uuid4().hex)  # a model without files to hash equals only itself

    def build_info(self) -> ModelInfo:
        card, task, score = self.predictor.card, self.predictor.task, self.predictor.metrics
        return ModelInfo(
            name=self.name,
            id=self.id,
            architecture=card.model,
            task=card.task,
            target_type=task.target_type,
            classes=list(card.classes),
            full_names=[get_full_name(name, card.kind) for name in card.classes],
            input_size=card.preprocessing.size,
            decision=card.rule.decision,
            coverage=card.rule.coverage,
            summary=task.describe_score(score, lambda name: get_full_name(name, card.kind)),
            test=dict(redact_score(score)),
            notes=[*self.predictor.notes, *card.rule.notes],
            heat_maps=self.explainer is not None,
            csv_header=_format_csv_line(task.table_header),
        )

    def build_result(self, prediction: Prediction) -> PredictionResult:
        task = self.predictor.task
        return PredictionResult.model_validate(
            vars(prediction)
            | {"model": self.name, "model_id": self.id, "csv": _format_csv_line(task.format_row(prediction))}
            | {"precision_bins": {}, "areas": None, "mask": None}
            | dict({} if prediction.error else task.build_response_fields(prediction, self.predictor.metrics))
        )


def load_models(paths: Iterable[PathLike], device: str = "auto") -> list[HostedModel]:
    """Load each of `paths`, and name it after its file or directory. A repeated name gets the suffix -2, -3, ..."""
    models: dict[str, HostedModel] = {}
    for path in map(Path, paths):
        model_id = compute_model_id(path)
        predictor, explainer = load(path, device), None
        if path.is_dir() and not predictor.task.is_dense:
            from lesionkit.explanation.explainer import Explainer

            explainer = Explainer(RunDirectory(path))
            complete_metrics(predictor, RunDirectory(path))
        if compute_model_id(path) != model_id:
            raise LesionkitError(f"{path} changed while it was being loaded. Start the server again.")
        predictor.backend(predictor.create_example_inputs(1))  # warm-up, so that no request waits for compilation
        stem = path.resolve().name if path.is_dir() else path.stem
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(models) + 2)))
        name = next(name for name in names if name not in models)
        models[name] = HostedModel(name, predictor, explainer, model_id)
    if not models:
        raise LesionkitError("`models` is empty. Give a run directory or an .onnx file.")
    return list(models.values())


def compute_model_id(path: Path) -> str:
    """Hash the content of the export or run directory at `path`. Missing files are left for `load` to report."""
    digest = hashlib.sha256()
    for file_path in filter(Path.is_file, [path / name for name in _HASHED_FILES] if path.is_dir() else [path]):
        with file_path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_ID_LENGTH]


def _format_csv_line(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()
