"""`lesionkit evaluate`."""

from typing import Annotated, Any

from typer import Argument

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.printing import print_json, print_result

OtherData = Annotated[str | None, Argument(metavar="[DATA]", help="Other labeled data.")]


@options.add_options({**options.LABEL_OPTIONS, "device": (options.Device, "auto")})
def evaluate(model: options.Model, data: OtherData = None, *, json: options.Json = False, **keywords: Any) -> None:
    """Score a model on its own test split, or on all of another labeled dataset."""
    (print_json if json else print_result)(lesionkit.evaluate(model, data, **keywords))
