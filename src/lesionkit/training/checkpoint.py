"""The state that resumes an interrupted run, as the bytes of one safetensors file."""

import json
from dataclasses import asdict, dataclass, field

import safetensors.torch
import torch

from lesionkit.models.serialization import Weights, copy_weights
from lesionkit.runs.manifest import History
from lesionkit.training.schedule import Schedule
from lesionkit.training.step import TrainingStep


@dataclass
class TrainingState:
    """The state at the end of an epoch, without generators: each epoch seeds its own. The field names are stored."""

    schedule: Schedule
    history: History = field(default_factory=list)
    validation_seconds: float = 0.0
    scaler: dict[str, float] = field(default_factory=dict)  # the `state_dict` of the gradient scaler

    @property
    def best_epoch(self) -> int:
        """The 1-based epoch with the highest validation score. Of equal ones the last, which has trained longest."""
        return int(max(reversed(self.history), key=lambda row: row["validation_score"], default={"epoch": 0})["epoch"])

    @property
    def seconds(self) -> float:
        return self.history[-1]["seconds"] if self.history else 0.0


def serialize_checkpoint(step: TrainingStep, state: TrainingState, best_weights: Weights) -> bytes:
    """Return `state`, `best_weights`, and the model, optimizer and gradient scaler of `step`."""
    tensors = {f"model/{name}": tensor for name, tensor in copy_weights(step.model).items()}
    tensors |= {f"best/{name}": tensor for name, tensor in best_weights.items()}
    for index, moments in step.optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor.cpu().contiguous() for name, tensor in moments.items()}
    state_json = bytearray(json.dumps(asdict(state) | {"scaler": step.scaler.state_dict()}).encode())
    return safetensors.torch.save(tensors | {"progress/json": torch.frombuffer(state_json, dtype=torch.uint8)})


def restore_checkpoint(step: TrainingStep, content: bytes) -> tuple[TrainingState, Weights]:
    """Load the model, optimizer and gradient scaler of `step` from `content`. Return the state and the best weights."""
    sections: dict[str, Weights] = {}
    for key, tensor in safetensors.torch.load(content).items():
        section, name = key.split("/", 1)
        sections.setdefault(section, {})[name] = tensor
    step.model.load_state_dict(sections["model"])
    optimizer_state = {int(key): value for key, value in sections.items() if key.isdigit()}
    step.optimizer.load_state_dict(step.optimizer.state_dict() | {"state": optimizer_state})
    for parameter, moments in step.optimizer.state.items():
        # The fused optimizer ignores strides, so each moment needs the memory format of its parameter.
        moments |= {name: torch.empty_like(parameter).copy_(moments[name]) for name in moments if name != "step"}
    fields = json.loads(sections["progress"]["json"].numpy().tobytes())
    step.scaler.load_state_dict(fields["scaler"])
    return TrainingState(**fields | {"schedule": Schedule(**fields["schedule"])}), sections["best"]
