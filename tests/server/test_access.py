"""The Host, Origin and token checks, and the options of `serve` that they depend on."""

import pytest
from starlette.datastructures import Headers

import lesionkit
from lesionkit.errors import LesionkitError
from lesionkit.server import startup
from lesionkit.server.access import TOKEN_VARIABLE, AccessPolicy
from tests.server.servers import build_form, run_server


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
        ("Origin", "http://127.0.0.1:{port}", 200),
        ("Host", "other.invalid", 403),
        ("Host", "localhost.other.invalid", 403),
        ("Host", "localhost@other.invalid", 403),
        ("Host", "192.0.2.1", 403),
        ("Origin", "http://other.invalid", 403),
        ("Origin", "http://127.0.0.1:1", 403),
        ("Origin", "null", 403),
    ],
)
def test_only_foreign_host_or_origin_gives_403(client, image_paths, header, value, status):
    headers = {header: value.format(port=client.base_url.port)}
    for response in (
        client.get("/", headers=headers),
        client.post("/predict", headers=headers, files=build_form(image_paths["tan"])),
    ):
        assert response.status_code == status
        assert status == 200 or header in response.json()["detail"]
        assert response.headers["Cache-Control"] == "no-store"
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "requires a token"),
        ({"host": "::"}, "requires a token"),
        ({"host": ""}, "requires a token"),
        ({"allow_hosts": ["proxy.invalid"]}, "requires a token"),
        ({"token": "two words"}, "no spaces"),
        ({"token": "t", "allow_hosts": ["http://proxy.invalid/"]}, "bare host name"),
    ],
)
def test_unsafe_options_raise_before_a_port_is_opened(options, message, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(startup, "create_listener", lambda *_: pytest.fail("serve opened a port."))
    with pytest.raises(LesionkitError, match=message):
        lesionkit.serve("model.onnx", **options)


def test_public_server_accepts_any_ip_address_but_no_foreign_host_name():
    policy = AccessPolicy("0.0.0.0", "secret")
    assert policy.check_request(Headers({"host": "192.0.2.1:8000"}), is_public=True) is None
    assert policy.check_request(Headers({"host": "other.invalid"}), is_public=True).status_code == 403


def test_token_is_required_except_for_page_health_and_openapi(classifier, image_paths):
    with run_server(classifier, token="secret", allow_hosts=["proxy.invalid"]) as client:
        assert {client.get(path).status_code for path in ("/", "/main.js", "/health", "/openapi.json")} == {200}
        proxy_headers = {"Authorization": "Bearer secret", "Origin": "https://proxy.invalid"}
        for headers, status in [({}, 401), ({"Authorization": "Bearer secre"}, 401), (proxy_headers, 200)]:
            assert client.get("/models", headers=headers).status_code == status
            for route in ("/predict", "/explain"):
                assert client.post(route, headers=headers, files=build_form(image_paths["tan"])).status_code == status


def test_port_in_use_raises_with_its_number(client):
    with pytest.raises(LesionkitError, match=f"Port {client.base_url.port} is already in use"):
        lesionkit.serve("model.onnx", port=client.base_url.port)
