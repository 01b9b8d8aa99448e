"""`lesionkit explain`."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from lesionkit.cli import options
from lesionkit.cli.printing import OOD_REASON, print_json, print_table, raise_for_unreadable

_MAX_PRINTED_ROWS = 20


def explain(
    model: Annotated[str, Argument(metavar="MODEL", help="A run directory.")],
    paths: Annotated[list[str] | None, Argument(metavar="PATH...", help="Image files or directories.")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="A new directory for the output images.")] = None,
    method: Annotated[
        Literal["gradcam", "features", "kernels", "routing"],
        Option(help="Grad-CAM, feature maps, involution kernels, or the votes for a class capsule."),
    ] = "gradcam",
    class_name: Annotated[str | None, Option("--class", metavar="NAME", help="By default, the predicted one.")] = None,
    layer: Annotated[str | None, Option(metavar="NAME", help="A layer that --layers lists.")] = None,
    layers: Annotated[bool, Option("--layers", help="Only list the model's layers.")] = False,
    json: options.Json = False,
) -> None:
    """Draw a heat map of the model's evidence on each image."""
    if layers:
        _print_layers(model, json)
        return
    if not (paths and out):
        raise BadParameter("give images and --out DIR, or --layers.")
    from lesionkit.api import explain as api
    from lesionkit.runs.card import NOTICE

    rows = api.explain(model, paths, out, method=method, class_name=class_name, layer=layer)
    explained, errors = [row for row in rows if not row.error], [row.error for row in rows if row.error]
    if json:
        print_json({"out": out, "explanations": [asdict(row) for row in rows]})
    else:
        for row in explained[:_MAX_PRINTED_ROWS]:
            subject = f"evidence for {row.explained_class}" if row.explained_class else f"{method} of {row.layer}"
            description = f"no prediction, because {OOD_REASON}" if row.unfamiliar else subject
            print(f"{row.image}: {description}{'' if row.informative else '; the map is flat, and so uninformative'}")
        print(
            f"Wrote {out}, with the index {api.INDEX_FILE}. Images: {len(explained):,}; "
            f"uninformative: {sum(not row.informative for row in explained):,}; "
            f"out-of-distribution: {sum(row.unfamiliar for row in explained):,}; unreadable: {len(errors):,}.\n{NOTICE}"
        )
    raise_for_unreadable(errors, len(rows))


def _print_layers(model: str, as_json: bool) -> None:
    from lesionkit.api.explain import list_layers

    layers, default_layer = list_layers(model)
    if as_json:
        print_json({"default": default_layer, "layers": [asdict(layer) for layer in layers]})
    else:
        rows = ([layer.name, layer.kind, layer.channels, f"{layer.side}x{layer.side}"] for layer in layers)
        print_table(["layer", "type", "channels", "map"], rows)
        print(f"The default is {default_layer}.")
