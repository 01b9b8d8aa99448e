"""Validation of layer and model arguments."""

from lesionkit.errors import LesionkitError


def check_argument(condition: bool, message: str) -> None:
    """Raise `LesionkitError` with `message` unless `condition` is true."""
    if not condition:
        raise LesionkitError(message)
