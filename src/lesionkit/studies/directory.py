"""A study's output directory: its runs, and the settings that they were started with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from lesionkit.errors import LesionkitError
from lesionkit.runs.directory import RunDirectory, lock_directory, require_empty
from lesionkit.runs.manifest import Digests
from lesionkit.utils.files import make_private_directory, write_text

StudySettings = dict[str, dict[str, object]]  # by row slug, then by option name
_SETTINGS_FILE, _SETTINGS_KEY = "study.json", "lesionkit_study_rows"


@dataclass(frozen=True)
class StudyDirectory:
    path: Path

    def get_run(self, slug: str, seed: int) -> RunDirectory:
        return RunDirectory(self.path / "runs" / f"{slug}-seed{seed}")

    def list_runs(self, slug: str) -> list[RunDirectory]:
        """Return the started runs of the row `slug`, ordered by seed."""
        suffixes = (run.path.name.removeprefix(f"{slug}-seed") for run in self.list_all_runs(f"{slug}-seed*"))
        return [self.get_run(slug, seed) for seed in sorted(map(int, filter(str.isdecimal, suffixes)))]

    def list_all_runs(self, pattern: str = "*") -> list[RunDirectory]:
        """Return the started runs whose names match `pattern`, even of rows that the study no longer declares."""
        return [run for run in map(RunDirectory, sorted((self.path / "runs").glob(pattern))) if run.is_started]

    def read_settings(self) -> StudySettings:
        """Return the stored settings. Raise `LesionkitError` if the directory is neither empty nor a study's."""
        path = self.path / _SETTINGS_FILE
        if not path.exists():
            require_empty(self.path)
            return {}
        try:
            return TypeAdapter(StudySettings).validate_python(json.loads(path.read_bytes())[_SETTINGS_KEY])
        except (ValueError, KeyError, TypeError) as error:
            raise LesionkitError(f"{path} is damaged or not a study's. Give --out a new or empty directory.") from error

    @contextmanager
    def acquire_lock(self, settings: StudySettings, digests: Digests) -> Iterator[None]:
        """Lock the directory and store `settings`. Raise `LesionkitError` if a run has other settings or `digests`."""
        if not (self.path / _SETTINGS_FILE).exists():
            make_private_directory(self.path)
        with lock_directory(self.path, f"Another study is running in {self.path}. Wait for it to end."):
            stored_settings = self.read_settings()
            for slug, new_values in json.loads(json.dumps(settings)).items():  # as stored: tuples become lists
                self._require_unchanged(slug, stored_settings.get(slug, {}), new_values, digests)
            content = json.dumps({_SETTINGS_KEY: stored_settings | settings}, indent=1)
            write_text(self.path / _SETTINGS_FILE, f"{content}\n")
            yield

    def _require_unchanged(self, slug: str, old: dict[str, object], new: dict[str, object], digests: Digests) -> None:
        keys = [key for key in old | new if old.get(key) != new.get(key)]
        setting_changes = [f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}" for key in keys]
        for run in self.list_runs(slug):
            if changes := setting_changes or run.record().find_data_changes(digests):
                raise LesionkitError(
                    f"The study in {self.path} cannot be resumed: for the row {slug}, {'; '.join(changes)}. "
                    "Undo the change, or choose another --out."
                )
