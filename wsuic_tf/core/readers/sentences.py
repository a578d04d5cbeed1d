"""Reads a corpus: plain text, or any caption file."""

from collections.abc import Iterator
from pathlib import Path

from wsuic_tf.core.readers.captions import Caption, CaptionFile
from wsuic_tf.core.readers.columns import AUTOMATIC_COLUMNS, ColumnNames


def read_sentences(path: Path, *, columns: ColumnNames = AUTOMATIC_COLUMNS) -> Iterator[Caption]:
    """Streams sentences with their image and split, if any, so held-out ones can be excluded."""
    return iter(CaptionFile(path, columns, requires_images=False))
