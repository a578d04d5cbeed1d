"""Decodes images at the classifier's size, and runs the object networks over them in batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.loading import EncoderSource
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.pixels.decoding import decode_image, decode_upright, trace_decoder
from wsuic_tf.object_recognition.settings import ClassifierConfig

type Tensors = dict[str, tf.Tensor]
type Arrays = dict[str, np.ndarray]
type InferenceFunction = Callable[[Iterable[Sample]], Iterator[tuple[Sample, Arrays]]]
"""Yields each sample with its own row of the network's outputs."""

_BATCH_PIXEL_COUNT = 8 * 224 * 224
_CLASS_COUNT_BUCKET = 8
_SIGNATURE = (
    tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels"),
    tf.TensorSpec([None, None], tf.int32, "class_ids"),
)


class Sample(NamedTuple):
    pixels: np.ndarray
    """uint8 [H, W, 3]."""
    class_ids: np.ndarray = np.zeros(0, np.int32)
    """[P]: the classes to localise."""
    probabilities: np.ndarray | None = None
    """[C]: the classifier's, for the scores of instances."""


def _compute_batch_size(shape: tuple[int, ...]) -> int:
    return max(_BATCH_PIXEL_COUNT // (shape[0] * shape[1]), 1)


def _group_samples(samples: Iterable[Sample]) -> Iterator[tuple[Sample, ...]]:
    for shape, group in itertools.groupby(samples, lambda sample: sample.pixels.shape):
        yield from itertools.batched(group, _compute_batch_size(shape), strict=False)


class ImageRunner:
    """Inference on whole images.

    Attributes:
        image_size: The side of the square that images are resized to; None with `longest_side`.
        read_pixels: `decode_pixels` for Python callers, from bytes to an array.
    """

    def __init__(self, config: ClassifierConfig, distribution: DistributionContext) -> None:
        self._distribution, self._longest_side = distribution, config.longest_side
        self.image_size = None
        if not config.longest_side:
            self.image_size = config.cam_size or EncoderSource(config.encoder).image_size
        self.read_pixels = trace_decoder(self.decode_pixels)
        # XLA compiles once per image shape, and cannot read variables on another device.
        self._jit_compile = (
            distribution.jit_compile and bool(self.image_size) and len(distribution.devices) == 1
        )

    def decode_pixels(self, data: tf.Tensor) -> tf.Tensor:
        """A string scalar to uint8 [H, W, 3]."""
        if self.image_size:
            return decode_image(data, self.image_size)
        return decode_upright(data, self._longest_side)

    def compile_network[**Arguments, Result](
        self, network: Callable[Arguments, Result]
    ) -> Callable[Arguments, Result]:
        """Applies XLA where it is enabled and the shapes allow it."""
        if not self._jit_compile:
            return network
        return tf.function(network, jit_compile=True, autograph=False)

    def pad_class_count[Count: (int, tf.Tensor)](self, count: Count) -> Count:
        """A larger count, so that no axis is empty. Under XLA it takes only a few values."""
        multiple = _CLASS_COUNT_BUCKET if self._jit_compile else 1
        return (count // multiple + 1) * multiple

    def trace_network(
        self, network: Callable[[tf.Tensor, tf.Tensor], Tensors], compilable: bool = True
    ) -> InferenceFunction:
        """Traces `network(pixels [B, H, W, 3], class_ids [B, P])` once, for all shapes."""
        function = self.compile_network(network) if compilable else network
        traced = tf.function(lambda *inputs: function(*inputs), _SIGNATURE, autograph=False)

        def run_network(samples: Iterable[Sample]) -> Iterator[tuple[Sample, Arrays]]:
            groups, input_groups = itertools.tee(_group_samples(samples))
            batches = map(self._collate_samples, input_groups)
            # Callers process results while the network runs, and idle BLAS threads busy-wait.
            with threadpool_limits(1, "blas"):
                for outputs in self._distribution.map(lambda batch: traced(*batch), batches):
                    for index, sample in enumerate(next(groups)):
                        yield sample, {name: values[index] for name, values in outputs.items()}

        return run_network

    def _collate_samples(self, samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
        if self._jit_compile:
            padding = _compute_batch_size(samples[0].pixels.shape) - len(samples)
            samples = [*samples, *[samples[-1]] * padding]
        class_ids = stack_padded([sample.class_ids.astype(np.int32) for sample in samples])
        count = class_ids.shape[1]
        class_ids = np.pad(class_ids, [(0, 0), (0, self.pad_class_count(count) - count)])
        return np.stack([sample.pixels for sample in samples]), class_ids
