"""The fields that `caption --output` writes for an image."""

from collections.abc import Callable

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.caption_rows import CAPTION_CHECKSUM_COLUMN, compute_caption_checksum
from wsuic_tf.core.readers.image_files import escape_file_name
from wsuic_tf.core.serving.image_inputs import InputImage
from wsuic_tf.core.serving.predictor import Outcome, OutputDescription, Prediction
from wsuic_tf.core.serving.row_formats import Row

PREDICTION_FIELDS: dict[str, Callable[[Prediction], object]] = {
    "caption": lambda prediction: prediction.caption,
    "captions": lambda prediction: prediction.captions,
    # Three significant digits, so that the least confident captions can still be sorted.
    "confidence": lambda prediction: (value := prediction.confidence) and float(f"{value:.3g}"),
}
"""In every format. A field whose value is None is left out of COCO results."""


def build_result(image: InputImage, prediction: Prediction, has_embedding: bool) -> Row:
    """An entry of COCO results."""
    fields = {name: get_value(prediction) for name, get_value in PREDICTION_FIELDS.items()}
    fields["embedding"] = _list_embedding(prediction) if has_embedding else None
    result = {"image_id": image.image_id, "file_name": image.file_name}
    return result | {name: value for name, value in fields.items() if value is not None}


class RowBuilder:
    """Builds the rows of CSV and JSON Lines, which all have the same `columns`."""

    def __init__(self, description: OutputDescription, has_embedding: bool) -> None:
        self._model_version, self._has_embedding = description.model_version, has_embedding
        self.columns = [
            *("path", "file_name"),
            *(name for name in PREDICTION_FIELDS if name != "captions" or description.has_captions),
            *("tags", "model_version", "error", CAPTION_CHECKSUM_COLUMN, "image_checksum"),
            *["embedding"] * has_embedding,
        ]

    def build_row(self, image: InputImage, image_checksum: str, outcome: Outcome) -> Row:
        row: Row = {"path": image.path, "file_name": image.file_name, "tags": []}
        if isinstance(outcome, UserError):
            row["error"] = escape_file_name(str(outcome)).removeprefix(f"{image.label}: ")
        else:
            row |= build_result(image, outcome, self._has_embedding) | {"tags": outcome.tags}
        row[CAPTION_CHECKSUM_COLUMN] = compute_caption_checksum(row.get("caption"))
        row |= {"model_version": self._model_version, "image_checksum": image_checksum}
        return {name: row.get(name) for name in self.columns}

    def describe_mismatch(self, row: Row) -> str | None:
        """How `row` was written differently from this builder's; None also for a user's row."""
        if not (version := str(row.get("model_version") or "")):
            return None
        if version != self._model_version:
            is_same_model = version.partition("-")[0] == self._model_version.partition("-")[0]
            cause = "with other decoding options" if is_same_model else "by another model"
            return f"{cause} ({version}, now {self._model_version})"
        if ("embedding" in row) != self._has_embedding:
            return "without --embeddings" if self._has_embedding else "with --embeddings"
        return None


def _list_embedding(prediction: Prediction) -> list[float]:
    """Five significant digits keep 2,048 values within Excel's 32,767 characters a cell."""
    assert prediction.embedding is not None
    return [float(f"{value:.5g}") for value in prediction.embedding.tolist()]
