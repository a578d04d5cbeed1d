"""Tables on disk: sharded TFRecords with an index of offsets, for random access to any row."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsuic_tf.core.io.arrays import Batch, collate_rows
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.example_proto import Example
from wsuic_tf.core.io.examples import (
    FeatureSpec,
    Row,
    Schema,
    decode_example,
    serialize_row,
    update_schema,
)
from wsuic_tf.core.io.files import compute_fingerprint, read_json, write_atomically, write_json
from wsuic_tf.core.io.migration import tables as migration
from wsuic_tf.core.io.tfrecord import extract_record, write_records

SHARD_ROWS = 1024
_REMEDY = "run `prepare` again if it is in a data directory; otherwise delete its stage directory"


class _Shard(NamedTuple):
    path: str
    offsets: np.ndarray
    """Of each record, then of the end of the file."""
    schema: Schema
    decode: Callable[[Any], dict[str, Any]]


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"{index:05d}.tfrecord"


def write_shard(path: Path, rows: Iterable[Row]) -> None:
    """Writes one TFRecord file and its index. The file appears last, and only when complete."""
    schema: Schema = {}

    def serialize_rows() -> Iterator[bytes]:
        for row in rows:
            update_schema(schema, {name: FeatureSpec.from_value(row[name]) for name in row})
            yield serialize_row(row)

    with write_atomically(path) as temporary_path:
        offsets = write_records(temporary_path, serialize_rows())
        specs = {name: dataclasses.astuple(spec) for name, spec in schema.items()}
        index = {"schema": specs, "offsets": offsets}
        write_json(
            path.with_suffix(".index.json"), index | {"checksum": compute_fingerprint(index)}
        )


def write_table(directory: Path, rows: Iterable[Row], shard_rows: int = SHARD_ROWS) -> RecordTable:
    """Streams `rows` into a new table. They must all have the same keys and dtypes."""
    remaining = iter(rows)
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        for index, first in enumerate(remaining):
            rest = itertools.islice(remaining, shard_rows - 1)
            write_shard(get_shard_path(temporary_directory, index), itertools.chain([first], rest))
    return RecordTable.open(directory)


def _open_shard(path: Path) -> _Shard:
    if (offsets := migration.read_offsets(path)) is not None:
        return _Shard(str(path), offsets, {}, migration.decode_example)
    index_path = path.with_suffix(".index.json")
    if not index_path.exists():
        raise CorruptFileError(path, "its index is missing", _REMEDY)
    index = read_json(index_path)
    if not isinstance(index, dict) or index.pop("checksum", None) != compute_fingerprint(index):
        raise CorruptFileError(index_path, "checksum mismatch", _REMEDY)
    schema = {
        name: FeatureSpec(dtype, *(shape if shape is None else tuple(shape) for shape in shapes))
        for name, (dtype, *shapes) in index["schema"].items()
    }
    decode = functools.partial(decode_example, schema=schema)
    return _Shard(str(path), np.array(index["offsets"], np.int64), schema, decode)


def _extract_valid_record(framed: bytes, path: str, offset: int) -> bytes:
    if (record := extract_record(framed)) is None:
        raise CorruptFileError(path, f"checksum mismatch in the record at byte {offset}", _REMEDY)
    return record


class RecordTable:
    """Rows by index. Only offsets are held in memory; reads are thread-safe and checksummed."""

    def __init__(self, shards: Sequence[Path], order: np.ndarray | None = None) -> None:
        """`order` [rows] selects and arranges the shards' rows; by default all, as stored."""
        self._shards = [_open_shard(path) for path in shards]
        locations = [np.zeros((0, 3), np.int64)]
        for index, shard in enumerate(self._shards):
            starts, sizes = shard.offsets[:-1], np.diff(shard.offsets)
            locations.append(np.stack([np.full_like(starts, index), starts, sizes], axis=1))
        self._locations = np.concatenate(locations)[slice(None) if order is None else order]

    @classmethod
    def open(cls, directory: Path) -> RecordTable:
        return cls(sorted(directory.glob("[0-9]*.tfrecord")))

    @property
    def shard_sizes(self) -> dict[str, int]:
        """The row count of each TFRecord file, by path."""
        return {shard.path: len(shard.offsets) - 1 for shard in self._shards}

    @property
    def schema(self) -> Schema:
        schema: Schema = {}
        for shard in self._shards:
            update_schema(schema, shard.schema)
        return schema

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> dict[str, Any]:
        shard_index, offset, size = self._locations[index].tolist()
        shard = self._shards[shard_index]
        with open(shard.path, "rb", buffering=0) as file:
            file.seek(offset)
            record = _extract_valid_record(file.read(size), shard.path, offset)
        return shard.decode(Example.FromString(record))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def read_batch(self, indices: Iterable[int]) -> Batch:
        return collate_rows([self[index] for index in indices])

    def verify_checksums(self) -> None:
        """Reads every shard; raises `CorruptFileError` at the first altered or missing record."""
        for shard in self._shards:
            with open(shard.path, "rb") as file:
                for start, end in itertools.pairwise(shard.offsets.tolist()):
                    _extract_valid_record(file.read(end - start), shard.path, start)
