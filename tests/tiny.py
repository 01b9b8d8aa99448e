"""Settings for very short training runs, and helpers that run the command line in a subprocess."""

import os
import signal
import subprocess
import sys
from functools import partial

TINY = {"model": "invcnet", "options": {"input_size": 32, "grid": 10, "channels": 16, "batch_size": 16}}
TINY_SEGMENTER = {"model": "mcpunet-small", "options": {"input_size": 32, "batch_size": 8}}


def format_cli_arguments(settings):
    return ["--model", settings["model"], *(f"--set={key}={value}" for key, value in settings["options"].items())]


def start_process(*arguments, process_count=0):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={process_count}",
    ]
    return subprocess.Popen(
        [sys.executable, *(launcher if process_count else []), *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a job in the background ignores Ctrl-C
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
    )


def wait_for_process(process):
    """Return the exit status, standard output and standard error. The timeout only keeps a hang from blocking CI."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, output, errors


def run_cli(*arguments, process_count=0):
    return wait_for_process(start_process("-m", "lesionkit", *arguments, process_count=process_count))
