"""Streams users' text and JSON files, within limits and with errors that name the file."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import ijson
import numpy as np

from wsuic_tf.core.io.errors import UserError

type Entry = tuple[str, dict[str, Any]]
"""A location in a file, such as "line 3", and the fields there by column name."""

SAMPLE_SIZE = 50
"""The number of leading lines or entries from which a file's layout is determined."""
MAX_LINE_LENGTH = 100_000
MAX_JSON_STRING_BYTES = 10_000_000
MAX_JSON_DEPTH = 64

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


@contextlib.contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Converts I/O, decoding and JSON errors to a `UserError` that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it with the UTF-8 encoding.") from None
    except ijson.JSONError as error:
        cause = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        reason = str(cause).splitlines()[0].rstrip(".")
        raise UserError(f"{path} is not valid JSON in UTF-8 ({reason}); save it again.") from None


def read_lines(path: Path) -> Iterator[str]:
    """Yields every line, including blank ones, without its line terminator."""
    with translate_read_errors(path), open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            line = line.removesuffix("\n")
            if "\0" in line:
                raise UserError(
                    f"{path}, line {number}: a NUL character, so this is not UTF-8 text; "
                    "remove it, or save the file with the UTF-8 encoding."
                )
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{path}, line {number}: longer than the limit of {MAX_LINE_LENGTH:,} "
                    "characters; put one entry on each line."
                )
            # Pasted text may keep its Markdown fence, and joined files each one's byte-order mark.
            yield "" if line.startswith("```") else line.lstrip("\ufeff")


def read_nonblank_lines(path: Path) -> Iterator[str]:
    """Yields the non-blank lines, stripped."""
    return filter(None, map(str.strip, read_lines(path)))


class _LimitedJson:
    """A binary file that rejects deep nesting and long strings before they are parsed."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._depth = self._quote_count = self._string_bytes = 0
        self._pending_escape = b""
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        unescaped = _ESCAPE.sub(b"", self._pending_escape + chunk)
        self._pending_escape = b"\\" if unescaped.endswith(b"\\") else b""
        self._string_bytes = 0 if b'"' in unescaped else self._string_bytes + len(chunk)
        delimiters = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
        if len(delimiters):
            quotes = self._quote_count + np.cumsum(delimiters == ord('"'))
            brackets = delimiters[quotes % 2 == 0] | 0x20  # Turns [ and ] into { and }.
            steps = (brackets == ord("{")).astype(np.int64) - (brackets == ord("}"))
            if self._depth + np.cumsum(steps).max(initial=0) > MAX_JSON_DEPTH:
                raise UserError(f"{self._path} nests deeper than the limit of {MAX_JSON_DEPTH}.")
            self._depth, self._quote_count = self._depth + int(steps.sum()), int(quotes[-1])
        if self._string_bytes > MAX_JSON_STRING_BYTES:
            raise UserError(
                f"{self._path} holds a value past the limit of {MAX_JSON_STRING_BYTES:,} bytes."
            )
        return chunk


def parse_json(path: Path, parse: Callable[..., Iterator[Any]], *prefix: str) -> Iterator[Any]:
    """Applies an ijson function to a JSON or JSON Lines file."""
    with translate_read_errors(path), open(path, "rb") as file:
        yield from parse(_LimitedJson(file, path), *prefix, multiple_values=True, use_float=True)
