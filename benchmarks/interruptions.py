"""Kill training at random times, resume it, and compare the result with an uninterrupted run's.

    python benchmarks/interruptions.py [KILL_COUNT]

The data is synthetic. Each run starts with an empty cache, so some kills interrupt caching. The processes are forked
after the imports, so that no kill interrupts an import. Requires Linux or macOS.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from lesionkit.api.train import train
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.runs.directory import RunDirectory

EPOCHS = 6
OPTIONS = {"input_size": 48, "grid": 10, "channels": 32}


def resume_training(data, directory):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT by default
    os.environ["LESIONKIT_CACHE"] = str(directory / "cache")
    sys.stderr = (directory / "log").open("a", buffering=1)
    train(data, directory / "run", model="invcnet", options=OPTIONS, epochs=EPOCHS, resume=True)


def start_training(data, directory):
    directory.mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=resume_training, args=(data, directory))
    process.start()
    return process


def get_phase(run):
    if not run.is_started:
        return "reading and caching the data"
    epoch_count = len(run.history()) if (run.path / "history.csv").exists() else 0
    return "training" if epoch_count < EPOCHS else "testing and reporting"


def main(kill_count, root):
    write_synthetic_lesions(root / "data", images_per_class=150, size=256)
    for name in ("warm-up", "uninterrupted"):
        start_time = time.monotonic()
        start_training(root / "data", root / name).join()
    duration, expected = time.monotonic() - start_time, RunDirectory(root / "uninterrupted" / "run")
    generator, kills_by_phase, run_count = random.Random(0), Counter(), 0
    while kills_by_phase.total() < kill_count:
        run_count += 1
        directory = root / f"interrupted-{run_count}"
        run = RunDirectory(directory / "run")
        while True:
            process = start_training(root / "data", directory)
            process.join(generator.uniform(0, 0.8 * duration) if kills_by_phase.total() < kill_count else None)
            if process.exitcode is not None:
                break
            os.kill(process.pid, generator.choice([signal.SIGKILL] * 3 + [signal.SIGINT]))
            process.join()
            kills_by_phase[get_phase(run)] += 1
        log = (directory / "log").read_text()
        assert process.exitcode == 0, log
        logged_epochs = [line.split(":")[0] for line in log.splitlines() if line.startswith("epoch ")]
        assert len(logged_epochs) == len(set(logged_epochs)), f"A finished epoch was trained again:\n{log}"
        assert run.read_weights() == expected.read_weights(), f"The weights of {run.path} differ."
        assert run.metrics() == expected.metrics(), f"The scores of {run.path} differ."
    summary = ", ".join(f"{count} while {phase}" for phase, count in kills_by_phase.items())
    print(f"{kills_by_phase.total()} kills in {run_count} runs: {summary}.")
    print("Every run ended with the uninterrupted run's weights and scores, and repeated no finished epoch.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 50, Path(temporary_directory))
