"""Version 1 of a data directory. Its fingerprint is a hash of all files except the images."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.files import compute_file_checksum, compute_fingerprint
from wsuic_tf.core.io.table_files import TEXT_STYLE_FILE, list_table_files
from wsuic_tf.core.io.tfrecord import write_records

type Row = Mapping[str, Any]


def upgrade_manifest(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Version 1 has no checksum for each file, so this verifies the tables as a whole."""
    tables = path.with_name(f"tables-{document['fingerprint']}")
    names = list_table_files(tables)
    if sum((tables / name).stat().st_size for name in names) != document["bytes"]:
        raise CorruptFileError(tables, f"its size differs from that in {path.name}")
    # Region features may be tens of gigabytes, too much to hash at every start.
    if not any("/regions/" in name for name in names):
        digests = {n: compute_file_checksum(tables / n) for n in names if "/images/" not in n}
        if compute_fingerprint(digests) != document["fingerprint"]:
            raise CorruptFileError(tables, "checksum mismatch in one of its files")
    manifest = {key: document[key] for key in ("format", "fingerprint", "inputs", "summary")}
    manifest |= {"tables": tables.name, "files": {}}
    return manifest | {"checksum": compute_fingerprint(manifest)}


def compute_earlier_fingerprint(tables: Path, read_rows: Callable[[Path], Iterable[Row]]) -> str:
    """Returns the fingerprint that version 1 gave the content of the current-format `tables`.

    It encodes the rows again, so the version-1 files may be corrupt or already replaced.
    """
    names = [n for n in list_table_files(tables) if "/images/" not in n and n != TEXT_STYLE_FILE]
    shard_names = [name for name in names if Path(name).name[0].isdigit()]
    digests = {name: compute_file_checksum(tables / name) for name in {*names} - {*shard_names}}
    for table in {name.rpartition("/")[0] for name in shard_names}:
        rows, shard_rows = iter(read_rows(tables / table)), 65536 if table == "sentences" else 1024
        for index, first in enumerate(rows):
            shard = itertools.chain([first], itertools.islice(rows, shard_rows - 1))
            for suffix, digest in _hash_shard(shard):
                digests[f"{table}/{index:05d}{suffix}"] = digest
    return compute_fingerprint(digests)


def _hash_shard(rows: Iterable[Row]) -> Iterator[tuple[str, str | None]]:
    """Yields the suffix and the digest of each of the shard's two files."""
    with tempfile.TemporaryDirectory() as directory:
        shard, index = Path(directory, "shard"), Path(directory, "index.npy")
        offsets = write_records(shard, map(_serialize_row, rows))
        np.save(index, np.array(offsets, np.int64))
        yield ".tfrecord", compute_file_checksum(shard)
        yield ".index.npy", compute_file_checksum(index)


def _serialize_row(row: Row) -> bytes:
    from wsuic_tf.core.io.example_proto import Example  # Most subcommands need no protobuf.

    example = Example()
    for name, value in row.items():
        example.features.feature[name].bytes_list.value.extend(_encode_value(value))
    return example.SerializeToString(deterministic=True)


def _encode_value(value: Any) -> tuple[bytes, bytes]:
    if isinstance(value, np.ndarray):
        return " ".join([value.dtype.name, *map(str, value.shape)]).encode(), value.tobytes()
    return b"json", json.dumps(value).encode()
