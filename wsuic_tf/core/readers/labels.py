"""Reads image-level labels from records, and alias and group lists."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.columns import (
    AUTOMATIC_COLUMNS,
    LABEL_COLUMNS,
    PRESENCE_COLUMNS,
    SPLIT_COLUMNS,
    ColumnNames,
    find_columns,
)
from wsuic_tf.core.readers.image_names import ImageKey
from wsuic_tf.core.readers.records import Record, read_records
from wsuic_tf.core.readers.tables import SEPARATORS, split_rows
from wsuic_tf.core.readers.text_files import SAMPLE_SIZE, read_lines

LabelKind = Literal["objects", "relations"]
LabelEntry = tuple[ImageKey, list[str]]
"""An image and some of its labels. An empty list states that the image was annotated."""

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "x"), True),
    **dict.fromkeys(("-1", "-1.0", "false", "no", "none", ""), False),
}
_EMPTY_LABELS = ("", "-", "none", "null", "nan", "n/a")
_LABEL_SEPARATOR = re.compile(r"[,;|\t\n](?![^()]{0,80}\))")
_OPEN_IMAGES_ID = re.compile(r"/[mg]/\w+")


def normalize_class_name(label: str) -> str:
    words = unicodedata.normalize("NFC", label).replace("_", " ").split()
    return " ".join(words).strip('"').lower()


def read_labels(
    path: Path,
    kind: LabelKind,
    class_descriptions: Path | None = None,
    *,
    columns: ColumnNames = AUTOMATIC_COLUMNS,
) -> Iterator[LabelEntry]:
    """Streams entries with lower-case class names; an image may occur more than once."""
    descriptions = _read_descriptions(class_descriptions.expanduser()) if class_descriptions else {}
    for record in read_records(path, columns):
        names = []
        for label in map(str.strip, _extract_labels(record, kind)):
            if label not in descriptions and _OPEN_IMAGES_ID.fullmatch(label):
                raise record.build_error(
                    f"{label} is a class id; give --class_descriptions the file that lists it"
                )
            if (name := normalize_class_name(descriptions.get(label, label))) not in _EMPTY_LABELS:
                names.append(name)
        if record.validate_image(has_value=bool(names)):
            yield record.image, names


def read_name_lists(path: Path) -> list[list[str]]:
    """Reads an alias or group file, which has comma-separated names on each line."""
    lines = (line for line in read_lines(path.expanduser()) if not line.startswith("#"))
    rows = (map(normalize_class_name, re.split(r"[,;|:\t]", line)) for line in lines)
    if lists := [names for row in rows if len(names := list(filter(None, row))) > 1]:
        return lists
    raise UserError(f"{path} lists no names; write lines such as 'bicycle,bike'.")


def _read_descriptions(path: Path) -> dict[str, str]:
    head = "".join(itertools.islice(read_lines(path), SAMPLE_SIZE))
    rows = split_rows(read_lines(path), max(SEPARATORS, key=head.count))
    return {cells[0].strip(): cells[1].strip() for _, cells in rows if len(cells) > 1}


def _extract_labels(record: Record, kind: LabelKind, is_nested: bool = False) -> list[str]:
    fields = record.fields
    if is_nested and kind == "objects" and "subject" in fields:  # A Visual Genome relationship.
        return _flatten_value(record, [fields["subject"], fields.get("object")], kind)
    patterns = ("names", "name") * (is_nested and kind == "objects") + LABEL_COLUMNS[kind]
    names = record.select_columns(record.columns.label, patterns + ("names?",) * is_nested)
    if record.is_one_column(names):
        for name in find_columns(tuple(fields), *PRESENCE_COLUMNS):
            probability = 1 if fields[name] in (None, "") else _parse_probability(fields[name])
            if probability is None:
                value = str(fields[name])[:40]
                raise record.build_error(f"{name} is {value!r}; expected a number from 0 to 1")
            if probability < 0.5:
                return []
        return _flatten_value(record, [fields[name] for name in names], kind)
    # Without a label column, each remaining column must be a class with a boolean value.
    split_patterns = SPLIT_COLUMNS if record.split else ("split",)
    ignored = (*record.image_columns, *find_columns(tuple(fields), *split_patterns))
    classes = {
        name: _parse_probability(value)
        for name, value in fields.items()
        if name not in ignored and not re.fullmatch(r"column\d+", name)
    }
    invalid = [name for name, probability in classes.items() if probability not in (0, 1)]
    if names or record.columns.label or not classes or invalid:
        detail = f" ({invalid[0][:40]!r} is not a class column of 1 or 0)" if invalid else ""
        raise record.build_column_error(f"label{'' if names else detail}", "--label_column")
    return [name for name, probability in classes.items() if probability]


def _flatten_value(record: Record, value: Any, kind: LabelKind) -> list[str]:
    if isinstance(value, list):
        return [label for item in value for label in _flatten_value(record, item, kind)]
    if value and isinstance(value, dict):
        nested = record._replace(fields=value, columns=AUTOMATIC_COLUMNS)
        return _extract_labels(nested, kind, is_nested=True)
    return [] if value in (None, {}) else _LABEL_SEPARATOR.split(str(value))


def _parse_probability(value: Any) -> float | None:
    """Parses a boolean, a number from 0 to 1 or a percentage; None for anything else."""
    text = str(value).strip().lower()
    if number := re.fullmatch(r"(\d*[.,]?\d+(?:e[-+]?\d+)?) ?(%?)", text):
        probability = float(number[1].replace(",", ".")) / (100 if number[2] else 1)
        return probability if probability <= 1 else None
    return _BOOLEANS.get(text)
