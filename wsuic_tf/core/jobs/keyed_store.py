"""Rows on disk, keyed by the digest of the input that they were computed from."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.io.console import log, show_progress
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import (
    compute_fingerprint,
    read_json,
    remove_path,
    write_atomically,
    write_json,
)
from wsuic_tf.core.io.records import RecordTable, write_shard

_KEYS_FILE = "keys.json"


class KeyedStore:
    """A directory of immutable shards, so readers need no lock. A corrupt shard is recomputed.

    A shard is a directory that is written atomically: its keys, and a TFRecord file for each
    column. Its name ends with the fingerprint of its keys, which serves as their checksum.
    """

    def __init__(self, directory: Path, columns: Sequence[str], shard_rows: int) -> None:
        self._directory = directory
        self._columns = columns
        self._shard_rows = shard_rows

    def get_tables(
        self,
        keys: Sequence[str],
        compute_rows: Callable[[list[int]], Iterable[Row]],
        distribution: DistributionContext,
        title: str,
        sort_key: Callable[[int], int] | None = None,
    ) -> dict[str, RecordTable]:
        """One table for each column, aligned with `keys`. Every worker must call it.

        `compute_rows(indices)` yields a row for each of those indices into `keys`; further rows
        are dropped. It is called at most once, for this worker's partition of the missing keys,
        in the order of `sort_key(index)`.
        """
        worker, key_indices = distribution.worker_index, {k: i for i, k in enumerate(keys)}
        # All keys are partitioned, because workers may disagree on which are missing.
        partition = list(key_indices)[worker :: distribution.worker_count]
        shards, row_indices = self._locate_rows(keys)
        if any(key not in row_indices for key in partition):
            with self._lock_for_writing(worker):
                _, stored = self._locate_rows(partition)
                if missing := [key for key in partition if key not in stored]:
                    if sort_key:
                        missing.sort(key=lambda key: sort_key(key_indices[key]))
                    rows = compute_rows([key_indices[key] for key in missing])
                    with show_progress(
                        itertools.islice(rows, len(missing)), title, total=len(missing)
                    ) as counted_rows:
                        self._write_shards(missing, counted_rows, worker)
        distribution.barrier()
        if len(row_indices) < len(key_indices):
            shards, row_indices = self._locate_rows(keys)
        if missing_count := len(key_indices) - len(row_indices):
            raise UserError(
                f"{self._directory} lacks {missing_count} rows that were just written; check the "
                "disk, and that all workers share --cache_dir, then run the command again"
            )
        order = np.array([row_indices[key] for key in keys], np.int64)
        return {
            column: RecordTable([shard / f"{column}.tfrecord" for shard in shards], order)
            for column in self._columns
        }

    def _locate_rows(self, keys: Iterable[str]) -> tuple[list[Path], dict[str, int]]:
        """The verified shards that hold `keys`, and each stored key's row index across them."""
        pending = set(keys)
        shards, row_indices, row_count = [], dict[str, int](), 0
        for shard in sorted(self._directory.glob("shard-*")):
            try:
                shard_keys = _read_keys(shard)
                if pending.isdisjoint(shard_keys):
                    continue
                self._verify_columns(shard, len(shard_keys))
            except CorruptFileError, FileNotFoundError:
                self._remove_if_corrupt(shard)
                continue
            row_indices |= {
                key: index for index, key in enumerate(shard_keys, row_count) if key in pending
            }
            pending.difference_update(shard_keys)
            shards.append(shard)
            row_count += len(shard_keys)
        return shards, row_indices

    def _verify_columns(self, shard: Path, row_count: int) -> None:
        modification_times = frozenset(path.stat().st_mtime_ns for path in shard.iterdir())
        for column in self._columns:
            _verify_table(shard / f"{column}.tfrecord", row_count, modification_times)

    def _remove_if_corrupt(self, shard: Path) -> None:
        """Verifies again under a lock: another process may have replaced the shard meanwhile."""
        with filelock.FileLock(self._directory / "repair.lock"):
            if not shard.is_dir():
                return
            try:
                self._verify_columns(shard, len(_read_keys(shard)))
            except (CorruptFileError, FileNotFoundError) as error:
                log.warning(
                    "Cache shard %s is corrupt (%s); deleting it to recompute its rows",
                    shard,
                    getattr(error, "cause", error),
                )
                temporary_path = self._directory / ".corrupt"
                remove_path(temporary_path)
                remove_path(shard.rename(temporary_path))

    @contextlib.contextmanager
    def _lock_for_writing(self, worker: int) -> Iterator[None]:
        """Makes a second job wait for the first one's rows, instead of computing them again."""
        self._directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._directory / f"worker-{worker}.lock")
        try:
            acquired = lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another job that is writing to %s", self._directory)
            acquired = lock.acquire()
        with acquired:
            for partial_shard in self._directory.glob(f".shard-{worker}-*"):
                remove_path(partial_shard)
            yield

    def _write_shards(self, keys: list[str], rows: Iterable[Row], worker: int) -> None:
        remaining = iter(rows)
        for shard_keys in itertools.batched(keys, self._shard_rows, strict=False):
            shard_rows = list(itertools.islice(remaining, len(shard_keys)))
            with write_atomically(
                self._directory / f"shard-{worker}-{compute_fingerprint(shard_keys)}"
            ) as shard:
                for column in self._columns:
                    column_rows = ({column: row[column]} for row in shard_rows)
                    write_shard(shard / f"{column}.tfrecord", column_rows)
                write_json(shard / _KEYS_FILE, shard_keys)


def _read_keys(shard: Path) -> list[str]:
    keys = read_json(shard / _KEYS_FILE)
    if not shard.name.endswith(compute_fingerprint(keys)):
        raise CorruptFileError(shard / _KEYS_FILE, f"checksum mismatch in {_KEYS_FILE}")
    return keys


@functools.cache  # Once in a process, unless the shard is modified. An exception is not cached.
def _verify_table(path: Path, row_count: int, modification_times: frozenset[int]) -> None:
    table = RecordTable([path])
    table.verify_checksums()
    if len(table) != row_count:
        raise CorruptFileError(path, f"{len(table)} rows; expected {row_count}")
