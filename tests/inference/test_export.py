import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import lesionkit
from lesionkit.data.io.listing import list_images
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.errors import LesionkitError
from lesionkit.inference.onnx_file import EXPORT, build_metadata, import_onnxruntime
from lesionkit.reporting.caveats import list_caveats
from lesionkit.reporting.text import UNGROUPED_CAVEAT
from lesionkit.runs.card import FORMAT_VERSION
from tests.inference.untrained import compute_max_activation_size
from tests.tiny import TINY

ROOT = Path(__file__).parents[2]
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
# Exits before onnxruntime is imported with telemetry enabled, so that a failing test sends nothing either.
IMPORT_GUARD = f"""
import os, sys
def check_import(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime.capi") and os.getenv("{TELEMETRY_VARIABLE}") != "1":
        os._exit(99)
sys.addaudithook(check_import)
from lesionkit.cli import app
"""


def run_script_without_telemetry(script, home_directory, *arguments):
    """Run `script`, and check that it leaves neither the environment variable nor a device id in `home_directory`."""
    environment = {name: value for name, value in os.environ.items() if name != TELEMETRY_VARIABLE}
    environment |= {"HOME": str(home_directory), "XDG_CACHE_HOME": str(home_directory)}
    script = f"{IMPORT_GUARD}{script}\nassert 'onnxruntime' in sys.modules and '{TELEMETRY_VARIABLE}' not in os.environ"
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert not list(home_directory.rglob("deviceid"))
    return process


@pytest.fixture(scope="module")
def export_process(trained_run, tmp_path_factory):
    """The finished `export` command. Its last argument is the output file."""
    path = tmp_path_factory.mktemp("export") / "new directory" / "model.onnx"
    arguments = ["export", trained_run.path, "--out", path]
    return run_script_without_telemetry("app(standalone_mode=False)", tmp_path_factory.mktemp("home"), *arguments)


@pytest.fixture(scope="module")
def model_path(export_process):
    return export_process.args[-1]


@pytest.fixture
def traced_model(model_path, monkeypatch):
    """The ONNX model that `torch.onnx.export` returns in this test, without tracing again."""
    model = onnx.load(model_path)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: SimpleNamespace(model_proto=model))
    return model


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Unseen images: plain, large with an EXIF rotation, with black borders, and noise."""
    directory = tmp_path_factory.mktemp("images")
    first, second, _ = map(
        Image.open, list_images(write_synthetic_lesions(directory, images_per_class=1, seed=5, size=80))
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    first.resize((700, 500)).save(directory / "rotated.jpg", exif=exif)
    ImageOps.expand(second.resize((400, 400)), (120, 30)).save(directory / "bordered.jpg")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8)).save(directory / "noise.png")
    return directory


def test_export_command_prints_one_line_per_stream_and_writes_one_file(export_process, model_path):
    assert export_process.stdout.startswith(f"Wrote {model_path}")
    assert export_process.stdout.count("\n") == export_process.stderr.count("\n") == 1
    assert list(model_path.parent.iterdir()) == [model_path]


def test_export_is_valid_onnx_with_the_documented_names(model_path):
    onnx.checker.check_model(model_path, full_check=True)
    model = onnx.load(model_path)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
        "pixels",
        "probabilities",
        "unfamiliarity",
    ]
    assert [entry.key for entry in model.metadata_props] == ["lesionkit", "lesionkit.seen", "lesionkit.sha256"]


def test_export_contains_no_path_stack_trace_or_image_name(model_path, class_dataset):
    content, image_name = model_path.read_bytes(), list_images(class_dataset)[0].stem
    for text in (ROOT, sys.prefix, class_dataset.name + os.sep, '.py"', "stack_trace", image_name):
        assert str(text).encode() not in content


def test_export_has_the_metadata_and_predictions_of_its_run(model_path, trained_run, image_directory):
    exported, original = lesionkit.load(model_path), lesionkit.load(trained_run.path)
    assert (exported.card, exported.metrics, exported.notes) == (original.card, original.metrics, original.notes)
    assert exported.notes == (trained_run.record().data["description"], *list_caveats(trained_run.record()))
    assert UNGROUPED_CAVEAT in exported.notes
    np.testing.assert_array_equal(exported.seen_hashes, original.seen_hashes, strict=True)
    predictions = exported.predict(image_directory)
    assert {prediction.unfamiliar for prediction in predictions} == {True, False}
    for actual, expected in zip(predictions, original.predict(image_directory), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
        assert replace(actual, probabilities=None) == replace(expected, probabilities=None)


def test_export_omits_the_path_of_a_split_file(trained_run, traced_model, tmp_path):
    run_directory = Path(shutil.copytree(trained_run.path, tmp_path / "run"))
    manifest = json.loads((run_directory / "run.json").read_bytes())
    manifest["settings"]["split_options"]["split"] = "/home/someone/split.csv"
    manifest["data"]["description"] = "The split is from /home/someone/split.csv."
    (run_directory / "run.json").write_text(json.dumps(manifest))
    lesionkit.export(run_directory, tmp_path / "model.onnx")
    assert b"someone" not in (tmp_path / "model.onnx").read_bytes()


def test_predict_and_evaluate_run_an_export_without_torch_or_telemetry(model_path, image_directory, tmp_path):
    script = """
