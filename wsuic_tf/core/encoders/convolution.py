"""Convolution with BatchNorm, in the op order that TensorFlow's graph optimiser fuses."""

from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.base import EagerlyBuiltLayer, read_weight


def fold_batch_norm[Array: (np.ndarray, tf.Tensor)](
    kernel: Array, scale: Array, offset: Array, mean: Array, deviation: Array
) -> tuple[Array, Array]:
    """The kernel [h, w, C, D] and bias [D] of one convolution equal to `kernel` then BatchNorm.

    `deviation` is sqrt(variance + epsilon).
    """
    gain = scale / deviation
    return kernel * gain, offset - mean * gain


def compute_spatial_mean(feature_map: tf.Tensor) -> tf.Tensor:
    """[B, H, W, D] -> float32 [B, D]."""
    return tf.reduce_mean(tf.cast(feature_map, tf.float32), axis=[1, 2])


class ConvNorm(EagerlyBuiltLayer):
    """A convolution followed by a BatchNorm with fixed statistics.

    With `folded`, the weights are the result of `fold_batch_norm`. Otherwise they are its float32
    arguments, folded at each call, so that fine-tuning updates kernel, scale and offset separately.
    """

    def __init__(
        self,
        kernel_shape: tuple[int, int, int, int],
        *,
        stride: int = 1,
        padded: bool = True,
        folded: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.width = kernel_shape[-1]
        self.folded = folded
        self._stride = stride
        self._kernel_size = kernel_shape[0]
        self._padded = padded
        if folded:
            self.kernel = self.add_zeros("kernel", kernel_shape)
            self.bias = self.add_zeros("bias", (self.width,))
        else:
            options = {"dtype": "float32", "autocast": False}
            self.kernel = self.add_zeros("kernel", kernel_shape, **options)
            self.scale = self.add_weight((self.width,), "ones", name="scale", **options)
            self.offset = self.add_zeros("offset", (self.width,), **options)
            self.mean = self.add_zeros("mean", (self.width,), trainable=False, **options)
            self.deviation = self.add_weight(
                (self.width,), "ones", name="deviation", trainable=False, **options
            )

    def call(self, feature_map: tf.Tensor) -> tf.Tensor:
        """[B, H, W, C] -> [B, H', W', width], before any activation."""
        if self.folded:
            kernel, bias = read_weight(self.kernel), read_weight(self.bias)
        else:
            weights = self.kernel, self.scale, self.offset, self.mean, self.deviation
            folded = fold_batch_norm(*map(read_weight, weights))
            kernel, bias = (tf.cast(weight, feature_map.dtype) for weight in folded)
        convolved = tf.nn.conv2d(feature_map, kernel, self._stride, self._get_padding())
        return tf.nn.bias_add(convolved, bias)

    def _get_padding(self) -> str | list[list[int]]:
        """PyTorch pads both sides equally; TensorFlow's SAME does so only at stride 1."""
        margin = self._kernel_size // 2
        if not self._padded:
            return "VALID"
        if self._stride == 1 or margin == 0:
            return "SAME"
        return [[0, 0], [margin, margin], [margin, margin], [0, 0]]
