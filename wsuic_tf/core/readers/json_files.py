"""Yields the entries of a JSON or JSON Lines file in any of the supported layouts."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.columns import (
    IMAGE_COLUMNS,
    IMAGE_FIELD,
    VALUE_COLUMNS,
    VALUE_FIELD,
    find_columns,
    normalize_split,
)
from wsuic_tf.core.readers.image_names import (
    ImageKey,
    is_image_file_name,
    is_image_id,
    parse_integer,
)
from wsuic_tf.core.readers.text_files import Entry, parse_json

type Fields = dict[str, Any]

_METADATA_KEYS = ("info", "licenses", "type", "dataset", "categories")


def read_json_entries(path: Path) -> Iterator[Entry]:
    for number, fields in enumerate(_read_layout(path), 1):
        if isinstance(fields.get("data"), dict) and isinstance(fields.get("annotations"), list):
            fields = _flatten_label_studio_task(fields)
        if fields:
            yield f"entry {number}", fields


def read_json_objects(path: Path, prefix: str) -> Iterator[Fields]:
    """Yields the objects at an ijson prefix, with lower-case keys. A string is `VALUE_FIELD`."""
    for value in parse_json(path, ijson.items, prefix):
        if not isinstance(value, dict | str):
            raise UserError(f"{path} holds {str(value)[:40]!r} where a JSON object is expected.")
        items = value.items() if isinstance(value, dict) else [(VALUE_FIELD, value)]
        yield {key.lower(): item for key, item in items}


def _read_layout(path: Path) -> Iterator[Fields]:
    """Parses as little of the file as determines its layout, and returns the matching reader."""
    types: dict[str, str] = {}  # The first event of each top-level value, or "objects".
    key = ""
    for index, (prefix, event, value) in enumerate(parse_json(path, ijson.parse)):
        if not prefix and event == "map_key":
            key = value
            if key != "images" and find_columns((key,), *IMAGE_COLUMNS):
                return read_json_objects(path, "")
        elif not prefix and event != "end_map" and (index or event != "start_map"):
            return read_json_objects(path, "item" if event == "start_array" else "")
        elif prefix and key not in _METADATA_KEYS:
            if (types.get(key), event, prefix) == ("start_array", "start_map", f"{key}.item"):
                types[key] = "objects"
                if key in ("images", "annotations") and types.get("data") != "start_map":
                    return _read_coco(path)
            types.setdefault(key, event)
    sections = [key for key in types if types[key] in ("objects", "start_array", "start_map")]
    names = [key for key in types if not normalize_split(key)]
    if any(is_image_file_name(key) or is_image_id(key) for key in names):
        return _read_mapping(path, "")
    if any(map(normalize_split, sections)):
        return (
            {"split": key} | fields
            for key in sections
            for fields in (
                _read_mapping(path, key)
                if types[key] == "start_map"
                else read_json_objects(path, f"{key}.item")
            )
        )
    if len(tables := [key for key in types if types[key] == "objects"]) == 1:
        return read_json_objects(path, f"{tables[0]}.item")
    if tables or len(set(types.values())) > 1 or find_columns(tuple(types), *VALUE_COLUMNS):
        return read_json_objects(path, "")
    return _read_mapping(path, "")


def _read_mapping(path: Path, prefix: str) -> Iterator[Fields]:
    for name, value in parse_json(path, ijson.kvitems, prefix):
        if name not in _METADATA_KEYS:
            fields = value if value and isinstance(value, dict) else {VALUE_FIELD: value or None}
            yield fields | {IMAGE_FIELD: name}


def _parse_id(value: Any) -> int | str:
    number = parse_integer(value)
    return str(value) if number is None else number


def _read_coco(path: Path) -> Iterator[Fields]:
    """Joins `annotations` to `images` and `categories`. A Karpathy file has `images` alone."""
    annotations = read_json_objects(path, "annotations.item")
    is_karpathy = "sentences" in next(read_json_objects(path, "images.item"), {})
    if is_karpathy or (first := next(annotations, None)) is None:
        yield from read_json_objects(path, "images.item")
        return
    images: dict[int | str, Fields] = {}
    for fields in read_json_objects(path, "images.item"):
        number = _parse_id(fields.get("id"))
        key = ImageKey.from_references(fields.get("file_name"), fields.get("coco_url"), number)
        image = {name: fields[name] for name in ("split", "coco_id") if name in fields}
        if (other := images.setdefault(number, image | {IMAGE_FIELD: key})[IMAGE_FIELD]) != key:
            raise UserError(f"{path} gives {other} and {key} the same id; renumber them.")
    categories = {
        _parse_id(fields.get("id")): fields.get("name")
        for fields in (read_json_objects(path, "categories.item") if "category_id" in first else ())
    }
    unannotated = dict(images) if categories else {}
    for index, fields in enumerate(itertools.chain([first], annotations), 1):
        if categories:
            fields["category"] = categories.get(_parse_id(fields.get("category_id")))
            if fields["category"] is None:
                raise UserError(f"{path}: the category_id of entry {index} is not in categories.")
        number = _parse_id(fields.get("image_id"))
        unannotated.pop(number, None)
        yield fields | images.get(number, {})
    yield from (image | {VALUE_FIELD: None} for image in unannotated.values())


def _flatten_label_studio_task(task: Fields) -> Fields:
    """Returns the task's data with its annotated texts and labels; nothing if it has neither."""
    values = [
        result["value"]
        for annotation in task["annotations"]
        if isinstance(annotation, dict) and not annotation.get("was_cancelled")
        if isinstance(annotation.get("result"), list)
        for result in annotation["result"]
        if isinstance(result, dict) and isinstance(result.get("value"), dict)
    ]
    texts = [value["text"] for value in values if "text" in value]
    labels = [value for value in values if "text" not in value]
    return task["data"] | {"caption": texts, "label": labels} if values else {}
