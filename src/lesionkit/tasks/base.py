"""The interface between a task and the rest of the package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

from lesionkit.config.options import DecisionOptions
from lesionkit.data.class_names import find_class_index
from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.io.images import Geometry
from lesionkit.errors import LesionkitError
from lesionkit.metrics.bootstrap import BootstrapSamples, estimate_difference
from lesionkit.tasks.outcomes import Reference, align_outcomes, compute_subgroups
from lesionkit.tasks.prediction_tables import Row, write_prediction_table
from lesionkit.tasks.types import DecisionPolicy, ModelOutput, Outcomes, Plot, Prediction, Score, Tensor, get_metric
from lesionkit.utils.text import MetricEstimate, TextTable


class Task[TaskScore: Score](ABC):
    """What is learned and how it is measured. An exported model uses it too, so import torch only inside methods.

    Attributes:
        name: The value of `--task`, and the key in `registry.TASKS`.
        target_type: The annotation that the dataset must have.
        metric_labels: The display name of each metric, by its key in the score.
        primary_metric: The key of the metric that ranks runs.
        is_higher_better: Whether a higher primary metric is better.
        has_fraction_metrics: Whether every metric lies in [0, 1]. Otherwise the intervals are plain percentiles.
        subgroup_metrics: The metrics that are reported by sex, age and site.
        class_metrics: The metrics that `sample_metric` can restrict to one class.
        selection_metric_label: What `compute_selection_score` returns, in words.
        model_outputs: The task is offered for every model with one of these outputs.
        default_model: The model that is trained without `--model`.
        uses_decision_options: Whether `fit_policy` follows `--decision`.
        distillation_temperature: Divides a teacher's logits. None if the task does not support `--teacher`.
        report_template: The file in `tasks/templates` that extends report.html.
    """

    name: ClassVar[str]
    target_type: ClassVar[TargetType]
    metric_labels: ClassVar[Mapping[str, str]]
    primary_metric: ClassVar[str]
    is_higher_better: ClassVar[bool] = True
    has_fraction_metrics: ClassVar[bool] = True
    class_metrics: ClassVar[tuple[str, ...]] = ()
    model_outputs: ClassVar[tuple[ModelOutput, ...]] = ("logits",)
    default_model: ClassVar[str] = "dino"
    uses_decision_options: ClassVar[bool] = False
    distillation_temperature: ClassVar[float | None] = None
    report_template: ClassVar[str]
    subgroup_metrics: tuple[str, ...]
    selection_metric_label: str

    def __init__(self, classes: tuple[str, ...], mask_values: tuple[int, ...] = ()) -> None:
        self.classes, self.mask_values = classes, mask_values

    @property
    def output_names(self) -> tuple[str, ...]:
        """One name for each of the model's outputs."""
        return self.classes

    @property
    def is_dense(self) -> bool:
        """Whether outputs and targets have a value for each pixel."""
        return self.target_type is TargetType.MASK

    # Data

    @property
    def evaluation_tasks(self) -> tuple[str, ...]:
        """The tasks that `evaluate` may read other data for."""
        return (self.name,)

    def align_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the classes of this task, in their order."""
        from lesionkit.data.classes import align_classes

        return align_classes(dataset, self.classes)

    def encode_targets(self, dataset: Dataset, masks: np.ndarray | None) -> np.ndarray:
        """Return the targets [N,...], from `dataset.labels` or the resized class indices `masks` [N,S,S]."""
        return dataset.labels if masks is None else masks

    def match_outputs(self, source: "Task", modality: str) -> dict[int, int]:
        """Map the index of each output to that of the output of `source` whose weights `--init` copies."""
        names = source.output_names
        matches = (names.index(n) if n in names else find_class_index(n, names, modality) for n in self.output_names)
        return {index: match for index, match in enumerate(matches) if match is not None}

    # Training

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the batch's mean loss. `logits` are [B,outputs], in half precision under autocast. See `Batch`."""

    @abstractmethod
    def apply_activation(self, logits: Tensor) -> Tensor:
        """Return the outputs, such as probabilities, in the shape of `logits`. This becomes part of an export."""

    def reduce_validation_logits(self, logits: np.ndarray, target: np.ndarray) -> np.ndarray | float:
        """Return what `compute_selection_score` needs of one validation image: a scalar, or an array [outputs]."""
        return logits

    @abstractmethod
    def compute_selection_score(self, values: np.ndarray, targets: Sequence[np.ndarray]) -> float:
        """Rate a checkpoint from the reduced `values` [N,outputs]. The highest score selects the checkpoint."""

    # Decisions

    def validate_options(self, options: DecisionOptions) -> None:
        """Raise `LesionkitError`, before any training, for `options` that `fit_policy` cannot follow."""
        if options.sensitivity:
            raise LesionkitError(f"--sensitivity does not apply to the task {self.name}. Leave it out.")

    def select_calibration_images(self, validation: Dataset) -> np.ndarray:
        """Return a boolean mask [N] of the validation images that are held out from checkpoint selection."""
        return np.zeros(len(validation), bool)

    def create_default_policy(self) -> DecisionPolicy:
        """Return the policy that leaves the logits unchanged."""
        return DecisionPolicy((1.0,) * len(self.output_names), (0.0,) * len(self.output_names), decision="argmax")

    def fit_policy(
        self, logits: np.ndarray | None, validation: Dataset, training: Dataset, options: DecisionOptions
    ) -> DecisionPolicy:
        """Fit the policy to the `logits` [N,outputs] of all validation images. They are None for a dense task."""
        return self.create_default_policy()

    def validate_policy(self, policy: DecisionPolicy) -> None:
        """Raise `ValueError` if a stored `policy` does not fit this task."""
        optional_keys = [] if policy.coverage is None else ["set_thresholds"]
        self._require_value_per_output(policy, "scale", "shift", *optional_keys)
        for key in ("normal_class", "operating_class"):
            if getattr(policy, key) not in (None, *self.classes):
                raise ValueError(f"rule.{key} must be null or one of classes")

    @abstractmethod
    def create_prediction(
        self, outputs: np.ndarray, policy: DecisionPolicy, geometry: Geometry | None = None
    ) -> Prediction:
        """Return the prediction for one image's activated `outputs`. The caller sets `image` and `unfamiliar`."""

    def select_explained_output(self, prediction: Prediction) -> str:
        """Return the output that `explain` shows by default."""
        if probabilities := prediction.probabilities:
            names = [name for name in prediction.labels if name in probabilities]
            return max(names or probabilities, key=probabilities.__getitem__)
        return self.output_names[0]

    # Scoring

    def compute_reference(self, training_targets: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the arrays that the run stores for `build_outcomes`, from a sample of the training targets."""
        return {}

    @abstractmethod
    def build_outcomes(
        self, predictions: Iterable[Prediction], dataset: Dataset, policy: DecisionPolicy, reference: Reference
    ) -> Outcomes:
        """Return one row per image of `dataset`, with all that `compute_score` needs. See `tasks.outcomes`.

        `predictions` are in the order of `dataset`, and are consumed one at a time. `reference` is empty on other data.
        """

    @property
    def target_columns(self) -> list[str]:
        """The outcome columns that must be equal for two runs to be compared."""
        return []

    @abstractmethod
    def compute_score(self, outcomes: Outcomes) -> TaskScore:
        """Return every metric with its confidence interval, as plain JSON values."""

    @classmethod
    @abstractmethod
    def get_score_schema(cls) -> object:
        """Return the type that pydantic validates a stored score against."""

    def complete_score(self, score: TaskScore, read_outcomes: Callable[[], Outcomes]) -> TaskScore:
        """Return a stored `score` with the optional keys that it lacks, which `serve` and `export` use."""
        return score

    @abstractmethod
    def sample_metric(self, outcomes: Outcomes, metric: str, class_name: str = "") -> BootstrapSamples:
        """Return the bootstrap samples whose mean is `metric`, for `class_name` if it is one of `class_metrics`."""

    def get_baseline_metric(self, score: TaskScore, metric: str, class_name: str = "") -> MetricEstimate:
        """Return the baseline's value for what `sample_metric` samples."""
        return get_metric(score, "trivial", metric)

    def get_baseline_label(self, score: TaskScore) -> str:
        return cast(Mapping[str, Mapping[str, str]], score)["trivial"]["answer"]

    def estimate_paired_difference(self, outcomes: Outcomes, other_outcomes: Outcomes) -> MetricEstimate:
        """Return the primary metric of `outcomes` minus that of `other_outcomes`, which hold the same images."""
        first, second = align_outcomes(outcomes, other_outcomes, self.target_columns)
        return estimate_difference(*(self.sample_metric(table, self.primary_metric) for table in (first, second)))

    # Presentation

    @abstractmethod
    def describe_score(self, score: TaskScore, format_class: Callable[[str], str] = str) -> str:
        """Return the primary metric and its baseline as one sentence."""

    @abstractmethod
    def format_score(self, score: TaskScore) -> Sequence[str | TextTable]:
        """Return the tables and lines that the command line prints."""

    @abstractmethod
    def select_examples(self, outcomes: Outcomes) -> list[tuple[int, str]]:
        """Return the row index and caption of each image that the report shows."""

    @abstractmethod
    def build_plots(self, outcomes: Outcomes, score: TaskScore) -> list[Plot]:
        """Return the report's plots of the test results."""

    def build_report_context(self, outcomes: Outcomes, score: TaskScore) -> Mapping[str, object]:
        """Return further variables for `report_template`."""
        return {}

    @property
    def value_columns(self) -> list[str]:
        """The columns of the predictions table between `prediction` and `unfamiliar`."""
        return []

    def format_values(self, prediction: Prediction) -> Row:
        """Return the cells under `value_columns` for a readable image."""
        return []

    def build_response_fields(self, prediction: Prediction, score: TaskScore) -> Mapping[str, object]:
        """Return the fields of the server's response that `prediction` does not hold as they are sent."""
        return {}

    def write_predictions(self, predictions: Iterable[Prediction], path: Path, format: str = "table") -> None:
        """Write the output of `predict`."""
        if format != "table":
            raise LesionkitError(f"The task {self.name} has no format '{format}'. Leave out --format.")
        write_prediction_table(path, self.table_header, map(self.format_row, predictions))

    @property
    def table_header(self) -> list[str]:
        return ["image", "prediction", *self.value_columns, "unfamiliar", "error"]

    def format_row(self, prediction: Prediction) -> Row:
        """Return the cells under `table_header`. Text is not yet escaped for a spreadsheet."""
        if prediction.error:
            return [prediction.image, *[""] * (len(self.value_columns) + 2), prediction.error]
        values = self.format_values(prediction)
        return [prediction.image, prediction.prediction, *values, str(prediction.unfamiliar).lower(), ""]

    def _summarize_outcomes(
        self, outcomes: Outcomes, compute_metrics: Callable[[Outcomes], Mapping[str, object]]
    ) -> Score:
        """Return the keys that every score has. `compute_metrics` gives the metrics of one subgroup's rows."""
        return {
            "task": self.name,
            "headline": self.primary_metric,
            "classes": list(self.classes),
            "images": len(outcomes),
            "groups": int(outcomes["group"].nunique()),
            "unfamiliar": float(outcomes["unfamiliar"].mean()),
            "subgroups": compute_subgroups(outcomes, compute_metrics),
        }

    def _require_value_per_output(self, policy: DecisionPolicy, *keys: str) -> None:
        for key in keys:
            if len(getattr(policy, key)) != len(self.output_names):
                raise ValueError(f"rule.{key} must have {len(self.output_names)} values, one for each output")
