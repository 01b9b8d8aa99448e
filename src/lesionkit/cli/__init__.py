"""The command line. Each command wraps the Python call of the same name."""

import errno
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

from lesionkit import __version__
from lesionkit.errors import LesionkitError, explain_missing_dependency

app = typer.Typer(
    help="From a directory of skin or retina photographs to a trained, honestly measured model. For research only.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
# Each name is a module of this package, and the command function in it. `--help` lists them in this order.
_COMMANDS = "demo check train evaluate predict explain compare study export serve models cache"
for name in _COMMANDS.split():
    app.command()(getattr(import_module(f"{__name__}.{name}"), name))


@app.callback(invoke_without_command=True)
def _print_version(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print(f"lesionkit {__version__}")
        raise typer.Exit


def main() -> None:
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # the decoder reports such an image as an error
    try:
        with explain_missing_dependency():
            app(prog_name="lesionkit")
    except LesionkitError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(f"Error: {error}. Free some disk space. A training run then continues with --resume.")
        sys.exit(f"Error: {error}. Check the path and its permissions.")
