"""The lite installation, made with the documented pip command. The reference is the full installation."""

import json
import re

import pandas as pd
import pytest

import lesionkit
from tests.install.environments import ROOT, create_environment
from tests.server.servers import create_client

pytestmark = pytest.mark.install

MAX_DISK_USAGE = 400e6
FULL_INSTALLATION_MESSAGE = "requires the full installation, with PyTorch"


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    with create_environment(tmp_path_factory.mktemp("lite")) as environment:
        environment.run_command("pip", "install", "--no-compile", ROOT / "lite")
        yield environment


def test_dependencies_are_consistent_and_exclude_training_libraries(lite):
    lite.run_command("pip", "check")
    versions = lite.get_package_versions()
    assert versions["lesionkit"] == f"{lesionkit.__version__}+lite"
    assert not {"torch", "scikit-learn", "matplotlib"} & set(versions)


@pytest.mark.parametrize("subcommand", [(), ("predict",), ("train",)])
def test_help_is_printed(lite, subcommand):
    assert "Usage: lesionkit" in lite.run_command("lesionkit", *subcommand, "--help")


def test_predict_matches_run_directory(lite, export_path, trained_run, unseen_images, tmp_path):
    lite.run_command("lesionkit", "predict", export_path, unseen_images, "--out", tmp_path / "actual.csv")
    lesionkit.predict(trained_run.path, unseen_images, tmp_path / "expected.csv")
    actual, expected = (pd.read_csv(tmp_path / name) for name in ("actual.csv", "expected.csv"))
    assert len(actual) == 18
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


@pytest.mark.parametrize("uses_other_data", [False, True])
def test_evaluate_matches_run_directory(lite, export_path, trained_run, unseen_images, uses_other_data):
    data_arguments = [unseen_images] if uses_other_data else []
    actual = json.loads(lite.run_command("lesionkit", "evaluate", export_path, *data_arguments, "--json"))
    expected = lesionkit.evaluate(trained_run.path, *data_arguments)
    assert actual["score"]["balanced_accuracy"] == pytest.approx(expected["score"]["balanced_accuracy"])


def test_serve_matches_run_directory(lite, export_path, trained_run, unseen_images):
    image_path = min(unseen_images.rglob("*.jpg"))
    with lite.start_process("lesionkit", "serve", export_path, "--port", 0) as process:
        try:
            startup_message = process.stderr.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+/", startup_message)
            assert url, startup_message
            with create_client(url[0]) as client:
                assert "<html" in client.get("/").text
                response = client.post("/predict", files={"files": (image_path.name, image_path.read_bytes())})
        finally:
            process.terminate()
    (expected,) = lesionkit.load(trained_run.path).predict([image_path])
    assert response.json()["predictions"][0]["probabilities"] == pytest.approx(expected.probabilities, abs=1e-3)


def test_check_counts_classes_and_writes_page(lite, unseen_images, tmp_path):
    result = json.loads(lite.run_command("lesionkit", "check", unseen_images, "--out", tmp_path / "c.html", "--json"))
    assert "<html" in (tmp_path / "c.html").read_text("utf-8")
    assert result["classes"] == sorted(path.name for path in unseen_images.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "models",
        "study invcnet-attention {data} --out study",
        "train {data} --out run",
        "export {run} --out model.onnx",
        "explain {run} {data} --out maps",
        "predict {run} {data} --out predictions.csv",
        "evaluate {run} {data}",
        "serve {run} --port 0",
    ],
)
def test_command_that_requires_torch_reports_remedy(lite, trained_run, unseen_images, command):
    arguments = [argument.format(run=trained_run.path, data=unseen_images) for argument in command.split()]
    stderr = lite.run_command("lesionkit", *arguments, expected_status=1)
    assert FULL_INSTALLATION_MESSAGE in stderr
    assert "pip install ." in stderr


@pytest.mark.parametrize("expression", ["train", "nn", "load(sys.argv[1])", "export(sys.argv[1], 'model.onnx')"])
def test_python_api_that_requires_torch_raises_lesionkit_error(lite, trained_run, expression):
    script = f"import sys, lesionkit\ntry: lesionkit.{expression}\nexcept lesionkit.LesionkitError as e: print(e)"
    assert FULL_INSTALLATION_MESSAGE in lite.run_command("python", "-c", script, trained_run.path)


def test_disk_usage_is_under_400_mb(lite):
    """This runs last, so that it includes the bytecode that the other tests' commands cached."""
    disk_usage = lite.get_disk_usage()
    print(f"The lite installation takes {disk_usage / 1e6:.0f} MB.")
    assert disk_usage < MAX_DISK_USAGE
