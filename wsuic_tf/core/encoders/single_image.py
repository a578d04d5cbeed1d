"""Keeps batches of one image away from oneDNN's reference convolution.

For such a batch in float32, TensorFlow 2.22 passes the kernel in a layout for which oneDNN may have
no optimised code. Inception-v4 then takes minutes for one image, and under a second for two.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from wsuic_tf.core.distribution.xla import is_compiling

_target_uses_onednn = contextvars.ContextVar[bool]("target_uses_onednn")


@contextlib.contextmanager
def trace_for_runtime(*, may_use_onednn: bool) -> Iterator[None]:
    """Within the context, graphs are traced for another runtime than this process's."""
    with _target_uses_onednn.set(may_use_onednn):
        yield


def is_single_image_slow(dtype: str) -> bool:
    uses_onednn = IsMklEnabled() and not tf.config.get_visible_devices("GPU")
    return dtype == "float32" and _target_uses_onednn.get(uses_onednn) and not is_compiling()


def apply_to_padded_batch(
    network: Callable[[tf.Tensor], list[tf.Tensor]], images: tf.Tensor
) -> list[tf.Tensor]:
    """`network(images)`, computed on two copies of a single image where that is faster."""
    if images.shape[0] not in (None, 1) or not is_single_image_slow(images.dtype.name):
        return network(images)
    image_count = tf.shape(images)[0]
    padded = tf.tile(images, [tf.where(image_count == 1, 2, 1), 1, 1, 1])
    outputs = network(tf.ensure_shape(padded, [None, *images.shape[1:]]))
    return [tf.ensure_shape(x[:image_count], [images.shape[0], *x.shape[1:]]) for x in outputs]
