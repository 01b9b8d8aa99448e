"""The options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from lesionkit.tasks.registry import TASKS

Data = Annotated[str, Argument(metavar="DATA", help="A directory, a label table, or fashion-mnist, cifar10 or svhn.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run directory or an exported .onnx file.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Photographs = Annotated[bool, Option(help="Whether the HTML output shows any of your images.")]
Definition = tuple[object, object]  # the annotation and the default of a parameter


def define_option(
    help_text: str, metavar: str | None = None, value_type: object = str, default: object = None, name: str = ""
) -> Definition:
    """`name` replaces the name that Typer derives from the keyword, and gives a boolean option no `--no-` form."""
    return Annotated[value_type, Option(*name.split(), metavar=metavar, help=help_text)], default


# The fields of `config.options`, by keyword.
LOCATION_OPTIONS = {
    "labels": define_option("The label table, or none for the directory names.", "FILE"),
    "images": define_option("The directory of images.", "DIR"),
    "masks": define_option("The directory of masks.", "DIR"),
}
LABEL_OPTIONS = {
    "classes": define_option("Keep only these classes.", "A,B"),
    "versus_rest": define_option("Make two classes: this one and the rest.", "CLASS"),
    "target": define_option("The table's label column.", "COLUMN"),
    "group": define_option("The patient or lesion id column; folder, for a directory per patient; or none.", "COLUMN"),
    **LOCATION_OPTIONS,
}
DATASET_OPTIONS = {
    "task": define_option("Required if the data allows several tasks.", value_type=Literal[tuple(TASKS)]),
    **LABEL_OPTIONS,
    "kind": define_option(
        "The image modality, which determines augmentation and border cropping.",
        value_type=Literal["skin", "fundus", "upright", "digits"],
    ),
    "split": define_option("Reuse a split.csv, or a run directory's split.", "FILE"),
    "split_seed": (Annotated[int, Option(min=0, help="The random seed of the split.")], 0),
    "protocol": define_option("Split as a paper did, including its data leakage.", "NAME"),
}


def add_options[Command: Callable[..., None]](definitions: dict[str, Definition]) -> Callable[[Command], Command]:
    """Return a decorator that makes Typer pass the options in `definitions` to the `**keywords` of a command.

    `--help` lists them before the command's keyword-only parameters.
    """

    def extend_signature(command: Command) -> Command:
        *declared, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in definitions.items()
        ]
        parameters = sorted([*added, *declared], key=lambda parameter: parameter.kind)
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return extend_signature


def parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    if invalid := [assignment for assignment in assignments or [] if "=" not in assignment]:
        raise BadParameter(f"expected KEY=VALUE, got '{invalid[0]}'.", param_hint="--set")
    return dict(assignment.split("=", 1) for assignment in assignments or [])
