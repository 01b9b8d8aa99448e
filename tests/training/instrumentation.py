"""Public seams into a training run: a registered model that records its inputs, a log handler and the command line."""

import logging
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from torch import nn
from typer.main import get_command

import lesionkit
from lesionkit.cli import app
from lesionkit.models import registry
from tests.tiny import TINY_SEGMENTER

NARROW_SEGMENTER = TINY_SEGMENTER | {"options": TINY_SEGMENTER["options"] | {"channels": 4, "paths": 1, "branches": 2}}
SPY_RECIPE = lesionkit.Recipe(input_size=24, batch_size=16, learning_rate=0.03, precision="float32")


@dataclass
class ModelCalls:
    batches: list = field(default_factory=list)  # the arguments of the loss function
    inference_images: list = field(default_factory=list)  # each image that the model got in evaluation mode


class SpyModel(nn.Module):
    def __init__(self, output_count, is_dense, calls):
        super().__init__()
        self.is_dense, self.calls = is_dense, calls
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, output_count, 1))

    def forward(self, images):
        if not self.training and not images.is_meta:
            self.calls.inference_images.extend(images)
        logits = self.layers(images)
        return logits if self.is_dense else logits.mean((2, 3))


@contextmanager
def register_spy_model(name="spy", is_dense=False, modify_loss=lambda loss, batch: loss):
    """Register a `SpyModel` for the duration of the block, and yield its `ModelCalls`."""
    calls = ModelCalls()

    def compute_loss(model, batch):
        calls.batches.append(batch)
        return modify_loss(batch.task.compute_loss(model(batch.images), batch.targets), batch)

    spec = lesionkit.ModelSpec(
        name,
        lambda config, output_count, input_size: SpyModel(output_count, is_dense, calls),
        output="pixel_logits" if is_dense else "logits",
        loss=compute_loss,
        recipes={"default": SPY_RECIPE},
    )
    lesionkit.list_models()  # entry points are loaded only once, so they must precede the snapshot
    with patch.dict(registry.MODELS):
        lesionkit.register_model(spec)
        yield calls


class InterruptingHandler(logging.Handler):
    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix

    def emit(self, record):
        if record.getMessage().startswith(self.prefix):
            raise KeyboardInterrupt


@contextmanager
def interrupt_after_epoch(epoch):
    """Raise `KeyboardInterrupt` when training logs the end of `epoch`, which follows its checkpoint."""
    logger, handler = logging.getLogger("lesionkit"), InterruptingHandler(f"epoch {epoch}:")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def invoke_cli(*arguments):
    """Run a command in this process, which saves importing PyTorch again."""
    get_command(app).main(list(map(str, arguments)), standalone_mode=False)
