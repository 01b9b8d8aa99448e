"""The configuration of a training run, and the command line that repeats it."""

import math
import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from lesionkit.config.options import DataOptions, DecisionOptions, OptionValue, SplitOptions
from lesionkit.errors import LesionkitError

NO_PHOTOGRAPHS = "--no-photographs"  # always the last argument of a recorded command


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a run. run.json stores it as `settings`.

    A requested config holds only what the user gave. After `resolve_run`, `model` is set and `options` holds every
    `--set` key, so that a later change of a default cannot change the run.
    """

    data: str
    model: str = ""
    recipe: str = "default"
    options: dict[str, OptionValue] = field(default_factory=dict)
    minutes: float | None = None
    steps: tuple[int, ...] = ()  # per stage of the schedule; empty if epochs or minutes set the budget
    seed: int = 0
    init: str | None = None
    teacher: str | None = None
    data_options: DataOptions = field(default_factory=DataOptions)
    split_options: SplitOptions = field(default_factory=SplitOptions)
    decision_options: DecisionOptions = field(default_factory=DecisionOptions)

    def validate_request(self) -> None:
        """Raise `LesionkitError` if the budget or the seed of a requested config is invalid."""
        if ("epochs" in self.options) + (self.minutes is not None) + bool(self.steps) > 1:
            raise LesionkitError("Give only one of --epochs, --minutes and --steps.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise LesionkitError(f"`minutes` must be finite and > 0, got {self.minutes:g}.")
        if self.steps and not (min(self.steps) >= 0 and 0 < sum(self.steps) < 2**63):
            raise LesionkitError(f"`steps` must be > 0 and < 2**63, got {','.join(map(str, self.steps))}.")
        if not 0 <= self.seed < 2**63:
            raise LesionkitError(f"`seed` must be >= 0 and < 2**63, got {self.seed}.")

    def describe_changes(self, previous: "RunConfig") -> list[str]:
        """Describe each value that differs from `previous`. Paths whose content has a digest are not compared."""
        ignored = ("data", "split", "teacher") if self.teacher and previous.teacher else ("data", "split")
        old_values, new_values = previous._flatten_values(), self._flatten_values()
        names = ["model"] if self.model != previous.model else old_values | new_values  # another model has other keys
        return [
            f"{name} was {old_values.get(name)} and is now {new_values.get(name)}"
            for name in names
            if name not in ignored and old_values.get(name) != new_values.get(name)
        ]

    def format_command(self, out: str, default_options: Mapping[str, OptionValue], show_images: bool) -> str:
        """Return the command line of a resolved config, without the `--set` values in `default_options`."""
        values: dict[str, object] = {"model": self.model, "recipe": None if self.recipe == "default" else self.recipe}
        values |= {name: getattr(self, name) for name in ("minutes", "steps", "seed", "init", "teacher")}
        for group in (self.data_options, self.split_options, self.decision_options):
            values |= group.get_overrides()
        if self.split_options.folds:
            values["fold"] = self.split_options.fold
        data = f"./{self.data}" if self.data.startswith("-") else self.data  # else it would parse as an option
        arguments: list[object] = ["lesionkit", "train", data, "--out", out]
        for name, value in values.items():
            if value not in (None, ()):
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                arguments += [f"--{name.replace('_', '-')}", text]
        for name, value in self.options.items():
            if value != default_options[name]:
                arguments += ["--epochs", value] if name == "epochs" else ["--set", f"{name}={value}"]
        arguments += [] if show_images else [NO_PHOTOGRAPHS]
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        return join([str(argument) for argument in arguments])

    def _flatten_values(self) -> dict[str, object]:
        values: dict[str, object] = {}
        for name, value in asdict(self).items():
            values |= value if isinstance(value, dict) else {name: value}
        # The command line splits a name such as "Melanoma, NOS" at its comma.
        classes = tuple(part.strip() for name in self.data_options.classes for part in name.split(","))
        return values | {"classes": classes}
