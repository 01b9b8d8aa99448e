"""Parsing and validation of `--set` keys."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.errors import LesionkitError
from lesionkit.models.configuration import list_model_options, resolve_model_options
from lesionkit.models.registry import get_model_spec, list_models


def test_string_and_typed_overrides_resolve_equally():
    string_overrides = {"involution_size": "5", "pool_norm": "false", "learning_rate": "3e-4", "attention": "se"}
    typed_overrides = {"involution_size": 5, "pool_norm": False, "learning_rate": 0.0003, "attention": "se"}
    config, recipe = resolve_model_options(get_model_spec("invcnet"), "paper", string_overrides)
    assert (config, recipe) == resolve_model_options(get_model_spec("invcnet"), "paper", typed_overrides)
    assert (config.involution_size, config.pool_norm) == (5, False)
    assert (recipe.learning_rate, recipe.optimizer) == (3e-4, "adam")


def test_path_override_is_converted_to_string():
    config, _ = resolve_model_options(get_model_spec("abinn"), "default", {"weights": Path("w.safetensors")})
    assert config.weights == "w.safetensors"


@pytest.mark.parametrize("name", list_models())
def test_every_recipe_round_trips_through_strings(name):
    spec = get_model_spec(name)
    for recipe_name, recipe in spec.recipes.items():
        overrides = {option.key: str(option.default) for option in list_model_options(spec, recipe_name)}
        assert len(overrides) == len(asdict(spec.config)) + len(asdict(recipe))
        assert resolve_model_options(spec, "default", overrides) == (spec.config, recipe)


def test_list_model_options_includes_choices():
    options = {option.key: option for option in list_model_options(get_model_spec("invcnet"))}
    assert len(options["attention"].choices) == 8 and options["attention"].default == "gam"
    assert options["augment"].choices == ("true", "false") and options["augment"].part == "recipe"


def test_small_input_size_disables_start_size():
    assert resolve_model_options(get_model_spec("mcpunet-small"), "default", {"input_size": 32})[1].start_size == 0


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("invcnet", {"atention": "se"}, "Did you mean attention"),
        ("invcnet", {"attention": "eca"}, "one of none, se"),
        ("invcnet", {"involution_size": "4"}, "must be odd"),
        ("invcnet", {"channels": 100}, "multiple of 16"),
        ("invcnet", {"epochs": "2.5"}, "must be an integer"),
        ("invcnet", {"epochs": True}, "must be an integer"),
        ("invcnet", {"augment": "perhaps"}, "true or false"),
        ("invcnet", {"batch_size": "0"}, "`batch_size` must be greater than or equal to 1, got '0'"),
        ("invcnet", {"learning_rate": "-1"}, "greater than 0"),
        ("invcnet", {"learning_rate": "inf"}, "a finite number"),
        ("invcnet", {"warmup": 5}, "`warmup` must be less than 1, got 5"),
        ("invcnet", {"input_size": 40}, "too small .* 48 or more"),
        ("invcnet", {"start_size": 40}, "start_size 40 is too small"),
        ("invcnet", {"start_size": 999}, "must be <= `input_size`, got 999"),
        ("capsnet", {"input_size": 16}, "17 or more"),
        ("capsnet", {"start_size": 24}, "fixed input size"),
        ("mcpunet", {"paths": 0}, "`paths` must be greater than or equal to 1"),
        ("mcpunet", {"paths": 101}, "`paths` must be less than or equal to 100"),
        ("capsnet", {"channels": 12}, "multiple of 8"),
        ("capsnet", {"channels": 0}, "`channels` must be greater than or equal to 1"),
        ("dino", {"depth": 13}, "`depth` must be less than or equal to 12"),
        ("dino", {"depth": 3}, "`frozen` must be <= `depth`, which is 3, got 4. Add --set frozen=1"),
        ("dino", {"drop": 1}, "`drop` must be less than 1"),
        ("dino-masks", {"trunk_rate": 0}, "`trunk_rate` must be greater than 0"),
        ("abinn", {"first": "rednet", "weights": "w.safetensors"}, "neither"),
    ],
)
def test_invalid_override_raises(name, overrides, message):
    with pytest.raises(LesionkitError, match=message):
        resolve_model_options(get_model_spec(name), "default", overrides)


def test_unknown_recipe_raises_with_choices():
    with pytest.raises(LesionkitError, match="default, paper"):
        resolve_model_options(get_model_spec("invcnet"), "fast", {})


@given(st.data(), st.one_of(st.text(), st.integers(), st.floats(), st.none(), st.lists(st.integers())))
def test_arbitrary_value_is_parsed_to_field_type_or_raises_with_key(data, value):
    spec = get_model_spec("invcnet")
    option = data.draw(st.sampled_from(list_model_options(spec)))
    try:
        config, recipe = resolve_model_options(spec, "default", {option.key: value})
    except LesionkitError as error:
        assert option.key in str(error) or "too small" in str(error)
    else:
        assert type((asdict(config) | asdict(recipe))[option.key]) is type(option.default)
