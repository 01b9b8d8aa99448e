"""Small untrained networks, and their export, for tests that need no run."""

import math
from pathlib import Path

import numpy as np
import onnx
import torch

import lesionkit
from lesionkit.data.dataset import PIXELS
from lesionkit.data.io.images import Preprocessing
from lesionkit.inference import pipeline as pipelines
from lesionkit.inference.export import export_to_onnx, verify_export
from lesionkit.inference.onnx_file import open_export
from lesionkit.inference.ood import STATISTIC_COUNT, OODDetector
from lesionkit.inference.predictor import Predictor
from lesionkit.models.registry import get_model_spec
from lesionkit.runs.card import ModelCard
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import DecisionPolicy

CLASSES = ("a", "b", "c")
INPUT_SIZE = 32
# InvCNet has export tests of its own, and a preset differs from its model only in width or wiring.
_SKIPPED_MODELS = {"invcnet", "mcpunet-small", "hynet", "em-capsnet-small"}


def list_model_families(output):
    names = sorted(set(lesionkit.list_models()) - _SKIPPED_MODELS)
    return [name for name in names if get_model_spec(name).output == output]


def create_network(name, input_size=INPUT_SIZE, **options):
    torch.manual_seed(0)
    options |= {"pretrained": False} if hasattr(get_model_spec(name).config, "pretrained") else {}
    return lesionkit.create_model(name, len(CLASSES), input_size, **options)


def create_card(name, task="classify", scale=(1.0,) * 3, shift=(0.0,) * 3):
    policy = DecisionPolicy(scale, shift, thresholds=(0.5,) * len(CLASSES))
    mask_values = (0, 1, 2) if task == "segment" else ()
    return ModelCard(name, task, "skin", CLASSES, mask_values, Preprocessing(INPUT_SIZE), policy)


def create_augmented_model(network, name):
    return pipelines.TestTimeAugmentation(pipelines.LogitModel(network, get_model_spec(name)), "skin", is_enabled=True)


def create_pipeline(model, card, predictor_class=Predictor):
    """Return the pipeline of `model`, and a predictor that runs it in PyTorch."""
    detector = OODDetector(torch.zeros(STATISTIC_COUNT), torch.eye(STATISTIC_COUNT))
    pipeline = pipelines.Pipeline(model, detector, create_task(card.task, CLASSES, card.mask_values), card.rule)
    backend = pipelines.create_torch_backend(pipeline, torch.device("cpu"))
    return pipeline, predictor_class(card, backend, {}, np.zeros((0, 8), np.uint8))


def create_standardized_pipeline(network, name):
    """Calibrate the logits to a standard deviation of 0.5: near-uniform probabilities would hide a wrong graph."""
    noise = torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    inputs = {PIXELS: torch.nn.functional.interpolate(noise, INPUT_SIZE, mode="bilinear")}
    model = create_augmented_model(network, name)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([inputs], model)
        logits = model.eval()(inputs).transpose(0, 1).flatten(1)
    scale = 0.5 / logits.std(dim=1)
    shift = -scale * logits.mean(dim=1)
    task = "segment" if get_model_spec(name).output == "pixel_logits" else "multilabel"
    return create_pipeline(model, create_card(name, task, tuple(scale.tolist()), tuple(shift.tolist())))


def assert_export_matches(network, name):
    """Check that the export of `network` has only standard operators and gives its outputs. Return the ONNX model."""
    pipeline, predictor = create_standardized_pipeline(network, name)
    content = export_to_onnx(pipeline, predictor)
    assert verify_export(predictor, open_export(content, Path(name))) <= 1e-3
    model = onnx.load_from_string(content)
    assert {opset.domain for opset in model.opset_import} == {""} and not model.functions
    return model


def compute_max_activation_size(model):
    """Return the element count of the largest node output at batch size 1, which test-time augmentation doubles."""
    constants = {tensor.name for tensor in model.graph.initializer}
    shapes = (value.type.tensor_type.shape.dim for value in model.graph.value_info if value.name not in constants)
    return max(math.prod(dim.dim_value or (1 if dim.dim_param == "batch" else 2) for dim in shape) for shape in shapes)
