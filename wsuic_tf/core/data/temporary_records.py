"""Keeps tokenised texts on disk between the passes over them."""

import array
import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from wsuic_tf.core.text.tokenizer import TokenUnit, tokenize


class TokenizedText(NamedTuple):
    text: str
    tokens: list[str]


def create_offset_array(offsets: Iterable[int] = ()) -> array.array[int]:
    return array.array("q", offsets)


class TextStore:
    """An anonymous temporary file of texts. Callers hold only their byte offsets."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self.unit: TokenUnit = "words"
        """The unit of the tokens that `read_texts` yields. It may be set after texts are added."""

    @classmethod
    @contextlib.contextmanager
    def create(cls, directory: Path) -> Iterator[TextStore]:
        with tempfile.TemporaryFile(dir=directory) as file:
            yield cls(file)

    def add_text(self, text: str) -> int | None:
        """Returns the offset of `text`, or None if it has no tokens."""
        tokens = tokenize(text)
        if not tokens or not (text.isascii() or tokenize(text, "characters")):
            return None
        offset = self._size
        if self._file.tell() != offset:
            self._file.seek(offset)
        self._size += self._file.write(json.dumps([text, tokens]).encode() + b"\n")
        return offset

    def read_texts(self, offsets: Iterable[int]) -> Iterator[TokenizedText]:
        for offset in offsets:
            self._file.seek(offset)
            text, tokens = json.loads(self._file.readline())
            yield TokenizedText(text, tokens if self.unit == "words" else tokenize(text, self.unit))
