"""Test servers on a free loopback port, requests to them, and stub models."""

import socket
import threading
from contextlib import contextmanager

import httpx

from lesionkit.inference.predictor import Predictor
from lesionkit.server.access import AccessPolicy
from lesionkit.server.app import create_app
from lesionkit.server.model_host import HostedModel
from lesionkit.server.startup import create_listener, create_server
from lesionkit.server.uploads import UploadLimits

TIMEOUT = 120  # seconds; only keeps a hang from blocking the suite
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}


def create_client(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT)


@contextmanager
def run_server(*models, token="", allow_hosts=(), port=0, **limits):
    """Run a server in a thread of this process, and yield its client."""
    server = create_server(create_app(models, AccessPolicy("127.0.0.1", token, allow_hosts), UploadLimits(**limits)))
    with create_listener("127.0.0.1", port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with create_client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(TIMEOUT)


def build_form(*paths):
    return [("files", (path.name, path.read_bytes())) for path in paths]


def post_without_body(client, content_length):
    """Send the headers of an upload of `content_length` bytes but no body, and return the response's status."""
    with socket.create_connection((client.base_url.host, client.base_url.port), TIMEOUT) as connection:
        headers = {"Host": "localhost", **MULTIPART_HEADERS, "Content-Length": content_length}
        lines = ["POST /predict HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode())
        return int(connection.recv(100).split()[1])


def replace_backend(model, backend):
    predictor = model.predictor
    return HostedModel(model.name, Predictor(predictor.card, backend, predictor.metrics, predictor.seen_hashes))


class BackendBlocker:
    """Its `model` sets the event `entered` when it is called, and then blocks until `released` is set."""

    def __init__(self, model):
        self.entered, self.released = threading.Event(), threading.Event()

        def run_backend(inputs):
            self.entered.set()
            self.released.wait(TIMEOUT)
            return model.predictor.backend(inputs)

        self.model = replace_backend(model, run_backend)
