"""Reads captions, references and results from records."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.caption_rows import is_error_row
from wsuic_tf.core.readers.columns import (
    AUTOMATIC_COLUMNS,
    REFERENCE_COLUMNS,
    RESULT_COLUMNS,
    TEXT_COLUMNS,
    ColumnNames,
)
from wsuic_tf.core.readers.image_names import ImageKey
from wsuic_tf.core.readers.records import Record, read_records
from wsuic_tf.core.readers.tables import EXTRA_CELLS_FIELD

MAX_CAPTION_WORDS = 1000
MAX_CAPTION_CHARACTERS = 20_000
NO_CAPTIONS_MESSAGE = "{} holds no captions; it needs an image and a caption in each entry."

_REJECTION_FIELDS = ("is_rejected", "is_precanned")  # VizWiz's API omits these by default.


class Caption(NamedTuple):
    image: ImageKey
    text: str
    """With whitespace collapsed. Empty if the file names the image without a caption."""
    split: str | None = None
    """"train", "val" or "test", if the file states one."""


@dataclass
class CaptionFile:
    """Streams from disk each time it is iterated."""

    path: Path
    columns: ColumnNames = AUTOMATIC_COLUMNS
    is_results: bool = False
    requires_images: bool = True

    def __iter__(self) -> Iterator[Caption]:
        rejected_count = 0
        for record, texts in self._read_record_texts():
            if self.requires_images and not record.validate_image(has_value=bool(texts)):
                continue
            if any(record.fields.get(name) in (True, "True", "true") for name in _REJECTION_FIELDS):
                rejected_count += len(texts)
                texts = []
            yield from (Caption(record.image, text, record.split) for text in texts or [""])
        if rejected_count:
            flags = " or ".join(_REJECTION_FIELDS)
            log.warning(f"{self.path}: {rejected_count:,} captions marked {flags} are left out")

    def _read_record_texts(self) -> Iterator[tuple[Record, list[str]]]:
        for record in read_records(self.path, self.columns):
            texts = [text for text in self._extract_texts(record) if text]
            if texts or not is_error_row(record.fields):
                yield record, texts

    def _extract_texts(self, record: Record) -> list[str]:
        if EXTRA_CELLS_FIELD in record.fields:
            raise record.build_error("more than two cells; add a header, or quote the caption")
        selected = record.columns.text
        names = record.select_columns(selected, RESULT_COLUMNS * self.is_results + TEXT_COLUMNS)
        if not self.is_results:
            references = record.select_columns(selected, REFERENCE_COLUMNS)
            names = tuple(dict.fromkeys(names + references))
        if not record.is_one_column(names):
            flag = "--results_column" if self.is_results else "--text_column"
            raise record.build_column_error("result" if self.is_results else "text", flag)
        texts = [
            text for name in names for text in self._flatten_value(record, record.fields[name])
        ]
        return [_normalize_text(record, " ".join(texts))] if names == ("tokens",) else texts

    def _flatten_value(self, record: Record, value: Any) -> list[str]:
        if isinstance(value, list):
            return [text for item in value for text in self._flatten_value(record, item)]
        if isinstance(value, dict):
            return self._extract_texts(record._replace(fields=value, columns=AUTOMATIC_COLUMNS))
        return [_normalize_text(record, str(value))] if isinstance(value, str | int) else []


def read_captions(
    path: Path | str, *, columns: ColumnNames = AUTOMATIC_COLUMNS, results: bool = False
) -> CaptionFile:
    """Opens a file or directory of captions.

    With `results`, `columns.text` is --results_column, a `prediction` column takes precedence
    over `caption`, and a `reference` column is not recognised.
    """
    captions = CaptionFile(Path(path).expanduser(), columns, results)
    if next(iter(captions), None) is None:
        raise UserError(NO_CAPTIONS_MESSAGE.format(path))
    return captions


def _normalize_text(record: Record, text: str) -> str:
    words = text.split(maxsplit=MAX_CAPTION_WORDS)
    if len(words) > MAX_CAPTION_WORDS or len(text := " ".join(words)) > MAX_CAPTION_CHARACTERS:
        raise record.build_error(
            f"the text is past the limit of {MAX_CAPTION_WORDS:,} words or "
            f"{MAX_CAPTION_CHARACTERS:,} characters; split it into sentences"
        )
    return text
