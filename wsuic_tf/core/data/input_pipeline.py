"""Training batches from TFRecords, through tf.data.

The batch of a step depends only on the seed and the step's index, so a resumed run repeats an
uninterrupted one without saving an iterator.
"""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.example_parsing import parse_examples
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import SHARD_ROWS, RecordTable

MAX_CACHED_BYTES = 2**29
"""A stream up to this size is parsed once and kept in memory; a larger one is read every epoch."""
_SHUFFLE_BUFFER_BYTES = 2**27
_INTERLEAVED_SHARDS = 4
_READ_BATCH_SIZE = 128
_LENGTH_BUCKET = 8


@dataclasses.dataclass(frozen=True)
class Stream:
    """A set of training examples, of which every step reads one batch.

    Attributes:
        indices: The examples, as whatever `read_examples` accepts.
        read_examples: Yields a row of arrays and bytes for each of some `indices`. It runs in
            Python, once per example, to write the stream's TFRecords.
        transform: Runs in the graph on each replica's batch, whose arrays are padded with zeros
            to the largest shape in the stream (see `parse_examples`). Its results are the batch.
        trimmed_axes: For results of `transform`, the axis whose trailing zero padding is removed.
        batch_size: Over all replicas; by default the stage's.
    """

    indices: np.ndarray
    read_examples: Callable[[np.ndarray], Iterable[Row]]
    transform: Callable[[Batch, BatchRng], Batch] = lambda batch, _: batch
    trimmed_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None


