"""Writes the output files of `evaluate`, and recognises those of an earlier run."""

import csv
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from wsuic_tf.core.io.outputs import open_output
from wsuic_tf.core.io.spreadsheets import BYTE_ORDER_MARK, escape_cell
from wsuic_tf.core.metrics.alignment import Alignment
from wsuic_tf.core.metrics.scores import SCORE_KEYS, Scores
from wsuic_tf.core.readers.image_names import infer_image_id

_COLUMN_PREFIXES = ("", "compared_")
_IMAGE_COLUMNS = {"image_id", "file_name", "caption"}
_PER_IMAGE_COLUMNS = _IMAGE_COLUMNS | {
    prefix + key for prefix in _COLUMN_PREFIXES for key in ("caption", *SCORE_KEYS)
}
_MAX_HEADER_LENGTH = 4096


def write_json_output(path: Path, value: Any) -> None:
    with open_output(path) as file:
        file.write(json.dumps(value, ensure_ascii=False, indent=1) + "\n")


def write_per_image_scores(path: Path, aligned: Alignment, all_scores: Sequence[Scores]) -> None:
    """Writes JSON if `path` ends in .json, and otherwise CSV."""
    columns: dict[str, list[Any]] = {
        "image_id": [
            infer_image_id(str(key)) if key.id is None else key.id for key in aligned.images
        ],
        "file_name": [key.name for key in aligned.images],
    }
    for prefix, captions, scores in zip(
        _COLUMN_PREFIXES, aligned.results, all_scores, strict=False
    ):
        columns[f"{prefix}caption"] = captions
        columns |= {prefix + key: values.tolist() for key, values in scores.per_image.items()}
    rows = zip(*columns.values(), strict=True)
    if path.suffix.lower() == ".json":
        write_json_output(path, [dict(zip(columns, row, strict=True)) for row in rows])
        return
    with open_output(path) as file:
        file.write(BYTE_ORDER_MARK)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        writer.writerows(map(escape_cell, row) for row in rows)


def is_scores_file(path: Path) -> bool:
    scores = json.loads(path.read_bytes())
    return isinstance(scores, dict) and set() < scores.keys() - {"comparison"} <= set(SCORE_KEYS)


def is_per_image_file(path: Path) -> bool:
    with path.open(encoding="utf-8-sig") as file:
        if path.suffix.lower() != ".json":
            header = file.readline(_MAX_HEADER_LENGTH).rstrip().replace('"', "")
            return _has_per_image_columns(header.split(","))
        match json.load(file):
            case [dict(first_row), *_]:
                return _has_per_image_columns(first_row)
    return False


def _has_per_image_columns(names: Collection[str]) -> bool:
    """Excludes results files, which have no scores, and tables that the user added columns to."""
    return _IMAGE_COLUMNS < set(names) <= _PER_IMAGE_COLUMNS