import lesionkit
model, images, data, out = sys.argv[1:]
app(["predict", model, images, "--out", out], standalone_mode=False)
assert not {"torch", "onnx", "pandas", "scipy", "sklearn", "numba"} & set(sys.modules)
assert lesionkit.evaluate(model)["score"] != lesionkit.evaluate(model, data)["score"]
assert "torch" not in sys.modules
"""
    data = write_synthetic_lesions(tmp_path / "data", images_per_class=4, seed=9, size=80)
    run_script_without_telemetry(script, tmp_path, model_path, image_directory, data, tmp_path / "predictions.csv")
    assert (tmp_path / "predictions.csv").read_text().count("\n") == 1 + len(list_images(image_directory))


@pytest.mark.parametrize("value", [None, "", "0", "1"])
def test_import_onnxruntime_restores_the_environment_on_success_and_failure(monkeypatch, value):
    monkeypatch.delenv(TELEMETRY_VARIABLE, raising=False)
    if value is not None:
        monkeypatch.setenv(TELEMETRY_VARIABLE, value)
    expected = dict(os.environ)
    import_onnxruntime()
    assert os.environ == expected
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LesionkitError, match="requires onnxruntime"):
        import_onnxruntime()
    assert os.environ == expected


@pytest.mark.parametrize(
    ("task", "crop_borders", "operating_threshold"),
    [("classify", False, None), ("classify", True, 1e-6), ("classify", False, 1.0), ("multilabel", True, 1e-6)],
)
def test_documented_script_matches_the_predictor(
    model_path, image_directory, tmp_path, monkeypatch, capsys, task, crop_borders, operating_threshold
):
    script, crop_script = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    assert "import lesionkit" not in script and len(script.splitlines()) <= 18
    if crop_borders:
        script = re.sub(r"assert not crop.*\n", crop_script, script)
    predictor, model = lesionkit.load(model_path), onnx.load(model_path)
    card = predictor.card
    policy = replace(card.rule, thresholds=(0.02, 0.9, 0.3))
    if operating_threshold:
        policy = replace(policy, operating_class=card.classes[1], operating_threshold=operating_threshold)
    preprocessing = replace(card.preprocessing, crop_borders=crop_borders)
    predictor.card = replace(card, task=task, rule=policy, preprocessing=preprocessing)
    onnx.helper.set_model_props(model, build_metadata(predictor))
    (path := tmp_path / "model.onnx").write_bytes(EXPORT.append_checksum(model.SerializeToString()))
    monkeypatch.setenv(TELEMETRY_VARIABLE, "1")  # the script sets it too, and this restores it afterwards
    for expected in lesionkit.load(path).predict(image_directory):
        monkeypatch.setattr(sys, "argv", ["classify.py", str(path), expected.image])
        exec(script, {})
        actual = json.loads(capsys.readouterr().out)
        assert actual["p"] == pytest.approx(expected.probabilities, abs=1e-5)
        assert (tuple(actual["decision"]), actual["unfamiliar"]) == (expected.labels, expected.unfamiliar)


def replace_metadata(content, metadata):
    model = onnx.load_from_string(content)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def flip_weight_bit(content):
    weights = max((tensor.raw_data for tensor in onnx.load_from_string(content).graph.initializer), key=len)
    return content.replace(weights, bytes([weights[0] ^ 1]) + weights[1:])


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: b"image,label\n", "not an ONNX model"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (flip_weight_bit, "checksum fails"),
        (lambda content: replace_metadata(content, {}), "without lesionkit's"),
        (lambda content: replace_metadata(content, {"lesionkit": "[1]"}), "corrupt"),
        (lambda content: replace_metadata(content, {"lesionkit": json.dumps({"format": FORMAT_VERSION + 1})}), "newer"),
    ],
)
def test_invalid_file_is_neither_loaded_nor_overwritten(
    model_path, trained_run, tmp_path, capfd, corrupt_content, message
):
    content = corrupt_content(model_path.read_bytes())
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(LesionkitError, match=message):
        lesionkit.load(path)
    with pytest.raises(LesionkitError, match="not overwritten"):
        lesionkit.export(trained_run.path, path)
    assert path.read_bytes() == content
    assert capfd.readouterr() == ("", "")


def test_empty_file_is_not_loaded_but_is_replaced(model_path, trained_run, traced_model, tmp_path, capfd):
    (path := tmp_path / "model.onnx").touch()
    with pytest.raises(LesionkitError, match="not an ONNX model"):
        lesionkit.load(path)
    assert capfd.readouterr() == ("", "")
    lesionkit.export(trained_run.path, path)
    assert path.read_bytes() == model_path.read_bytes()


def test_load_and_export_raise_for_invalid_arguments(model_path, trained_run, tmp_path):
    for call, message in [
        (lambda: lesionkit.load(tmp_path / "none.onnx"), "does not exist"),
        (lambda: lesionkit.load(model_path, "cuda"), "runs on the CPU"),
        (lambda: lesionkit.export(model_path, tmp_path / "again.onnx"), "not a run directory"),
        (lambda: lesionkit.export(trained_run.path, tmp_path), "ends in .onnx"),
    ]:
        with pytest.raises(LesionkitError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_export_replaces_an_earlier_export(model_path, trained_run, traced_model, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(EXPORT.append_checksum(b"earlier"))
    result = lesionkit.export(trained_run.path, path)
    assert path.read_bytes() == model_path.read_bytes()
    assert result["bytes"] == path.stat().st_size and result["difference"] < 1e-4


@pytest.mark.parametrize(
    ("name", "factor", "message"),
    [("scale", 0.5, "probabilities differ"), ("scale", np.nan, "by nan"), ("detector.centre", 2, "distribution")],
)
def test_export_raises_and_writes_no_file_if_outputs_differ(trained_run, traced_model, tmp_path, name, factor, message):
    (tensor,) = (tensor for tensor in traced_model.graph.initializer if tensor.name == name)
    tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * np.float32(factor)).tobytes()
    with pytest.raises(LesionkitError, match=message):
        lesionkit.export(trained_run.path, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_raises_and_writes_no_file_for_a_static_batch_size(trained_run, traced_model, tmp_path):
    traced_model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    with pytest.raises(LesionkitError, match="does not run"):
        lesionkit.export(trained_run.path, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_of_invcnet_neither_unfolds_the_involution_nor_unrolls_loops(model_path):
    model = onnx.load(model_path)
    # A few channels of the image and of its flip. Unfolding would give 3 * 49 channels.
    assert compute_max_activation_size(model) <= 2 * 12 * TINY["options"]["input_size"] ** 2
    assert len(model.graph.node) < 300  # no nodes per kernel tap or per capsule
