"""The learned weight of the unrecognised-object (UnO) penalty."""

from typing import Any

import tensorflow as tf

from wsuic_tf.core.layers.dense import MixedDense
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.core.layers.normalization import standardize

MIN_UNO_WEIGHT = 0.1


@register_model
class UnoHead(ConfiguredModel):
    """Predicts from the captioner's features which objects are present.

    It has a loss of its own. Trained by the penalty that it scales, it would simply go to 0.
    """

    def __init__(
        self, feature_dim: int, class_count: int, precision: str = "float32", **kwargs: Any
    ) -> None:
        arguments = {"feature_dim": feature_dim, "class_count": class_count, "precision": precision}
        super().__init__(arguments, **kwargs)
        self.presence = MixedDense(feature_dim, class_count, precision, "presence", gain=0.0)

    def call(self, pooled: tf.Tensor) -> tf.Tensor:
        """[B, F] to the logits of presence [B, C]."""
        return self.presence(standardize(tf.cast(pooled, tf.float32)))


def compute_uno_weights(presence: tf.Tensor) -> tf.Tensor:
    """The penalty [B, C] for naming each class, from its probability. It passes no gradient."""
    return tf.stop_gradient(tf.maximum(MIN_UNO_WEIGHT, 1 - presence))
