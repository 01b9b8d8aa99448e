"""docs/reference.md names all of the public interface, and nothing that is not there."""

import inspect
import re

import pytest

import lesionkit
from tests.docs.pages import CLI, ROOT, get_options

TEXT = (ROOT / "docs/reference.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## `lesionkit (\w+)(.*?)(?=^## )", TEXT, re.M | re.S))


def get_column(text, index):
    return " ".join(line.split("|")[index] for line in text.splitlines() if line.startswith("|"))


def test_every_command_has_a_section():
    assert set(SECTIONS) == set(CLI.commands)
    assert all(f"`lesionkit {option}`" in TEXT for option in get_options(CLI))


@pytest.mark.parametrize("name", CLI.commands)
def test_section_lists_exactly_the_get_options_its_command(name):
    listed = set(re.findall(r"--\w[\w-]*", get_column(SECTIONS[name], 1)))
    listed |= {option.replace("--no-", "--") for option in listed}
    listed |= set() if name == "serve" else {"--json"}  # the top of the page says so
    assert listed == get_options(CLI.commands[name])


def test_reference_lists_exactly_the_public_names_with_their_first_parameters():
    assert set(re.findall(r"\blesionkit\.(\w+)", TEXT)) == set(dir(lesionkit))
    for name, documented in re.findall(r"`lesionkit\.(\w+)\(([^)]+)\)`", TEXT):
        parameters = documented.split(", ")
        assert list(inspect.signature(getattr(lesionkit, name)).parameters)[: len(parameters)] == parameters


def test_reference_lists_exactly_the_public_layers_and_operators():
    table = TEXT.split("## Layers and operators")[1].split("|---|---|---|")[1]
    layers, operators = (set(re.findall(r"`(\w+)`", get_column(table, index))) for index in (2, 3))
    assert layers == set(lesionkit.nn.__all__)
    assert operators == {name for name, value in vars(lesionkit.ops).items() if inspect.isfunction(value)}
