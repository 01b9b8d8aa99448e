"""The table that `study` returns. The field names are the keys of `--json`."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["rerun", "quoted", "not run", "failed", "trivial", "difference"]  # "trivial" is the baseline


@dataclass(frozen=True)
class Cell:
    """One metric of one row, in the study's units. None is a missing value."""

    published: float | None = None
    mean: float | None = None
    sd: float | None = None  # the sample standard deviation over seeds
    low: float | None = None  # of the 95% confidence interval
    high: float | None = None


@dataclass(frozen=True)
class ResultRow:
    name: str
    status: Status
    cells: dict[str, Cell]  # by metric
    model: str = ""
    input_size: int | None = None
    runs: list[str] = field(default_factory=list)  # the paths of the finished runs, one per seed
    note: str = ""
    error: str = ""


@dataclass(frozen=True)
class StudyTable:
    title: str
    facts: list[str]  # the data, protocol and budget, as sentences
    measures: list[str]
    percent: bool
    rows: list[ResultRow]
