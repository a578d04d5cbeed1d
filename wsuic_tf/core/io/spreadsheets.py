"""Keeps a CSV cell's text as text in a spreadsheet."""

import re

BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel assumes a legacy encoding."""

# Text that a spreadsheet would parse as a formula, an error, a number, a date or a boolean.
_NON_TEXT_CELL = re.compile(
    r"(?is)\s*(?:[=+\-@#'\uff1d\uff0b\uff0d\uff20].*|true|false|(?=.*\d)(?:[\d\W_e]|[ap]m\b|"
    r"january|february|march|april|june|july|august|september|october|november|december|"
    r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)++)"
)


def escape_cell[Value](value: Value) -> Value | str:
    return f"'{value}" if isinstance(value, str) and _NON_TEXT_CELL.fullmatch(value) else value


def unescape_cell(cell: str) -> str:
    """The inverse of `escape_cell`. It also accepts a cell whose apostrophe was already removed."""
    return cell[1:] if cell.startswith("'") and _NON_TEXT_CELL.fullmatch(cell[1:]) else cell
