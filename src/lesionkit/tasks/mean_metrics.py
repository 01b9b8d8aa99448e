"""The base class of tasks whose metrics are computed for each image and then averaged."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypedDict, cast, get_type_hints

import numpy as np

from lesionkit.data.dataset import Dataset
from lesionkit.metrics.bootstrap import Bootstrap, BootstrapSamples
from lesionkit.metrics.classification import MAX_CURVE_POINTS
from lesionkit.tasks.base import Task
from lesionkit.tasks.outcomes import Reference, build_outcome_table, describe_estimate, get_groups, require_readable
from lesionkit.tasks.types import (
    DecisionPolicy,
    Metric,
    Outcomes,
    Plot,
    Prediction,
    PrimaryMetric,
    Score,
    Series,
    get_metric,
)
from lesionkit.utils.text import MetricEstimate, TextTable, format_estimate, join_labels

_EXAMPLES_PER_RANK = 3


class MeanMetricTask(Task[Score]):
    """Derives checkpoint selection, confidence intervals, a baseline, tables and the report from `compute_metrics`.

    The baseline predicts the mean training target for every image, so a target must be a valid output.

    Attributes:
        baseline_label: The baseline, in words.
    """

    baseline_label: ClassVar[str] = "the mean training target"
    report_template = "mean_metrics.html"
    _baseline_key: ClassVar[str] = "mean_target"

    def __init__(self, classes: tuple[str, ...], mask_values: tuple[int, ...] = ()) -> None:
        super().__init__(classes, mask_values)
        self.subgroup_metrics = (self.primary_metric,)
        self._primary_label = f"mean {self.metric_labels[self.primary_metric]}"
        self.selection_metric_label = self._primary_label if self.is_higher_better else f"negated {self._primary_label}"

    @abstractmethod
    def compute_metrics(self, prediction: Prediction, target: np.ndarray) -> Mapping[str, float]:
        """Return the value of each key of `metric_labels` for one image, whose `target` is from `encode_targets`."""

    def reduce_validation_logits(self, logits: np.ndarray, target: np.ndarray) -> float:
        import torch

        outputs = self.apply_activation(torch.from_numpy(logits)[None])[0].numpy()
        prediction = self.create_prediction(outputs, self.create_default_policy())
        return self.compute_metrics(prediction, target)[self.primary_metric]

    def compute_selection_score(self, values: np.ndarray, targets: Sequence[np.ndarray]) -> float:
        return float(values[:, 0].mean()) * (1 if self.is_higher_better else -1)

    def compute_reference(self, training_targets: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {self._baseline_key: np.atleast_1d(np.mean(training_targets, 0, np.float32))}

    def build_outcomes(
        self, predictions: Iterable[Prediction], dataset: Dataset, policy: DecisionPolicy, reference: Reference
    ) -> Outcomes:
        """Add a column for each metric, and `trivial_METRIC` for the baseline if `reference` has one."""
        dataset, rows, ood_flags = self.align_dataset(dataset), [], []
        load_target = self._create_target_loader(dataset)
        for index, prediction in enumerate(require_readable(predictions)):
            target = load_target(index, prediction)
            row: dict[str, object] = {**self.compute_metrics(prediction, target)}
            if not self.is_dense:
                labels = [dataset.classes[column] for column in np.flatnonzero(dataset.labels[index])]
                row = {"truth": join_labels(labels), "prediction": prediction.prediction} | row
            if self._baseline_key in reference:
                baseline = self.create_prediction(reference[self._baseline_key], policy, prediction.geometry)
                values = self.compute_metrics(baseline, target)
                row |= {f"trivial_{metric}": values[metric] for metric in self.metric_labels}
            rows.append(row)
            ood_flags.append(prediction.unfamiliar)
        return build_outcome_table(dataset, ood_flags, {key: [row[key] for row in rows] for key in rows[0]})

    @property
    def target_columns(self) -> list[str]:
        return [] if self.is_dense else ["truth"]

    def compute_score(self, outcomes: Outcomes) -> Score:
        """Return each metric's mean, and the baseline's under "trivial", which is None if no baseline was scored."""
        baseline = None
        if f"trivial_{self.primary_metric}" in outcomes:
            baseline = {"answer": self.baseline_label, **self._estimate_means(outcomes, self.metric_labels, "trivial_")}
        metrics = self._estimate_means(outcomes, self.metric_labels)
        summary = self._summarize_outcomes(outcomes, lambda rows: self._estimate_means(rows, self.subgroup_metrics))
        return cast(Score, {**summary, **metrics, "trivial": baseline})

    @classmethod
    def get_score_schema(cls) -> object:
        metrics = dict.fromkeys(cls.metric_labels, Metric) | {cls.primary_metric: PrimaryMetric}
        baseline = TypedDict("Baseline", {"answer": str, **metrics})  # type: ignore[misc]
        return TypedDict("MeanScore", {**get_type_hints(Score), **metrics, "trivial": baseline})  # type: ignore[operator]

    def sample_metric(self, outcomes: Outcomes, metric: str, class_name: str = "") -> BootstrapSamples:
        return self._sample_means(outcomes, [metric])

    def describe_score(self, score: Score, format_class: Callable[[str], str] = str) -> str:
        text = describe_estimate(score, self._primary_label, ".3f")
        if (baseline := self.get_baseline_metric(score, self.primary_metric)["value"]) is None:
            return f"{text}."
        return f"{text}, against {baseline:.3f} for predicting {self.baseline_label}."

    def format_score(self, score: Score) -> list[TextTable]:
        columns = self._get_score_columns(score)
        rows = (
            [label, *(format_estimate(get_metric(score, *keys, metric)) for keys in columns.values())]
            for metric, label in self.metric_labels.items()
        )
        return [TextTable(["", *columns], rows)]

    def select_examples(self, outcomes: Outcomes) -> list[tuple[int, str]]:
        """Return up to three each of the best, the median and the worst images, in that order."""
        values, label = outcomes[self.primary_metric].to_numpy(), self.metric_labels[self.primary_metric]
        order = np.argsort(-values if self.is_higher_better else values, kind="stable")
        count = min(max(len(order) // 3, 1), _EXAMPLES_PER_RANK)
        starts = {"Best": 0, "Median": (len(order) - count) // 2, "Worst": len(order) - count}
        ranks = {int(row): rank for rank, start in starts.items() for row in order[start : start + count]}
        return [(row, f"{rank}: {label} {values[row]:.3f}") for row, rank in ranks.items()]

    def build_plots(self, outcomes: Outcomes, score: Score) -> list[Plot]:
        """Return the quantile function of the primary metric, for the model and the baseline."""
        metric, label = self.primary_metric, self.metric_labels[self.primary_metric]
        fractions = np.linspace(0, 1, min(max(len(outcomes), 2), MAX_CURVE_POINTS)).tolist()
        series = [Series(fractions, np.nanquantile(outcomes[metric], fractions).tolist(), "model")]
        if f"trivial_{metric}" in outcomes:
            quantiles = np.nanquantile(outcomes[f"trivial_{metric}"], fractions).tolist()
            series.append(Series(fractions, quantiles, self.baseline_label, "baseline"))
        caption = f"The images in ascending order of {label}."
        return [Plot(f"{label} per image", "Fraction of the images", label, series, caption, self.has_fraction_metrics)]

    def _create_target_loader(self, dataset: Dataset) -> Callable[[int, Prediction], np.ndarray]:
        """Return a function from an image's index and prediction to the target that it is scored against."""
        targets = self.encode_targets(dataset, None)
        return lambda index, _: targets[index]

    def _get_score_columns(self, score: Score) -> dict[str, tuple[str, ...]]:
        """Return the heading of each printed column, with the keys that lead to its metrics in `score`."""
        return {"model (95% CI)": ()} | ({self.baseline_label: ("trivial",)} if score.get("trivial") else {})

    def _estimate_means(
        self, outcomes: Outcomes, metrics: Iterable[str], prefix: str = "", suffix: str = ""
    ) -> dict[str, MetricEstimate]:
        samples = self._sample_means(outcomes, [f"{prefix}{metric}{suffix}" for metric in metrics])
        return dict(zip(metrics, samples.estimate_each(), strict=True))

    def _sample_means(self, outcomes: Outcomes, columns: list[str]) -> BootstrapSamples:
        values = outcomes[columns].to_numpy(float)
        if self.has_fraction_metrics and ((values < 0) | (values > 1)).any():
            raise ValueError(f"{type(self).__name__} has a metric outside [0, 1]. Set has_fraction_metrics = False.")
        samples = Bootstrap(get_groups(outcomes)).sample_ratios({"means": (values, np.ones(values.shape))})["means"]
        return replace(samples, is_fraction=self.has_fraction_metrics)
