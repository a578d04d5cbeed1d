"""Reads --captions. Of a file that `caption --output` wrote, only the edited rows are captions."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.caption_rows import CAPTION_CHECKSUM_COLUMN, compute_caption_checksum
from wsuic_tf.core.readers.captions import NO_CAPTIONS_MESSAGE, Caption, CaptionFile
from wsuic_tf.core.readers.columns import find_selected_columns
from wsuic_tf.core.readers.image_names import ImageKey
from wsuic_tf.core.readers.records import Record, read_records

# Values that identify a row of `caption --output` from which the checksum column was deleted.
_OUTPUT_CELL_PATTERNS = {
    "model_version": re.compile(r"m[0-9a-f]{12}-[0-9a-f]{8}"),
    "image_checksum": re.compile(r"i[0-9a-f]{16}(-[0-9a-f]{8})?"),
}


@dataclass
class TrainingCaptionFile(CaptionFile):
    """Yields the corrections in an output of `caption`, and every caption of any other file."""

    correction_count: int = 0
    """After iteration, the number of edited rows; 0 if `caption` did not write the file."""
    skipped_count: int = 0
    """After iteration, the number of rows whose caption is unchanged or empty."""

    def __iter__(self) -> Iterator[Caption]:
        captions = super().__iter__()
        if (first := next(captions, None)) is None:
            raise UserError(NO_CAPTIONS_MESSAGE.format(self.path))
        yield first
        yield from captions

    def _read_record_texts(self) -> Iterator[tuple[Record, list[str]]]:
        is_model_output, row_count, self.skipped_count = False, 0, 0
        for record in read_records(self.path, self.columns):
            row_count += 1
            texts = [text for text in self._extract_texts(record) if text]
            if (checksum := _read_caption_checksum(record)) is not None:
                is_model_output = True
                record, texts = _identify_by_path(record), _select_edits(record, texts, checksum)
                if not texts:
                    self.skipped_count += 1
                    continue
            yield record, texts
        self.correction_count = row_count - self.skipped_count if is_model_output else 0
        if is_model_output and not self.correction_count:
            raise UserError(
                f"{self.path} has no corrections: none of its {row_count:,} rows has a caption "
                "other than the model's; edit the caption column and save the file."
            )


def _get_cell(record: Record, column: str) -> str | None:
    """Returns None if the record has no such column, in any spelling."""
    names = find_selected_columns(tuple(record.fields), column)
    return str(record.fields[names[0]] or "").strip() if names else None


def _read_caption_checksum(record: Record) -> str | None:
    """Returns None for a record that `caption` did not write."""
    checksum = _get_cell(record, CAPTION_CHECKSUM_COLUMN)
    if checksum is None and any(
        pattern.fullmatch(_get_cell(record, column) or "")
        for column, pattern in _OUTPUT_CELL_PATTERNS.items()
    ):
        raise record.build_error(
            f"the {CAPTION_CHECKSUM_COLUMN} column was deleted, so corrections cannot be told from "
            "the model's captions; restore it, or keep only the corrected rows and the path and "
            "caption columns"
        )
    return checksum


def _select_edits(record: Record, texts: list[str], checksum: str) -> list[str]:
    """Returns the `texts` that the model did not write."""
    edits = [text for text in texts if compute_caption_checksum(text) != checksum]
    # Without `caption`, the texts are the candidates of --num_captions.
    is_candidate_list = len(edits) < len(texts) and texts == record.fields.get("captions")
    return [] if is_candidate_list else edits


def _identify_by_path(record: Record) -> Record:
    """Prefers `path` while that file exists, since `file_name` may also match other images."""
    path = _get_cell(record, "path")
    if path and not record.columns.image and os.path.isabs(path) and os.path.isfile(path):
        return record._replace(image=ImageKey.from_references(path))
    return record
