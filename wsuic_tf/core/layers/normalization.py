"""Normalisation of activations and of input features."""

import keras
import numpy as np
import tensorflow as tf

_EPSILON = 1e-6


def standardize(values: tf.Tensor) -> tf.Tensor:
    """Zero mean and unit variance along the last axis."""
    centered = values - tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
    return centered * tf.math.rsqrt(variance + _EPSILON)


class LayerNorm(keras.layers.Layer):
    """Keras's own is avoided: on CPUs, Grappler fuses its ops and changes the epsilon."""

    def __init__(self, width: int, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.gamma = self.add_weight((width,), "ones", name="gamma")
        self.beta = self.add_weight((width,), "zeros", name="beta")
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return standardize(inputs) * self.gamma.value + self.beta.value


class FeatureNormalization(keras.layers.Layer):
    """Subtracts a mean per channel and applies one scale, both estimated by `adapt`."""

    def __init__(self, width: int, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.mean = self.add_weight((width,), "zeros", trainable=False, name="mean")
        self.scale = self.add_weight((1,), "ones", trainable=False, name="scale")
        self.built = True

    def adapt(self, sample: np.ndarray, target_std: float) -> None:
        """`sample` is [..., width]; its all-zero rows are padding."""
        rows = sample.reshape(-1, sample.shape[-1])
        rows = rows[rows.any(-1)].astype(np.float32)
        mean = rows.mean(0)
        std = float((rows - mean).std())
        self.mean.assign(mean)
        self.scale.assign([target_std / std if std > 1e-6 else 1.0])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return (tf.cast(inputs, tf.float32) - self.mean.value) * self.scale.value
