"""Missing and mistyped keys in run.json and metrics.json."""

import copy
import json
import shutil
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

import lesionkit
from lesionkit import LesionkitError
from lesionkit.cli.printing import print_result
from lesionkit.models.registry import get_model_spec
from lesionkit.models.serialization import read_configuration
from lesionkit.runs.directory import RunDirectory
from lesionkit.workflows.reporting import read_result
from tests.tiny import TINY

WEIGHTS = Path(__file__).parents[2] / "weights"
DELETED = object()

_RECIPE_KEYS = (
    "input_size start_size epochs batch_size optimizer learning_rate weight_decay warmup schedule clip_norm augment "
    "balance patience precision average_views compact"
)
FORMAT_1_MODEL_KEYS = {
    "abinn": "pretrained weights first second treatment",
    "bcnn": "pretrained weights",
    "capsnet": "channels capsule_types selective_kernel reconstruction routing_iterations",
    "dino": "pretrained weights depth frozen trunk_rate layer_decay drop constancy",
    "dino-masks": "pretrained weights depth frozen trunk_rate layer_decay",
    "em-capsnet": "channels primary_types first_types second_types norm add_coordinates reconstruction "
    "routing_iterations",
    "invcnet": "involution_size involution_layers involution_place conv_size channels grid pool_norm attention "
    "routing_iterations",
    "mcpunet": "channels paths branches wiring decoder",
    "unet": "channels skip",
    "timm/test_resnet": "pretrained weights",
}


