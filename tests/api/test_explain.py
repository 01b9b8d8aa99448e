import csv
import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

import lesionkit
from lesionkit.cli import app
from lesionkit.data.dataset import PIXELS
from lesionkit.errors import LesionkitError
from lesionkit.explanation.drawing import resample_heat_map
from lesionkit.explanation.explainer import Explainer
from tests.tiny import TINY, TINY_SEGMENTER

MARKER_COLORS = {"blue": (30, 60, 230), "green": (30, 220, 60)}
WIDTH, HEIGHT, MARKER_SIZE = 120, 72, 14


def create_marked_image(class_name, rng):
    """Return a wide synthetic image whose class is visible only in one small square, and that square's center."""
    pixels = rng.normal((190, 150, 130), 12, (HEIGHT, WIDTH, 3))
    left, top = (int(rng.uniform(0.15 * length, 0.85 * length - MARKER_SIZE)) for length in (WIDTH, HEIGHT))
    pixels[top : top + MARKER_SIZE, left : left + MARKER_SIZE] = MARKER_COLORS[class_name]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), np.array([top, left]) + MARKER_SIZE / 2


@pytest.fixture(scope="module")
def marker_run(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("markers"), np.random.default_rng(0)
    for name in MARKER_COLORS:
        (directory / "data" / name).mkdir(parents=True)
        for index in range(60):
            create_marked_image(name, rng)[0].save(directory / "data" / name / f"{name}{index}.png")
    options = TINY["options"] | {"input_size": 48, "grid": 15, "conv_size": 4, "involution_size": 3}
    return lesionkit.train(directory / "data", directory / "run", model="invcnet", options=options, epochs=12)


def invoke_explain(*arguments):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)])


@pytest.mark.parametrize("is_rotated", [False, True])
def test_grad_cam_maximum_is_on_the_marker_in_either_exif_orientation(marker_run, tmp_path, is_rotated):
    explainer, predictor, rng = Explainer(marker_run), lesionkit.load(marker_run.path), np.random.default_rng(1)
    exif, hit_count = Image.Exif(), 0
    exif[ExifTags.Base.Orientation] = 6 if is_rotated else 1
    for name in [*MARKER_COLORS] * 10:
        image, center = create_marked_image(name, rng)
        (image.transpose(Image.Transpose.ROTATE_90) if is_rotated else image).save(tmp_path / "a.png", exif=exif)
        prepared = predictor.prepare_image("a", tmp_path / "a.png")
        heat_map = explainer.compute_grad_cam(prepared.inputs[PIXELS], name)
        values = resample_heat_map(heat_map, prepared.geometry, prepared.geometry.size)
        assert values.shape == (HEIGHT, WIDTH)
        hit_count += np.abs(np.argwhere(values == values.max()).mean(0) + 0.5 - center).max() <= MARKER_SIZE / 2 + 2
    assert hit_count >= 18  # under 1 is expected by chance


@pytest.fixture(scope="module")
def capsule_grid_run(class_dataset, tmp_path_factory):
    """A run whose primary capsules form a grid larger than 1x1."""
    options = {"input_size": 40, "grid": 13, "channels": 16, "batch_size": 16}
    return lesionkit.train(class_dataset, tmp_path_factory.mktemp("run"), model="invcnet", options=options, epochs=8)


@pytest.mark.parametrize("method", ["gradcam", "features", "kernels", "routing"])
def test_each_method_writes_an_informative_image(capsule_grid_run, class_dataset, tmp_path, method):
    (row,) = lesionkit.explain(capsule_grid_run.path, min(class_dataset.glob("*red*/*.jpg")), tmp_path, method=method)
    assert row.informative
    assert row.explained_class == (row.prediction if method in ("gradcam", "routing") else "")
    assert np.asarray(Image.open(tmp_path / row.picture)).std() > 10


def test_explain_writes_distinct_files_for_equal_stems_despite_an_unreadable_file(trained_run, class_dataset, tmp_path):
    names = ["a/x.jpg", "a/x.jpeg", "b/x.jpg"]
    for name, class_directory in zip(names, sorted(class_dataset.iterdir()), strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(min(class_directory.iterdir()), tmp_path / "in" / name)
    (tmp_path / "in" / "broken.jpg").write_text("not an image")
    result = invoke_explain(trained_run.path, tmp_path / "in", "--out", tmp_path / "out")
    assert result.exit_code and "broken.jpg" in str(result.exception)
    lines = (tmp_path / "out" / "explanations.csv").read_text().splitlines()
    assert lines[0] == "image,picture,explained_class,layer,prediction,informative,unfamiliar,error"
    sources = {row["picture"]: row["image"] for row in csv.DictReader(lines) if not row["error"]}
    assert sources == {f"{name}.gradcam.png": str(tmp_path / "in" / name) for name in names}
    assert len({(tmp_path / "out" / name).read_bytes() for name in sources}) == 3
    with pytest.raises(LesionkitError, match="holds other files"):
        lesionkit.explain(trained_run.path, tmp_path / "in", tmp_path / "in")


def test_explain_shows_no_prediction_for_an_out_of_distribution_image(trained_run, tmp_path):
    Image.new("RGB", (400, 300), "cyan").save(tmp_path / "sky.png")
    result = invoke_explain(trained_run.path, tmp_path / "sky.png", "--out", tmp_path / "out")
    assert "unlike the training data" in result.output
    assert not any(name in result.output for name in lesionkit.load(trained_run.path).card.classes)
    image = Image.open(tmp_path / "out" / "sky.png.gradcam.png")
    assert (image.size, image.getpixel((399, 302))) == ((400, 316), (0, 0, 0))  # one line of caption


def test_segmentation_run_is_explained_for_the_foreground_class(mask_dataset, tmp_path):
    run = lesionkit.train(mask_dataset, tmp_path / "run", steps=2, **TINY_SEGMENTER)
    (row,) = lesionkit.explain(run.path, min((mask_dataset / "images").iterdir()), tmp_path / "out")
    assert (row.explained_class, row.layer) == (lesionkit.load(run.path).card.classes[1], "decoder.stages.3")
    with pytest.raises(LesionkitError, match="no capsules"):
        lesionkit.explain(run.path, mask_dataset, tmp_path / "other", method="routing")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "saliency"}, "`method` must be .*'gradcam'.*got 'saliency'"),
        ({"class_name": "mel"}, "The model's classes are"),
        ({"layer": "classes"}, "--layers"),
        ({"method": "kernels", "layer": "features"}, "no involution called"),
        ({"method": "features", "class_name": "mel"}, "Omit --class"),
        ({"method": "routing", "layer": "features"}, "Omit --layer"),
        ({"model": "exported.onnx"}, "run directory"),
    ],
)
def test_explain_raises_for_invalid_argument_before_writing(trained_run, class_dataset, tmp_path, arguments, message):
    with pytest.raises(LesionkitError, match=message):
        lesionkit.explain(**{"model": trained_run.path, "paths": class_dataset, "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


def test_layers_option_lists_the_layers_and_the_default_as_json(trained_run):
    result = json.loads(invoke_explain(trained_run.path, "--layers", "--json").stdout)
    assert result["default"] == "features"
    assert {"features", "features.conv"} <= {layer["name"] for layer in result["layers"]}
    assert list(result["layers"][0]) == ["name", "kind", "channels", "side", "extent"]
