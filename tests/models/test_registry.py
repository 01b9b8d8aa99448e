"""Model lookup by name, and registration of custom models."""

import json
import sys
from dataclasses import dataclass, make_dataclass, replace
from typing import Annotated, Literal
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pydantic import Field
from torch import nn
from typer.testing import CliRunner

import lesionkit
from lesionkit import LesionkitError, ModelSpec, Recipe, create_model, list_models, register_model
from lesionkit.cli import app
from lesionkit.models.registry import MODELS, get_model_spec


@dataclass(frozen=True)
class ShallowConfig:
    width: Annotated[int, Field(ge=1)] = 4
    kernel_size: Literal[1, 3] = 3
    paths: int = 200  # above the bound of MCPU-Net's key of the same name, which must not apply


class ShallowNetwork(nn.Module):
    def __init__(self, config, output_count, input_size):
        super().__init__()
        self.conv = nn.Conv2d(3, config.width, config.kernel_size, padding="same")
        self.head = nn.Linear(config.width, output_count)

    def forward(self, images):
        return self.head(self.conv(4 * images - 2).relu().mean((2, 3)))


class ValueReadingNetwork(ShallowNetwork):
    def forward(self, images):
        return super().forward(images / 255 if images.max().item() > 1 else images)


RECIPE = Recipe(input_size=16, learning_rate=0.03)
SHALLOW = ModelSpec("shallow", ShallowNetwork, config=ShallowConfig(), recipes={"default": RECIPE})
VALUE_READING = replace(SHALLOW, name="value-reading", build=ValueReadingNetwork)
EXPECTED_MACS = 16**2 * 3 * 4 * 3**2 + 4 * 3  # with the default config and three classes


@pytest.fixture(autouse=True)
def restored_registry():
    with patch.dict(MODELS):
        yield


@pytest.fixture(scope="module")
def custom_run(class_dataset, tmp_path_factory):
    """A run of `SHALLOW`, which is no longer registered."""
    with patch.dict(MODELS):
        register_model(SHALLOW)
        output_directory = tmp_path_factory.mktemp("custom") / "run"
        return lesionkit.train(
            class_dataset, output_directory, model="shallow", options={"width": 8}, steps=60, photographs=False
        )


@pytest.fixture
def image_paths(class_dataset):
    return sorted(class_dataset.glob("*/*.jpg"))[::40]


@pytest.fixture
def entry_point_installer(tmp_path, monkeypatch):
    """A function that installs a distribution whose entry point is `target`. Its module `plugin` has `source`."""

    def install_entry_point(target, source=""):
        metadata_directory = tmp_path / "plugin-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(f"[lesionkit.models]\nmodel = {target}\n")
        (tmp_path / "plugin.py").write_text(f"from {__name__} import *\n{source}")
        monkeypatch.syspath_prepend(tmp_path)

    yield install_entry_point
    sys.modules.pop("plugin", None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("InvcNett", "Did you mean invcnet"),
        ("timm/resnett18", "Did you mean resnet18"),
        ("timm/resnet18.a1_in1", "resnet18.a1_in1k"),
        ("timm/hf-hub:someone/model", "no timm model"),
        ("smp/unet", "smp/ARCHITECTURE/ENCODER"),
        ("smp/unett/resnet18", "Did you mean unet"),
        ("smp/unet/resnett18", "Did you mean resnet18"),
    ],
)
def test_unknown_name_raises_with_suggestion(name, message):
    with pytest.raises(LesionkitError, match=message):
        get_model_spec(name)


def test_create_model_raises_for_recipe_key():
    with pytest.raises(LesionkitError, match="`epochs` is a recipe key"):
        create_model("invcnet", epochs=3)


def test_create_model_raises_for_unsupported_input_size():
    with pytest.raises(LesionkitError, match="does not support input_size=8"):
        create_model("timm/test_vit", input_size=8, pretrained=False)


@pytest.mark.parametrize("name", ["linear", "timm"])
def test_spec_with_only_name_and_build_is_listed_and_built(name):
    register_model(ModelSpec(name, lambda config, output_count, input_size: nn.Linear(input_size, output_count)))
    assert name in list_models()
    assert create_model(name, 5, 9).weight.shape == (5, 9)


