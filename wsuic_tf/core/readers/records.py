"""The record reader behind every caption, sentence, label and results flag.

A format module turns a file into entries of named fields. This module identifies the image and
split of each; `captions` and `labels` then select the value with `Record.select_columns`.
"""

import dataclasses
import functools
import itertools
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers import containers
from wsuic_tf.core.readers.columns import (
    AMBIGUOUS_IMAGE_COLUMNS,
    AUTOMATIC_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_FIELD,
    PRESENCE_COLUMNS,
    SPLIT_COLUMNS,
    VALUE_COLUMNS,
    VALUE_FIELD,
    ColumnNames,
    find_columns,
    find_selected_columns,
    normalize_column_name,
    normalize_split,
)
from wsuic_tf.core.readers.image_files import walk_files
from wsuic_tf.core.readers.image_names import (
    IMAGE_SUFFIXES,
    ImageKey,
    is_image_file_name,
    parse_integer,
    strip_caption_number,
)
from wsuic_tf.core.readers.json_files import read_json_entries
from wsuic_tf.core.readers.tables import read_text_entries
from wsuic_tf.core.readers.text_files import (
    SAMPLE_SIZE,
    Entry,
    read_nonblank_lines,
    translate_read_errors,
)

NO_IMAGE = ImageKey(None)

_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(rtf|docx?|od[ts]|pdf|pages|numbers|xlsb?|pptx?|epub|html?|xml|zip|gz|pkl|arrow)"
)
_LABEL_STUDIO_PREFIX = re.compile(r"/data/(upload/(\d+/)?[0-9a-f]{8}-|local-files/\?d=)")


