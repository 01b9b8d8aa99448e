"""Training curves for TensorBoard."""

import importlib.util
from pathlib import Path

from lesionkit.errors import LesionkitError
from lesionkit.runs.manifest import History

_FILE_SUFFIX = ".lesionkit"  # only these files are replaced


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise LesionkitError("--tensorboard requires tensorboard, which is not installed. Run: pip install tensorboard")


def write_curves(directory: Path, history: History) -> None:
    """Rewrite all of `history` into `directory`, so that a resumed run has no missing or duplicate epoch."""
    from torch.utils.tensorboard import SummaryWriter

    for event_file in directory.glob(f"events.out.tfevents.*{_FILE_SUFFIX}"):
        event_file.unlink()
    with SummaryWriter(str(directory), purge_step=0, filename_suffix=_FILE_SUFFIX) as writer:
        for row in history:
            for name in ("loss", "validation_score", "learning_rate"):
                writer.add_scalar(name, row[name], int(row["steps"]))
