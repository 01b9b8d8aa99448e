"""`lesionkit demo`."""

from typing import Annotated

from typer import Option

import lesionkit
from lesionkit.cli import options
from lesionkit.cli.train import prepare_training, print_run


def demo(
    out: Annotated[str | None, Option(metavar="DIR", help="A new directory. By default runs/demo.")] = None,
    json: options.Json = False,
) -> None:
    """Train and test InvCNet on synthetic images, with no download."""
    with prepare_training("Run the demo again with a new output directory."):
        print_run(lesionkit.demo(out), json)
