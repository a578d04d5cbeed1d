"""Stateless random numbers for dropout, sampling and the input pipeline.

Keras's seed state is mirrored, so replicas would share dropout masks. Here every draw derives from
(seed, step, replica): replicas differ, and a resumed run repeats an uninterrupted one.
"""

import itertools
import math

import tensorflow as tf
from keras import ops

_MULTIPLIER = 1_000_003
_RESOLUTION = 2**23


class StatelessRng:
    """A source of seeds. `StatelessRng()` has no seed, and disables dropout."""

    def __init__(self, seed: tf.Tensor | None = None) -> None:
        """`seed` is int64 [2]."""
        self._seed = seed
        self._call_sites = itertools.count(1)

    @property
    def training(self) -> bool:
        return self._seed is not None

    def next_seed(self) -> tf.Tensor:
        """A seed for one stateless op, different at each call site."""
        if self._seed is None:
            raise ValueError("sampling requires a StatelessRng with a seed")
        return self._seed * [1, _MULTIPLIER] + [0, next(self._call_sites)]

    def _sample_bits(self, *shape: int | tf.Tensor) -> tf.Tensor:
        """Random int32 values. `tf.random` derives its keys and floats differently under XLA."""
        seed = self.next_seed()
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=shape,
            key=tf.bitcast(seed[:1], tf.uint64),
            counter=tf.bitcast(seed * [0, 1], tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int32,
        )

    def fold_in(self, index: tf.Tensor) -> StatelessRng:
        """The source for iteration `index` of a loop in the graph."""
        if self._seed is None:
            return self
        return StatelessRng(self.next_seed() * [1, _MULTIPLIER] + tf.cast(index, tf.int64) * [0, 1])

    def sample_uniform(self, *shape: int | tf.Tensor) -> tf.Tensor:
        """float32 values in [0, 1)."""
        return tf.cast(self._sample_bits(*shape) & (_RESOLUTION - 1), tf.float32) / _RESOLUTION

    def sample_normal(self, *shape: int | tf.Tensor) -> tf.Tensor:
        return tf.math.ndtri(self.sample_uniform(*shape) + 0.5 / _RESOLUTION)

    def apply_dropout(self, values: tf.Tensor, keep_prob: float) -> tf.Tensor:
        """`keep_prob` is rounded to 256ths: a random byte per value is 4x cheaper than a float."""
        threshold = max(round(keep_prob * 256), 1)
        if self._seed is None or threshold == 256:
            return values
        shape = ops.shape(values)
        size = math.prod(shape)
        integers = self._sample_bits((size + 3) // 4)
        random_bytes = tf.reshape(tf.reshape(tf.bitcast(integers, tf.uint8), [-1])[:size], shape)
        return values * (tf.cast(random_bytes < threshold, values.dtype) * (256 / threshold))


class BatchRng:
    """Random numbers for one replica's examples, independent of how the global batch is split."""

    def __init__(self, seed: tf.Tensor, replica: tf.Tensor, replica_count: int, size: int) -> None:
        """`size` is the number of examples per replica."""
        self._rng, self._replica = StatelessRng(seed), replica
        self._batch_shape = replica_count, size

    def sample_uniform(self, *shape: int) -> tf.Tensor:
        """float32 [size, *shape] in [0, 1)."""
        return tf.gather(self._rng.sample_uniform(*self._batch_shape, *shape), self._replica)
