"""One training step, as a function of tensors alone, so that a CUDA graph can replay it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lesionkit.hardware import autocast, convert_to_channels_last
from lesionkit.models.spec import Batch, Inputs, ModelSpec
from lesionkit.training.batch_loader import BatchLoader
from lesionkit.training.distillation import Teacher
from lesionkit.training.optimizer import create_optimizer
from lesionkit.training.transfer import copy_to_device


class StepInputs(NamedTuple):
    """Everything that differs between the steps of one schedule phase. The shapes are the same in every step."""

    inputs: Inputs  # with uint8 pixels [B,S,S,3]
    targets: Tensor
    random_values: Tensor  # of the augmentation
    teacher_inputs: Inputs  # empty without a teacher
    scalars: Tensor  # the schedule's progress, then the learning rate of each parameter group

    def list_tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), self.targets, self.random_values, *self.teacher_inputs.values(), self.scalars]


class _Objective(nn.Module):
    """The loss as a module, so that DDP synchronizes every parameter that it uses, such as a decoder's."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.loss = model, spec.loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


class TrainingStep:
    """Augmentation, forward pass, backward pass and optimizer update. It never reads a value from the device."""

    def __init__(
        self, model: nn.Module, spec: ModelSpec, loader: BatchLoader, precision: str, teacher: Teacher | None = None
    ) -> None:
        self.model, self.spec, self.loader = model.to(loader.device), spec, loader
        self.precision, self.teacher = precision, teacher
        convert_to_channels_last(model)
        self.objective = loader.context.wrap_module(_Objective(model, spec))
        self.optimizer = create_optimizer(model, loader.recipe)
        self.scaler = torch.amp.GradScaler(loader.device.type, enabled=precision == "float16")

    def load_inputs(
        self, indices: np.ndarray, random_values: np.ndarray, progress: float, learning_rate: float
    ) -> StepInputs:
        """Start the transfer of the images at `indices`, and of the step's other inputs, to the device."""
        loader = self.loader
        scalars = np.array([progress, *(learning_rate * group["factor"] for group in self.optimizer.param_groups)])
        return StepInputs(
            loader.load_inputs(indices),
            loader.load_targets(indices),
            copy_to_device(random_values, loader.device),
            self.teacher.load_inputs(indices) if self.teacher else {},
            # Only CUDA's fused optimizer reads its learning rate on the device, and it takes float32.
            copy_to_device(scalars.astype(np.float32), loader.device)
            if loader.device.type == "cuda"
            else torch.from_numpy(scalars),
        )

    def __call__(self, step_inputs: StepInputs, is_late: bool) -> Tensor:
        """Update the model in the schedule phase `is_late`, and return this process's term of the batch's mean loss."""
        loader, (inputs, targets, random_values, teacher_inputs, scalars) = self.loader, step_inputs
        for group, learning_rate in zip(self.optimizer.param_groups, scalars[1:], strict=True):
            group["lr"] = learning_rate
        image_size = loader.recipe.input_size if is_late else loader.recipe.start_size or loader.recipe.input_size
        masks = targets if loader.task.is_dense else None
        inputs, masks = loader.augment_inputs(inputs, masks, random_values, image_size)
        targets = targets.float() if masks is None else masks
        if self.teacher:
            targets = self.teacher.add_soft_targets(targets, teacher_inputs, random_values)
        loss = self.compute_gradients(Batch(loader.task, inputs, targets, scalars[0], is_late))
        if loader.recipe.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), loader.recipe.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Set `grad` from the mean loss of the global batch, and return this process's term of that loss."""
        loader = self.loader
        with autocast(loader.device, self.precision), loader.context.synchronize_batch_norm():
            loss = self.objective(batch) * (len(batch.images) / loader.batch_size)
        self.optimizer.zero_grad()
        self.scaler.scale(loss * loader.context.world_size).backward()  # DDP divides by the number of processes
        return loss.detach()
