"""The full installation, from each supported source. Commands run outside the checkout."""

import json
import re
import tomllib

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.install.environments import ROOT, UV, create_environment

pytestmark = pytest.mark.install

DEMO_RUN = "runs/demo/run"


@pytest.fixture
def environment(tmp_path):
    with create_environment(tmp_path) as environment:
        yield environment


def assert_demo_learns(environment):
    environment.run_command("lesionkit", "demo")
    assert (environment.working_directory / DEMO_RUN / "report.html").is_file()
    result = json.loads(environment.run_command("lesionkit", "evaluate", DEMO_RUN, "--json"))
    assert result["score"]["balanced_accuracy"]["value"] > 0.6  # chance is 1/3


def test_demo_runs_from_wheel(environment, tmp_path):
    environment.run_command(UV, "build", ROOT, "--out-dir", "dist")  # builds the wheel from the sdist
    (wheel_path,) = tmp_path.glob("dist/*.whl")
    environment.run_command(UV, "pip", "install", wheel_path)
    assert_demo_learns(environment)


def test_demo_runs_from_git_url(environment):
    """This installs the commit at HEAD, without uncommitted changes."""
    environment.run_command(UV, "pip", "install", f"git+{ROOT.as_uri()}")
    assert_demo_learns(environment)


def test_demo_and_export_run_on_lower_bounds(environment):
    environment.run_command(UV, "pip", "install", "--resolution=lowest-direct", "-r", ROOT / "pyproject.toml")
    environment.run_command(UV, "pip", "install", "--no-deps", ROOT)
    versions = environment.get_package_versions()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirement in map(Requirement, project["dependencies"]):
        (lower_bound,) = requirement.specifier
        assert Version(versions[requirement.name]) == Version(lower_bound.version), requirement.name
    assert "Usage: lesionkit" in environment.run_command("lesionkit", "train", "--help")
    assert_demo_learns(environment)
    environment.run_command("lesionkit", "export", DEMO_RUN, "--out", "demo.onnx")


def test_pip_install_on_python_315_lacks_only_onnx_runtime(export_path, unseen_images, tmp_path):
    with create_environment(tmp_path, "3.15") as environment:
        environment.run_command("pip", "install", ROOT)
        assert_demo_learns(environment)
        environment.run_command("lesionkit", "predict", ROOT / "weights/ham10000", unseen_images, "--out", "run.csv")
        assert pd.read_csv(tmp_path / "run.csv")["prediction"].count() == 18
        for arguments in (
            ("export", DEMO_RUN, "--out", "demo.onnx"),
            ("predict", export_path, unseen_images, "--out", "export.csv"),
            ("evaluate", export_path),
            ("serve", export_path, "--port", 0),
        ):
            stderr = environment.run_command("lesionkit", *arguments, expected_status=1)
            assert re.search(r"requires onnxruntime.*no build for Python 3\.15.*Python 3\.14", stderr), stderr
        assert not (tmp_path / "demo.onnx").exists()
