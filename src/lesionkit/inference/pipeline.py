"""A trained model with its pre- and postprocessing, as PyTorch modules. An export is the graph of `Pipeline`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lesionkit.data.dataset import PIXELS
from lesionkit.hardware import autocast
from lesionkit.inference.loop import Backend
from lesionkit.inference.ood import OODDetector
from lesionkit.models.serialization import load_run_model
from lesionkit.models.spec import Inputs, ModelSpec, call_model, convert_pixels
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.base import Task
from lesionkit.tasks.types import DecisionPolicy

_FLIP_AXES = {"skin": (2, 3), "fundus": (3,), "upright": (3,)}  # digits are never flipped


class LogitModel(nn.Module):
    """Named inputs -> float32 logits. Capsule activations become logits too, so one calibration serves every model."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.spec = model, spec

    def forward(self, inputs: Inputs) -> Tensor:
        scores = call_model(self.model, inputs).float()
        if self.spec.output != "activations":
            return scores
        activations = scores.clamp(1e-4, 1 - 1e-4)
        return (activations / (1 - activations)).log()


class TestTimeAugmentation(nn.Module):
    """Named inputs -> logits, averaged over the image and its flip, if `is_enabled` and `modality` allows one."""

    def __init__(self, model: LogitModel, modality: str, is_enabled: bool) -> None:
        super().__init__()
        self.model, self.axes = model, _FLIP_AXES.get(modality) if is_enabled else None

    def forward(self, inputs: Inputs) -> Tensor:
        if self.axes is None:
            return self.model(inputs)
        # The original and the flipped images form one batch, so that an export contains the model's graph once.
        flipped = {**inputs, PIXELS: inputs[PIXELS].flip(self.axes)}
        logits = self.model({name: torch.cat([value, flipped[name]]) for name, value in inputs.items()})
        original, augmented = logits.unflatten(0, (2, -1))
        return (original + (augmented.flip(self.axes) if augmented.ndim == 4 else augmented)) / 2


class Pipeline(nn.Module):
    """Named inputs with uint8 pixels [B,S,S,3] -> the task's calibrated outputs, and OOD scores [B]."""

    def __init__(self, model: nn.Module, detector: OODDetector, task: Task, policy: DecisionPolicy) -> None:
        super().__init__()
        self.model, self.detector, self.task = model, detector, task
        shape = (-1, 1, 1) if task.is_dense else (-1,)
        self.scale = nn.Buffer(torch.tensor(policy.scale, dtype=torch.float32).view(shape))
        self.shift = nn.Buffer(torch.tensor(policy.shift, dtype=torch.float32).view(shape))
        self.eval()

    def compute_logits(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the uncalibrated logits and the OOD scores."""
        inputs = convert_inputs(inputs)
        return self.model(inputs), self.detector(inputs[PIXELS])

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """Return the task's activation of the temperature-scaled `logits`."""
        return self.task.apply_activation(logits * self.scale + self.shift)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        logits, ood_scores = self.compute_logits(inputs)
        return self.calibrate_logits(logits), ood_scores


def convert_inputs(inputs: Inputs) -> Inputs:
    """Return `inputs` with the uint8 pixels [B,S,S,3] converted to float32 [B,3,S,S] in [0, 1]."""
    return {**inputs, PIXELS: convert_pixels(inputs[PIXELS])}


def create_torch_backend(
    function: Callable[[Inputs], Sequence[Tensor]], device: torch.device, precision: str = "float32"
) -> Backend:
    """Return a backend that runs `function` on `device`, without gradients."""

    @torch.no_grad()
    def run_batch(inputs: Mapping[str, np.ndarray | Tensor]) -> list[np.ndarray]:
        tensors = {name: x if isinstance(x, Tensor) else torch.tensor(x, device=device) for name, x in inputs.items()}
        with autocast(device, precision):
            return [output.cpu().numpy() for output in function(tensors)]

    return run_batch


def load_pipeline(run: RunDirectory) -> Pipeline:
    """Return the pipeline of the finished `run`, on the CPU."""
    manifest, (model, spec, recipe) = run.read_finished_manifest(), load_run_model(run)
    card, detector = manifest.create_card(), OODDetector.from_reference(run.read_reference())
    model = TestTimeAugmentation(LogitModel(model, spec), card.kind, recipe.uses_test_time_augmentation)
    return Pipeline(model, detector, manifest.create_task(), card.rule)
