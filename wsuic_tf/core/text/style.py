"""The letter case and punctuation of a corpus, which tokens lack."""

from pathlib import Path

import pydantic

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.files import read_json, write_json


class TextStyle(pydantic.BaseModel, frozen=True):
    """The defaults change nothing.

    A piece is a token as it is written, with the punctuation and the space before it.
    """

    capitalizes_first: bool = False
    final_punctuation: str = ""
    pieces: dict[str, str] = {}
    """By token, for example "tv" to " TV"."""
    pieces_after: dict[str, dict[str, str]] = {}
    """By token, then by the preceding token: "white", "red" to ", white"."""
    pieces_before: dict[str, dict[str, str]] = {}
    """By token, then by the following token: "new", "york" to " New"."""

    @classmethod
    def load(cls, path: Path) -> TextStyle:
        try:
            return cls.model_validate(read_json(path))
        except FileNotFoundError as error:
            raise CorruptFileError(path, "it is missing") from error
        except pydantic.ValidationError as error:
            raise CorruptFileError(path, "a field is invalid") from error

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump())


PLAIN_STYLE = TextStyle()