def test_custom_config_fields_are_parsed_and_constrained():
    register_model(SHALLOW)
    assert create_model("shallow", width="6", kernel_size="1").conv.weight.shape == (6, 3, 1, 1)
    with pytest.raises(LesionkitError, match="`width` must be greater than or equal to 1, got 0"):
        create_model("shallow", width=0)


def test_custom_model_trains_above_chance(custom_run):
    assert custom_run.metrics()["test"]["balanced_accuracy"]["value"] > 0.6  # chance is 1/3
    assert custom_run.record().settings.options["width"] == 8


def test_custom_model_loads_and_explains(custom_run, image_paths, tmp_path):
    register_model(SHALLOW)
    predictions = lesionkit.load(custom_run.path).predict(image_paths)
    assert [prediction.prediction for prediction in predictions] == [path.parent.name for path in image_paths]
    lesionkit.explain(custom_run.path, image_paths, tmp_path / "explanations", layer="conv")
    assert len(list((tmp_path / "explanations").rglob("*.png"))) == len(image_paths)


def test_export_of_custom_model_predicts_without_registration(custom_run, image_paths, tmp_path):
    register_model(SHALLOW)
    expected = lesionkit.load(custom_run.path).predict(image_paths)
    lesionkit.export(custom_run.path, tmp_path / "model.onnx")
    del MODELS["shallow"]
    actual = lesionkit.load(tmp_path / "model.onnx").predict(image_paths)
    for exported, original in zip(actual, expected, strict=True):
        np.testing.assert_allclose([*exported.probabilities.values()], [*original.probabilities.values()], atol=1e-4)


def test_load_raises_with_remedy_for_unregistered_model(custom_run):
    with pytest.raises(LesionkitError, match=r"Cannot build.*no model called 'shallow'.*lesionkit\.register_model"):
        lesionkit.load(custom_run.path)


def test_training_finishes_when_forward_reads_tensor_values(class_dataset, tmp_path):
    register_model(VALUE_READING)
    run = lesionkit.train(class_dataset, tmp_path, model="value-reading", steps=1, photographs=False)
    assert run.record().training.multiply_accumulates == EXPECTED_MACS


@pytest.mark.parametrize("name", ["shallow", "invcnet"])
def test_register_raises_for_duplicate_name_and_keeps_the_first_spec(name):
    register_model(SHALLOW)
    expected = get_model_spec(name)
    with pytest.raises(LesionkitError, match=f"'{name}' is already registered"):
        register_model(replace(VALUE_READING, name=name))
    assert get_model_spec(name) is expected


def create_config(key, field_type, default):
    return make_dataclass("Config", [(key, field_type)], frozen=True)(default)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": ""}, "`spec.name` must be a nonempty string"),
        ({"name": "owner/model"}, "`spec.name` must be .* without '/', got 'owner/model'"),
        ({"name": 1}, "`spec.name` must be a nonempty string"),
        ({"build": None}, "`spec.build` must be callable"),
        ({"loss": "cross_entropy"}, "`spec.loss` must be callable"),
        ({"output": "scores"}, "`spec.output` must be one of logits.*got 'scores'"),
        ({"config": {"width": 4}}, "`spec.config` must be an instance of a dataclass"),
        ({"config": ShallowConfig}, "`spec.config` must be an instance of a dataclass"),
        ({"config": create_config("widths", tuple[int, ...], (4,))}, "`spec.config.widths` must be a bool, int"),
        ({"config": create_config("epochs", int, 4)}, "`spec.config.epochs` has the name of a recipe key"),
        ({"config": create_config("dropout", float, None)}, "`dropout` must be a finite number, got None"),
        ({"recipes": {"fast": RECIPE}}, "`spec.recipes` must be .* 'default'"),
        ({"recipes": {"default": {"epochs": 3}}}, "`spec.recipes` must be a mapping of Recipes"),
        ({"recipes": RECIPE}, "`spec.recipes` must be a mapping of Recipes"),
        ({"recipes": {"default": RECIPE, "fast": Recipe(epochs=0)}}, "`epochs` must be greater than or equal to 1"),
        ({"recipes": {"default": Recipe(start_size=64)}, "has_fixed_size": True}, "fixed input size"),
    ],
)
def test_register_raises_for_invalid_field(changes, message):
    expected_names = list(MODELS)
    with pytest.raises(LesionkitError, match=message):
        register_model(replace(SHALLOW, **changes))
    assert list(MODELS) == expected_names


