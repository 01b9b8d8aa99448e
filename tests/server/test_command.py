import io
import logging
import re
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from queue import Queue

import numpy as np
import pytest
from PIL import Image

import lesionkit
from lesionkit.server.access import TOKEN_VARIABLE
from lesionkit.utils.progress import logger
from tests.server.servers import MULTIPART_HEADERS, TIMEOUT, build_form, create_client
from tests.tiny import start_process, wait_for_process

# Runs the command, and prints each file that it opens for writing, including unnamed temporary files.
AUDITED_COMMAND = """
import os, sys
from lesionkit.cli import main

def report_write(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull:
        print("wrote", arguments[0])

sys.addaudithook(report_write)
try:
    main()
finally:
    print("imported torch" if "torch" in sys.modules else "no torch")
"""


def test_export_is_served_without_torch_file_writes_or_log_output(trained_run, image_paths, tmp_path, monkeypatch):
    model, large_image = tmp_path / "skin.onnx", io.BytesIO()
    lesionkit.export(trained_run.path, model)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), np.uint8)).save(large_image, "BMP")
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    process = start_process("-B", "-c", AUDITED_COMMAND, "serve", model, "--port", 0)
    try:
        startup_message = process.stderr.readline()
        match = re.fullmatch(r"Serving skin at (http://127\.0\.0\.1:\d+/) until .*\n", startup_message)
        assert match, startup_message
        with create_client(match[1]) as client:
            assert client.get("/models").status_code == 401
            client.headers["Authorization"] = "Bearer secret"
            assert client.get("/models").json()["models"][0]["heat_maps"] is False
            files = [*build_form(*image_paths.values()), ("files", ("large.bmp", large_image.getvalue()))]
            results = client.post("/predict", files=files).json()["predictions"]
            assert client.post("/explain", files=build_form(image_paths["tan"])).json()["overlays"] == []
            malformed = {"content": b"private", "headers": MULTIPART_HEADERS}
            assert client.post("/predict", **malformed).status_code == 400
    finally:
        process.send_signal(signal.SIGINT)
        outcome = wait_for_process(process)
    assert outcome == (0, "no torch\n", "")
    for result, expected in zip(results[:-1], lesionkit.load(model).predict(image_paths.values()), strict=True):
        assert result["prediction"] == expected.prediction
        assert result["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)


def get_logging_state():
    names = ("PIL", "pydicom", "python_multipart", "uvicorn", "uvicorn.error", "uvicorn.access")
    loggers = map(logging.getLogger, names)
    return [(library.level, library.propagate, list(library.handlers)) for library in loggers], list(warnings.filters)


@pytest.mark.usefixtures("classifier")  # imports the libraries that add warning filters of their own
def test_serve_restores_warning_filters_and_loggers(trained_run, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    records = Queue()
    monkeypatch.setattr(logger, "handlers", [QueueHandler(records)])

    def interrupt_when_ready():
        url = re.search(r"http://\S+", records.get(timeout=TIMEOUT).message)[0]
        try:
            with create_client(url) as client:
                assert client.get("/health").status_code == 200
            return get_logging_state()
        finally:
            signal.raise_signal(signal.SIGINT)

    initial_state = get_logging_state()
    with ThreadPoolExecutor(1) as pool:
        serving_state = pool.submit(interrupt_when_ready)
        lesionkit.serve(trained_run.path, port=0, device="cpu")
    assert serving_state.result() != initial_state
    assert get_logging_state() == initial_state
