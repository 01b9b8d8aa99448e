import base64
import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import lesionkit
from lesionkit.cli import app
from lesionkit.runs.card import NOTICE
from lesionkit.server.model_host import compute_model_id, load_models
from tests.server.servers import build_form, replace_backend, run_server


def decode_image(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_get_routes_describe_the_server_and_its_models(client, trained_run):
    assert client.get("/health").json() == {"status": "ok"}
    assert set(client.get("/openapi.json").json()["paths"]) == {"/health", "/models", "/predict", "/explain"}
    catalog = client.get("/models").json()
    first, second = catalog["models"]
    assert (first["name"], first["task"], first["heat_maps"]) == ("run", "classify", True)
    assert (second["name"], second["task"], second["heat_maps"]) == ("segmenter", "segment", False)
    assert (first["target_type"], second["target_type"]) == ("single_label", "mask")
    assert first["test"] == trained_run.metrics()["test"]
    assert catalog["notice"] == NOTICE


def test_predictions_match_the_table_of_the_predict_command(client, trained_run, image_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(image_paths["dark"].parent)
    CliRunner().invoke(app, ["predict", str(trained_run.path), ".", "--out", str(tmp_path / "p.csv")])
    expected = parse_csv((tmp_path / "p.csv").read_text())
    results = client.post("/predict?model=run", files=build_form(*image_paths.values())).json()["predictions"]
    model = client.get("/models").json()["models"][0]
    actual = parse_csv(model["csv_header"] + "".join(result["csv"] for result in results))
    assert len(expected) == len(image_paths)
    for result, actual_row, expected_row in zip(results, actual, expected, strict=True):
        for name in model["classes"] if not expected_row["error"] else ():
            probability = pytest.approx(float(expected_row.pop(name)), abs=1e-5)
            assert result["probabilities"][name] == probability
            assert float(actual_row.pop(name)) == probability
        assert actual_row == expected_row
        assert all(result[key] == expected_row[key] for key in ("image", "prediction", "most_probable", "error"))
    assert [result["image"] for result in results if result["unfamiliar"]] == ["noise.png"]


def test_masks_match_those_of_predict(client, segmentation_run, image_paths, tmp_path):
    lesionkit.predict(segmentation_run.path, image_paths["rotated"], tmp_path)
    expected = np.asarray(Image.open(tmp_path / "rotated_segmentation.png"))
    files = build_form(image_paths["rotated"], image_paths["truncated"])
    readable, unreadable = client.post("/predict?model=segmenter", files=files).json()["predictions"]
    assert expected.shape == (90, 60) and 0 < expected.mean() < 255
    assert np.array_equal(decode_image(readable["mask"]), expected)
    ((name, area),) = readable["areas"].items()
    assert area == {"pixels": np.count_nonzero(expected), "share": pytest.approx(expected.mean() / 255)}
    table = parse_csv(client.get("/models").json()["models"][1]["csv_header"] + readable["csv"] + unreadable["csv"])
    assert table[0][f"{name} pixels"] == str(area["pixels"])
    assert table[1]["error"] == unreadable["error"] != ""


def test_concurrent_clients_each_get_their_own_predictions(client, classifier, class_dataset):
    paths = sorted(class_dataset.glob("*/*.jpg"))[::4]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda path: client.post("/predict", files=build_form(path)).json(), paths))
    for path, response, expected in zip(paths, responses, classifier.predictor.predict(paths), strict=True):
        first, second = response["predictions"]
        assert (first["model"], second["model"], first["image"]) == ("run", "segmenter", path.name)
        assert first["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)


@pytest.mark.parametrize("route", ["/predict", "/explain"])
@pytest.mark.parametrize(
    ("name", "cause"), [("truncated", "is truncated"), ("empty", "is empty"), ("text", "not a JPEG")]
)
def test_unreadable_file_gives_422_with_its_name_and_the_cause(client, image_paths, route, name, cause):
    response = client.post(route, files=build_form(image_paths[name]))
    assert response.status_code == 422
    assert f"{name}.jpg" in response.json()["detail"] and cause in response.json()["detail"]


@pytest.mark.parametrize("name", ['=HYPERLINK("x").jpg', "痣, 左腕;.jpg", "<b>\n.jpg"])
def test_file_name_is_returned_unchanged_and_escaped_in_csv(client, image_paths, name):
    response = client.post("/predict?model=run", files={"files": (name, image_paths["tan"].read_bytes())})
    (result,) = response.json()["predictions"]
    assert result["image"] == name
    assert next(csv.reader(io.StringIO(result["csv"])))[0] == "'" * name.startswith("=") + name


def test_explain_returns_upright_images_without_metadata(client, classifier, image_paths):
    response = client.post("/explain", files=build_form(image_paths["rotated"])).json()
    preview, (heat_map, outline) = decode_image(response["preview"]), response["overlays"]
    assert preview.size == decode_image(outline["picture"]).size == (600, 900)
    assert not preview.getexif()
    assert (heat_map["kind"], heat_map["class_name"]) == (
        "heat map",
        classifier.predictor.predict(image_paths["rotated"])[0].prediction,
    )
    class_name = classifier.predictor.card.classes[0]
    requested_heat_map = client.post(
        "/explain", params={"class_name": class_name}, files=build_form(image_paths["rotated"])
    ).json()["overlays"][0]
    assert requested_heat_map["class_name"] == class_name and requested_heat_map["picture"] != heat_map["picture"]


def test_out_of_distribution_image_gets_no_heat_map(client, image_paths):
    assert client.post("/explain?model=run", files=build_form(image_paths["noise"])).json()["overlays"] == []


@pytest.mark.parametrize("path", ["/predict?model=other", "/explain?class_name=other"])
def test_unknown_model_or_class_gives_404(client, image_paths, path):
    response = client.post(path, files=build_form(image_paths["tan"]))
    assert response.status_code == 404 and "no such" in response.json()["detail"]


def test_backend_exception_gives_500_and_releases_the_queue_slot(classifier, image_paths):
    exceptions = [MemoryError()]

    def run_backend(inputs):
        if exceptions:
            raise exceptions.pop()
        return classifier.predictor.backend(inputs)

    with run_server(replace_backend(classifier, run_backend), max_queued_requests=1) as client:
        request_arguments = {"files": build_form(image_paths["tan"]), "headers": {"Connection": "close"}}
        assert [client.post("/predict", **request_arguments).status_code for _ in range(2)] == [500, 200]


def test_duplicate_model_name_gets_a_numeric_suffix(trained_run):
    assert [model.name for model in load_models([trained_run.path, trained_run.path], "cpu")] == ["run", "run-2"]


def test_model_id_depends_on_content_and_not_on_path(classifier, trained_run, tmp_path):
    run_directory = shutil.copytree(trained_run.path, tmp_path / "duplicate")
    assert load_models([run_directory], "cpu")[0].id == classifier.id
    manifest = json.loads((run_directory / "run.json").read_text())
    manifest["rule"]["thresholds"][0] /= 2
    (run_directory / "run.json").write_text(json.dumps(manifest))
    assert load_models([run_directory], "cpu")[0].id != classifier.id


def test_exports_with_different_content_at_one_path_have_different_ids(tmp_path):
    model_ids = []
    for content in (b"first", b"second", b"first"):
        (tmp_path / "skin.onnx").write_bytes(content)
        model_ids.append(compute_model_id(tmp_path / "skin.onnx"))
    assert model_ids[0] == model_ids[2] != model_ids[1]


@pytest.mark.parametrize(("route", "key"), [("/predict", "predictions"), ("/explain", "overlays")])
def test_model_id_selects_models_and_an_unknown_one_gives_409(client, image_paths, route, key):
    model_ids = [model["id"] for model in client.get("/models").json()["models"]]
    for requested, expected in [([], model_ids), (model_ids[::-1], model_ids), (model_ids[1:], model_ids[1:])]:
        response = client.post(route, params={"model_id": requested}, files=build_form(image_paths["tan"]))
        assert [item["model_id"] for item in response.json()[key]] == expected
    response = client.post(route, params={"model_id": [model_ids[0], "other"]}, files=build_form(image_paths["tan"]))
    assert response.status_code == 409 and "model_id" in response.json()["detail"]
