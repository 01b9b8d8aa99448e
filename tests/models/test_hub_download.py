"""Downloads of pretrained weights, through huggingface_hub's real client and a mock hub on loopback."""

import hashlib
import re
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import timm
import torch
from safetensors.torch import save

from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig, read_weights
from lesionkit.models.registry import create_model, get_model_spec, list_models

DISCONNECT = (None, {})
MAIN_COMMIT = "a" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    """Returns each `(status, headers)` in `server.failures` once, and then `server.content`."""

    def do_GET(self):
        file_request = re.fullmatch(r"/.+/resolve/(\w+)/model\.safetensors", self.path)
        if not file_request:
            self.send_error(404)
            return
        self.server.request_paths.append(self.path)
        revision, content = file_request[1], self.server.content
        metadata = {
            "X-Repo-Commit": MAIN_COMMIT if revision == "main" else revision,
            "ETag": hashlib.sha256(content).hexdigest(),
        }
        status, headers = self.server.failures.pop(0) if self.server.failures else (200, metadata)
        if status is None:
            return
        body = content if status == 200 else b""
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, hub_environment):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.failures, server.request_paths, server.content = [], [], save({"weight": torch.arange(3)})
        hub_environment(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's backoff
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def download_weights():
    return read_weights(PretrainedConfig(), "owner/model")["weight"].tolist()


@pytest.mark.parametrize("failure", [(429, {}), (503, {}), DISCONNECT])
def test_download_succeeds_after_transient_failures(hub, failure):
    hub.failures = [failure] * 3
    assert download_weights() == [0, 1, 2]
    assert hub.failures == []


@pytest.mark.parametrize(
    ("failure", "expected_cause", "is_retried"),
    [
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated.*HF_TOKEN", False),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated.*HF_TOKEN", False),
        ((401, {"X-Error-Code": "RepoNotFound"}), "does not exist, or it is private", False),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "no such revision", False),
        ((404, {"X-Error-Code": "EntryNotFound"}), "has no model.safetensors", False),
        ((403, {"X-Error-Message": "Token lacks read scope"}), "HTTP 403 .Token lacks read scope", False),
        ((429, {}), "rate limit was exceeded", True),
        ((503, {}), "HTTP 503", True),
        (DISCONNECT, "is unreachable", True),
    ],
)
def test_persistent_failure_reports_its_cause(hub, failure, expected_cause, is_retried):
    hub.failures = [failure] * 100
    with pytest.raises(LesionkitError, match=f"owner/model.*{expected_cause}.*weights=FILE") as raised:
        download_weights()
    assert (len(hub.request_paths) > 1) == is_retried
    assert ("Check the network" in str(raised.value)) == (failure == DISCONNECT)


def test_unwritable_cache_is_not_reported_as_network_failure(hub, tmp_path):
    (tmp_path / "hub").write_text("a file where the cache directory should be")
    with pytest.raises(LesionkitError, match=r"the download failed \((NotADirectory|FileExists)Error"):
        download_weights()


def test_cached_weights_load_without_a_request(hub):
    download_weights()
    hub.request_paths.clear()
    assert download_weights() == [0, 1, 2]
    assert hub.request_paths == []


def test_default_model_loads_downloaded_backbone(hub):
    expected_state = timm.create_model("resnet18").state_dict()
    hub.content = save(expected_state)
    assert torch.equal(create_model("abinn").first.features.conv1.weight, expected_state["conv1.weight"])
    assert all(path.startswith("/timm/resnet18.a1_in1k/") for path in hub.request_paths)


@pytest.mark.parametrize(
    "model_name",
    [
        *(name for name in list_models() if getattr(get_model_spec(name).config, "pretrained", False)),
        "smp/linknet/resnet18",
    ],
)
def test_default_backbone_is_requested_by_commit_hash(hub, model_name):
    hub.failures = [(404, {"X-Error-Code": "RevisionNotFound"})]
    with pytest.raises(LesionkitError, match="no such revision"):
        create_model(model_name)
    (request_path,) = hub.request_paths
    assert re.search(r"/resolve/[0-9a-f]{40}/", request_path)
