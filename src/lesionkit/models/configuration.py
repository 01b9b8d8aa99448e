"""Parsing and validation of `--set` keys, which are the fields of a model's config and of its recipe."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lesionkit.errors import LesionkitError
from lesionkit.models.spec import Dataclass, ModelSpec, Recipe
from lesionkit.nn.checks import check_argument
from lesionkit.tasks.types import ModelOutput
from lesionkit.utils.text import create_unknown_name_error

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}


@dataclass(frozen=True)
class ModelOption:
    """One `--set` key. The field names are JSON keys of `lesionkit models NAME`."""

    key: str
    default: object
    choices: tuple[str, ...]  # empty unless the type is bool or a Literal
    part: Literal["model", "recipe"]


def resolve_model_options[Config: Dataclass](
    spec: ModelSpec[Config], recipe_name: str, overrides: Mapping[str, object]
) -> tuple[Config, Recipe]:
    """Return the config of `spec` and the recipe `recipe_name`, updated with the string or typed `overrides`."""
    if recipe_name not in spec.recipes:
        raise LesionkitError(f"{spec.name} has no recipe {recipe_name!r}. Choose from: {', '.join(spec.recipes)}.")
    keys, remedy = [*asdict(spec.config), *asdict(Recipe())], f"`lesionkit models {spec.name}` lists them."
    if unknown_keys := [key for key in overrides if key not in keys]:
        raise create_unknown_name_error(f"{spec.name} setting", unknown_keys[0], keys, remedy)
    config, recipe = _apply_overrides(spec.config, overrides), _apply_overrides(spec.recipes[recipe_name], overrides)
    if "start_size" not in overrides and recipe.start_size >= recipe.input_size:
        recipe = replace(recipe, start_size=0)  # `input_size` was lowered to the recipe's `start_size` or below
    min_size = getattr(config, "min_input_size", 1)
    for key, size in [("input_size", recipe.input_size), ("start_size", recipe.start_size)]:
        check_argument(not 0 < size < min_size, f"{key} {size} is too small for {spec.name}: use {min_size} or more.")
    remedy = f"got {recipe.start_size}. Disable it with start_size=0."
    check_argument(recipe.start_size <= recipe.input_size, f"`start_size` must be <= `input_size`, {remedy}")
    if spec.has_fixed_size and recipe.start_size not in (0, recipe.input_size):
        raise LesionkitError(f"{spec.name} has a fixed input size, so `start_size` must equal `input_size`, {remedy}")
    return config, recipe


def validate_spec(spec: ModelSpec) -> None:
    """Raise `LesionkitError` if `spec` cannot be registered."""
    check_argument(isinstance(spec, ModelSpec), f"`spec` must be a lesionkit.ModelSpec, got {type(spec).__name__}.")
    outputs, recipes = get_args(ModelOutput), spec.recipes if isinstance(spec.recipes, Mapping) else {}
    has_only_recipes = all(type(recipe) is Recipe for recipe in recipes.values())
    for name, is_valid, expected in [
        ("name", isinstance(spec.name, str) and spec.name and "/" not in spec.name, "a nonempty string without '/'"),
        ("build", callable(spec.build), "callable"),
        ("loss", callable(spec.loss), "callable"),
        ("output", spec.output in outputs, f"one of {', '.join(outputs)}"),
        ("config", is_dataclass(spec.config) and not isinstance(spec.config, type), "an instance of a dataclass"),
        ("recipes", has_only_recipes and "default" in recipes, "a mapping of Recipes with the key 'default'"),
    ]:
        check_argument(bool(is_valid), f"`spec.{name}` must be {expected}, got {getattr(spec, name)!r}.")
    for key, field_type in _get_field_types(spec.config).items():
        is_supported = field_type in _TYPE_DESCRIPTIONS or get_origin(field_type) is Literal
        check_argument(
            is_supported, f"`spec.config.{key}` must be a bool, int, float, str or Literal, got {field_type}."
        )
        check_argument(not hasattr(Recipe, key), f"`spec.config.{key}` has the name of a recipe key. Rename it.")
    for name, recipe in spec.recipes.items():  # a run stores the defaults too, and parses them when it is opened
        resolve_model_options(spec, name, asdict(spec.config) | asdict(recipe))


def list_model_options(spec: ModelSpec, recipe_name: str = "default") -> list[ModelOption]:
    """Return every `--set` key of `spec`, with its default in the recipe `recipe_name`."""
    config, recipe = resolve_model_options(spec, recipe_name, {})
    return [
        ModelOption(key, getattr(part, key), _list_choices(field_type), "recipe" if part is recipe else "model")
        for part in (config, recipe)
        for key, field_type in _get_field_types(part).items()
    ]


def _get_field_types(config: Dataclass) -> dict[str, type]:
    hints = get_type_hints(type(config))
    return {field.name: hints[field.name] for field in fields(config)}


@cache
def _get_validator(config_class: type, key: str) -> TypeAdapter:
    return TypeAdapter(get_type_hints(config_class, include_extras=True)[key], config=ConfigDict(allow_inf_nan=False))


def _list_choices(field_type: type) -> tuple[str, ...]:
    return ("true", "false") if field_type is bool else tuple(map(str, get_args(field_type)))


def _apply_overrides[Config: Dataclass](config: Config, overrides: Mapping[str, object]) -> Config:
    field_types = _get_field_types(config)
    keys = [key for key in field_types if key in overrides]
    return replace(config, **{key: _parse_value(type(config), key, field_types[key], overrides[key]) for key in keys})


def _parse_value(config_class: type, key: str, field_type: type, value: object) -> object:
    if choices := {str(choice): choice for choice in get_args(field_type)}:
        check_argument(str(value) in choices, f"`{key}` must be one of {', '.join(choices)}, got {value!r}.")
        return choices[str(value)]
    expected = _TYPE_DESCRIPTIONS[field_type]
    check_argument(field_type is bool or not isinstance(value, bool), f"`{key}` must be {expected}, got {value!r}.")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return _get_validator(config_class, key).validate_python(value)
    except ValidationError as error:
        if "ctx" in (detail := error.errors()[0]):  # the type is valid, and a constraint is violated
            expected = detail["msg"].removeprefix("Input should be ")
        raise LesionkitError(f"`{key}` must be {expected}, got {value!r}.") from error
