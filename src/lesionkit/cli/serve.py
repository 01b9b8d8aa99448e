"""`lesionkit serve`."""

from typing import Annotated

from typer import Argument, Option

import lesionkit
from lesionkit.cli import options


def serve(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Run directories or exported .onnx files.")],
    host: Annotated[str, Option(help="The address to listen on. Any but loopback requires a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    token: Annotated[str | None, Option(help="The bearer token. LESIONKIT_TOKEN hides it from `ps`.")] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="A further accepted host name.")] = None,
    device: options.Device = "auto",
) -> None:
    """Serve predictions over HTTP, with a web page for uploading images."""
    lesionkit.serve(models, host=host, port=port, token=token, allow_hosts=allow_host or (), device=device)
