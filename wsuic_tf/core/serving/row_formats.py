"""Reads and writes the rows of `caption --output` as CSV and as JSON Lines.

A stored row holds its values as they are in the file, so that copying it alters no user's cell.
"""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.spreadsheets import BYTE_ORDER_MARK, escape_cell, unescape_cell
from wsuic_tf.core.readers.caption_rows import CAPTION_CHECKSUM_COLUMN

type Row = dict[str, Any]

_REQUIRED_COLUMNS = {"path", "caption", "model_version", CAPTION_CHECKSUM_COLUMN, "image_checksum"}
_MAX_FIRST_LINE_LENGTH = 1_000_000
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_TAG_SEPARATOR = ", "


class RowFormat(Protocol):
    def set_columns(self, columns: Sequence[str]) -> None:
        """Sets the header of a new file."""

    def has_own_header(self, path: Path) -> bool:
        """Whether `path` starts as a file of this format from `caption` does."""

    def read_rows(self, path: Path) -> Iterator[Row]:
        """Yields stored rows, without a last one whose write was interrupted.

        Rows are formatted in this file's layout from then on.
        """

    def encode_row(self, row: Row) -> Row: ...

    def decode_row(self, stored_row: Row) -> Row:
        """Inverts `encode_row` for text and for `tags`."""

    def format_header(self) -> str: ...

    def format_row(self, stored_row: Row) -> str: ...


def create_row_format(path: Path) -> RowFormat | None:
    """Selects by extension. None stands for COCO results."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLinesFormat()
        case ".csv":
            return CsvFormat(",")
        case ".tsv":
            return CsvFormat("\t")
    return None


class JsonLinesFormat:
    def set_columns(self, columns: Sequence[str]) -> None:
        """Each row names its own."""

    def has_own_header(self, path: Path) -> bool:
        with contextlib.suppress(ValueError):
            first_row = json.loads(_read_first_line(path))
            return isinstance(first_row, dict) and first_row.keys() >= _REQUIRED_COLUMNS
        return False

    def read_rows(self, path: Path) -> Iterator[Row]:
        with _open_text(path) as file:
            for number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    row = json.loads(line)
                except ValueError:
                    if not _is_terminated(line):
                        return
                    row = None
                if not isinstance(row, dict):
                    raise _build_row_error(path, number, "not a JSON object")
                _require_utf8(path, line)
                yield row

    def encode_row(self, row: Row) -> Row:
        return row

    def decode_row(self, stored_row: Row) -> Row:
        return stored_row

    def format_header(self) -> str:
        return ""

    def format_row(self, stored_row: Row) -> str:
        return json.dumps(stored_row, ensure_ascii=False) + "\n"


class CsvFormat:
    """Keeps the delimiter and the columns with which a spreadsheet saved the file."""

    def __init__(self, delimiter: str) -> None:
        self._set_layout((), delimiter)

    def set_columns(self, columns: Sequence[str]) -> None:
        self._set_layout(columns, self._delimiter)

    def _set_layout(self, header: Sequence[str], delimiter: str) -> None:
        self._header, self._delimiter = header, delimiter
        self._keys = [
            f"{name} {index}" if name in header[:index] else name
            for index, name in enumerate(header)
        ]

    def has_own_header(self, path: Path) -> bool:
        return _find_delimiter(_read_first_line(path)) is not None

    def read_rows(self, path: Path) -> Iterator[Row]:
        delimiter = _find_delimiter(_read_first_line(path)) or self._delimiter
        lines: list[str] = []  # Those of the current row.

        def record_lines(file: IO[str]) -> Iterator[str]:
            for line in file:
                lines.append(line)
                yield line

        with _open_text(path) as file:
            reader = csv.reader(record_lines(file), delimiter=delimiter, strict=True)
            try:
                self._set_layout(next(reader), delimiter)
                lines.clear()
                for cells in reader:
                    text = "".join(lines)
                    lines.clear()
                    if not _is_terminated(text) and self._is_partial_row(text, cells):
                        return
                    _require_utf8(path, text)
                    if any(cells[len(self._keys) :]):
                        raise csv.Error("more cells than the header has")
                    if any(cells):
                        yield dict(zip(self._keys, cells + [""] * len(self._keys), strict=False))
            except csv.Error as error:
                is_cut_in_cell = "end of data" in str(error) and len(lines) == 1
                if not is_cut_in_cell or _is_terminated(lines[0]):
                    number = reader.line_num - max(len(lines) - 1, 0)
                    raise _build_row_error(path, number, str(error)) from None

    def _is_partial_row(self, text: str, cells: list[str]) -> bool:
        """Distinguishes the start of a row of `format_row` from a user's row without a newline."""
        if text.endswith(self._delimiter):
            text, cells = text[:-1], cells[:-1]
        is_own_quoting = self._format_cells(cells).startswith(text)
        return len(cells) < len(self._keys) and (is_own_quoting or len(cells) == 1)

    def encode_row(self, row: Row) -> Row:
        return {name: _format_cell(name, value) for name, value in row.items()}

    def decode_row(self, stored_row: Row) -> Row:
        row: Row = {name: unescape_cell(cell) for name, cell in stored_row.items()}
        if "tags" in row:
            row["tags"] = row["tags"].split(_TAG_SEPARATOR) if row["tags"] else []
        return row

    def format_header(self) -> str:
        return BYTE_ORDER_MARK + self._format_cells(self._header)

    def format_row(self, stored_row: Row) -> str:
        return self._format_cells([stored_row.get(key, "") for key in self._keys])

    def _format_cells(self, cells: Sequence[Any]) -> str:
        """Quotes every cell, which makes an interrupted write detectable at any byte."""
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(cells)
        return buffer.getvalue()


def _format_cell(name: str, value: Any) -> Any:
    if name == "tags":
        return escape_cell(_TAG_SEPARATOR.join(value))
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return "" if value is None else escape_cell(value)


def _find_delimiter(header_line: str) -> str | None:
    for delimiter in ",;\t":
        if set(header_line.strip().replace('"', "").split(delimiter)) >= _REQUIRED_COLUMNS:
            return delimiter
    return None


def _open_text(path: Path) -> IO[str]:
    """Tolerates invalid UTF-8, because an interrupted write can end inside a character."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape", newline="")


def _read_first_line(path: Path) -> str:
    with _open_text(path) as file:
        return file.readline(_MAX_FIRST_LINE_LENGTH)


def _is_terminated(text: str) -> bool:
    return text.endswith(("\n", "\r"))


def _require_utf8(path: Path, text: str) -> None:
    if not text.isascii() and _UNDECODED_BYTE.search(text):
        raise UserError(f"{path} is not UTF-8 text; save it with the UTF-8 encoding")


def _build_row_error(path: Path, line_number: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line_number}: {cause}; correct or delete that row")
