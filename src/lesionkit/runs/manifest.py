"""The content of run.json and history.csv. The field names are the stored keys."""

from dataclasses import asdict, dataclass, replace
from typing import NotRequired, TypedDict

from lesionkit.config.run_config import NO_PHOTOGRAPHS, RunConfig
from lesionkit.data.dataset import DataSummary
from lesionkit.data.io.images import Preprocessing
from lesionkit.runs.card import FORMAT_VERSION, ModelCard
from lesionkit.tasks.base import Task
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import DecisionPolicy

Digests = TypedDict(
    "Digests",
    {
        "the set of images": str,
        "the content of the images": str,
        "the labels": str,
        "the split": str,
        "the teacher": NotRequired[str],
    },
)
History = list[dict[str, float]]  # per epoch: epoch, steps, seconds, learning_rate, loss, validation_score


class MachineInfo(TypedDict):
    device: str
    precision: str
    ranks: int  # the number of DDP processes
    threads: int


@dataclass(frozen=True)
class TrainingStatistics:
    steps: int
    epochs: int
    best_epoch: int
    seconds: float
    images_per_second: float
    parameters: int
    multiply_accumulates: int
    prediction_milliseconds: float  # per test image, on the training device, without decoding
    weights_sha256: str


@dataclass(frozen=True)
class RunManifest:
    """Written before the first step, and again with `rule` and `training` as the run's last write."""

    command: str  # reproduces the run
    settings: RunConfig
    classes: tuple[str, ...]
    mask_values: tuple[int, ...]
    preprocessing: Preprocessing
    data: DataSummary
    digests: Digests  # let a resumed run detect a change of its data
    machine: MachineInfo
    versions: dict[str, str]
    rule: DecisionPolicy | None = None
    training: TrainingStatistics | None = None

    def to_json(self) -> dict[str, object]:
        return {"format": FORMAT_VERSION, **asdict(self)}

    @property
    def should_show_images(self) -> bool:
        return not self.command.endswith(f" {NO_PHOTOGRAPHS}")

    def find_changes(self, config: RunConfig, digests: Digests) -> list[str]:
        """Describe each difference that prevents `config` and `digests` from resuming this run."""
        stored_config = self.settings
        if f" --steps {','.join(map(str, config.steps))} " in self.command:
            # The command of a finished timed run has the steps that it took in place of its minutes.
            stored_config = replace(stored_config, minutes=None, steps=config.steps)
        return config.describe_changes(stored_config) or self.find_data_changes(digests)

    def find_data_changes(self, digests: Digests) -> list[str]:
        return [f"{name} changed" for name, digest in digests.items() if self.digests.get(name) != digest]

    def create_task(self) -> Task:
        return create_task(self.data["task"], self.classes, self.mask_values)

    def create_card(self) -> ModelCard:
        assert self.rule is not None
        model, task, modality = self.settings.model, self.data["task"], self.data["kind"]
        return ModelCard(model, task, modality, self.classes, self.mask_values, self.preprocessing, self.rule)