def test_register_raises_for_module_in_place_of_spec():
    with pytest.raises(LesionkitError, match=r"must be a lesionkit\.ModelSpec, got Identity"):
        register_model(nn.Identity())


@pytest.mark.parametrize("source", ["", "register_model(SHALLOW)"], ids=["declared", "also-registered-at-import"])
def test_entry_point_is_found_and_listed_once(entry_point_installer, source):
    entry_point_installer("plugin:SHALLOW", source)
    assert create_model("shallow", 3)(torch.rand(1, 3, 8, 8)).shape == (1, 3)
    assert list_models().count("shallow") == 1


def test_models_command_measures_entry_point_that_reads_tensor_values(entry_point_installer):
    entry_point_installer("plugin:VALUE_READING")
    description = json.loads(CliRunner().invoke(app, ["models", "value-reading", "--json"]).stdout)
    assert description["macs"] == EXPECTED_MACS + 4 * (7 - 3)  # the command builds seven classes
    assert description["recipes"]["default"][0] == {"key": "width", "default": 4, "choices": [], "part": "model"}


@pytest.mark.parametrize(
    ("target", "source", "cause"),
    [
        ("plugin:SHALLOW", "import missing_dependency", "No module named 'missing_dependency'"),
        ("plugin:MISSING", "", "no attribute 'MISSING'"),
        ("plugin:ShallowNetwork", "", "must be a lesionkit.ModelSpec"),
        ("plugin:SPEC", "SPEC = replace(SHALLOW, name='dino')", "'dino' is already registered"),
    ],
)
def test_invalid_entry_point_is_named_and_leaves_builtin_models_usable(entry_point_installer, target, source, cause):
    entry_point_installer(target, source)
    with pytest.raises(LesionkitError, match=f"entry point {target}: .*{cause}"):
        list_models()
    assert get_model_spec("dino").is_mostly_linear


def build_without_padding(config, output_count, input_size):
    return nn.Conv2d(3, output_count, 3)


def build_with_seven_outputs(config, output_count, input_size):
    return ShallowNetwork(config, 7, input_size)


@pytest.mark.parametrize(
    ("dataset", "changes", "message"),
    [
        ("class_dataset", {"build": build_with_seven_outputs}, r"\[32, 3\], got \[32, 7\]"),
        ("mask_dataset", {"build": build_without_padding, "output": "pixel_logits"}, r"16, 16\], got .*14, 14\]"),
    ],
)
def test_wrong_output_shape_raises_with_both_shapes(dataset, changes, message, request, tmp_path):
    register_model(replace(SHALLOW, **changes))
    with pytest.raises(LesionkitError, match=message):
        lesionkit.train(request.getfixturevalue(dataset), tmp_path / "run", model="shallow", steps=1)


def test_constructor_that_reads_tensor_values_trains(class_dataset, tmp_path):
    def build_network(config, output_count, input_size):
        return ShallowNetwork(replace(config, width=int(torch.tensor(4).item())), output_count, input_size)

    register_model(replace(SHALLOW, build=build_network))
    assert lesionkit.train(class_dataset, tmp_path / "run", model="shallow", steps=1).is_finished


def test_explain_raises_for_model_without_feature_map(class_dataset, image_paths, tmp_path):
    def build_linear(config, output_count, input_size):
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * input_size**2, output_count))

    register_model(replace(SHALLOW, build=build_linear))
    run = lesionkit.train(class_dataset, tmp_path / "run", model="shallow", steps=1)
    with pytest.raises(LesionkitError, match="no layer that outputs a feature map"):
        lesionkit.explain(run, image_paths, tmp_path / "maps")
