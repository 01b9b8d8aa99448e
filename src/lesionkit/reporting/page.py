"""Rendering of a template as one self-contained HTML page. Every value is escaped."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Literal

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from lesionkit import __version__
from lesionkit.reporting.plots import assign_colors, render_svg
from lesionkit.runs.card import NOTICE
from lesionkit.utils.outputs import Content, OutputType, write_output
from lesionkit.utils.text import format_count

PageName = Literal["report", "check", "comparison"]


def get_page_type(name: PageName) -> OutputType:
    signature = f'<meta name="generator" content="lesionkit {name}">'.encode()
    return OutputType(f"lesionkit {name} page", _encode_checksum, signature=signature)


def render_page(name: PageName, template: str, /, **variables: object) -> bytes:
    """Render the file `template` with `variables`, and append the checksum of a page of the type `name`."""
    html = _create_environment().get_template(template).render(page_name=name, **variables)
    return get_page_type(name).append_checksum(html.encode(errors="backslashreplace"))  # a path may be invalid UTF-8


def write_page(path: Path, name: PageName, page: bytes) -> None:
    with write_output(path, get_page_type(name)) as temporary_path:
        temporary_path.write_bytes(page)


@cache
def _create_environment() -> Environment:
    loader = ChoiceLoader([PackageLoader("lesionkit.reporting"), PackageLoader("lesionkit.tasks")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_value": format,
        "format_count": format_count,
        "format_duration": lambda seconds: f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.1f} min",
        "get_label": lambda key, labels: labels[key],
        "assign_colors": assign_colors,
        "render_svg": render_svg,
    }
    environment.globals |= {"notice": NOTICE, "version": __version__}
    return environment


def _encode_checksum(page: Content) -> bytes:
    return f"\n<!-- sha256 {hashlib.sha256(page).hexdigest()} -->\n".encode()
