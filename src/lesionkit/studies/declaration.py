"""The schema and the reader of a study file. The field names are the TOML keys."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from lesionkit.config.options import OptionValue, PathLike, RunKeywords
from lesionkit.errors import LesionkitError
from lesionkit.tasks.registry import TASKS, get_task_class
from lesionkit.utils.text import format_truncated_list

SIZE_LABELS = {"parameters": "parameters (M)", "operations": "multiply-accumulates (G)"}
_BUILTIN_DIRECTORY = Path(__file__).with_name("papers")
_STRICT_CONFIG = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _list_metrics(only_unbounded: bool = False) -> list[str]:
    """Return the metrics of all tasks and the size metrics, or if `only_unbounded` those that may exceed 1."""
    tasks = [t for t in map(get_task_class, TASKS) if not (only_unbounded and t.has_fraction_metrics)]
    return list({metric: None for task in tasks for metric in task.metric_labels} | SIZE_LABELS)


def _validate_metric(metric: str) -> str:
    if metric not in _list_metrics():
        raise ValueError(f"must be one of {', '.join(_list_metrics())}, got {metric!r}")
    return metric


class StudyRow(BaseModel):
    model_config = _STRICT_CONFIG
    name: str = Field(min_length=1)
    model: str = ""  # without one, the row only quotes published values
    set: dict[str, OptionValue] = {}
    published: dict[str, float] = {}
    note: str = ""

    @property
    def slug(self) -> str:
        return slugify(self.name)


class Study(BaseModel):
    model_config = _STRICT_CONFIG
    title: str
    measures: list[Annotated[str, AfterValidator(_validate_metric)]] = Field(min_length=1)
    rows: list[StudyRow] = Field(alias="row", min_length=1)
    source: str = ""  # of the published values
    layouts: list[str] = []  # of the data that the published values are from; on other data they are hidden
    note: str = ""
    percent: bool = False
    positive: str = ""  # class metrics are those of this class, not macro averages
    compare: str = ""  # the row whose difference from each other row is reported
    seeds: int = Field(3, ge=1)
    steps: int | None = Field(None, ge=1)
    recipe: str = "default"
    train: dict[str, str | int | float | list[str]] = {}  # the data, split and decision options of `train`
    set: dict[str, OptionValue] = {}

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        slugs, unbounded = [row.slug for row in self.rows], _list_metrics(only_unbounded=True)
        if clashing := [row.name for row in self.rows if slugs.count(row.slug) > 1]:
            raise ValueError(f"the row names {format_truncated_list(clashing)} must differ in a letter or digit")
        if not (runnable := [row.name for row in self.rows if row.model]):
            raise ValueError("at least one row must have a `model`")
        if self.compare not in ("", *runnable):
            raise ValueError(f"`compare` must name a row that has a model: {format_truncated_list(runnable, 20)}")
        if unknown := sorted(self.train.keys() - RunKeywords.__annotations__):
            raise ValueError(
                f"`train` has no key {', '.join(unknown)}. It takes "
                f"{', '.join(sorted(RunKeywords.__annotations__.keys() - {'fold', 'folds'}))}. "
                "A model's keys go in `set`, and a teacher is given by --teacher"
            )
        for row in self.rows:
            if unlisted := sorted(row.published.keys() - self.measures):
                raise ValueError(f"the row {row.name} publishes {', '.join(unlisted)}, which `measures` lacks")
            if row.set and not row.model:
                raise ValueError(f"the row {row.name} has `set` but no `model`")
            if not self.percent and any(value > 1 for key, value in row.published.items() if key not in unbounded):
                raise ValueError(f"the row {row.name} has a score above 1, which needs `percent = true`")
        return self


def slugify(name: str) -> str:
    """Return `name` in a form that is a valid file name on every platform, and that `--rows` accepts."""
    return re.sub(r"[\W_]+", "-", name.casefold()).strip("-")[:60]


def list_studies() -> list[str]:
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.toml"))


def read_study(name: PathLike) -> Study:
    """Read and validate the built-in study `name`, or the TOML file at that path."""
    path = _BUILTIN_DIRECTORY / f"{name}.toml" if name in list_studies() else Path(name)
    if not path.is_file():
        raise LesionkitError(f"There is no study '{name}'. Give a TOML file, or one of: {', '.join(list_studies())}.")
    try:
        return Study.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        messages = (
            f"{' '.join(str(key + 1 if isinstance(key, int) else key) for key in item['loc']) or 'study'}: "
            + item["msg"].removeprefix("Value error, ")
            for item in error.errors()
        )
        raise LesionkitError(f"{path} is invalid. Fix this: {format_truncated_list(messages, 3)}.") from error
    except ValueError as error:
        raise LesionkitError(f"{path} cannot be read ({error}). Save it as TOML, in UTF-8.") from error
