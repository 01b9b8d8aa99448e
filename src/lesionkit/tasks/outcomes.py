"""The table of per-image outcomes, from which every score is computed.

Every task's table starts with these columns:

    image, group, patient, sex, age, site    text; "" if the data has no value
    unfamiliar                               1 if the image is out-of-distribution, else 0

A column for one class is named "prefix:class", so a class name cannot collide with another column. Columns outside
TEXT_COLUMNS are numeric. The tables of several folds can be concatenated and scored as one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from lesionkit.data.dataset import Dataset
from lesionkit.errors import LesionkitError
from lesionkit.tasks.types import Outcomes, Prediction, Score, Subgroup, get_metric
from lesionkit.utils.outputs import OutputType
from lesionkit.utils.spreadsheet import unescape_formula, write_csv
from lesionkit.utils.text import format_count, format_truncated_list

_DATASET_COLUMNS = ("image", "group", "patient", "sex", "age", "site")
TEXT_COLUMNS = (*_DATASET_COLUMNS, "truth", "prediction", "most_probable", "operating_class")
AGE_BANDS = ("under 20", "20 to 39", "40 to 59", "60 to 79", "80 and over")
MAX_SUBGROUPS = 20
Reference = Mapping[str, np.ndarray]  # what `Task.compute_reference` stored about the training targets


def require_readable(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield `predictions`, and raise for an unreadable image, since skipping it would bias the score."""
    for prediction in predictions:
        if prediction.error:
            raise LesionkitError(f"Cannot score {prediction.image}: {prediction.error}")
        yield prediction


def build_outcome_table(dataset: Dataset, ood_flags: Sequence[bool], task_columns: Mapping[str, object]) -> Outcomes:
    import pandas as pd

    columns = {name: dataset.rows[name].astype(str).tolist() for name in _DATASET_COLUMNS}
    return pd.DataFrame({**columns, "unfamiliar": np.array(ood_flags, np.int8), **task_columns})


def write_outcomes(outcomes: Outcomes, path: Path, output_type: OutputType | None = None) -> None:
    write_csv(path, list(outcomes.columns), outcomes.itertuples(index=False, name=None), output_type)


def read_outcomes(path: Path) -> Outcomes:
    import pandas as pd

    columns = pd.read_csv(path, dtype=str, na_filter=False).items()
    return pd.DataFrame(
        {name: cells.map(unescape_formula) if name in TEXT_COLUMNS else cells.astype(float) for name, cells in columns}
    )


def get_groups(outcomes: Outcomes) -> np.ndarray:
    return outcomes["group"].to_numpy(str)


def align_outcomes(first: Outcomes, second: Outcomes, target_columns: list[str]) -> tuple[Outcomes, Outcomes]:
    """Return both tables in one order and with the groups of `first`, for a paired comparison."""
    first, second = first.sort_values("image"), second.sort_values("image")
    if first["image"].tolist() != second["image"].tolist():
        unpaired = format_truncated_list(sorted(set(first["image"]) ^ set(second["image"])))
        raise LesionkitError(f"The runs were not tested on the same images ({unpaired}). Train both with one --split.")
    if not np.array_equal(first[target_columns], second.reindex(columns=target_columns)):
        raise LesionkitError("The runs were tested against different labels. Train both on the same classes.")
    return first, second.assign(group=get_groups(first))


def compute_subgroups(
    outcomes: Outcomes, compute_metrics: Callable[[Outcomes], Mapping[str, object]]
) -> dict[str, list[Subgroup]]:
    """Apply `compute_metrics` to the rows of each sex, age band and site. Blank cells form the subgroup "unknown"."""
    subgroups = {}
    for column in ("sex", "age", "site"):
        names = _assign_age_bands(outcomes) if column == "age" else _assign_categories(outcomes, column)
        if (distinct := set(names)) != {"unknown"}:
            order = [band for band in AGE_BANDS if band in distinct] + sorted(distinct - set(AGE_BANDS))
            subgroups[column] = [
                cast(
                    Subgroup,
                    {"name": name, "images": len(rows), "groups": rows["group"].nunique(), **compute_metrics(rows)},
                )
                for name, rows in ((name, outcomes[names == name]) for name in order)
            ]
    return subgroups


def describe_estimate(score: Score, label: str, format_spec: str) -> str:
    """Return 'On 1,500 images in 1,120 groups, LABEL is 61.0% (95% confidence interval 55.2% to 66.9%)'."""
    groups = f" in {format_count(score['groups'], 'group')}" if score["groups"] < score["images"] else ""
    subject = f"On {format_count(score['images'], 'image')}{groups}, {label} is"
    estimate = get_metric(score, score["headline"])
    if estimate["value"] is None:
        return f"{subject} undefined"
    interval = f"{estimate['low']:{format_spec}} to {estimate['high']:{format_spec}}"
    return f"{subject} {estimate['value']:{format_spec}} (95% confidence interval {interval})"


def _assign_age_bands(outcomes: Outcomes) -> np.ndarray:
    import pandas as pd

    years = pd.to_numeric(outcomes["age"].str.replace(",", "."), errors="coerce").to_numpy(float)
    bands = np.array(AGE_BANDS)[np.digitize(years, [20, 40, 60, 80])]
    return np.where(years >= 0, bands, "unknown")


def _assign_categories(outcomes: Outcomes, column: str) -> np.ndarray:
    names = outcomes[column].str.strip().str.lower().replace("", "unknown")
    return names.where(names.isin(names.value_counts().index[:MAX_SUBGROUPS]), "other").to_numpy(str)
