"""An input beside "pixels" reaches the model as a keyword, in training, in graph replay and in validation."""

import numpy as np
import torch
from torch import nn

from lesionkit import ModelSpec, Recipe
from lesionkit.tasks.registry import create_task
from lesionkit.training.batch_loader import BatchLoader
from lesionkit.training.checkpoint import TrainingState
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.graphs import GraphedStep
from lesionkit.training.schedule import Schedule
from lesionkit.training.step import TrainingStep
from lesionkit.training.trainer import Trainer
from tests.training.simulated_graph import simulate_cuda_graphs

AGES = np.random.default_rng(0).permutation(np.linspace(-1, 1, 60, dtype=np.float32))[:, None]  # standardized
TRAINING_INDICES, VALIDATION_INDICES = np.arange(40), np.arange(40, 60)


class AgeModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 2, bias=False)
        nn.init.zeros_(self.linear.weight)
        self.validation_ages = []

    def forward(self, images, *, age):
        if not self.training:
            self.validation_ages.append(age)
        return self.linear(age + images.mean())


def create_trainer():
    """Return a trainer for black images, whose class depends only on the input "age"."""
    loader = BatchLoader(
        create_task("classify", ("young", "old")),
        "skin",
        {"pixels": np.zeros((len(AGES), 8, 8, 3), np.uint8), "age": AGES},
        np.hstack([AGES < 0, AGES > 0]),
        TRAINING_INDICES,
        np.ones(len(TRAINING_INDICES)),
        VALIDATION_INDICES,
        Recipe(input_size=8, batch_size=4, learning_rate=0.1),
        DistributedContext(),
        torch.device("cpu"),
    )
    step = TrainingStep(AgeModel(), ModelSpec("age", lambda *_: AgeModel()), loader, "float32")
    return Trainer(step, TrainingState(Schedule([10])), {}, seed=0)


def test_second_input_is_aligned_with_the_targets_in_training_and_validation():
    trainer = create_trainer()
    trainer.fit(lambda: None)
    assert trainer.state.history[-1]["validation_score"] == 1
    assert np.array_equal(torch.cat(trainer.step.model.validation_ages), AGES[VALIDATION_INDICES])


def test_simulated_replay_updates_the_second_input(monkeypatch):
    eager, graphed, graphs = create_trainer(), create_trainer(), simulate_cuda_graphs(monkeypatch)
    graphed.run_step = GraphedStep(graphed.step)
    for trainer in (eager, graphed):
        trainer.fit(lambda: None)
    assert [graph.replay_count for graph in graphs] == [4, 2]
    assert eager.best_weights["linear.weight"].all()
    assert torch.equal(graphed.best_weights["linear.weight"], eager.best_weights["linear.weight"])
