"""Aggregation of a study's finished runs into its table, with the conditions that are printed under it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from lesionkit.metrics.bootstrap import BootstrapSamples
from lesionkit.metrics.seeds import estimate_seed_difference, estimate_seed_mean, get_seed_values
from lesionkit.reporting.text import describe_data
from lesionkit.runs.directory import RunDirectory
from lesionkit.studies.declaration import SIZE_LABELS, Study, StudyRow
from lesionkit.studies.directory import StudyDirectory
from lesionkit.studies.results import Cell, ResultRow, Status, StudyTable
from lesionkit.utils.text import MetricEstimate, format_count
from lesionkit.workflows.resolution import ResolvedRun

_DIFFERENCE_NOTE = (
    "A difference is paired on the same test images. If both rows have several seeds, its confidence interval also "
    "covers the variance between seeds, and with only two it is very wide. If it includes 0, the difference is not "
    "statistically significant, which does not show that the rows are equal. Intervals are not corrected for multiple "
    "comparisons."
)


class StudyTableBuilder:
    """Builds the table of `study` from the runs in `directory`. `resolved` has the data and the task of all rows."""

    def __init__(self, study: Study, resolved: ResolvedRun, directory: StudyDirectory) -> None:
        self.study, self.resolved, self.task, self.directory = study, resolved, resolved.task, directory
        self.shows_published = not study.layouts or resolved.dataset.layout in study.layouts
        self._get_samples = cache(self._sample_run)  # the table is rebuilt after every run

    def build_table(self, errors: Mapping[str, str]) -> StudyTable:
        """Return the table of the runs that have finished. `errors` has the message of each failed row, by its slug."""
        study, conditions = self.study, self._describe_conditions()
        runs = {
            row.name: [run for run in self.directory.list_runs(row.slug) if row.model and run.is_finished]
            for row in study.rows
        }
        rows = [self._build_row(row, runs[row.name], errors.get(row.slug, "")) for row in study.rows]
        finished_names = [name for name in runs if runs[name]]
        if finished_names:  # all runs have the same split, and thus the same baseline
            rows.append(self._build_baseline_row(runs[finished_names[0]][0]))
        if study.compare in finished_names and len(finished_names) > 1:
            rows += [self._build_difference_row(name, runs) for name in finished_names if name != study.compare]
            conditions.append(_DIFFERENCE_NOTE)
        title = study.title if self.shows_published else f"On other data: the rows of the study “{study.title}”"
        return StudyTable(title, conditions, list(study.measures), study.percent, rows)

    def _build_row(self, row: StudyRow, runs: Sequence[RunDirectory], error: str) -> ResultRow:
        cells, input_size = dict.fromkeys(self.study.measures, Cell()), None
        if runs:
            manifest = runs[0].read_finished_manifest()
            training, input_size = manifest.training, manifest.preprocessing.size
            assert training is not None
            sizes = {"parameters": training.parameters / 1e6, "operations": training.multiply_accumulates / 1e9}
            cells = self._build_cells(lambda metric: self._average_seeds(self._list_samples(runs, metric)))
            cells |= {metric: Cell(mean=size) for metric, size in sizes.items() if metric in cells}
        if self.shows_published:
            cells |= {metric: replace(cells[metric], published=value) for metric, value in row.published.items()}
        status: Status = "quoted" if not row.model else "failed" if error else "rerun" if runs else "not run"
        return ResultRow(row.name, status, cells, row.model, input_size, [str(r.path) for r in runs], row.note, error)

    def _build_baseline_row(self, run: RunDirectory) -> ResultRow:
        def build_cell(metric: str) -> Cell:
            estimate = self.task.get_baseline_metric(score, metric, self.study.positive)
            return self._create_cell({**estimate, "low": None, "high": None})

        score = run.metrics()["test"]
        return ResultRow(f"Always {self.task.get_baseline_label(score)}", "trivial", self._build_cells(build_cell))

    def _build_difference_row(self, other_name: str, runs: Mapping[str, Sequence[RunDirectory]]) -> ResultRow:
        def build_cell(metric: str) -> Cell:
            samples = (self._list_samples(runs[name], metric) for name in (self.study.compare, other_name))
            return self._create_cell(estimate_seed_difference(*samples))

        return ResultRow(f"{self.study.compare} minus {other_name}", "difference", self._build_cells(build_cell))

    def _build_cells(self, build_cell: Callable[[str], Cell]) -> dict[str, Cell]:
        return {metric: Cell() if metric in SIZE_LABELS else build_cell(metric) for metric in self.study.measures}

    def _average_seeds(self, samples: Sequence[BootstrapSamples]) -> Cell:
        estimate = estimate_seed_mean(samples)
        has_variance = len(samples) > 1 and estimate["value"] is not None
        return self._create_cell(estimate, float(np.std(get_seed_values(samples), ddof=1)) if has_variance else None)

    def _create_cell(self, estimate: MetricEstimate, standard_deviation: float | None = None) -> Cell:
        values = estimate["value"], standard_deviation, estimate["low"], estimate["high"]
        return Cell(None, *(value and value * (100 if self.study.percent else 1) for value in values))

    def _list_samples(self, runs: Sequence[RunDirectory], metric: str) -> list[BootstrapSamples]:
        return [self._get_samples(run)[metric] for run in runs]

    def _sample_run(self, run: RunDirectory) -> dict[str, BootstrapSamples]:
        outcomes, metrics = run.read_outcomes("test"), self.study.measures - SIZE_LABELS.keys()
        return {metric: self.task.sample_metric(outcomes, metric, self.study.positive) for metric in metrics}

    def _describe_conditions(self) -> list[str]:
        study, config = self.study, self.resolved.config
        budget = f"{format_count(study.steps, 'step')} per run" if study.steps else "each recipe's epochs"
        options = "".join(f", {key}={value}" for key, value in study.set.items())
        decision = f" Decision rule: {config.decision_options.decision}." * self.task.uses_decision_options
        conditions = [
            *describe_data(self.resolved.data.create_summary()),
            f"Budget: {budget}, with each model's {study.recipe} recipe{' if it has one' * (study.recipe == 'paper')}"
            f"{options}. The epoch is selected on validation data.{decision}",
            config.teacher and f"Every run is distilled from {config.teacher}.",
            f"Ours is the mean over seeds on one test split{', in percent' * study.percent}, ± the standard deviation "
            "of several seeds. Parentheses give the mean's 95% confidence interval over the test images.",
        ]
        if set(study.measures) & set(self.task.class_metrics):
            scope = f"those of {study.positive}" if study.positive else "macro averages"
            conditions.append(f"Class metrics are {scope}.")
        if study.source and not self.shows_published:
            conditions.append(f"No published value is shown: they are from {study.layouts[0]}, and this is other data.")
        elif study.source:
            has_other_split = study.train.get("protocol") != config.split_options.protocol
            conditions.append(
                f"Published values are from {study.source}. A blank cell is a value that we do not have. "
                "They are from the whole dataset at full resolution, so check the counts above. "
                "A quoted row was not rerun." + " Ours are on a different split." * has_other_split
            )
        return [condition for condition in (*conditions, study.note) if condition]