def trim_padding(values: tf.Tensor, axis: int, multiple: int = 1) -> tf.Tensor:
    """Removes the trailing all-zero slices along `axis`, keeping a positive `multiple` of them."""
    axis %= values.shape.rank
    other_axes = [other for other in range(values.shape.rank) if other != axis]
    is_used = tf.reduce_any(values != 0, other_axes)
    length = tf.reduce_max(tf.where(is_used, tf.range(1, tf.size(is_used) + 1), 1))
    return values[(slice(None),) * axis + (slice(-(-length // multiple) * multiple),)]


class _StreamReader:
    """Writes one stream's records, and builds each worker's dataset of per-replica batches."""

    def __init__(
        self,
        stream: Stream,
        directory: Path,
        batch_size: int,
        step_count: int,
        seed: int,
        distribution: DistributionContext,
    ) -> None:
        self._stream, self._distribution = stream, distribution
        self._seed = zlib.crc32(f"{directory.name} {seed}".encode())
        self._replica_count = distribution.strategy.num_replicas_in_sync
        self._replica_batch_size = batch_size // self._replica_count
        # A run shorter than one epoch writes only the examples that it will read.
        indices = np.random.default_rng(self._seed).permutation(stream.indices)
        self._table = self._write_records(directory, indices[: batch_size * step_count])
        self._parse_records = functools.partial(parse_examples, schema=self._table.schema)

    def _write_records(self, directory: Path, indices: np.ndarray) -> RecordTable:
        def read_rows(positions: range) -> Iterator[Row]:
            for batch in batch_indices(indices[positions], _READ_BATCH_SIZE):
                yield from self._stream.read_examples(batch)

        min_shard_count = _INTERLEAVED_SHARDS * self._distribution.worker_count
        shard_rows = min(max(len(indices) // min_shard_count, 1), SHARD_ROWS)
        return self._distribution.build_table(
            directory, len(indices), read_rows, "Writing examples", shard_rows
        )

    def build_dataset(
        self, context: tf.distribute.InputContext, first_step: int
    ) -> tf.data.Dataset:
        """One element for each of this worker's replicas in turn, from `first_step` on."""
        local_count = self._replica_count // context.num_input_pipelines
        first_replica = context.input_pipeline_id * local_count
        positions = tf.data.Dataset.counter(first_step * local_count)
        paths, row_count = list(self._table.shard_sizes), len(self._table)
        padded_bytes = sum(spec.padded_bytes for spec in self._table.schema.values())
        row_bytes = max(padded_bytes, sum(map(os.path.getsize, paths)) // row_count)

        def get_step_and_replica(position: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return position // local_count, first_replica + position % local_count

        @_disable_autograph
        def gather_batches(table: Batch) -> tf.data.Dataset:
            return positions.map(
                _disable_autograph(lambda at: self._gather_batch(table, *get_step_and_replica(at)))
            )

        @_disable_autograph
        def parse_batch(records: tf.Tensor, position: tf.Tensor) -> Batch:
            batch = self._parse_records(records)
            return self._transform_batch(batch, *get_step_and_replica(position))

        if row_bytes * row_count <= MAX_CACHED_BYTES or len(paths) < context.num_input_pipelines:
            records = tf.data.TFRecordDataset(paths).batch(SHARD_ROWS)
            table = records.map(_disable_autograph(self._parse_records)).rebatch(row_count)
            return table.flat_map(gather_batches)
        records = self._stream_records(
            paths[context.input_pipeline_id :: context.num_input_pipelines],
            skipped_count=first_step * local_count * self._replica_batch_size,
            buffer_size=max(_SHUFFLE_BUFFER_BYTES // row_bytes, 1),
        ).batch(self._replica_batch_size, drop_remainder=True)
        return tf.data.Dataset.zip(records, positions).map(parse_batch)

    def _gather_batch(self, table: Batch, step: tf.Tensor, replica: tf.Tensor) -> Batch:
        """Every row once per epoch, in an order that depends on the epoch."""
        size, row_count = self._replica_batch_size, len(self._table)
        draws = (step * self._replica_count + replica) * size + tf.range(size, dtype=tf.int64)
        seeds = (draws // row_count)[:, None] * [0, 1, 0] + [self._seed, 0, 0]
        # `tf.random.experimental.index_shuffle` mishandles one seed per index.
        rows = tf.raw_ops.RandomIndexShuffle(
            index=draws % row_count, seed=seeds, max_index=row_count - 1
        )
        batch = {name: tf.gather(column, rows) for name, column in table.items()}
        return self._transform_batch(batch, step, replica)

    def _stream_records(
        self, paths: list[str], skipped_count: int, buffer_size: int
    ) -> tf.data.Dataset:
        """Endless serialized records, from shards whose order depends on the epoch."""
        sizes = self._table.shard_sizes
        first_epoch, offset = divmod(skipped_count, sum(sizes[path] for path in paths))

        @_disable_autograph
        def read_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            seed = tf.stack([tf.constant(self._seed, tf.int64), epoch])
            order = tf.random.experimental.stateless_shuffle(tf.constant(paths), seed)
            shards = tf.data.Dataset.from_tensor_slices(order)
            records = shards.interleave(
                _disable_autograph(tf.data.TFRecordDataset), _INTERLEAVED_SHARDS
            )
            return records.shuffle(buffer_size, self._seed, reshuffle_each_iteration=False)

        return tf.data.Dataset.counter(first_epoch).flat_map(read_epoch).skip(offset)

    def _transform_batch(self, batch: Batch, step: tf.Tensor, replica: tf.Tensor) -> Batch:
        size = self._replica_batch_size
        # A static batch size spares the gradients their code for broadcasting.
        batch = {name: tf.ensure_shape(x, [size, *x.shape[1:]]) for name, x in batch.items()}
        seed = tf.stack([tf.constant(self._seed, tf.int64), step])
        batch = self._stream.transform(batch, BatchRng(seed, replica, self._replica_count, size))
        # XLA compiles once for each shape, so lengths are rounded up to a few buckets.
        multiple = _LENGTH_BUCKET if self._distribution.jit_compile else 1
        for name, axis in self._stream.trimmed_axes.items():
            if name in batch:
                batch[name] = trim_padding(batch[name], axis, multiple)
        return {name: value for name, value in batch.items() if not name.endswith("/shape")}


def _disable_autograph[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """tf.data would convert the function and all that it calls, which takes seconds."""
    return tf.autograph.experimental.do_not_convert(lambda *arguments: function(*arguments))


class InputPipeline:
    """Writes the TFRecords of `streams` under `directory`. Every worker must create it."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        directory: Path,
        batch_size: int,
        step_count: int,
        seed: int,
        distribution: DistributionContext,
    ) -> None:
        self._strategy = distribution.strategy
        replica_count = self._strategy.num_replicas_in_sync
        sizes = {name: stream.batch_size or batch_size for name, stream in streams.items()}
        for size in sizes.values():
            if size % replica_count:
                raise UserError(
                    f"{directory.parent.name}: batch_size ({size}) must be a multiple of the "
                    f"device count ({replica_count})"
                )
        self._readers = [
            _StreamReader(stream, directory / name, sizes[name], step_count, seed, distribution)
            for name, stream in streams.items()
        ]

    def create_iterator(self, first_step: int) -> Iterator[Batch]:
        """Each element holds, for every local replica, the union of the streams' batches."""

        def merge_batches(*batches: Batch) -> Batch:
            return {name: value for batch in batches for name, value in batch.items()}

        def build_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            datasets = tuple(reader.build_dataset(context, first_step) for reader in self._readers)
            merged = tf.data.Dataset.zip(datasets).map(_disable_autograph(merge_batches))
            # Otherwise the strategy prepares for partial batches, and drops the static shapes.
            merged = merged.apply(
                tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            )
            options = tf.data.Options()
            options.autotune.enabled = False
            local_count = context.num_replicas_in_sync // context.num_input_pipelines
            return merged.prefetch(2 * local_count).with_options(options)

        return iter(self._strategy.distribute_datasets_from_function(build_dataset))
