"""`lesionkit export`."""

from typing import Annotated

from typer import Argument, Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import print_json


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run directory.")],
    out: Annotated[str, Option(metavar="F.onnx", help="The file to write.")],
    json: options.Json = False,
) -> None:
    """Write a run as one ONNX file, which predict, evaluate and serve use without PyTorch."""
    result = lesionkit.export(run, out)
    agreement = f"In the check, its probabilities were within {result['difference']:.1g} of the run's."
    print_json(result) if json else print(f"Wrote {result['out']} ({result['bytes'] / 1e6:.1f} MB). {agreement}")