class Record(NamedTuple):
    path: Path
    location: str
    fields: dict[str, Any]
    columns: ColumnNames
    """The selected columns that this file has."""
    image_columns: tuple[str, ...]
    image: ImageKey
    split: str | None

    def select_columns(self, selected: str | None, patterns: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the `selected` column, else the recognised one and its numbered repetitions."""
        names = tuple(self.fields)
        if selected:
            return find_selected_columns(names, selected)
        return (VALUE_FIELD,) if VALUE_FIELD in names else find_columns(names, *patterns)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def is_one_column(names: tuple[str, ...]) -> bool:
        """Whether `names` differ only in a number, as `caption_1` and `caption_2` do."""
        return len({normalize_column_name(name).rstrip("0123456789") for name in names}) == 1

    def build_error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, {self.location}: {problem}.")

    def build_column_error(self, content: str, flag: str) -> UserError:
        names = ", ".join(repr(name[:40]) for name in list(self.fields)[:30] if name[:1] != "(")
        if not names:
            return self.build_error(f"no {content} column; add a header such as 'image,caption'")
        return self.build_error(
            f"cannot tell which column holds the {content}; found {names}; select one with {flag}"
        )

    def validate_image(self, has_value: bool) -> bool:
        """Returns whether the record names an image, which only an empty record may omit."""
        if not self.image_columns:
            raise self.build_column_error("image", "--image_column")
        if self.image == NO_IMAGE and has_value:
            name = self.image_columns[0].strip("()")
            raise UserError(f"{self.path}: the {name} of {self.location} is empty; name its image.")
        return self.image != NO_IMAGE


def read_records(path: Path, columns: ColumnNames = AUTOMATIC_COLUMNS) -> Iterator[Record]:
    """Streams the records of a file or directory in any supported format."""
    path = path.expanduser()
    if path.is_dir():
        return _read_directory(path, columns)
    return _build_records(path, _read_entries(path, columns), columns)


def validate_column_names(
    columns: ColumnNames, paths: Iterable[Path | None], *, results: bool = False
) -> None:
    """Raises `UserError` if none of `paths` has a column that `columns` names.

    With `results`, the message calls `columns.text` --results_column.
    """
    if columns == AUTOMATIC_COLUMNS:
        return
    samples = (itertools.islice(read_records(path, columns), SAMPLE_SIZE) for path in paths if path)
    names = tuple({name: None for sample in samples for record in sample for name in record.fields})
    for role, name in dataclasses.asdict(columns).items():
        if name and not find_selected_columns(names, name):
            found = ", ".join(repr(name[:40]) for name in names[:30] if name[:1] != "(")
            flag = f"--{'results' if results and role == 'text' else role}_column"
            raise UserError(f"{flag}={name} is not a column of any file; found {found or 'none'}.")


def _read_entries(path: Path, columns: ColumnNames) -> Iterator[Entry]:
    suffix = path.suffix.lower()
    if path.name.lower().endswith(_TAR_SUFFIXES):
        return containers.read_tar_entries(path)
    if suffix == ".parquet":
        return containers.read_parquet_entries(path)
    if suffix in (".xlsx", ".xlsm"):
        return containers.read_workbook_entries(path, columns)
    with translate_read_errors(path), open(path, "rb") as file:
        start = file.read(256)
    # TextEdit saves RTF whatever the file is named.
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix := ".rtf" if start.startswith(b"{\\rtf") else suffix):
        raise UserError(
            f"{path} is in the {suffix[1:].upper()} format, which is not supported; "
            "save its content as UTF-8 text, CSV, JSON, Parquet or .xlsx."
        )
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(rb'(\xef\xbb\xbf)?[\s[]*\{\s*"', start):
        return read_json_entries(path)
    return read_text_entries(path, columns)


def _read_directory(directory: Path, columns: ColumnNames) -> Iterator[Record]:
    """Reads metadata files, else YOLO labels, else sidecar files, else shards or text files."""
    suffixes = (*_METADATA_FILES, *containers.SIDECAR_SUFFIXES, *IMAGE_SUFFIXES, *_TAR_SUFFIXES)
    names = [path.relative_to(directory).as_posix() for path in walk_files(directory, suffixes)]
    if metadata_files := [Path(name) for name in names if Path(name).name in _METADATA_FILES]:
        for file in metadata_files:
            for record in read_records(directory / file, columns):
                image = ImageKey.from_references(f"{file.parent}/{record.image}")
                yield record if record.image == NO_IMAGE else record._replace(image=image)
    elif labels := containers.select_yolo_files(directory, names):
        yield from _build_records(
            directory, containers.read_yolo_entries(directory, labels), columns
        )
    elif any(map(is_image_file_name, names)):
        entries = (
            (name, {IMAGE_FIELD: image, VALUE_FIELD: list(read_nonblank_lines(directory / name))})
            for image, name in containers.pair_sidecars(names, containers.SIDECAR_SUFFIXES)
        )
        yield from _build_records(directory, entries, columns)
    else:
        for name in [name for name in names if name.lower().endswith(_TAR_SUFFIXES)] or names:
            yield from read_records(directory / name, columns)


def _build_records(path: Path, entries: Iterator[Entry], columns: ColumnNames) -> Iterator[Record]:
    sample = list(itertools.islice(entries, SAMPLE_SIZE))
    names = tuple({name: None for _, fields in sample for name in fields})
    selected = dataclasses.astuple(columns)
    columns = ColumnNames(*(n if find_selected_columns(names, n) else None for n in selected))
    image_columns = _find_image_columns(names, [fields for _, fields in sample], columns)
    for location, fields in itertools.chain(sample, entries):
        image = _build_image_key(fields, image_columns)
        record = Record(path, location, fields, columns, image_columns, image, None)
        for name in find_columns(tuple(fields), *SPLIT_COLUMNS)[:1]:
            spelling = "" if fields[name] is None else str(fields[name]).strip()
            record = record._replace(split=normalize_split(spelling))
            if spelling and not record.split and name.lower() == "split":
                raise record.build_error(f"unknown split {spelling[:40]!r}; use train, val or test")
        yield record


def _find_image_columns(
    names: tuple[str, ...], sample: list[dict[str, Any]], columns: ColumnNames
) -> tuple[str, ...]:
    """Returns the columns that identify the image, in order of precedence; () if uncertain."""
    if columns.image and IMAGE_FIELD not in names:
        return find_selected_columns(names, columns.image)
    files = tuple(
        name
        for name in names
        if name != VALUE_FIELD
        and 2 * sum(is_image_file_name(fields.get(name)) for fields in sample) >= len(sample)
    )
    if known := [name for pattern in IMAGE_COLUMNS for name in find_columns(names, pattern)]:
        first, *rest = sorted(known, key=lambda name: (name != IMAGE_FIELD, name not in files))
        # A further column such as `picture` or `path` may be a class.
        return first, *(name for name in rest if name in files or name.lower().endswith("id"))
    if files:
        return files if len(files) == 1 else find_columns(files, *AMBIGUOUS_IMAGE_COLUMNS)
    # Beside other metadata, `id` may number the record itself.
    explained = find_columns(names, "|".join((*VALUE_COLUMNS, *SPLIT_COLUMNS, *PRESENCE_COLUMNS)))
    explained += find_selected_columns(names, columns.text)
    explained += find_selected_columns(names, columns.label)
    others = tuple(name for name in names if name not in explained)
    return find_columns(others, *AMBIGUOUS_IMAGE_COLUMNS) if len(others) == 1 else ()


def _build_image_key(fields: dict[str, Any], image_columns: tuple[str, ...]) -> ImageKey:
    if not image_columns:
        return NO_IMAGE
    coco_id = parse_integer(fields.get("coco_id"))
    if isinstance(image := fields.get(IMAGE_FIELD), ImageKey):
        return image._replace(coco_id=coco_id)
    if "imgid" in fields and image_columns[0] == "filename":  # Karpathy's imgid is a row number.
        name = f"{fields.get('filepath') or ''}/{fields.get('filename') or ''}"
        return ImageKey.from_references(name, parse_integer(fields.get("cocoid")))
    values = map(_normalize_image_reference, map(fields.get, image_columns))
    image = ImageKey.from_references(*values)
    return image if coco_id is None else image._replace(coco_id=coco_id)


def _normalize_image_reference(value: Any) -> Any:
    if isinstance(value, dict):  # The Image feature of Hugging Face datasets.
        value = value.get("path")
    if isinstance(value, str) and (prefix := _LABEL_STUDIO_PREFIX.search(value)):
        return urllib.parse.unquote(value[prefix.end() :])
    return strip_caption_number(value) if isinstance(value, str) else value
