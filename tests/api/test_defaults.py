from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lesionkit
from lesionkit.errors import LesionkitError
from lesionkit.hardware import select_precision
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import create_model, get_model_spec
from lesionkit.models.spec import Recipe
from lesionkit.runs.directory import RunDirectory
from lesionkit.training.optimizer import create_optimizer
from lesionkit.workflows import defaults
from tests.training.instrumentation import invoke_cli

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SMALL_DINO = {"pretrained": False, "depth": 2, "frozen": 1, "input_size": 42, "batch_size": 16}


def create_dataset(modality="skin", packed_images=None):
    return SimpleNamespace(modality=modality, packed_images=packed_images)


@pytest.mark.parametrize("model", defaults.OPTIONS_BY_BUDGET)
def test_selected_options_are_valid_and_input_size_grows_with_the_budget(model):
    spec, dataset = get_model_spec(model), create_dataset()
    selections = [
        defaults.select_options(model, dataset, minutes, CPU, False) for minutes in np.geomspace(0.01, 2000, 40)
    ]
    sizes = [resolve_model_options(spec, "default", options)[1].input_size for options in selections]
    assert sizes == sorted(sizes) and sizes[0] < sizes[-1]
    assert defaults.select_options(model, dataset, 10, GPU, has_teacher=False) == selections[-1]
    student_options = defaults.select_options(model, dataset, 10, CPU, has_teacher=True)
    config, recipe = resolve_model_options(spec, "default", student_options)
    assert config.depth < spec.config.depth and recipe.compact


def test_small_benchmark_images_get_a_small_input_size_and_no_patch_dropout():
    dataset = create_dataset("upright", np.zeros((1, 28, 28, 1)))
    options = defaults.select_options("dino", dataset, 10, CPU, has_teacher=False)
    assert options["drop"] == 0 and options["input_size"] < 100


def test_default_budget_grows_with_the_image_count_up_to_ten_minutes():
    minutes = [defaults.select_minutes(image_count, CPU) for image_count in (5, 100, 10**6)]
    assert minutes == sorted(minutes) and (minutes[0], minutes[-1]) == (1, 10)


def test_run_without_a_model_logs_its_selection_and_its_command_repeats_it(class_dataset, tmp_path, capsys):
    assignments = [f"--set={key}={value}" for key, value in (SMALL_DINO | {"precision": "int8"}).items()]
    invoke_cli("train", class_dataset, "--out", tmp_path / "a", "--minutes", 0.015, "--no-photographs", *assignments)
    log = capsys.readouterr().err
    assert "Selected for this task, device and budget: --model dino --set input_size=42 --set frozen=1" in log
    assert "in int8, for 0.015 min" in log
    arguments = RunDirectory(tmp_path / "a").record().command.replace(str(tmp_path / "a"), str(tmp_path / "b")).split()
    assert "--no-photographs" in arguments
    invoke_cli(*arguments[1:])
    assert RunDirectory(tmp_path / "b").read_weights() == RunDirectory(tmp_path / "a").read_weights()


def test_run_without_a_budget_is_timed(mask_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "MAX_MINUTES", 0.005)
    config = lesionkit.train(mask_dataset, tmp_path, options=SMALL_DINO).record().settings
    assert (config.model, config.minutes) == ("dino-masks", 0.005)


def test_learning_rate_decays_by_block_and_frozen_blocks_are_not_optimized():
    model = create_model("dino", pretrained=False, depth=4, frozen=2, trunk_rate=0.1, layer_decay=0.5)
    optimizer = create_optimizer(model, Recipe())
    rates = {id(parameter): 2 * group["factor"] for group in optimizer.param_groups for parameter in group["params"]}
    layers = [*(block.mlp.fc1 for block in model.trunk.blocks), model.head]
    assert [rates.get(id(layer.weight)) for layer in layers] == [None, None, 0.1, 0.2, 2.0]


def test_backbone_output_matches_timm():
    model = create_model("dino", pretrained=False, depth=2, frozen=0).eval()
    for block in model.trunk.blocks:
        torch.nn.init.ones_(block.ls1.gamma)
    images = torch.rand(2, 3, 224, 224)
    expected = torch.nn.functional.layer_norm(model.trunk.forward_features(images), (384,))
    torch.testing.assert_close(model.compute_tokens(images, 1)[..., 384:], expected, atol=1e-4, rtol=1e-4)
    assert model.compute_tokens(images, 1, drop=0.75).shape == (2, 1 + 64, 768)


@torch.no_grad()
def test_color_constancy_removes_the_illuminant_and_is_finite_for_a_black_image():
    images, illuminant = torch.rand(2, 3, 28, 28), torch.tensor([0.9, 0.7, 0.5]).view(3, 1, 1)
    for constancy in (True, False):
        model = create_model("dino", pretrained=False, depth=2, frozen=0, constancy=constancy).eval()
        assert torch.allclose(model(images * illuminant), model(images), atol=1e-6) == constancy
        assert model(images * 0).isfinite().all()


@pytest.mark.parametrize(
    ("instructions", "expected_for_linear", "expected_for_others"),
    [
        ((), "float32", "float32"),
        (("vnni",), "int8", "float32"),
        (("vnni", "avx512_bf16"), "int8", "bfloat16"),
        (("vnni", "avx512_bf16", "amx_tile"), "bfloat16", "bfloat16"),
    ],
)
def test_auto_precision_depends_on_the_cpu_instructions(
    instructions, expected_for_linear, expected_for_others, monkeypatch
):
    for name in ("vnni", "avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda name=name: name in instructions)
    assert select_precision("auto", CPU, is_mostly_linear=True) == expected_for_linear
    assert select_precision("auto", CPU, is_mostly_linear=False) == expected_for_others
    with pytest.raises(LesionkitError, match="requires a CPU"):
        select_precision("int8", GPU)
