"""Malformed forms, and the limits on uploads."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.server.servers import MULTIPART_HEADERS, TIMEOUT, BackendBlocker, build_form, post_without_body, run_server

FILE_PART = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.jpg"\r\n\r\nabc\r\n'


@pytest.mark.parametrize(
    ("request_arguments", "status", "cause"),
    [
        ({"json": {}}, 415, "not a form"),
        ({"content": FILE_PART, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": b"nonsense", "headers": MULTIPART_HEADERS}, 400, "Invalid"),
        ({"content": FILE_PART + FILE_PART, "headers": MULTIPART_HEADERS}, 400, "truncated"),
        ({"files": {"files": (None, "text")}}, 422, "text field"),
        ({"content": FILE_PART * 129 + b"--b--\r\n", "headers": MULTIPART_HEADERS}, 400, "128"),
    ],
)
def test_invalid_form_is_rejected_with_the_cause(client, request_arguments, status, cause):
    response = client.post("/predict", **request_arguments)
    assert response.status_code == status and cause in response.json()["detail"]


def test_image_over_the_pixel_limit_gives_422(client):
    file = io.BytesIO()
    Image.new("1", (9000, 9000)).save(file, "PNG")
    response = client.post("/predict", files={"files": ("large.png", file.getvalue())})
    assert response.status_code == 422 and "80,000,000 pixels" in response.json()["detail"]


def test_oversized_body_gives_413_and_releases_the_queue_slot(classifier, image_paths):
    with run_server(classifier, max_body_bytes=10_000, max_queued_requests=1) as client:
        assert post_without_body(client, content_length=10_001) == 413
        chunked_body = iter([FILE_PART, *[b"x" * 1000] * 20])
        assert client.post("/predict", content=chunked_body, headers=MULTIPART_HEADERS).status_code == 413
        assert client.post("/predict", files=build_form(image_paths["tan"])).status_code == 200


def test_stalled_upload_gives_408(classifier):
    with run_server(classifier, timeout_seconds=0.05) as client:
        assert post_without_body(client, content_length=10) == 408


@pytest.mark.parametrize("limit", ["max_queued_requests", "max_queued_files", "max_queued_bytes"])
def test_full_queue_gives_503_immediately_and_recovers(classifier, image_paths, limit):
    blocker, files = BackendBlocker(classifier), build_form(image_paths["tan"])
    capacity = image_paths["tan"].stat().st_size + 500 if limit == "max_queued_bytes" else 1
    with run_server(blocker.model, **{limit: capacity}) as client, ThreadPoolExecutor(1) as pool:
        first_response = pool.submit(client.post, "/predict", files=files)
        assert blocker.entered.wait(TIMEOUT)
        rejected, health = client.post("/predict", files=files), client.get("/health")
        blocker.released.set()
        assert (rejected.status_code, rejected.headers["Retry-After"], health.status_code) == (503, "1", 200)
        assert first_response.result().status_code == client.post("/predict", files=files).status_code == 200
