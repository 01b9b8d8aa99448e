"""The progress of training, under a budget of steps or of time, and the learning rate schedule."""

import math
from dataclasses import dataclass, field

from lesionkit.models.spec import Recipe

_TIMED_STAGE_COUNT = 20
_FIRST_STAGE_ESTIMATE = 50  # steps


@dataclass
class Schedule:
    """A sequence of stages, each an equal fraction of the progress. The field names are keys in a checkpoint.

    A step budget is one stage. Under a time budget, each of 20 stages ends when its fraction of the time has elapsed.
    Nothing else depends on the clock, so a schedule with the recorded `lengths` repeats the run exactly.
    """

    lengths: list[int] = field(default_factory=list)  # steps per stage; under a time budget, of the ended stages
    seconds: float | None = None  # the time budget
    step: int = 0  # the number of completed steps
    stage_began: float = 0.0  # the elapsed seconds at the start of the current stage

    @property
    def stage_count(self) -> int:
        return len(self.lengths) if self.seconds is None else _TIMED_STAGE_COUNT

    @property
    def is_finished(self) -> bool:
        return len(self.lengths) == self.stage_count and self.step >= sum(self.lengths)

    @property
    def progress(self) -> float:
        """The completed fraction of the schedule at the midpoint of the next step."""
        if self.stage_count == 1:
            return min(1, (self.step + 0.5) / self.lengths[0])
        stage, step_in_stage, expected_length = 0, self.step, _FIRST_STAGE_ESTIMATE
        while stage < len(self.lengths) and step_in_stage >= self.lengths[stage]:
            step_in_stage -= self.lengths[stage]
            expected_length = self.lengths[stage] or expected_length
            stage += 1
        return min(1, (stage + min((step_in_stage + 0.5) / expected_length, 0.99)) / self.stage_count)

    def get_replay_lengths(self) -> tuple[int, ...]:
        """Return the stage lengths that repeat a timed run. One that stopped early does so again before the padding."""
        return (*self.lengths, *[self.step + 1] * (self.stage_count - len(self.lengths)))

    def end_expired_stages(self, elapsed_seconds: float, remaining_seconds: float, step_seconds: float) -> None:
        """End each stage whose fraction of the time budget has no room for another step of `step_seconds`."""
        while len(self.lengths) < self.stage_count:
            stage_seconds = elapsed_seconds - self.stage_began
            stage_budget = (stage_seconds + remaining_seconds) / (self.stage_count - len(self.lengths))
            if stage_seconds + step_seconds <= stage_budget:
                return
            self.lengths.append(self.step - sum(self.lengths))
            self.stage_began = elapsed_seconds


def compute_learning_rate(recipe: Recipe, progress: float) -> float:
    if progress < recipe.warmup:
        return recipe.learning_rate * progress / recipe.warmup
    if recipe.schedule == "constant":
        return recipe.learning_rate
    return recipe.learning_rate * (1 + math.cos(math.pi * (progress - recipe.warmup) / (1 - recipe.warmup))) / 2
