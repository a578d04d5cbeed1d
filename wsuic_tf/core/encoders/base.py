"""Base classes of the encoders: built on construction, with zero weights until some are loaded."""

from typing import Any

import keras
import tensorflow as tf

from wsuic_tf.core.settings import Settings


class EagerlyBuiltLayer(keras.Layer):
    """A layer that creates its weights in `__init__`, so that loading needs no forward pass."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.built = True

    def add_zeros(self, name: str, shape: tuple[int, ...], **kwargs: Any) -> keras.Variable:
        return self.add_weight(shape=shape, initializer="zeros", name=name, **kwargs)


class ConfiguredModel[Architecture: Settings](keras.Model):
    """A model that is built on construction from `architecture`, which `get_config` stores."""

    def __init__(self, architecture: Architecture, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)  # Pixels are normalised before they are cast.
        self.architecture = architecture
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"architecture": self.architecture.model_dump(mode="json")}


def get_sublayer_options(parent: keras.Layer, name: str) -> dict[str, Any]:
    """Keyword arguments for a sublayer that inherits the dtype policy and `trainable`."""
    return {"name": name, "dtype": parent.dtype_policy, "trainable": parent.trainable}


def read_weight(weight: keras.Variable) -> tf.Tensor:
    """A tape watches frozen Keras weights too, and would record every op that follows them."""
    return weight.value if weight.trainable else tf.stop_gradient(weight.value)
