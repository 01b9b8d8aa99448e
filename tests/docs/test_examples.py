"""Every example of the manual is run, or is validated and reported as skipped. See docs/architecture.md."""

import argparse
import os
import re
from pathlib import Path

import pytest

import lesionkit
from lesionkit.api.study import create_row_configs, select_rows
from lesionkit.cli.options import parse_assignments
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.studies.declaration import read_study
from tests.docs.pages import CLI, PAGES, ROOT, Block, list_blocks

BLOCKS = [block for page in PAGES for block in list_blocks(page)]
EXAMPLES = [block for block in BLOCKS if block.language == "python" or any(block.list_commands())]


def parse_arguments(arguments):
    """Parse a command as the command line does. Its models, keys, studies and rows must exist."""
    if {"--help", "--version"} & set(arguments):
        return {}
    name, *remaining = arguments
    parameters = CLI.commands[name].make_context(name, remaining).params
    options = parse_assignments(parameters.get("assignments"))
    if name == "train" and parameters["model"]:
        resolve_model_options(get_model_spec(parameters["model"]), parameters["recipe"], options)
    if name == "study" and parameters["name"]:
        study = read_study(parameters["name"])
        select_rows(study, parameters["rows"])
        create_row_configs(study, parameters["recipe"] or study.recipe, options, parameters["steps"])
    return parameters


def validate_command(arguments):
    """Validate a shell command without running it. Return why it cannot run here, or ""."""
    program = arguments[0]
    if program in ("lesionkit", "torchrun", "python") and "lesionkit" in arguments:
        parameters = parse_arguments(arguments[arguments.index("lesionkit") + 1 :])
        if parameters.get("data") not in (None, "DATA"):
            return f"needs the dataset {parameters['data']}"
        if parameters.get("device") not in (None, "auto", "cpu"):
            return "needs a GPU"
    if program == "make":
        assert f"\n{arguments[1]}:" in (ROOT / "Makefile").read_text()
    if program in ("python", "pytest"):
        for argument in arguments:
            path = re.sub(r"^benchmarks\.(\w+)", r"benchmarks/\1.py", argument)
            assert not path.startswith(("benchmarks/", "tests/")) or (ROOT / path).exists(), path
    return "" if program in ("lesionkit", "curl", "export") else f"starts {program}"


def send_request(client, url, files, headers):
    uploads = [("files", (Path(name).name, Path(name).read_bytes())) for name in files]
    response = client.request("POST" if files else "GET", url, files=uploads or None, headers=headers)
    assert response.status_code == 200, response.text


def run_command(command, environment, monkeypatch):
    program, *arguments = command
    if program == "lesionkit":
        assert not CLI.main(arguments, standalone_mode=False)
        if arguments[0] == "serve":  # the requests that the page sends for an image
            headers = {"Authorization": f"Bearer {os.environ.get('LESIONKIT_TOKEN')}"}
            for route, files in {"/": [], "/predict": [environment.image], "/explain": [environment.image]}.items():
                send_request(environment.client, route, files, headers)
    elif program == "export":
        monkeypatch.setenv(*arguments[0].split("=", 1))
    elif program == "curl":
        parser = argparse.ArgumentParser()
        parser.add_argument("url")
        for flag in ("-F", "-H"):
            parser.add_argument(flag, action="append", default=[])
        parsed = parser.parse_args(arguments)
        files = [field.removeprefix("files=@") for field in parsed.F]
        send_request(environment.client, parsed.url, files, dict(header.split(": ", 1) for header in parsed.H))


def run_example(block, environment, monkeypatch):
    commands = list(block.list_commands())
    code = compile(block.text, str(block), "exec") if block.language == "python" else None
    reasons = [*map(validate_command, commands), "" if block.is_runnable else "marked as not run"]
    if any(reasons):
        pytest.skip(f"validated, but not executed: {next(filter(None, reasons))}")
    environment.create_inputs(block.text)
    if code:
        exec(code, {"lesionkit": lesionkit, "DATA": "DATA", "MODEL": "MODEL", "RUN": "RUN"})
    for command in commands:
        run_command(command, environment, monkeypatch)


@pytest.mark.parametrize("block", EXAMPLES, ids=str)
def test_example_runs_without_error(block, environment, monkeypatch, model_registry):
    run_example(block, environment, monkeypatch)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torchrun -m lesionkit train DATA --out a --minuets 1", "No such option"),
        ("cd x && A=1 lesionkit train ham10000 --out a \\\n  --model invcnet --set atention=se", "atention"),
        ("lesionkit study invcnet-attention ham10000 --out a --rows gam", "no row 'gam'"),
        ("lesionkit explain runs/a photo.jpg --class cat --out a  # only running shows this", "cat"),
        ("python -m benchmarks.nothing", "nothing"),
    ],
)
def test_invalid_example_raises(text, message, environment, monkeypatch):
    with pytest.raises(Exception, match=message):
        run_example(Block(PAGES[0], 1, "sh", text, is_runnable=True), environment, monkeypatch)


def test_example_that_cannot_run_is_reported_as_skipped(environment, monkeypatch):
    with pytest.raises(pytest.skip.Exception, match="needs the dataset ham10000"):
        run_example(Block(PAGES[0], 1, "sh", "lesionkit check ham10000", is_runnable=True), environment, monkeypatch)
