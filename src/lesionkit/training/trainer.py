"""The training loop, for every task."""

import time
from collections.abc import Callable

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from lesionkit.errors import LesionkitError
from lesionkit.inference.pipeline import LogitModel
from lesionkit.models.serialization import Weights, copy_weights
from lesionkit.models.spec import LATE_PHASE_START
from lesionkit.training.checkpoint import TrainingState
from lesionkit.training.graphs import GraphedStep, create_step_runner
from lesionkit.training.schedule import compute_learning_rate
from lesionkit.training.seeding import seed_generators
from lesionkit.training.step import TrainingStep
from lesionkit.utils.progress import logger, should_show_progress_bar

_LOSS_CHECK_INTERVAL = 20  # steps; reading the loss makes the host wait for a GPU
MIN_SECONDS_TO_COMPILE = 150  # of remaining training time
# An epoch on a GPU can be shorter than writing a checkpoint. The next one waits this many times as long as that took.
SAVE_INTERVAL_FACTORS = {"cuda": 20}
_GPU_VALIDATION_BATCH_FACTOR = 4  # validation is bound by kernel launches


class DivergenceError(LesionkitError):
    """The loss or the logits are not finite."""


class Trainer:
    """Runs epochs of training steps, validates after each, and keeps the best weights.

    Args:
        step: The step, with its model and data.
        state: A new state, or that of a checkpoint. `fit` updates it in place.
        best_weights: The weights of `state.best_epoch`. Empty for a new state.
        seed: With the epoch number, seeds every random draw of an epoch.
    """

    def __init__(self, step: TrainingStep, state: TrainingState, best_weights: Weights, seed: int) -> None:
        self.step, self.state, self.best_weights, self.seed = step, state, best_weights, seed
        self.loader, self.context = step.loader, step.loader.context
        self.run_step = create_step_runner(step)
        self.saved_epoch = len(state.history)  # the last epoch for which `save_epoch` has returned

    def fit(self, save_epoch: Callable[[], None]) -> None:
        """Train to the end of the schedule. The main process calls `save_epoch` whenever a checkpoint is due."""
        state, schedule = self.state, self.state.schedule
        self._start_time = time.monotonic() - state.seconds
        next_save_time = 0.0
        with Progress(
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not should_show_progress_bar(),
        ) as bar:
            bar.add_task("training", total=1, completed=schedule.progress)  # type: ignore[arg-type]
            while not schedule.is_finished and not self._should_stop_early():
                epoch = len(state.history) + 1
                generator = np.random.default_rng([self.seed, epoch])
                with seed_generators(int(generator.integers(2**62)) + self.context.rank, self.loader.device):
                    loss, learning_rate = self._train_epoch(epoch, generator, bar)
                    score = self._validate_model()
                seconds = self.context.broadcast_scalar(self._get_elapsed())
                timing = {"epoch": epoch, "steps": schedule.step, "seconds": round(seconds, 2)}
                state.history.append(timing | {"learning_rate": learning_rate, "loss": loss, "validation_score": score})
                if state.best_epoch == epoch:
                    self.best_weights = copy_weights(self.step.model)
                if self.context.is_main_process and (save_start := self._get_elapsed()) >= next_save_time:
                    save_epoch()
                    self.saved_epoch = epoch
                    factor = SAVE_INTERVAL_FACTORS.get(self.loader.device.type, 0)
                    next_save_time = self._get_elapsed() + factor * (self._get_elapsed() - save_start)
                remaining = max(0, (schedule.seconds or seconds / schedule.progress) - seconds)
                logger.info(f"epoch {epoch}: loss {loss:.4f}, validation {score:.3f}, about {remaining:.0f} s left")
                if isinstance(self.run_step, GraphedStep) and remaining > MIN_SECONDS_TO_COMPILE:
                    self.run_step.compile_model()

    def _train_epoch(self, epoch: int, generator: np.random.Generator, bar: Progress) -> tuple[float, float]:
        """Return the epoch's mean loss, and the highest learning rate among the parameter groups in its last step."""
        schedule = self.state.schedule
        self.step.model.train()
        total_loss, first_step = torch.zeros((), device=self.loader.device), schedule.step
        durations: list[float] = []
        for indices, random_values in self.loader.sample_epoch(generator):
            start = self._get_elapsed()
            learning_rate = compute_learning_rate(self.loader.recipe, schedule.progress)
            inputs = self.step.load_inputs(indices, random_values, schedule.progress, learning_rate)
            total_loss += self.run_step(inputs, schedule.progress >= LATE_PHASE_START)
            durations = [*durations[-4:], self._get_elapsed() - start]
            schedule.step += 1
            if schedule.seconds is not None:  # the first step also compiles kernels, so its duration is ignored
                self._apply_time_budget(schedule.seconds, min(durations) if schedule.step > 1 else 0)
            if schedule.step % _LOSS_CHECK_INTERVAL == 0:
                self._require_finite(total_loss.item())
            bar.update(bar.task_ids[0], completed=schedule.progress, description=f"epoch {epoch}")
            if schedule.is_finished:
                break
        self._require_finite(total_loss.item())
        mean_loss = self.context.all_reduce_sum(total_loss).item() / (schedule.step - first_step)
        return mean_loss, learning_rate * max(group["factor"] for group in self.step.optimizer.param_groups)

    def _apply_time_budget(self, budget_seconds: float, step_seconds: float) -> None:
        # Until a validation has been timed, an image is assumed to cost half of what it does in training.
        estimate = step_seconds * len(self.loader.validation_indices) / self.loader.batch_size / 2
        reserved_seconds = 1.2 * (self.state.validation_seconds or estimate)
        elapsed = self._get_elapsed()
        times = elapsed, budget_seconds - elapsed - reserved_seconds, step_seconds
        self.state.schedule.end_expired_stages(*map(self.context.broadcast_scalar, times))

    def _validate_model(self) -> float:
        start, loader, task = self._get_elapsed(), self.loader, self.loader.task
        model = LogitModel(self.step.model, self.step.spec).eval()
        batch_size = loader.recipe.batch_size * (_GPU_VALIDATION_BATCH_FACTOR if loader.device.type == "cuda" else 1)
        targets, shard = [loader.targets[index] for index in loader.validation_indices], self.context.shard
        outputs = loader.predict_logits(model, loader.validation_indices[shard], self.step.precision, batch_size)
        values = np.zeros((len(targets), len(task.output_names)), np.float32)
        for row, target, logits in zip(values[shard], targets[shard], outputs, strict=True):
            self._require_finite(logits.sum())
            row[:] = task.reduce_validation_logits(logits, target)
        self.context.all_reduce_sum(torch.from_numpy(values))
        self.state.validation_seconds = self._get_elapsed() - start
        return task.compute_selection_score(values, targets)

    def _require_finite(self, value: float) -> None:
        if np.isfinite(value):
            return
        history = self.state.history
        status = f"The checkpoint of epoch {self.saved_epoch} is kept" if history else "No epoch had finished"
        raise DivergenceError(
            f"Training stopped: the loss or the logits became NaN or infinite by step {self.state.schedule.step}. "
            f"{status}. Start a new run with a lower learning rate, such as --set "
            f"learning_rate={self.loader.recipe.learning_rate / 10:g}"
            + (", and --init with this run to continue from its best epoch." if history else ".")
        )

    def _should_stop_early(self) -> bool:
        return 0 < self.loader.recipe.patience <= len(self.state.history) - self.state.best_epoch

    def _get_elapsed(self) -> float:
        return time.monotonic() - self._start_time
