"""`--no-photographs` across resumed commands: once given for an output directory, it stays in effect."""

import json
from collections.abc import Collection
from pathlib import Path

from lesionkit.config.run_config import NO_PHOTOGRAPHS
from lesionkit.reporting.run_report import remove_report_images
from lesionkit.runs.directory import MANIFEST_FILE, REPORT_FILE, RunDirectory
from lesionkit.utils.files import make_private_directory, write_bytes
from lesionkit.utils.progress import logger

# A run records the option in its command. This marker also covers the time before the first run.json is written.
_MARKER = ".no-photographs"


def resolve_image_visibility(
    output_directory: Path, runs: Collection[RunDirectory], requested: bool, resume: bool
) -> bool:
    """Return whether the reports of `runs` in `output_directory` may show images, and persist the result.

    If not, a resumed command removes them at once, so that this also works when it can no longer read its data.
    """
    marker = output_directory / _MARKER
    if not requested:
        if not output_directory.exists():
            make_private_directory(output_directory)
        write_bytes(marker, b"")
    elif not resume:
        marker.unlink(missing_ok=True)  # left by a command that stopped before its run started
    if not marker.exists() and all(run.record().should_show_images for run in runs if run.is_started):
        return True
    if resume:
        directory = RunDirectory(output_directory)
        for run in (*runs, directory, *_find_cross_validation(directory)):
            _remove_images(run)
    return False


def _find_cross_validation(run: RunDirectory) -> list[RunDirectory]:
    """Return the parent directory if `run` is one of its folds: the pooled report shows that fold's images too."""
    fold = run.record().settings.split_options.fold if run.is_started else None
    parent = RunDirectory(run.path.resolve().parent)
    return [parent] if fold is not None and parent.get_fold(fold).path == run.path.resolve() else []


def _remove_images(run: RunDirectory) -> None:
    """Remove the images from the report of a run or cross-validation, and add the option to its command."""
    if (run.path / REPORT_FILE).exists():
        report = (run.path / REPORT_FILE).read_bytes()
        if (redacted := remove_report_images(report)) != report:
            run.write_bytes(REPORT_FILE, redacted)
            logger.info(f"Removed the images from {run.path / REPORT_FILE}.")
    if run.is_started and run.record().should_show_images:
        stored = json.loads((run.path / MANIFEST_FILE).read_bytes())  # keeps the keys that this version does not know
        run.write_json(MANIFEST_FILE, stored | {"command": f"{stored['command']} {NO_PHOTOGRAPHS}"})