def list_key_paths(value, prefix=()):
    """List every key and list index. Of several classes or list items, only the first is listed."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    items = list(items)[:1] if prefix[-1:] == ("per_class",) else items
    return [path for key, item in items for path in [(*prefix, key), *list_key_paths(item, (*prefix, key))]]


def change_key(content, key_path, value):
    changed = copy.deepcopy(content)
    parent = reduce(getitem, key_path[:-1], changed)
    if value is DELETED:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    return changed


def copy_json_files(source, directory):
    for name in ("run.json", "metrics.json", "history.csv"):
        shutil.copy(source / name, directory)
    return RunDirectory(directory)


@pytest.mark.parametrize("source", ["ham10000", "isic2017"])
@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_any_corrupt_key_gives_a_result_or_an_error_that_names_the_file(name, source, tmp_path):
    run, content = copy_json_files(WEIGHTS / source, tmp_path), json.loads((WEIGHTS / source / name).read_bytes())
    print_result(read_result(run))
    key_paths = [path for path in list_key_paths(content) if path[0] != "val" and "subgroups" not in path[:-3]]
    error_count = 0
    for key_path in key_paths:
        for value in (DELETED, None, "text"):
            (tmp_path / name).write_text(json.dumps(change_key(content, key_path, value)))
            try:
                print_result(read_result(run))
                read_configuration(run)
            except LesionkitError as error:
                assert name in str(error)
                error_count += 1
    assert error_count > 2 * len(key_paths)


@pytest.mark.parametrize(
    ("name", "key_path", "value"),
    [
        ("run.json", ("data", "description"), DELETED),
        ("run.json", ("data", "task"), "absent"),
        ("run.json", ("settings", "data_options", "task"), "absent"),
        ("run.json", ("digests", "the split"), DELETED),
        ("run.json", ("preprocessing", "crop_borders"), DELETED),
        ("run.json", ("rule", "thresholds"), DELETED),
        ("run.json", ("rule", "scale"), [1.0]),
        ("run.json", ("rule", "operating_class"), "absent"),
        ("run.json", ("training", "parameters"), "many"),
        ("metrics.json", ("val",), DELETED),
        ("metrics.json", ("test", "precision_bins"), {}),
        ("metrics.json", ("test", "trivial"), DELETED),
        ("metrics.json", ("test", "balanced_accuracy", "low"), None),
    ],
)
def test_every_command_names_the_corrupt_file_and_key(name, key_path, value, trained_run, class_dataset, tmp_path):
    directory = shutil.copytree(trained_run.path, tmp_path / "run")
    content = json.loads((directory / name).read_bytes())
    (directory / name).write_text(json.dumps(change_key(content, key_path, value)))
    image = next(class_dataset.glob("*/*.jpg"))
    commands = [
        lambda: lesionkit.evaluate(directory),
        lambda: lesionkit.predict(directory, image, tmp_path / "p.csv"),
        lambda: lesionkit.explain(directory, image, tmp_path / "explanations"),
        lambda: lesionkit.export(directory, tmp_path / "model.onnx"),
        lambda: lesionkit.compare([trained_run, directory], tmp_path / "comparison.html"),
    ]
    if name == "run.json":
        commands += [
            lambda: lesionkit.train(class_dataset, directory, epochs=12, resume=True, **TINY),
            lambda: lesionkit.train(class_dataset, tmp_path / "child", init=directory),
            lambda: lesionkit.train(class_dataset, tmp_path / "student", teacher=directory, **TINY),
        ]
    for command in commands:
        with pytest.raises(LesionkitError, match=rf"{name}.*{key_path[-1]}"):
            command()


@pytest.mark.parametrize(
    ("source", "key_path", "value"),
    [
        ("ham10000", ("test", "task"), "absent"),
        ("ham10000", ("val", "task"), "multilabel"),
        ("ham10000", ("test", "headline"), "accuracy"),
        ("isic2017", ("val", "headline"), "dice"),
        ("isic2017", ("test", "per_class"), {}),
        ("isic2017", ("test", "trivial", "jaccard"), dict.fromkeys(("value", "low", "high"))),
        ("ham10000", ("test", "precision_bins", "mel", 0, "precision", "low"), None),
    ],
)
def test_metrics_raises_for_a_well_typed_but_invalid_value(source, key_path, value, tmp_path):
    run = copy_json_files(WEIGHTS / source, tmp_path)
    content = run.metrics()
    run.write_json("metrics.json", change_key(content, key_path, value))
    with pytest.raises(LesionkitError, match=rf"metrics\.json.*{key_path[-1]}"):
        run.metrics()


def test_missing_model_option_does_not_fall_back_to_its_default(tmp_path):
    run, content = RunDirectory(tmp_path), json.loads((WEIGHTS / "ham10000" / "run.json").read_bytes())
    run.write_json("run.json", change_key(content, ("settings", "options", "constancy"), DELETED))
    with pytest.raises(LesionkitError, match=r"run\.json.*settings\.options\.constancy"):
        read_configuration(run)


def test_unknown_keys_from_a_later_version_are_ignored(tmp_path):
    run = copy_json_files(WEIGHTS / "ham10000", tmp_path)
    expected, content = run.record(), json.loads((tmp_path / "run.json").read_bytes())
    for key_path in [(), ("settings",), ("settings", "data_options"), ("preprocessing",), ("rule",), ("training",)]:
        content = change_key(content, (*key_path, "added"), 1)
    run.write_json("run.json", content)
    assert run.record() == expected


@pytest.mark.parametrize("model", FORMAT_1_MODEL_KEYS)
def test_options_that_format_1_stores_are_sufficient(model, tmp_path):
    spec, content = get_model_spec(model), json.loads((WEIGHTS / "ham10000" / "run.json").read_bytes())
    defaults = asdict(spec.config) | asdict(spec.recipes["default"])
    options = {key: defaults[key] for key in f"{FORMAT_1_MODEL_KEYS[model]} {_RECIPE_KEYS}".split()}
    content["settings"] |= {"model": model, "options": options}
    content["preprocessing"]["size"] = options["input_size"]
    RunDirectory(tmp_path).write_json("run.json", content)
    assert read_configuration(RunDirectory(tmp_path))[1:] == (spec.config, spec.recipes["default"])
