"""Virtual environments outside the checkout, for the installation tests."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")  # `python -m uv` would act on this environment, not on VIRTUAL_ENV
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


@dataclass(frozen=True)
class Environment:
    """A virtual environment in `working_directory/venv`. Its commands run in `working_directory`."""

    working_directory: Path

    @property
    def prefix(self):
        return self.working_directory / "venv"

    def start_process(self, program, *arguments):
        """Start `program`, which is an absolute path or the name of an executable in this environment."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        return subprocess.Popen(
            [self.prefix / "bin" / program, *map(str, arguments)],
            cwd=self.working_directory,
            env=variables | {"VIRTUAL_ENV": str(self.prefix)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *command, expected_status=0):
        """Return the command's standard output, or its standard error if `expected_status` is not 0."""
        with self.start_process(*command) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == expected_status, stderr
        assert "Traceback" not in stderr, stderr
        return stderr if expected_status else stdout

    def get_package_versions(self):
        packages = json.loads(self.run_command(UV, "pip", "list", "--format=json"))
        return {package["name"]: package["version"] for package in packages}

    def get_disk_usage(self):
        """Return the bytes allocated to the environment, as `du` counts them, excluding pip's own package."""
        paths = set(self.prefix.rglob("*")) - set(self.prefix.glob("lib/*/site-packages/pip/**"))
        return sum(path.lstat().st_blocks * 512 for path in paths)


@contextmanager
def create_environment(working_directory, python_version=PYTHON_VERSION):
    """Yield an `Environment` that holds only pip. It is deleted on exit, because a full one takes gigabytes."""
    environment = Environment(working_directory)
    environment.run_command(UV, "venv", "--seed", "--python", python_version, environment.prefix)
    try:
        yield environment
    finally:
        shutil.rmtree(environment.prefix)
