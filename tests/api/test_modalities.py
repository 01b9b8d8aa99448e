"""The modality of a dataset determines border cropping, augmentation and test-time augmentation, end to end."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import lesionkit
from lesionkit.training.augmentation import AUGMENTATION_BY_MODALITY, augment_batch
from lesionkit.training.step import TrainingStep
from tests.tiny import TINY
from tests.training.instrumentation import SPY_RECIPE, register_spy_model

DATASETS = {"skin": "class_dataset", "fundus": "fundus_dataset", "upright": "class_dataset"}


@pytest.mark.parametrize("modality", ["skin", "fundus"])
def test_detected_modality_is_learned_with_its_augmentation(modality, request, tmp_path, monkeypatch):
    step_inputs, load_inputs = [], TrainingStep.load_inputs

    def record_inputs(*arguments):
        step_inputs.append(load_inputs(*arguments))
        return step_inputs[-1]

    monkeypatch.setattr(TrainingStep, "load_inputs", record_inputs)
    with register_spy_model() as calls:
        run = lesionkit.train(request.getfixturevalue(DATASETS[modality]), tmp_path, model="spy", epochs=12)
    assert run.record().data["kind"] == modality
    assert run.metrics()["test"]["balanced_accuracy"]["value"] > 0.8
    pixels, random_values = step_inputs[0].inputs["pixels"], step_inputs[0].random_values
    for name, augmentation in AUGMENTATION_BY_MODALITY.items():
        images, _ = augment_batch(pixels, None, random_values, augmentation, SPY_RECIPE.input_size)
        assert torch.equal(calls.batches[0].images, images) == (name == modality)


@pytest.mark.parametrize(("modality", "is_cropped"), [("fundus", True), ("skin", False)])
def test_black_borders_are_cropped_only_for_fundus(modality, is_cropped, fundus_dataset, tmp_path):
    with register_spy_model() as calls:
        options = {"augment": False}
        run = lesionkit.train(fundus_dataset, tmp_path, model="spy", options=options, steps=1, kind=modality)
        lesionkit.load(run).predict(min(fundus_dataset.glob("*/*.jpg")))
    for images in (calls.batches[0].images, calls.inference_images[0][None], calls.inference_images[-1][None]):
        red_at_both_edges = images[:, 0, SPY_RECIPE.input_size // 2, [1, -2]]
        assert ((red_at_both_edges > 0.3) == is_cropped).all()


@pytest.mark.parametrize(
    ("modality", "augment", "expected"),
    [("skin", True, ["rotated"]), ("fundus", True, ["mirrored"]), ("upright", True, ["mirrored"]), ("skin", False, [])],
)
def test_predictions_are_invariant_only_to_the_test_time_augmentation(modality, augment, expected, request, tmp_path):
    data, options = request.getfixturevalue(DATASETS[modality]), TINY["options"] | {"augment": augment}
    run = lesionkit.train(data, tmp_path, model=TINY["model"], options=options, steps=8, kind=modality)
    image = Image.open(min(request.getfixturevalue("class_dataset").glob("*/*.jpg"))).resize((32, 32))
    variants = {"rotated": image.rotate(180), "mirrored": ImageOps.mirror(image)}
    predictions = lesionkit.load(run).predict([image, *variants.values()])
    original, *others = (list(prediction.probabilities.values()) for prediction in predictions)
    assert [n for n, other in zip(variants, others, strict=True) if np.allclose(original, other, atol=1e-6)] == expected
