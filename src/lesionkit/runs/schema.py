"""Validation of run.json and metrics.json. Unknown keys are ignored, so that a later version can add optional ones."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from functools import cache
from typing import Any, TypedDict

from pydantic import TypeAdapter, ValidationError

from lesionkit.runs.card import require_known_format
from lesionkit.runs.manifest import RunManifest
from lesionkit.tasks.registry import TASKS, get_task_class
from lesionkit.tasks.types import Score
from lesionkit.utils.text import format_truncated_list

_build_adapter = cache(TypeAdapter)


class _VersionHeader(TypedDict):
    format: int


class _MetricsHeader(TypedDict):
    test: Score


def parse_metrics(content: bytes, splits: tuple[str, ...]) -> dict[str, Score]:
    """Parse metrics.json, which must have a score for each of `splits`. Raises `ValueError` with the invalid key."""
    task_name = _validate_json(_MetricsHeader, content)["test"]["task"]
    _require_choice("test.task", task_name, TASKS)
    for split, score in _validate_json(_build_metrics_schema(task_name, splits), content).items():
        _require_choice(f"{split}.task", score["task"], [task_name])
        _require_choice(f"{split}.headline", score["headline"], [get_task_class(task_name).primary_metric])
    return json.loads(content)


def parse_manifest(content: bytes, source: object) -> RunManifest:
    """Parse run.json of the directory `source`. Raises `ValueError` with the invalid key."""
    require_known_format(_validate_json(_VersionHeader, content)["format"], source)
    manifest = _validate_json(RunManifest, content)
    # A dataclass default must not stand in for a stored value. A key added after format 1 needs an exemption here.
    if missing := list(_find_missing_keys(asdict(manifest), json.loads(content))):
        raise ValueError(f"missing key {format_truncated_list(missing)}")
    if manifest.preprocessing.size != manifest.settings.options.get("input_size"):
        raise ValueError("preprocessing.size must equal settings.options.input_size")
    if list(manifest.classes) != manifest.data["classes"]:
        raise ValueError("classes must equal data.classes")
    if (manifest.rule is None) != (manifest.training is None):
        raise ValueError("rule and training must both be set or both be null")
    _require_choice("data.task", manifest.data["task"], TASKS)
    _require_choice("settings.data_options.task", manifest.settings.data_options.task or manifest.data["task"], TASKS)
    task = manifest.create_task()
    if manifest.rule is not None:
        task.validate_policy(manifest.rule)
    return manifest


def _require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{key} must be {' or '.join(choices)}, got {value!r}")


def _find_missing_keys(expected: Mapping[str, object], stored: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in expected.items():
        if key not in stored:
            yield prefix + key
        elif isinstance(value, dict):
            yield from _find_missing_keys(value, stored[key], f"{prefix}{key}.")


@cache
def _build_metrics_schema(task_name: str, splits: tuple[str, ...]) -> type[dict[str, Any]]:
    return TypedDict("Metrics", dict.fromkeys(splits, get_task_class(task_name).get_score_schema()))  # type: ignore[operator]


def _validate_json[Schema](schema: type[Schema], content: bytes) -> Schema:
    try:
        return _build_adapter(schema).validate_json(content.decode("utf-8-sig"), strict=True)  # type: ignore[arg-type]
    except ValidationError as error:
        messages = (": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"]])) for item in error.errors())
        raise ValueError(format_truncated_list(messages, 3)) from error
