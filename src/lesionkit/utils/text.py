"""Formatting of counts, lists and metrics for messages, tables and pages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple, TypedDict

from lesionkit.errors import LesionkitError

LABEL_SEPARATOR = "; "


class MetricEstimate(TypedDict):
    """A metric with its 95% confidence interval. An undefined value or a missing interval is None."""

    value: float | None
    low: float | None
    high: float | None


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[object]]


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items and count the rest, as in 'a, b, c and 12 more'."""
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return (" " if all(text.endswith(".") for text in texts[:limit]) else ", ").join(texts[:limit]) + remainder


def join_labels(labels: Sequence[str]) -> str:
    return LABEL_SEPARATOR.join(labels) or "(none)"


def format_estimate(estimate: MetricEstimate) -> str:
    """Format `estimate` as '0.712 (0.655–0.764)', or as '0.712' if it has no confidence interval."""
    if estimate["value"] is None:
        return "undefined"
    interval = "" if estimate["low"] is None else f" ({estimate['low']:.3f}–{estimate['high']:.3f})"
    return f"{estimate['value']:.3f}{interval}"


def create_unknown_name_error(noun: str, name: str, known_names: Iterable[str], remedy: str) -> LesionkitError:
    """Return an error for `name` that suggests the most similar of `known_names`."""
    matches = get_close_matches(name.lower(), list(known_names))
    suggestion = f" Did you mean {' or '.join(matches)}?" if matches else ""
    return LesionkitError(f"There is no {noun} called {name!r}.{suggestion} {remedy}")
