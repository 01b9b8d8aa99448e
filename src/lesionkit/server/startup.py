"""`serve`: the listening socket and the Uvicorn server."""

import errno
import logging
import os
import socket
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from lesionkit.data.io.listing import Paths
from lesionkit.errors import LesionkitError
from lesionkit.server.access import TOKEN_VARIABLE, AccessPolicy
from lesionkit.server.app import create_app
from lesionkit.server.model_host import load_models
from lesionkit.server.uploads import UploadLimits
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.progress import logger


@validate_arguments
def serve(
    models: Paths,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_hosts: Sequence[str] = (),
    device: str = "auto",
) -> None:
    """Serve predictions and the web page over HTTP, and return when the process is interrupted.

    Until then, the warnings and log records of the libraries that parse uploads are suppressed.

    Args:
        models: Run directories or exported .onnx files. Each is named after its directory or file.
        host: The address to listen on. Any but a loopback address requires a token.
        port: The TCP port. 0 selects a free one.
        token: The bearer token that clients must send. By default, the environment variable LESIONKIT_TOKEN.
        allow_hosts: Further names to accept in the Host and Origin headers, such as a proxy's. They require a token.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps". An export runs on the CPU.
    """
    policy = AccessPolicy(host, token or os.environ.get(TOKEN_VARIABLE, ""), allow_hosts)
    with create_listener(host, port) as listener, suppress(KeyboardInterrupt):
        hosted_models = load_models([models] if isinstance(models, str | os.PathLike) else models, device)
        server = create_server(create_app(hosted_models, policy, UploadLimits()))
        names = ", ".join(model.name for model in hosted_models)
        hostname = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        logger.info(f"Serving {names} at http://{hostname}:{listener.getsockname()[1]}/ until you press Ctrl+C.")
        with _suppress_library_output():
            server.run([listener])


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise LesionkitError(f"Port {port} is already in use. Give another --port; 0 selects a free one.") from None
        remedy = "Give --host an address of this machine, and --port a number from 1024 to 65535."
        raise LesionkitError(f"Cannot listen on {host}, port {port}: {error}. {remedy}") from None
    # Connections inherit this. Without it, Nagle's algorithm delays each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    # Uvicorn's own logging options would reconfigure logging for the rest of the process.
    config = uvicorn.Config(
        app, ws="none", log_config=None, server_header=False, proxy_headers=False, timeout_graceful_shutdown=10
    )
    return uvicorn.Server(config)


@contextmanager
def _suppress_library_output() -> Iterator[None]:
    """Disable the access log, and the libraries' messages that quote a malformed upload. Its sender gets the cause."""
    levels = dict.fromkeys(("python_multipart", "pydicom", "PIL", "uvicorn.access"), logging.CRITICAL)
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")
        for name, level in (levels | {"uvicorn.error": logging.ERROR}).items():
            library_logger = logging.getLogger(name)
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(level)
        yield
