"""The precision shown for a decision is that of comparable test decisions, or is omitted."""

import json
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import lesionkit
from lesionkit.data.dataset import COLUMNS, Dataset
from lesionkit.inference.predictor import Predictor
from lesionkit.server.model_host import HostedModel, load_models
from lesionkit.tasks.registry import create_task
from tests.server.browser import choose_files, create_constant_backend
from tests.server.servers import build_form, replace_backend, run_server
from tests.tiny import TINY

CLASSES = ("mel", "nv", "bcc")
CONFIDENT, RUNNER_UP, PLURALITY = (0.95, 0.03, 0.02), (0.3, 0.65, 0.05), (0.48, 0.47, 0.05)
LOW_PROBABILITY, TWO_LABELS = (0.06, 0.92, 0.02), (0.8, 0.1, 0.2)
# Synthetic test images: probabilities -> (image count, melanoma count). The other images are nevi.
TEST_IMAGES = {
    CONFIDENT: (40, 38),
    RUNNER_UP: (25, 7),
    PLURALITY: (20, 9),
    LOW_PROBABILITY: (50, 2),
    TWO_LABELS: (10, 8),
}


def create_scored_model(model, task_name, probabilities, **policy_fields):
    """Return a stub that outputs `probabilities`, with the score that its policy gets on TEST_IMAGES."""
    card, task = model.predictor.card, create_task(task_name, CLASSES)
    policy = replace(card.rule, thresholds=(0.1, 0.8, 0.1), **policy_fields)
    rows = [
        (row, index < melanoma_count)
        for row, (image_count, melanoma_count) in TEST_IMAGES.items()
        for index in range(image_count)
    ]
    labels = np.array([[is_melanoma, not is_melanoma, False] for _, is_melanoma in rows])
    table = pd.DataFrame(dict.fromkeys(COLUMNS, "") | {"image": [str(index) for index in range(len(rows))]})
    dataset = Dataset("synthetic", task.target_type, "skin", CLASSES, table.assign(group=table["image"]), labels)
    predictions = [task.create_prediction(np.array(row), policy) for row, _ in rows]
    score = task.compute_score(task.build_outcomes(predictions, dataset, policy, {}))
    card = replace(card, task=task_name, classes=CLASSES, kind="skin", rule=policy)
    return HostedModel(
        "skin", Predictor(card, create_constant_backend(*probabilities), score, model.predictor.seen_hashes)
    )


def read_reliability(page_factory, models, image_path):
    """Serve `models` together, which takes one page load, and return the reliability paragraphs in model order."""
    with run_server(*(HostedModel(f"model-{index}", model.predictor) for index, model in enumerate(models))) as client:
        page = page_factory(client)
        choose_files(page, image_path)
        expect(page.locator(".reliability").first).to_be_visible()
        return page.locator(".reliability").all_text_contents()


def test_single_label_decision_shows_probability_and_precision_bin(page_factory, classifier, image_paths):
    cases = [  # probabilities, policy fields, expected text
        (CONFIDENT, {}, "90–100% was correct 95% of the time (40 images;"),
        (RUNNER_UP, {}, "25–50%, with another class more probable, was correct 28% of the time (25 images;"),
        (PLURALITY, {}, "25–50%, with no class more probable, was correct 45% of the time (20 images;"),
        (
            LOW_PROBABILITY,
            {"operating_class": "mel", "operating_threshold": 0.05, "operating_sensitivity": 0.95},
            "0–10%, with another class more probable, was correct 4% of the time (50 images;",
        ),
        ((0.6, 0.38, 0.02), {}, "Too few test images were comparable"),
    ]
    models = [
        create_scored_model(classifier, "classify", probabilities, **fields) for probabilities, fields, _ in cases
    ]
    texts = read_reliability(page_factory, models, image_paths["tan"])
    for text, (probabilities, _, expected_text) in zip(texts, cases, strict=True):
        assert text.startswith(f"Probability for this image: {probabilities[0]:.1%}. ")
        assert expected_text in text


def test_multilabel_decision_shows_probability_and_precision_bin_per_label(page_factory, classifier, image_paths):
    model = create_scored_model(classifier, "multilabel", TWO_LABELS)
    melanoma_text, carcinoma_text = read_reliability(page_factory, [model], image_paths["tan"])
    assert "Melanoma for this image: 80.0%" in melanoma_text
    assert "75–90% was correct 80% of the time (10 images" in melanoma_text
    assert "carcinoma for this image: 20.0%" in carcinoma_text
    assert "10–25% was correct 0% of the time (10 images" in carcinoma_text


def test_shipped_run_shows_precision_only_with_stored_bins_and_has_official_score(page_factory, image_paths):
    (model,) = load_models([Path(__file__).parents[2] / "weights" / "ham10000"], "cpu")
    assert any("official test set" in note and "0.727" in note for note in model.build_info().notes)
    model = replace_backend(model, create_constant_backend(0.01, 0.01, 0.2, 0.005, 0.02, 0.75, 0.005))
    model_without_bins = deepcopy(model)
    del model_without_bins.predictor.metrics["precision_bins"]
    text, text_without_bins = read_reliability(page_factory, [model, model_without_bins], image_paths["tan"])
    assert "Probability for this image: 20.0%." in text and "was correct 30% of the time" in text
    assert text_without_bins == (
        "Probability for this image: 20.0%. This model does not store how often such decisions were correct."
    )


@pytest.fixture(scope="module")
def binned_run(class_dataset, tmp_path_factory):
    """A run whose test split is large enough for bins."""
    directory = tmp_path_factory.mktemp("binned")
    rows = (
        f"{path.relative_to(class_dataset)},{'train' if index % 8 < 3 else 'val' if index % 8 == 3 else 'test'}"
        for index, path in enumerate(sorted(class_dataset.glob("*/*.jpg")))
    )
    (directory / "split.csv").write_text("\n".join(["image,split", *rows]))
    return lesionkit.train(class_dataset, directory / "run", epochs=20, split=str(directory / "split.csv"), **TINY)


def test_run_export_and_run_without_stored_bins_show_the_same_precision(
    page_factory, binned_run, image_paths, tmp_path
):
    metrics_path = shutil.copytree(binned_run.path, tmp_path / "released") / "metrics.json"
    stored_metrics = json.loads(metrics_path.read_text())
    expected_bins = {split: score.pop("precision_bins") for split, score in stored_metrics.items()}["test"]
    metrics_path.write_text(json.dumps(stored_metrics))
    lesionkit.export(tmp_path / "released", tmp_path / "skin.onnx")
    models = load_models([binned_run.path, tmp_path / "skin.onnx", tmp_path / "released"], "cpu")
    with run_server(*models) as client:
        actual_bins = [model["test"]["precision_bins"] for model in client.get("/models").json()["models"]]
        assert actual_bins == [expected_bins] * 3
        prediction = client.post("/predict", files=build_form(image_paths["red"])).json()["predictions"][0]
        precision = prediction["precision_bins"][prediction["prediction"]]["precision"]["value"]
        page = page_factory(client)
        choose_files(page, image_paths["red"])
        expect(page.locator(".reliability")).to_contain_text([f"was correct {precision:.0%} of the time"] * 3)
    assert json.loads(metrics_path.read_text()) == stored_metrics
