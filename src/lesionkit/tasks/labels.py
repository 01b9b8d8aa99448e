"""The scoring that single-label and multi-label classification share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, cast

import numpy as np
from pydantic import AfterValidator

from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.metrics.bootstrap import RESAMPLE_COUNT, Bootstrap, BootstrapSamples
from lesionkit.metrics.calibration import clip_infinite_logits, compute_calibration_error
from lesionkit.metrics.classification import CLASS_METRICS, sample_decision_metrics
from lesionkit.metrics.precision_bins import PrecisionBin, compute_precision_bins, find_precision_bin
from lesionkit.tasks.label_decisions import LabelDecisions
from lesionkit.tasks.label_presentation import METRIC_LABELS, build_label_plots, format_label_score
from lesionkit.tasks.label_scores import ConformalMetrics, LabelScore, OperatingPoint, check_label_score
from lesionkit.tasks.outcomes import Reference, build_outcome_table, describe_estimate, get_groups, require_readable
from lesionkit.tasks.types import DecisionPolicy, Outcomes, Plot, Prediction, get_metric
from lesionkit.utils.text import LABEL_SEPARATOR, MetricEstimate, TextTable, join_labels

_MAX_EXAMPLES = 12


class LabelTask(LabelDecisions):
    """Targets and decisions are boolean [images,classes]. Subclasses differ in how probabilities become decisions."""

    metric_labels = METRIC_LABELS
    primary_metric = "balanced_accuracy"
    subgroup_metrics = ("balanced_accuracy", "accuracy")
    class_metrics = CLASS_METRICS
    selection_metric_label = "mean of balanced accuracy and macro AUC"
    _score_type: ClassVar[type] = LabelScore
    _baseline_template: ClassVar[str]

    @abstractmethod
    def _select_confidences(self, probabilities: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities whose calibration is measured, and whether each event occurred."""

    def compute_selection_score(self, values: np.ndarray, targets: Sequence[np.ndarray]) -> float:
        """Average balanced accuracy, which jumps with each image of a rare class, with the steadier AUC."""
        probabilities, labels = self._compute_probabilities(clip_infinite_logits(values)), np.asarray(targets, bool)
        bootstrap = Bootstrap(np.arange(len(labels)), resample_count=0)
        decisions = self._select_most_probable(probabilities)
        metrics = sample_decision_metrics(bootstrap, labels, decisions, self._is_multilabel)
        samples = metrics[self.primary_metric], bootstrap.sample_auc(labels, probabilities)
        return float(np.mean([0.5 if (value := s.estimate_mean()["value"]) is None else value for s in samples]))

    def build_outcomes(
        self, predictions: Iterable[Prediction], dataset: Dataset, policy: DecisionPolicy, reference: Reference
    ) -> Outcomes:
        """Add these columns:

        truth, prediction, most_probable     text; several labels are joined by "; ", and none is "(none)"
        promised_coverage                    of the conformal sets; NaN if there are none
        operating_class                      "" without an operating point
        operating_sensitivity                the requested value, or NaN
        operating_promised                   1 or 0
        p:CLASS                              calibrated probability
        true:CLASS, decided:CLASS, set:CLASS, trivial:CLASS      1 or 0; "trivial" is the majority-class baseline
        """
        labels, rows = self.align_dataset(dataset).labels, list(require_readable(predictions))
        baseline = self._select_most_probable(np.array(policy.frequencies))
        matrices = {
            "p": np.array([[(row.probabilities or {})[name] for name in self.classes] for row in rows]),
            "true": labels.astype(np.int8),
            "decided": np.array([[name in row.labels for name in self.classes] for row in rows], np.int8),
            "set": np.array([[name in (row.conformal_set or ()) for name in self.classes] for row in rows], np.int8),
            "trivial": np.tile(baseline, (len(dataset), 1)).astype(np.int8),
        }
        columns: dict[str, object] = {
            "truth": [join_labels(self._get_names(row)) for row in labels],
            "prediction": [row.prediction for row in rows],
            "most_probable": [row.most_probable for row in rows],
            "promised_coverage": policy.coverage or np.nan,
            "operating_class": policy.operating_class or "",
            "operating_sensitivity": policy.operating_sensitivity or np.nan,
            "operating_promised": int(policy.operating_promised),
        }
        for prefix, matrix in matrices.items():
            columns |= {f"{prefix}:{name}": column for name, column in zip(self.classes, matrix.T, strict=True)}
        return build_outcome_table(dataset, [row.unfamiliar for row in rows], columns)

    @property
    def target_columns(self) -> list[str]:
        return [f"true:{name}" for name in self.classes]

    def compute_score(self, outcomes: Outcomes) -> LabelScore:
        targets, probabilities = self._get_matrix(outcomes, "true"), self._get_matrix(outcomes, "p")
        auc = Bootstrap(get_groups(outcomes)).sample_auc(targets, probabilities)
        chance_auc = BootstrapSamples(np.where(np.isnan(auc.values[:, :1]), np.nan, 0.5), auc.effective_group_counts)
        baseline = join_labels(self._get_names(self._get_matrix(outcomes, "trivial").mean(0) >= 0.5))
        metrics = self._estimate_metrics(outcomes, "decided", auc, RESAMPLE_COUNT)
        score = {
            **self._summarize_outcomes(outcomes, self._estimate_subgroup_metrics),
            **metrics,
            "most_probable": self._estimate_metrics(outcomes, "most_probable", auc, RESAMPLE_COUNT),
            "trivial": {"answer": baseline} | self._estimate_metrics(outcomes, "trivial", chance_auc, 0),
            "ece": compute_calibration_error(*self._select_confidences(probabilities, targets)),
            "conformal": self._estimate_coverage(outcomes),
            "operating_point": _get_operating_point(outcomes, metrics),
            "precision_bins": self._compute_precision_bins(outcomes),
        }
        return cast(LabelScore, score)

    @classmethod
    def get_score_schema(cls) -> object:
        return Annotated[cls._score_type, AfterValidator(check_label_score)]

    def complete_score(self, score: LabelScore, read_outcomes: Callable[[], Outcomes]) -> LabelScore:
        if "precision_bins" in score:
            return score
        return {**score, "precision_bins": self._compute_precision_bins(read_outcomes())}

    def sample_metric(self, outcomes: Outcomes, metric: str, class_name: str = "") -> BootstrapSamples:
        targets = self._get_matrix(outcomes, "true")
        if metric == "auc":
            samples = Bootstrap(get_groups(outcomes)).sample_auc(targets, self._get_matrix(outcomes, "p"))
        else:
            samples = self._sample_decisions(outcomes, "decided")[metric]
        if metric not in CLASS_METRICS:
            return samples
        return samples[np.array([self.classes.index(class_name)]) if class_name else np.flatnonzero(targets.any(0))]

    def get_baseline_metric(self, score: LabelScore, metric: str, class_name: str = "") -> MetricEstimate:
        keys = () if metric not in CLASS_METRICS else ("per_class", class_name) if class_name else ("macro",)
        return get_metric(score, "trivial", *keys, metric)

    def describe_score(self, score: LabelScore, format_class: Callable[[str], str] = str) -> str:
        text, baseline = describe_estimate(score, "balanced accuracy", ".1%"), score["trivial"]
        if (value := baseline["balanced_accuracy"]["value"]) is None:
            return f"{text}."
        if value == 0:  # the majority class of the training data is absent
            class_count = sum(metrics["images"] > 0 for metrics in score["per_class"].values())
            return f"{text}, against {1 / class_count:.1%} by chance."
        labels = join_labels([format_class(name) for name in baseline["answer"].split(LABEL_SEPARATOR)])
        return f"{text}, against {value:.1%} for {self._baseline_template.format(labels)}."

    def format_score(self, score: LabelScore) -> list[str | TextTable]:
        return format_label_score(score)

    def select_examples(self, outcomes: Outcomes) -> list[tuple[int, str]]:
        """Return up to twelve errors, the most confident first, and at most one per group."""
        targets, decisions, probabilities = (self._get_matrix(outcomes, key) for key in ("true", "decided", "p"))
        confidence = np.where(decisions & ~targets, probabilities, -1)
        if self._is_multilabel:
            confidence = np.where(targets & ~decisions, 1 - probabilities, confidence)
        order = np.argsort(-confidence.max(1), kind="stable")
        order = order[confidence.max(1)[order] >= 0]
        order = order[~outcomes["group"].iloc[order].duplicated().to_numpy()][:_MAX_EXAMPLES]
        return [
            (
                int(row),
                f"{outcomes['truth'].iloc[row]}, predicted as {outcomes['prediction'].iloc[row]} "
                f"({self.classes[label]} at {probabilities[row, label]:.0%})",
            )
            for row, label in zip(order, confidence[order].argmax(1), strict=True)
        ]

    def build_plots(self, outcomes: Outcomes, score: LabelScore) -> list[Plot]:
        targets, probabilities = self._get_matrix(outcomes, "true"), self._get_matrix(outcomes, "p")
        return build_label_plots(score, targets, probabilities, self._select_confidences(probabilities, targets))

    def build_response_fields(self, prediction: Prediction, score: LabelScore) -> Mapping[str, object]:
        """Return "precision_bins": the bin of `score` for each predicted class that has one."""
        if prediction.unfamiliar or prediction.probabilities is None or "precision_bins" not in score:
            return {}
        probabilities = prediction.probabilities
        most_probable = self._get_names(self._select_most_probable(np.array(list(probabilities.values()))))
        bins = {
            name: find_precision_bin(score["precision_bins"][name], probabilities[name], name in most_probable)
            for name in prediction.labels
        }
        return {"precision_bins": {name: precision_bin for name, precision_bin in bins.items() if precision_bin}}

    @property
    def _is_multilabel(self) -> bool:
        return self.target_type is TargetType.MULTI_LABEL

    def _get_matrix(self, outcomes: Outcomes, prefix: str) -> np.ndarray:
        """Return the columns `prefix`:CLASS as [images,classes]. "most_probable" is derived from "p"."""
        if prefix == "most_probable":
            return self._select_most_probable(self._get_matrix(outcomes, "p"))
        return outcomes[[f"{prefix}:{name}" for name in self.classes]].to_numpy(float if prefix == "p" else bool)

    def _sample_decisions(
        self, outcomes: Outcomes, prefix: str, resample_count: int = RESAMPLE_COUNT
    ) -> dict[str, BootstrapSamples]:
        targets, decisions = self._get_matrix(outcomes, "true"), self._get_matrix(outcomes, prefix)
        bootstrap = Bootstrap(get_groups(outcomes), resample_count)
        return sample_decision_metrics(bootstrap, targets, decisions, self._is_multilabel)

    def _estimate_metrics(
        self, outcomes: Outcomes, prefix: str, auc: BootstrapSamples, resample_count: int
    ) -> dict[str, object]:
        """Return the keys of `ModelMetrics` for the decisions in the columns `prefix`."""
        samples = self._sample_decisions(outcomes, prefix, resample_count) | {"auc": auc}
        counts = self._get_matrix(outcomes, "true").sum(0)
        per_class = {metric: samples[metric].estimate_each() for metric in CLASS_METRICS}
        return {
            **{metric: samples[metric].estimate_mean() for metric in self.subgroup_metrics},
            "macro": {metric: samples[metric][counts > 0].estimate_mean() for metric in CLASS_METRICS},
            "per_class": {
                name: {"images": int(counts[index]), **{metric: per_class[metric][index] for metric in CLASS_METRICS}}
                for index, name in enumerate(self.classes)
            },
        }

    def _estimate_subgroup_metrics(self, outcomes: Outcomes) -> dict[str, object]:
        samples, targets = self._sample_decisions(outcomes, "decided"), self._get_matrix(outcomes, "true")
        return {"classes": int(targets.any(0).sum()), **{m: samples[m].estimate_mean() for m in self.subgroup_metrics}}

    def _estimate_coverage(self, outcomes: Outcomes) -> ConformalMetrics | None:
        outcomes = outcomes[outcomes["promised_coverage"].notna()]  # a fold may have had too few images for sets
        if outcomes.empty:
            return None
        targets, sets = self._get_matrix(outcomes, "true"), self._get_matrix(outcomes, "set")
        ratios = {"overall": ((targets & sets).sum(1), targets.sum(1)), "per_class": (targets & sets, targets)}
        samples = Bootstrap(get_groups(outcomes)).sample_ratios(ratios)
        return {
            "promised": float(outcomes["promised_coverage"].min()),
            "coverage": samples["overall"].estimate_mean(),
            "size": float(sets.sum(1).mean()),
            "per_class": dict(zip(self.classes, samples["per_class"].estimate_each(), strict=True)),
        }

    def _compute_precision_bins(self, outcomes: Outcomes) -> dict[str, list[PrecisionBin]]:
        """Return each class's bins. Out-of-distribution images are excluded, since no decision is shown for them."""
        outcomes = outcomes[outcomes["unfamiliar"] == 0]
        targets, decisions, probabilities = (self._get_matrix(outcomes, key) for key in ("true", "decided", "p"))
        most_probable, groups = self._select_most_probable(probabilities), get_groups(outcomes)
        return {
            name: compute_precision_bins(
                probabilities[mask, index], most_probable[mask, index], targets[mask, index], groups[mask]
            )
            for index, (name, mask) in enumerate(zip(self.classes, decisions.T, strict=True))
        }


def _get_operating_point(outcomes: Outcomes, metrics: Mapping[str, object]) -> OperatingPoint | None:
    if not (name := max(outcomes["operating_class"])):
        return None
    return {
        "class": name,
        "asked": float(outcomes["operating_sensitivity"].min()),
        "promised": bool(outcomes["operating_promised"].all()),
        "sensitivity": get_metric(metrics, "per_class", name, "recall"),
        "specificity": get_metric(metrics, "per_class", name, "specificity"),
    }
