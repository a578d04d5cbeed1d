"""Version 1 of a TFRecord shard: untyped records, indexed by a NumPy file of offsets."""

import json
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from wsuic_tf.core.io.errors import CorruptFileError


def read_offsets(shard: Path) -> np.ndarray | None:
    """The byte offset of each record and of the end; None if the shard is not of version 1."""
    path = shard.with_suffix(".index.npy")
    if not path.exists():
        return None
    try:
        offsets = np.load(path)
    except (ValueError, EOFError, TokenError, SyntaxError, TypeError, MemoryError) as error:
        raise CorruptFileError(path, repr(error)) from error
    is_valid = offsets.dtype == np.int64 and offsets.ndim == 1 and (np.diff(offsets) > 0).all()
    if not (is_valid and offsets[:1].tolist() == [0] and offsets[-1] == shard.stat().st_size):
        raise CorruptFileError(shard, f"its records do not match the offsets in {path.name}")
    return offsets


def decode_example(example: Any) -> dict[str, Any]:
    """Each feature of the `tf.train.Example` holds two byte strings: a layout and the content."""
    row: dict[str, Any] = {}
    for name, feature in example.features.feature.items():
        layout, content = feature.bytes_list.value
        if layout == b"bytes":
            row[name] = content
        elif layout == b"json":
            row[name] = json.loads(content)
        else:
            dtype, *shape = layout.decode().split()
            row[name] = np.frombuffer(content, dtype).reshape(tuple(map(int, shape)))
    return row
