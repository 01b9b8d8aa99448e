"""Wrongly typed arguments and impossible `--set` values give a `LesionkitError` that names them."""

import inspect
from dataclasses import fields

import numpy as np
import pytest
import torch

import lesionkit
from lesionkit import LesionkitError
from lesionkit.config.options import DataOptions, DecisionOptions, SplitOptions
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.models.configuration import list_model_options, resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.training.trainer import Trainer
from lesionkit.workflows.feasibility import require_trainable
from tests.tiny import TINY

REQUIRED_ARGUMENTS = {
    "check": {"data": "data"},
    "compare": {"runs": ["a", "b"]},
    "create_model": {"name": "invcnet"},
    "demo": {},
    "evaluate": {"model": "run"},
    "explain": {"model": "run", "paths": "a.jpg", "out": "out"},
    "export": {"run": "run", "out": "out.onnx"},
    "load": {"model": "run"},
    "predict": {"model": "run", "paths": "a.jpg", "out": "out"},
    "serve": {"models": "run"},
    "study": {"name": "invcnet-attention", "data": "data", "out": "out"},
    "train": {"data": "data", "out": "out"},
}
OPTION_KEYWORDS = [field.name for group in (DataOptions, SplitOptions, DecisionOptions) for field in fields(group)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("function_name", REQUIRED_ARGUMENTS)
@pytest.mark.parametrize("value", [object(), [None], 1j], ids=["object", "list", "complex"])
def test_wrongly_typed_argument_is_named(function_name, value):
    function = getattr(lesionkit, function_name)
    names = [name for name in inspect.signature(function).parameters if name not in ("keywords", "device")]
    names = [name for name in names if (function_name, name) != ("create_model", "options")]
    for name in names + OPTION_KEYWORDS * (function_name == "train"):
        with pytest.raises(LesionkitError, match=f"`{name}` must be"):
            function(**REQUIRED_ARGUMENTS[function_name] | {name: value})


@pytest.mark.parametrize("function_name", ["check", "evaluate", "train"])
def test_unknown_keyword_is_named(function_name):
    with pytest.raises(LesionkitError, match=r"Unknown argument 'clases'.* classes"):
        getattr(lesionkit, function_name)(**REQUIRED_ARGUMENTS[function_name], clases="a")


@pytest.mark.parametrize("paths", [3, [3], None])
def test_predictor_names_wrongly_typed_paths(paths, trained_run):
    with pytest.raises(LesionkitError, match="`paths` must be"):
        lesionkit.load(trained_run).predict(paths)


def test_weights_path_with_an_unknown_user_is_a_missing_file():
    with pytest.raises(LesionkitError, match="There is no file ~no-such-user"):
        lesionkit.create_model("dino", depth=2, frozen=0, weights="~no-such-user/model.safetensors")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 1.5}, "`steps`"),
        ({"steps": True}, "`steps`"),
        ({"steps": 10**400}, "`steps`"),
        ({"minutes": "soon"}, "`minutes`"),
        ({"seed": None}, "`seed`"),
        ({"split_seed": -1}, "`split_seed`"),
        ({"photographs": None}, "`photographs`"),
        ({"options": {1: 2}}, "`options`"),
        ({"classes": [0, 1]}, "no class '0'"),
        ({"device": 1.5}, "--device"),
    ],
)
def test_invalid_training_argument_is_named(arguments, message, class_dataset):
    with pytest.raises(LesionkitError, match=message):
        lesionkit.train(class_dataset, "run", **TINY | arguments)


@pytest.mark.parametrize("classes", [[0, 2], np.array([0, 2]), range(0, 3, 2), "0, 2"])
def test_integers_select_the_classes_with_those_names(classes, tmp_path):
    data_directory = write_synthetic_lesions(tmp_path / "data", images_per_class=3, size=80)
    for index, directory in enumerate(sorted(data_directory.iterdir())):
        directory.rename(directory.with_name(str(index)))
    assert lesionkit.check("data", classes=classes)["classes"] == ["0", "2"]
    assert lesionkit.check("data", versus_rest=0)["classes"] == ["0", "rest"]


def test_numpy_numbers_and_a_torch_device_are_accepted(class_dataset):
    numbers = {"steps": np.int64(1), "seed": np.int32(2), "split_seed": np.int64(3), "coverage": np.float32(0.5)}
    settings = lesionkit.train(class_dataset, "run", device=torch.device("cpu"), **numbers, **TINY).record().settings
    assert (settings.steps, settings.seed, settings.split_options.split_seed) == ((1,), 2, 3)


@pytest.mark.parametrize("name", [*lesionkit.list_models(), "timm/test_resnet", "smp/unet/resnet18"])
def test_too_small_and_too_large_settings_are_named(name):
    spec = get_model_spec(name)
    for size in (1, 4):
        with pytest.raises(LesionkitError, match=f"input_size {size} is too small"):
            require_trainable(spec, *resolve_model_options(spec, "default", {"input_size": size}), class_count=2)
    unbounded = ("batch_size", "patience", "clip_norm")  # any value of these trains
    for setting in list_model_options(spec):
        if type(setting.default) in (int, float) and setting.key not in unbounded:
            with pytest.raises(LesionkitError, match=setting.key):
                resolve_model_options(spec, "default", {setting.key: 10**30 + 1})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("dino", {"input_size": 1}, "too small"),
        ("timm/test_convnext", {"start_size": 5}, "start_size 5"),
        ("capsnet", {"input_size": 4096}, "parameters, and the limit"),
    ],
)
def test_untrainable_model_is_rejected_before_anything_is_written(model, options, message, class_dataset, tmp_path):
    with pytest.raises(LesionkitError, match=message):
        lesionkit.train(class_dataset, "run", model=model, options=options)
    assert not (tmp_path / "run").exists()


def test_failed_allocation_names_the_settings_to_lower(class_dataset, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(LesionkitError, match="Out of memory with input_size=32 and batch_size=16"):
        lesionkit.train(class_dataset, "run", **TINY)
