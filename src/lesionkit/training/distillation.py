"""Knowledge distillation: a finished run's predictions become soft targets, which every model's loss takes."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lesionkit.hardware import autocast, convert_to_channels_last, select_precision
from lesionkit.inference.pipeline import LogitModel
from lesionkit.models.spec import Inputs, ModelSpec
from lesionkit.training.batch_loader import BatchLoader
from lesionkit.training.transfer import RowSource
from lesionkit.utils.progress import logger, track_progress

_GROUND_TRUTH_WEIGHT = 0.25
_SOFT_TARGETS = "soft_targets"


class Teacher:
    """Image-level predictions are computed once. Dense ones depend on the augmentation, so every step computes them.

    Args:
        model: The teacher's network.
        spec: The spec of `model`.
        output_indices: For each of the student's outputs, the index of the teacher's.
        loader: The student's data at the teacher's input size.
    """

    def __init__(self, model: nn.Module, spec: ModelSpec, output_indices: list[int], loader: BatchLoader) -> None:
        self.model, self.loader = LogitModel(model.to(loader.device), spec), loader
        self.output_indices = torch.tensor(output_indices, device=loader.device)
        convert_to_channels_last(model)
        self.precision = select_precision("auto", loader.device, spec.is_mostly_linear)
        self.soft_targets = None if loader.task.is_dense else RowSource(self._predict_training_images(), loader.device)

    def load_inputs(self, indices: np.ndarray) -> Inputs:
        """Return what `add_soft_targets` needs for the images at `indices`."""
        if self.soft_targets is None:
            return self.loader.load_inputs(indices)
        return {_SOFT_TARGETS: self.soft_targets.load_rows(indices)}

    @torch.no_grad()
    def add_soft_targets(self, targets: Tensor, inputs: Inputs, random_values: Tensor) -> Tensor:
        """Blend `targets` with the teacher's predictions, under the student's augmentation `random_values`."""
        if self.soft_targets is not None:
            return inputs[_SOFT_TARGETS].lerp(targets, _GROUND_TRUTH_WEIGHT)
        inputs, _ = self.loader.augment_inputs(inputs, None, random_values, self.loader.recipe.input_size)
        with autocast(self.loader.device, self.precision):
            logits = self._compute_logits(inputs)
        probabilities = self._compute_probabilities(functional.interpolate(logits, targets.shape[1:], mode="bilinear"))
        one_hot = functional.one_hot(targets, len(self.output_indices)).movedim(-1, 1).float()
        return probabilities.lerp(one_hot, _GROUND_TRUTH_WEIGHT)

    def _predict_training_images(self) -> np.ndarray:
        """Return soft targets [images,outputs]. Only the rows of training images are meaningful."""
        loader = self.loader
        logger.info(f"Computing the teacher's predictions for {len(loader.training_indices):,} training images.")
        indices = loader.training_indices[loader.context.shard]
        outputs = loader.predict_logits(self._compute_logits, indices, self.precision, loader.batch_size)
        logits = np.zeros((len(loader.targets), len(self.output_indices)), np.float32)
        for index, row in zip(indices, track_progress(outputs, "running the teacher", len(indices)), strict=True):
            logits[index] = row
        return self._compute_probabilities(loader.context.all_reduce_sum(torch.from_numpy(logits))).numpy()

    def _compute_logits(self, inputs: Inputs) -> Tensor:
        return self.model(inputs)[:, self.output_indices]

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        task = self.loader.task
        assert task.distillation_temperature is not None
        return task.apply_activation(logits / task.distillation_temperature)
