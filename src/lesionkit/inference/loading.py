"""The predictor of a run directory."""

from functools import partial

from lesionkit.errors import explain_missing_dependency
from lesionkit.inference.loop import Backend
from lesionkit.inference.predictor import Predictor
from lesionkit.reporting.caveats import list_caveats
from lesionkit.runs.directory import OUTCOME_FILES, RunDirectory


@explain_missing_dependency()
def load_run_predictor(run: RunDirectory, device_name: str) -> Predictor:
    """Return the predictor of the finished `run`, with a PyTorch backend on the device `device_name`."""
    run.read_finished_manifest()  # fails before the slow import of torch

    from lesionkit.hardware import select_device
    from lesionkit.inference.pipeline import create_torch_backend, load_pipeline

    device = select_device(device_name)
    return create_run_predictor(run, create_torch_backend(load_pipeline(run).to(device), device))


def create_run_predictor(run: RunDirectory, backend: Backend) -> Predictor:
    """Return a predictor with the card, test score and notes of `run`, which runs `backend`."""
    manifest = run.read_finished_manifest()
    notes = tuple(dict.fromkeys([manifest.data["description"], *list_caveats(manifest)]))
    if split_file := manifest.settings.split_options.split:  # an export stores these notes, and must contain no path
        notes = tuple(note.replace(f"is from {split_file}", "is from a given split file") for note in notes)
    return Predictor(manifest.create_card(), backend, run.metrics()["test"], run.read_seen_hashes(), notes)


def complete_metrics(predictor: Predictor, run: RunDirectory) -> None:
    """Compute the optional keys that the score of `predictor` lacks, if `run` has its per-image test outcomes."""
    if (run.path / OUTCOME_FILES["test"]).is_file():
        predictor.metrics = predictor.task.complete_score(predictor.metrics, partial(run.read_outcomes, "test"))
