"""A load test of `lesionkit serve`: wrong and lost responses, memory, and throughput relative to `predict`.

    python -m benchmarks.server_load MODEL DIRECTORY

MODEL is a classifier. A tenth of the files are unreadable: empty, truncated or text. Each request has one file. Each
response is checked against the result of `predict` for that file. The clients share the server's machine, so they send
prebuilt requests on raw loopback sockets. `predict` is timed with its model loaded, before and after the server.
"""

import argparse
import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import psutil

import lesionkit
from lesionkit.data.io.listing import list_images
from lesionkit.server.access import TOKEN_VARIABLE

FILE_COUNT = 1000
TOLERANCE = 1e-4  # rounding depends on the batch size
RESPONSE_TIMEOUT = 30  # seconds, after which a response counts as lost
MEMORY_SAMPLE_COUNT = 6


def write_files(images):
    """Write the test files to the working directory. With bare names, the server's errors equal those of `predict`."""
    paths = []
    for index, source in zip(range(FILE_COUNT), itertools.cycle(images)):
        content = source.read_bytes()
        if index % 10 == 9:
            content = (b"", content[: len(content) // 2], b"not an image")[index % 3]
        paths.append(Path(f"{index}{source.suffix}"))
        paths[-1].write_bytes(content)
    return paths


def measure_predict_throughput(predictor, paths, seconds):
    """Return the files per second, including the writing of the table."""
    start, file_count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        predictor.task.write_predictions(predictor.stream(paths), Path("predictions.csv"))
        file_count += len(paths)
    return file_count / (time.perf_counter() - start)


def build_request(path):
    part_header = f'--boundary\r\nContent-Disposition: form-data; name="files"; filename="{path}"\r\n\r\n'
    body = part_header.encode() + path.read_bytes() + b"\r\n--boundary--\r\n"
    headers = f"Host: localhost\r\nContent-Type: multipart/form-data; boundary=boundary\r\nContent-Length: {len(body)}"
    return f"POST /predict HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body


def classify_response(status, body, expected):
    """Return "predicted" or "rejected" if the response matches the prediction `expected`, and otherwise "wrong"."""
    if status != (422 if expected.error else 200):
        return "wrong"
    (actual,) = json.loads(body)["predictions"]
    is_equal = all(actual[key] == getattr(expected, key) for key in ("image", "prediction", "unfamiliar", "error"))
    is_equal &= tuple(actual["conformal_set"] or ()) == (expected.conformal_set or ())
    is_close = all(
        abs(actual["probabilities"][name] - p) < TOLERANCE for name, p in (expected.probabilities or {}).items()
    )
    return "wrong" if not (is_equal and is_close) else "rejected" if expected.error else "predicted"


async def run_client(port, cases, deadline, outcomes, latencies):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (start := time.perf_counter()) < deadline:
        request, expected = next(cases)
        try:
            writer.write(request)
            async with asyncio.timeout(RESPONSE_TIMEOUT):
                headers = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
        except (OSError, EOFError):
            outcomes["lost"] += 1
            break
        latencies.append(time.perf_counter() - start)
        outcomes[classify_response(int(headers.split()[1]), body, expected)] += 1
    writer.close()


async def generate_load(server, port, cases, client_count, seconds):
    """Return the count of each outcome, the requests per second, the latencies, and the server's memory in MB."""
    outcomes, latencies, memory_samples, start = Counter(), [], [], time.perf_counter()

    async def sample_memory():
        for sample in range(1, MEMORY_SAMPLE_COUNT + 1):
            await asyncio.sleep(start + seconds * sample / MEMORY_SAMPLE_COUNT - time.perf_counter())
            memory_samples.append(psutil.Process(server.pid).memory_info().rss / 1e6)

    clients = (run_client(port, cases, start + seconds, outcomes, latencies) for _ in range(client_count))
    await asyncio.gather(sample_memory(), *clients)
    return outcomes, len(latencies) / (time.perf_counter() - start), latencies, memory_samples


def get_background_cpu_seconds():
    """Return the CPU time of all processes but this one and its terminated children."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + getattr(times, "steal", 0) - sum(os.times()[:4])


def run_benchmark(model, paths, client_count, seconds):
    """Print the table of results, and return the number of wrong or lost responses."""
    predictor = lesionkit.load(model)
    cases = itertools.cycle(zip(map(build_request, paths), predictor.predict(paths), strict=True))
    start, initial_background_seconds = time.perf_counter(), get_background_cpu_seconds()
    rate_before = measure_predict_throughput(predictor, paths, seconds / 6)
    command = [sys.executable, "-m", "lesionkit", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {TOKEN_VARIABLE: ""}) as server:
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
            outcomes, rate, latencies, memory = asyncio.run(generate_load(server, port, cases, client_count, seconds))
        finally:
            server.terminate()
        log = server.stderr.read()
    rate_after = measure_predict_throughput(predictor, paths, seconds / 6)
    background_cores = (get_background_cpu_seconds() - initial_background_seconds) / (time.perf_counter() - start)
    median, p99 = 1000 * np.percentile(latencies, [50, 99])
    rows = {
        f"Requests from {client_count} clients in {seconds:g} s": f"{outcomes.total():,}",
        "Readable files predicted, unreadable files rejected": f"{outcomes['predicted']:,}, {outcomes['rejected']:,}",
        "Wrong responses, lost responses": f"{outcomes['wrong']:,}, {outcomes['lost']:,}",
        "Lines logged": len(log.splitlines()),
        "Files per second, server": f"{rate:.0f}",
        "Files per second, `predict` before and after": f"{rate_before:.0f}, {rate_after:.0f}",
        "Server throughput relative to `predict`": f"{2 * rate / (rate_before + rate_after):.0%}",
        "Latency: median, 99th percentile": f"{median:.0f} ms, {p99:.0f} ms",
        f"Server memory every {seconds / MEMORY_SAMPLE_COUNT:g} s": ", ".join(f"{size:.0f}" for size in memory) + " MB",
        "Cores used by other processes": f"{max(background_cores, 0):.2f}",
    }
    print("| Metric | Result |\n|---|---|", *(f"| {name} | {text} |" for name, text in rows.items()), sep="\n")
    return outcomes["wrong"] + outcomes["lost"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    model, images = options.model.resolve(), list_images(options.directory.resolve())
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        failure_count = run_benchmark(model, write_files(images), options.clients, options.seconds)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
