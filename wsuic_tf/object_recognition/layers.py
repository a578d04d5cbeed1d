"""Resizing and 1x1 convolutions as matrix products.

XLA cannot compile `ScaleAndTranslate`, nor the gradient of `ResizeBilinear` with our alignment.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf
from keras import ops

from wsuic_tf.object_recognition.instances import STRIDE

type Size = Sequence[int | tf.Tensor]
"""Height and width."""


def get_spatial_size(maps: tf.Tensor) -> Size:
    """Of [B, H, W, C]; static where it is known."""
    return ops.shape(maps)[1:3]


def compute_grid_size(pixels: tf.Tensor) -> Size:
    """The rows and columns of cells that cover `pixels` [B, H, W, 3]."""
    return [(side + STRIDE - 1) // STRIDE for side in get_spatial_size(pixels)]


def _compute_triangle_weights(
    input_size: int | tf.Tensor, output_size: int | tf.Tensor, center: float
) -> tf.Tensor:
    """[output_size, input_size]. A sample lies at `center` within its cell."""
    ratio = tf.cast(input_size, tf.float32) / tf.cast(output_size, tf.float32)
    inputs, outputs = (tf.cast(tf.range(n), tf.float32) + center for n in (input_size, output_size))
    weights = tf.nn.relu(1 - tf.abs(outputs[:, None] * ratio - inputs) / tf.maximum(ratio, 1))
    return weights / tf.reduce_sum(weights, axis=1, keepdims=True)


def _resample_maps(maps: tf.Tensor, size: Size, center: float) -> tf.Tensor:
    batch_size, height, width, channels = ops.shape(maps)
    rows = tf.reshape(tf.cast(maps, tf.float32), [batch_size, height, width * channels])
    rows = tf.matmul(_compute_triangle_weights(height, size[0], center), rows)
    columns = tf.reshape(rows, [batch_size, size[0], width, channels])
    return tf.matmul(_compute_triangle_weights(width, size[1], center), columns)


def upsample_features(maps: tf.Tensor, size: Size) -> tf.Tensor:
    """Bilinear, from [B, h, w, C] to float32 [B, *size, C], without half-pixel centres.

    A ResNet centres its first cell on the first pixel at every stride, so half-pixel centres would
    shift a coarse map down and right by half a cell.
    """
    return _resample_maps(maps, size, center=0.0)


def resize_pixels(pixels: tf.Tensor, size: Size) -> tf.Tensor:
    """Equals `tf.image.resize(pixels, size, antialias=True)`."""
    return _resample_maps(pixels, size, center=0.5)


class Float32Layer(keras.Layer):
    """Has float32 weights from its construction, and leaves its inputs' dtype unchanged."""

    def __init__(self, name: str) -> None:
        super().__init__(dtype="float32", autocast=False, name=name)
        self.built = True


class PointwiseConv(Float32Layer):
    """A 1x1 convolution without bias, multiplied in the input's dtype. The output is float32."""

    def __init__(
        self, input_width: int, width: int, name: str, initializer: str = "glorot_uniform"
    ) -> None:
        super().__init__(name)
        self.kernel = self.add_weight((input_width, width), initializer, name="kernel")

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        input_width, width = self.kernel.shape
        rows = tf.matmul(tf.reshape(maps, [-1, input_width]), tf.cast(self.kernel, maps.dtype))
        return tf.reshape(tf.cast(rows, tf.float32), [*ops.shape(maps)[:3], width])
