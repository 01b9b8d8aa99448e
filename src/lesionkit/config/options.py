"""The option groups that several calls share. Each field is the command-line option of the same name."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self, TypedDict, get_type_hints

from lesionkit.utils.arguments import convert_argument

# Determines augmentation and border cropping. "skin" has no canonical orientation, and "fundus" is a disc on black.
# "upright" images (clothes, objects) may be mirrored but not rotated, and "digits" may be neither.
Modality = Literal["skin", "fundus", "upright", "digits"]
OptionValue = bool | int | float | str  # of a `--set` key
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class OptionGroup:
    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> Self:
        """Build the group from the `keywords` that name its fields, with type checks. None selects the default."""
        values = {
            name: convert_argument(name, annotation, _normalize_value(name, keywords[name]))
            for name, annotation in get_type_hints(cls).items()
            if keywords.get(name) is not None
        }
        return cls(**values)

    def get_overrides(self) -> dict[str, object]:
        """Return the fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class DataOptions(OptionGroup):
    """How a dataset is read."""

    task: str | None = None
    classes: tuple[str, ...] = ()  # keep only these
    versus_rest: str | None = None  # two classes: this one, and "rest"
    target: str | None = None
    group: str | None = None  # a column, or "none"
    labels: str | None = None
    images: str | None = None
    masks: str | None = None
    kind: Modality | None = None


@dataclass(frozen=True)
class SplitOptions(OptionGroup):
    """How the images are split."""

    split: str | None = None  # a split.csv, or a run directory that holds one
    split_seed: int = 0
    protocol: str | None = None  # the name of a paper's protocol
    folds: int | None = None
    fold: int = 0


@dataclass(frozen=True)
class DecisionOptions(OptionGroup):
    """How probabilities become a prediction."""

    decision: str = "balanced"  # or "probable", or "argmax", the papers' rule: the highest raw score
    sensitivity: str | None = None  # an operating point, such as "mel=0.95"
    coverage: float = 0.9  # of the conformal sets


class DataKeywords(TypedDict, total=False):
    """The keyword arguments that become `DataOptions`."""

    task: str | None
    classes: str | Iterable[str | int] | None
    versus_rest: str | int | None
    target: str | None
    group: str | None
    labels: PathLike | None
    images: PathLike | None
    masks: PathLike | None
    kind: Modality | None


class SplitKeywords(DataKeywords, total=False):
    """The keyword arguments that become `DataOptions` and `SplitOptions`."""

    split: PathLike | None
    split_seed: int
    protocol: str | None
    folds: int | None
    fold: int | None


class RunKeywords(SplitKeywords, total=False):
    """The keyword arguments that become `DataOptions`, `SplitOptions` and `DecisionOptions`."""

    decision: str
    sensitivity: str | None
    coverage: float


def _normalize_value(name: str, value: object) -> object:
    if name == "classes" and isinstance(value, Iterable) and not isinstance(value, bytes):
        return tuple(map(_normalize_class_name, value.split(",") if isinstance(value, str) else value))
    if name == "versus_rest":
        return _normalize_class_name(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _normalize_class_name(name: object) -> object:
    """Convert `name` to text, so that the integer 0 selects the class "0"."""
    is_integer = isinstance(name, numbers.Integral) and not isinstance(name, bool)
    return str(name).strip() if is_integer or isinstance(name, str) else name
