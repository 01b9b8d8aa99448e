"""`load`: a trained model as a predictor."""

from pathlib import Path

from lesionkit.config.options import PathLike
from lesionkit.errors import LesionkitError
from lesionkit.inference.onnx_file import MAX_BYTES, open_export
from lesionkit.inference.predictor import Predictor
from lesionkit.utils.arguments import validate_arguments


@validate_arguments
def load(model: PathLike, device: str = "auto") -> Predictor:
    """Open a trained model.

    Args:
        model: A run directory, or an exported .onnx file. An export runs on the CPU, without PyTorch.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The predictor.
    """
    path = Path(model)
    if path.is_dir():
        from lesionkit.inference.loading import load_run_predictor
        from lesionkit.runs.directory import RunDirectory

        return load_run_predictor(RunDirectory(path), device)
    if not path.is_file():
        raise LesionkitError(f"The model {path} does not exist. Give a run directory or an exported .onnx file.")
    if device not in ("auto", "cpu"):
        raise LesionkitError(f"An exported model runs on the CPU. For --device {device}, give its run directory.")
    return open_export(path.read_bytes() if path.stat().st_size <= MAX_BYTES else b"", path)  # too large for ONNX
