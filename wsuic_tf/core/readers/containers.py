"""Yields the entries of Parquet files, workbooks, tar shards, sidecar files and YOLO labels."""

import contextlib
import itertools
import json
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers import tables
from wsuic_tf.core.readers.columns import IMAGE_FIELD, VALUE_FIELD, ColumnNames
from wsuic_tf.core.readers.image_names import IMAGE_SUFFIXES
from wsuic_tf.core.readers.text_files import (
    MAX_JSON_STRING_BYTES,
    SAMPLE_SIZE,
    Entry,
    read_lines,
    read_nonblank_lines,
    translate_read_errors,
)

SIDECAR_SUFFIXES = (".txt", ".caption")

_YOLO_LINE = re.compile(r"(\d{1,9})(\s+[-+.\de]+){4,}")
_YOLO_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")


@contextlib.contextmanager
def _translate_format_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        with translate_read_errors(path):
            yield
    except UserError:
        raise
    except Exception as error:  # These libraries raise a dozen unrelated types for damaged input.
        cause = " ".join(str(error).split())[:100]
        raise UserError(f"{path} is not valid {format_name} ({cause}); save it again.") from None


def read_parquet_entries(path: Path) -> Iterator[Entry]:
    from pyarrow import parquet

    with _translate_format_errors(path, "Parquet"), parquet.ParquetFile(path) as file:
        # Binary columns hold image bytes, which would dominate time and memory.
        columns = [
            column.path
            for column in file.schema
            if column.physical_type != "BYTE_ARRAY" or column.logical_type.type != "NONE"
        ]
        batches = file.iter_batches(batch_size=1024, columns=columns)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from ((f"row {number}", fields) for number, fields in enumerate(rows, 1))


def read_workbook_entries(path: Path, columns: ColumnNames) -> Iterator[Entry]:
    """Reads the only worksheet with an image column or, if none has one, the only one in use."""
    import openpyxl

    def read_rows(title: str) -> Iterator[tables.Row]:
        workbook[title].reset_dimensions()  # Some programs store a wrong size.
        for number, values in enumerate(workbook[title].values, 1):
            if cells := tables.trim_row(["" if value is None else str(value) for value in values]):
                yield number, cells

    with _translate_format_errors(path, ".xlsx"), open(path, "rb") as file:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        samples = {
            sheet.title: {"\t": rows}
            for sheet in workbook.worksheets
            if (rows := list(itertools.islice(read_rows(sheet.title), SAMPLE_SIZE)))
        }
        layouts = {
            title: layout
            for title, sample in samples.items()
            if (layout := tables.find_layout(sample, columns))
        } or {
            title: layout
            for title, sample in samples.items()
            if (layout := tables.infer_layout(sample, columns, is_table=True))
        }
        if len(layouts) > 1:
            raise UserError(f"{path} has tables on the sheets {list(layouts)}; keep only one.")
        for title, layout in layouts.items():
            yield from tables.convert_rows(path, read_rows(title), layout)


def pair_sidecars(names: Iterable[str], suffixes: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yields each image among `names` with its sidecar: `a.jpg.txt`, else `a.txt`, and so on."""
    files = {(name.rpartition(".")[0], Path(name).suffix.lower()): name for name in names}
    for (stem, image_suffix), image in files.items():
        if image_suffix in IMAGE_SUFFIXES:
            candidates = ((base, suffix) for suffix in suffixes for base in (image, stem))
            if sidecar := next(filter(None, map(files.get, candidates)), None):
                yield image, sidecar


def read_tar_entries(path: Path) -> Iterator[Entry]:
    """Reads a WebDataset shard, in which an image is named by its member name."""
    with _translate_format_errors(path, "tar"), tarfile.open(path) as archive:
        members = {m.name: m for m in archive if m.isfile() and Path(m.name).name[:1] != "."}
        pairs = pair_sidecars(members, (*SIDECAR_SUFFIXES, ".json"))
        # In archive order, because seeking backwards restarts decompression.
        for image, name in sorted(pairs, key=lambda pair: members[pair[1]].offset):
            file = archive.extractfile(members[name])
            if file is None or members[name].size > MAX_JSON_STRING_BYTES:
                raise UserError(f"{path}: {name} is past the limit of {MAX_JSON_STRING_BYTES:,} B.")
            text = file.read().decode("utf-8-sig")
            value = json.loads(text) if name.lower().endswith(".json") else text.split("\n")
            fields = value if isinstance(value, dict) else {VALUE_FIELD: value}
            yield f"member {name}", fields | {IMAGE_FIELD: image}


def select_yolo_files(directory: Path, names: list[str]) -> list[str]:
    """Returns the label files among `names`, or nothing unless they are in YOLO's format."""
    names = [n for n in names if n.lower().endswith(".txt") and Path(n).name != "classes.txt"]
    names = [name for name in names if "labels" in name.split("/")] or names
    lines = (line for name in names for line in read_nonblank_lines(directory / name))
    return names if _YOLO_LINE.fullmatch(next(lines, "")) else []


def read_yolo_entries(directory: Path, names: list[str]) -> Iterator[Entry]:
    classes = _read_yolo_classes(directory / names[0])
    for name in names:
        labels = []
        for line in read_nonblank_lines(directory / name):
            match = _YOLO_LINE.fullmatch(line)
            if not match or int(match[1]) not in classes:
                raise UserError(
                    f"{directory / name}: '{line[:40]}' is not a class index below {len(classes)} "
                    "and coordinates; check the line and the list of class names."
                )
            labels.append(classes[int(match[1])])
        image = re.sub(r"(^|/)labels/", r"\1images/", name[: -len(".txt")])
        yield name, {IMAGE_FIELD: image, "label": labels}


def _read_yolo_classes(label_file: Path) -> dict[int, str]:
    directories = label_file.absolute().parents[:3]  # As far up as data.yaml from labels/train/.
    candidates = (parent / name for parent in directories for name in _YOLO_CLASS_FILES)
    if (path := next(filter(Path.is_file, candidates), None)) is None:
        raise UserError(
            f"{label_file.parent} holds YOLO labels without class names; "
            "add classes.txt, with one name a line, or data.yaml."
        )
    with _translate_format_errors(path, "YOLO class names"):
        lines = list(read_lines(path))
        # BaseLoader keeps a class named `on` or `no` as a string.
        is_yaml = path.suffix == ".yaml"
        names = yaml.load("\n".join(lines), yaml.BaseLoader)["names"] if is_yaml else lines
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): name for index, name in items if name.strip()}
