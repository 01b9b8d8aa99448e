"""Each case runs in a subprocess, because pytest installs its own logging handlers."""

import os
import subprocess
import sys

import pytest

IMPORT = "from lesionkit.utils.progress import logger"
SILENCE = "logging.getLogger('lesionkit').setLevel(logging.WARNING)"
ADD_HANDLER = "logging.getLogger({!r}).addHandler(logging.StreamHandler(sys.{}))"
BOTH_MESSAGES = "progress\nwarning\n"


def run_logging_script(statements, **environment):
    script = "\n".join(["import logging, sys", *statements, "logger.info('progress'); logger.warning('warning')"])
    command, environment = [sys.executable, "-c", script], os.environ | environment
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return process.stdout, process.stderr


@pytest.mark.parametrize("is_imported_first", [True, False])
@pytest.mark.parametrize(
    ("configuration", "expected_stdout", "expected_stderr"),
    [
        pytest.param("", "", BOTH_MESSAGES, id="default"),
        pytest.param(
            "logging.basicConfig()", "", "INFO:lesionkit:progress\nWARNING:lesionkit:warning\n", id="basic config"
        ),
        pytest.param(ADD_HANDLER.format("", "stdout"), BOTH_MESSAGES, "", id="root handler"),
        pytest.param(ADD_HANDLER.format("lesionkit", "stdout"), BOTH_MESSAGES, "", id="own handler"),
        pytest.param(ADD_HANDLER.format("lesionkit", "stderr"), "", BOTH_MESSAGES, id="own stderr handler"),
        pytest.param(SILENCE, "", "warning\n", id="silenced"),
        pytest.param(
            "logging.basicConfig(); logging.getLogger('lesionkit').propagate = False",
            "",
            BOTH_MESSAGES,
            id="no propagation",
        ),
    ],
)
def test_each_enabled_message_is_printed_once(configuration, expected_stdout, expected_stderr, is_imported_first):
    statements = [IMPORT, configuration] if is_imported_first else [configuration, IMPORT]
    assert run_logging_script(statements) == (expected_stdout, expected_stderr)


def test_messages_follow_a_redirected_standard_error():
    assert run_logging_script([IMPORT, "sys.stderr = sys.stdout"]) == (BOTH_MESSAGES, "")


def test_other_ddp_processes_print_nothing():
    assert run_logging_script([IMPORT], RANK="1") == ("", "")


@pytest.mark.parametrize(
    ("configuration", "is_terminal", "has_bar"), [("", True, True), ("", False, False), (SILENCE, True, False)]
)
def test_progress_bar_needs_a_terminal_and_the_info_level(configuration, is_terminal, has_bar):
    statements = [
        f"{IMPORT}, track_progress",
        configuration,
        f"sys.stderr.isatty = lambda: {is_terminal}",
        "print(list(track_progress(range(3), 'counting', 3)))",
    ]
    stdout, stderr = run_logging_script(statements, TERM="xterm")
    assert stdout == "[0, 1, 2]\n" and ("counting" in stderr) == has_bar
