"""The base of the networks that create their weights in the constructor."""

from typing import Any

import keras
import pydantic
import tensorflow as tf

from wsuic_tf.core.distribution.rng import StatelessRng

register_model = keras.saving.register_keras_serializable(package="wsuic_tf")


class ConfiguredModel(keras.Model):
    """A float32 model that `get_config` rebuilds from its constructor's `arguments`.

    A settings object among them is serialised as a dict, so the constructor must accept one.
    """

    def __init__(self, arguments: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        serialized = pydantic.TypeAdapter(dict[str, Any]).dump_python(arguments, mode="json")
        self._arguments = tuple(serialized.items())  # Keras would wrap a dict to track it.
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "trainable": self.trainable, **dict(self._arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        trainable = config.get("trainable", True)
        model = cls(**{key: value for key, value in config.items() if key != "trainable"})
        if not trainable:
            model.trainable = False
        return model


def create_keras_rng(generator: keras.random.SeedGenerator, training: bool | None) -> StatelessRng:
    """The dropout source of `call`, for `fit` and other Keras code."""
    return StatelessRng(tf.cast(generator.next(), tf.int64) if training else None)
