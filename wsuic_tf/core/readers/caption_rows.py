"""Interprets the rows of `caption --output=F.csv` and `F.jsonl`, which users may have edited."""

from collections.abc import Mapping
from typing import Any

from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.text.treebank import normalize_unicode

CAPTION_CHECKSUM_COLUMN = "caption_checksum"
"""Identifies such a file. Unlike a copy of the caption, it survives a search and replace."""

# Editors make these substitutions without the user's intent.
_ASCII_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--") | {ord("…"): "..."}


def compute_caption_checksum(caption: object) -> str:
    """Ignores white space and typographic punctuation. The prefix keeps a cell's value text."""
    text = normalize_unicode(str(caption or "")).translate(_ASCII_PUNCTUATION)
    return "c" + compute_fingerprint(text.split())[:12]


def is_unedited_row(fields: Mapping[str, Any]) -> bool:
    """Whether the row's caption is the one that the model wrote. False for any other file's row."""
    return fields.get(CAPTION_CHECKSUM_COLUMN) == compute_caption_checksum(fields.get("caption"))


def is_error_row(fields: Mapping[str, Any]) -> bool:
    """Whether the row reports an unreadable image, for which the user has written no caption."""
    return (
        CAPTION_CHECKSUM_COLUMN in fields and not fields.get("caption") and is_unedited_row(fields)
    )
