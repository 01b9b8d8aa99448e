from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from lesionkit.data.dataset import PIXELS
from lesionkit.inference.export import export_to_onnx
from lesionkit.inference.onnx_file import open_export
from lesionkit.inference.predictor import Predictor, PreparedImage
from lesionkit.models.spec import convert_pixels
from tests.inference.untrained import CLASSES, INPUT_SIZE, create_augmented_model, create_card, create_pipeline

MODEL_NAME = "timm/test_resnet"  # any model whose output is logits


class MetadataNetwork(nn.Module):
    """The logits depend on the top-left pixel and on the order of the `metadata` columns, so a flip changes both."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, len(CLASSES))

    def forward(self, images, metadata):
        return images[:, :, 0, 0] * self.linear(metadata)


class MetadataPredictor(Predictor):
    def create_example_inputs(self, batch_size):
        return super().create_example_inputs(batch_size) | {"metadata": np.zeros((batch_size, 2), np.float32)}


@pytest.fixture
def network():
    torch.manual_seed(0)
    return MetadataNetwork().requires_grad_(False)


def create_inputs(batch_size):
    generator = torch.Generator().manual_seed(batch_size)
    pixels = torch.randint(256, (batch_size, INPUT_SIZE, INPUT_SIZE, 3), generator=generator, dtype=torch.uint8)
    return {PIXELS: pixels, "metadata": 3 * torch.randn(batch_size, 2, generator=generator)}


def compute_expected_probabilities(network, inputs):
    corner_mean = (inputs[PIXELS][:, 0, 0] / 255 + inputs[PIXELS][:, -1, -1] / 255) / 2
    return (corner_mean * network.linear(inputs["metadata"])).softmax(dim=1)


def test_augmentation_flips_dense_logits_back_before_averaging():
    torch.manual_seed(0)
    network, images = nn.Conv2d(3, 2, 3, padding=1), convert_pixels(torch.randint(256, (3, 8, 8, 3)))
    expected = (network(images) + network(images.rot90(2, (2, 3))).rot90(2, (2, 3))) / 2
    torch.testing.assert_close(create_augmented_model(network, "unet")({PIXELS: images}), expected)


def test_pipeline_passes_second_input_unflipped_through_augmentation(network):
    pipeline, _ = create_pipeline(create_augmented_model(network, MODEL_NAME), create_card(MODEL_NAME))
    inputs = create_inputs(3)
    torch.testing.assert_close(pipeline(inputs)[0], compute_expected_probabilities(network, inputs))


def test_export_takes_second_input_by_name_at_any_batch_size(network):
    model, card = create_augmented_model(network, MODEL_NAME), create_card(MODEL_NAME)
    pipeline, original = create_pipeline(model, card, MetadataPredictor)
    content = export_to_onnx(pipeline, original)
    graph = onnx.load_from_string(content).graph
    assert [value.name for value in graph.input] == ["pixels", "metadata"]
    assert [value.name for value in graph.output] == ["probabilities", "unfamiliarity"]
    for predictor in (original, open_export(content, Path("model.onnx"))):
        for batch_size in (1, 5):
            inputs = create_inputs(batch_size)
            items = [
                PreparedImage(str(index), {name: inputs[name][index].numpy() for name in ("metadata", PIXELS)})
                for index in range(batch_size)
            ]
            actual = [list(prediction.probabilities.values()) for prediction in predictor.predict_prepared(items)]
            np.testing.assert_allclose(actual, compute_expected_probabilities(network, inputs), atol=1e-5)
