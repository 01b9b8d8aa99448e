"""The exception for errors that the user can correct."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class LesionkitError(ValueError):
    """An error whose message gives the cause and the remedy. The command line prints it without a traceback."""


@contextmanager
def explain_missing_dependency() -> Iterator[None]:
    """Convert a `ModuleNotFoundError` to a `LesionkitError` if a supported installation omits that dependency.

    The lite installation omits PyTorch and the libraries that only training and export use. On Python 3.15 or later,
    the full installation omits ONNX Runtime.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name == "onnxruntime":
            remedy = (
                "It has no build for Python 3.15. Install lesionkit on Python 3.14 (`make install` does), "
                "or give predict, evaluate and serve the run directory instead of an export."
                if sys.version_info >= (3, 15)
                else "Run `pip install onnxruntime`."
            )
            raise LesionkitError(
                f"Exporting or running an .onnx model requires onnxruntime, which is not installed. {remedy}"
            ) from error
        if find_spec("torch") is None:
            raise LesionkitError(
                f"This operation requires the full installation, with PyTorch ({error}). Run `pip install .` in a "
                "clone of lesionkit. Without PyTorch, predict, evaluate and serve accept only an exported .onnx file."
            ) from error
        raise
