"""Batches of named inputs and targets, on the training device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lesionkit.config.options import Modality
from lesionkit.data.dataset import PIXELS
from lesionkit.inference.loop import run_inference
from lesionkit.inference.pipeline import convert_inputs, create_torch_backend
from lesionkit.models.spec import Inputs, Recipe
from lesionkit.tasks.base import Task
from lesionkit.training.augmentation import AUGMENTATION_BY_MODALITY, RANDOM_VALUE_COUNT, Augmentation, augment_batch
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.sampling import sample_indices
from lesionkit.training.transfer import RowSource


@dataclass(frozen=True)
class BatchLoader:
    """Every DDP process samples the same batches, and loads its own shard of each."""

    task: Task
    modality: Modality
    inputs: Mapping[str, np.ndarray]  # each with one row per image
    targets: np.ndarray
    training_indices: np.ndarray
    sampling_weights: np.ndarray  # one for each of `training_indices`
    validation_indices: np.ndarray  # the images that select the checkpoint
    recipe: Recipe
    context: DistributedContext
    device: torch.device

    @property
    def batch_size(self) -> int:
        return self.recipe.get_batch_size(len(self.training_indices), self.context.world_size)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training_indices) / self.batch_size)

    def sample_epoch(self, generator: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield this process's image indices and augmentation values for each step. Every batch is full."""
        sampled = sample_indices(self.sampling_weights, self.steps_per_epoch * self.batch_size, generator)
        for indices in self.training_indices[sampled].reshape(-1, self.batch_size):
            random_values = generator.uniform(-1, 1, (self.batch_size, RANDOM_VALUE_COUNT)).astype(np.float32)
            yield indices[self.context.shard], random_values[self.context.shard]

    def augment_inputs(
        self, inputs: Inputs, masks: Tensor | None, random_values: Tensor, image_size: int
    ) -> tuple[Inputs, Tensor | None]:
        """Return `inputs` with float pixels [B,3,image_size,image_size], and `masks` under the same transformation."""
        limits = AUGMENTATION_BY_MODALITY[self.modality] if self.recipe.augment else Augmentation()
        images, masks = augment_batch(inputs[PIXELS], masks, random_values, limits, image_size)
        return {**inputs, PIXELS: images}, masks

    def load_inputs(self, indices: Sequence[int] | np.ndarray) -> Inputs:
        return {name: source.load_rows(np.asarray(indices)) for name, source in self._input_sources.items()}

    def load_targets(self, indices: np.ndarray) -> Tensor:
        return self._target_source.load_rows(indices)

    def predict_logits(
        self, model: Callable[[Inputs], Tensor], indices: np.ndarray, precision: str, batch_size: int
    ) -> Iterator[np.ndarray]:
        """Yield the output of `model` for each image at `indices`, without augmentation or gradients."""
        backend = create_torch_backend(lambda inputs: [model(convert_inputs(inputs))], self.device, precision)
        return (logits for (logits,) in run_inference(backend, indices, self.load_inputs, batch_size))

    @cached_property
    def _input_sources(self) -> dict[str, RowSource]:
        return {name: RowSource(array, self.device) for name, array in self.inputs.items()}

    @cached_property
    def _target_source(self) -> RowSource:
        return RowSource(self.targets, self.device)
