import os

import schemathesis

from tests.server.servers import build_form, run_server
from tests.tiny import start_process, wait_for_process


def test_schemathesis_finds_no_failure(classifier, segmenter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    with run_server(classifier, segmenter, token="secret") as client:
        # Random bytes match the schema but are not an image, so their rejection is correct.
        options = ["--checks=all", "--exclude-checks=positive_data_acceptance", "--header=Authorization: Bearer secret"]
        options += ["--seed=1", f"--max-examples={os.environ.get('LESIONKIT_FUZZ_EXAMPLES', 10)}"]
        url = client.base_url.join("/openapi.json")
        status, output, errors = wait_for_process(start_process("-m", "schemathesis.cli", "run", url, *options))
    print(output)
    assert status == 0, errors
    assert "Tested: 4" in output


def test_responses_for_valid_images_match_the_schema(client, image_paths):
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    for route, paths in [("/predict", image_paths.values()), ("/explain", [image_paths["tan"]])]:
        response = client.post(route, files=build_form(*paths))
        response.request.read()
        assert response.status_code == 200
        assert schema[route]["POST"].is_valid_response(response)


def test_operation_ids_are_the_route_names(client):
    paths = client.get("/openapi.json").json()["paths"]
    operation_ids = {
        path: operation["operationId"] for path, methods in paths.items() for operation in methods.values()
    }
    assert operation_ids == {f"/{name}": name for name in ("health", "models", "predict", "explain")}
