"""Batches of NumPy rows, and of row indices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

type Batch = dict[str, Any]


def stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks arrays of one rank, padding each axis with zeros to the longest."""
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    stacked = np.zeros((len(arrays), *map(max, zip(*shapes, strict=True))), arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return stacked


def collate_rows(rows: Sequence[Mapping[str, Any]]) -> Batch:
    """Rows to columns: arrays are stacked with zero padding, other values become lists."""
    return {
        name: (stack_padded if isinstance(first, np.ndarray) else list)([row[name] for row in rows])
        for name, first in rows[0].items()
    }


def batch_indices(rows: Sequence[int] | np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Splits row indices into consecutive batches; the last may be short."""
    for start in range(0, len(rows), size):
        yield np.asarray(rows[start : start + size])


def sample_evenly(rows: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, evenly spaced: directories are often sorted by subject."""
    indices = np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)
    return np.array([rows[index] for index in indices], np.int64)


def split_batch(batch: Batch) -> Iterator[dict[str, Any]]:
    """Columns to rows; any padding stays."""
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
