"""Devices, workers and precision: the only module that chooses or creates a strategy."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.devices import (
    PRECISIONS,
    configure_gpus,
    describe_devices,
    resolve_precision,
    warn_of_unused_gpu,
)
from wsuic_tf.core.io.console import log, show_progress
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import SHARD_ROWS, RecordTable, get_shard_path, write_shard
from wsuic_tf.core.io.threads import map_with_prefetch


@functools.cache  # A process can join a cluster only once.
def _get_default_strategy() -> tf.distribute.Strategy:
    if os.environ.get("TF_CONFIG"):
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.get_visible_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


@dataclasses.dataclass(frozen=True)
class DistributionContext:
    """Where and how networks run. Workers share the job directory, and the chief writes it."""

    strategy: tf.distribute.Strategy
    precision: str = "float32"
    jit_compile: bool = False
    """Whether networks and training steps are compiled with XLA."""

    @classmethod
    def create_local(cls, precision: str = "auto", xla: bool | None = None) -> DistributionContext:
        """One device, for inference. By default, `xla` is on where there is a GPU."""
        configure_gpus(precision)
        jit_compile = bool(tf.config.get_visible_devices("GPU")) if xla is None else xla
        return cls(tf.distribute.get_strategy(), resolve_precision(precision), jit_compile)

    @classmethod
    def create(cls, precision: str = "auto", xla: bool | None = None) -> DistributionContext:
        """All local GPUs, and the cluster in `TF_CONFIG`, which must be joined before any op."""
        configure_gpus(precision)
        strategy = _get_default_strategy()
        context = dataclasses.replace(cls.create_local(precision, xla), strategy=strategy)
        return dataclasses.replace(context, precision=context._agree_on_precision(precision))

    def _agree_on_precision(self, requested: str) -> str:
        """Workers must share one precision, or they would miss each other's cached features."""
        if self.worker_count == 1:
            return self.precision
        votes = np.equal(PRECISIONS, [[requested], [self.precision]]).astype(np.float32)
        requests, resolved = (np.compress(row, PRECISIONS) for row in self._sum_over_workers(votes))
        if len(requests) > 1:
            raise UserError(
                f"the workers were given --precision={' and '.join(requests)}; use one value"
            )
        return self.precision if len(resolved) == 1 else "float32"

    def log_devices(self) -> None:
        """Logs the devices and the precision, and warns of an NVIDIA GPU that is not used."""
        compiler = " with XLA" * self.jit_compile
        worker = f", as worker {self.worker_index + 1} of {self.worker_count}"
        cluster = worker * (self.worker_count > 1)
        log.info("Training on %s in %s%s%s", describe_devices(), self.precision, compiler, cluster)
        warn_of_unused_gpu()

    @property
    def devices(self) -> tuple[str, ...]:
        """This worker's devices; the empty name leaves the choice to TensorFlow."""
        if self.strategy.num_replicas_in_sync == 1:
            return ("",)
        return tuple(self.strategy.extended.worker_devices)

    @property
    def worker_count(self) -> int:
        return self.strategy.num_replicas_in_sync // len(self.devices)

    @property
    def worker_index(self) -> int:
        if self.worker_count == 1:
            return 0
        cluster = self.strategy.cluster_resolver
        follows_chief = cluster.task_type == "worker" and "chief" in cluster.cluster_spec().jobs
        return cluster.task_id + follows_chief

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    def _sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        per_replica = self.strategy.run(lambda: tf.constant(values))
        return self.strategy.reduce("SUM", per_replica, axis=None).numpy()

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        if self.worker_count > 1:
            self._sum_over_workers(np.ones(1, np.float32))

    def run_on_chief(self, function: Callable[[], object]) -> None:
        """Runs `function` on the chief, after every worker's reads and before their next ones."""
        self.barrier()
        if self.is_chief:
            function()
        self.barrier()

    def map(self, function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        """Runs a `tf.function` over batches on all local devices; yields NumPy results in order.

        Each device runs two batches at a time, so that one fills the other's idle time.
        """

        def run_batch(assignment: tuple[str, Any]) -> Any:
            device, batch = assignment
            with tf.device(device or None):
                return tf.nest.map_structure(lambda tensor: tensor.numpy(), function(batch))

        count, assignments = len(self.devices), zip(itertools.cycle(self.devices), batches)
        # A device's first call loads and traces, which a second thread would repeat.
        yield from map_with_prefetch(run_batch, itertools.islice(assignments, count), count, count)
        yield from map_with_prefetch(run_batch, assignments, 2 * count, 2 * count)

    def build_table(
        self,
        directory: Path,
        row_count: int,
        produce_rows: Callable[[range], Iterable[Row]],
        title: str,
        shard_rows: int = SHARD_ROWS,
    ) -> RecordTable:
        """Writes a table whose shards are divided among the workers. Finished shards are kept.

        `produce_rows(indices)` yields one row for each index, in order.
        """
        with show_progress(None, title, total=row_count // self.worker_count, unit="row") as bar:

            def count_rows(indices: range) -> Iterator[Row]:
                for row in produce_rows(indices):
                    bar.update()
                    yield row

            for shard, start in enumerate(range(0, row_count, shard_rows)):
                path = get_shard_path(directory, shard)
                if shard % self.worker_count == self.worker_index and not path.exists():
                    write_shard(path, count_rows(range(start, min(start + shard_rows, row_count))))
        self.barrier()
        return RecordTable.open(directory)
