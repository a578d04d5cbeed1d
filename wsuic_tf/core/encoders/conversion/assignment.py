"""Assignment of converted arrays to a layer's weights."""

import keras
import numpy as np

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.io.errors import UserError


def assign_weights(layer: keras.Layer, checkpoint: Checkpoint, **arrays: np.ndarray) -> None:
    """Assigns each array, converted from `checkpoint`, to the attribute of `layer` of that name."""
    for name, array in arrays.items():
        weight = getattr(layer, name)
        if array.shape != tuple(weight.shape):
            raise UserError(
                f"the encoder {checkpoint.name} gives {weight.path} the shape {array.shape}; "
                f"expected {tuple(weight.shape)}. Use a checkpoint of a supported architecture"
            )
        weight.assign(array.astype(weight.dtype, copy=False))
