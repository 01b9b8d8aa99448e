"""`lesionkit models`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import print_json, print_table

ModelName = Annotated[str | None, Argument(metavar="[NAME]", help="Show this model's --set keys.")]


def models(name: ModelName = None, json: options.Json = False) -> None:
    """List all models with their sizes, or one model's settings."""
    from lesionkit.models.configuration import list_model_options
    from lesionkit.models.registry import get_model_spec
    from lesionkit.models.size import measure_model_size

    entries, rows = [], []
    for spec in map(get_model_spec, [name] if name else lesionkit.list_models()):
        input_size = spec.recipes["default"].input_size
        parameter_count, mac_count = measure_model_size(spec, 2 if spec.output == "pixel_logits" else 7, input_size)
        sizes = {"input_size": input_size, "parameters": parameter_count, "macs": mac_count}
        entries.append({"name": spec.name, "tasks": spec.tasks, **sizes, "summary": spec.summary})
        rows.append([spec.name, ", ".join(spec.tasks), *(f"{size:,}" for size in sizes.values()), spec.summary])
    recipes = {recipe: list(map(asdict, list_model_options(spec, recipe))) for recipe in spec.recipes if name}
    if json:
        print_json(entries[0] | {"recipes": recipes} if name else entries)
        return
    print_table(["model", "tasks", "input", "parameters", "multiply-accumulates", ""], rows)
    print("Sizes are for 7 classes, or 2 for masks. Baselines: timm/NAME and smp/ARCHITECTURE/ENCODER.")
    if name:
        option_rows = (
            [variants[0]["key"], *(variant["default"] for variant in variants), ", ".join(variants[0]["choices"])]
            for variants in zip(*recipes.values(), strict=True)  # one option, in each recipe
        )
        print_table(["--set key", *(f"--recipe {recipe}" for recipe in recipes), "choices"], option_rows)
