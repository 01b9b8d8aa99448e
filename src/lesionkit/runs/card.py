"""The model metadata that a predictor needs, and the format version. A run and its export have the same card."""

from dataclasses import dataclass

from lesionkit import __version__
from lesionkit.config.options import Modality
from lesionkit.data.io.images import Preprocessing
from lesionkit.errors import LesionkitError
from lesionkit.tasks.types import DecisionPolicy

FORMAT_VERSION = 1  # of run directories and exports
NOTICE = "For research only. This is not a medical device, and its output is not a diagnosis."


@dataclass(frozen=True)
class ModelCard:
    """A model's classes, preprocessing and decision policy. The field names are the keys that an export stores."""

    model: str
    task: str
    kind: Modality
    classes: tuple[str, ...]
    mask_values: tuple[int, ...]
    preprocessing: Preprocessing
    rule: DecisionPolicy


def require_known_format(version: int, source: object) -> None:
    """Raise `LesionkitError` if `version`, which was read from `source`, is above `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise LesionkitError(
            f"{source} is in format {version}, from a newer lesionkit. This one ({__version__}) reads formats up to "
            f"{FORMAT_VERSION}. Upgrade lesionkit to open it."
        )
