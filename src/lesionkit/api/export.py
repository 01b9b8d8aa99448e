"""`export`: a finished run as one ONNX file that needs no PyTorch."""

from pathlib import Path
from typing import TypedDict

from lesionkit.config.options import PathLike
from lesionkit.errors import LesionkitError
from lesionkit.inference.loading import complete_metrics, create_run_predictor
from lesionkit.inference.onnx_file import EXPORT, import_onnxruntime, open_export
from lesionkit.runs.directory import RunDirectory
from lesionkit.runs.redaction import redact_score
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.outputs import require_replaceable, write_output
from lesionkit.utils.progress import logger


class ExportResult(TypedDict):
    out: str
    bytes: int
    difference: float


@validate_arguments
def export(run: PathLike, out: PathLike) -> ExportResult:
    """Write a run as an ONNX file, after checking that the file reproduces the run's probabilities.

    Args:
        run: A finished run directory.
        out: A path that ends in .onnx. An unmodified earlier export is replaced, and any other file is not.

    Returns:
        `out`, its size in `bytes`, and the largest `difference` from the run's probabilities that the check found.
    """
    directory, path = RunDirectory(Path(run)), Path(out)
    model_name = directory.read_finished_manifest().settings.model
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise LesionkitError(f"--out must be a file name that ends in .onnx, such as model.onnx, got {path}.")
    require_replaceable(path, EXPORT)
    import_onnxruntime()  # before any work, and before the exporter can import it with telemetry enabled
    path.parent.mkdir(parents=True, exist_ok=True)
    logger.info(f"Exporting {model_name} and checking the result.")

    from lesionkit.inference.export import export_to_onnx, verify_export
    from lesionkit.inference.pipeline import create_torch_backend, load_pipeline

    pipeline = load_pipeline(directory)
    original = create_run_predictor(directory, create_torch_backend(pipeline, pipeline.scale.device))
    complete_metrics(original, directory)
    original.metrics = redact_score(original.metrics)
    content = export_to_onnx(pipeline, original)
    difference = verify_export(original, open_export(content, path))
    with write_output(path, EXPORT) as temporary_path:
        temporary_path.write_bytes(content)
    return {"out": str(path), "bytes": len(content), "difference": difference}
