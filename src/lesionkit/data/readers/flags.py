"""Parsing of boolean and integer table cells."""

import re
from decimal import Decimal

from lesionkit.data.class_names import normalize_name

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "wahr", "vrai", "是"), True),
    **dict.fromkeys(("0", "false", "no", "n", "falsch", "faux", "否"), False),
}


def normalize_integer(cell: str) -> str:
    """Return '1' for '1.0', '1,00' and '1.0E+00'. Any `cell` that is not an integer is returned unchanged."""
    if not re.fullmatch(r"-?\d+([.,]\d+)?([eE][-+]\d\d)?", cell) or cell.isdecimal():
        return cell
    number = Decimal(cell.replace(",", "."))
    return str(int(number)) if number == int(number) else cell


def parse_boolean(cell: str) -> bool | None:
    """Return the boolean value of `cell`, or None if it has none."""
    return _BOOLEANS.get(normalize_integer(normalize_name(cell)))


def is_boolean_column(cells: list[str]) -> bool:
    """Return whether `cells` has a non-empty cell, and all of those are boolean."""
    values = {parse_boolean(cell) for cell in set(cells) if cell}
    return bool(values) and None not in values


def has_no_false_cell(cells: list[str]) -> bool:
    """Return whether no cell is an explicit False, in which case a blank cell means False."""
    return False not in map(parse_boolean, set(cells))
