"""The image encoder that captioners read: a network, its pooled vector and a coarse grid."""

from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.inception import InceptionV4
from wsuic_tf.core.encoders.resnet import ResNet
from wsuic_tf.core.encoders.vit import VisionTransformer

type ImageNetwork = InceptionV4 | ResNet | VisionTransformer


@keras.saving.register_keras_serializable(package="wsuic_tf")
class Encoder(keras.Model):
    """uint8 [B, S, S, 3] -> float32 `pooled` [B, D] and `grid` [B, N, D], in row-major order.

    Attributes:
        network: Maps pixels of any size to feature maps: a ResNet's five, or the others' last.
        image_size: S.
        grid_size: The last map is averaged down to at most this many cells a side.
        identity: `EncoderSource.identity` of the checkpoint that the weights were converted from.
        feature_dim: D.
    """

    def __init__(
        self,
        network: ImageNetwork,
        image_size: int,
        grid_size: int,
        identity: str | None = None,
        name: str = "encoder",
        **kwargs: Any,
    ) -> None:
        inherited = {"dtype": network.dtype_policy, "trainable": network.trainable}
        super().__init__(name=name, autocast=False, **inherited | kwargs)
        self.network = network
        self.image_size, self.grid_size, self.identity = image_size, grid_size, identity
        self.feature_dim: int = network.widths[-1]
        self.built = True

    def call(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.ensure_shape(pixels, [None, self.image_size, self.image_size, 3])
        pooled, feature_map = self.network.embed_images(pixels)
        side = feature_map.shape[1]
        grid = tf.reshape(tf.cast(feature_map, tf.float32), [-1, side * side, self.feature_dim])
        if self.grid_size < side:  # `ResizeArea` has no GPU kernel, XLA lowering or gradient.
            grid = tf.matmul(_compute_area_weights(side, self.grid_size), grid)
        return {"pooled": tf.cast(pooled, tf.float32), "grid": grid}

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "network": keras.saving.serialize_keras_object(self.network),
            "image_size": self.image_size,
            "grid_size": self.grid_size,
            "identity": self.identity,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"network": keras.saving.deserialize_keras_object(config["network"])})


def _compute_area_weights(input_side: int, output_side: int) -> np.ndarray:
    """[output_side ** 2, input_side ** 2]: each input cell's share of each output cell's area."""
    subcells = np.eye(input_side).repeat(output_side, axis=0)
    weights = subcells.reshape(output_side, input_side, input_side).mean(axis=1)
    return np.kron(weights, weights).astype(np.float32)
