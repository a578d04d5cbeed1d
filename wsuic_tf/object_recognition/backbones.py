"""The feature pyramid that activation maps and IRNet read, from any encoder."""

from typing import Any, Self

import keras
import tensorflow as tf

from wsuic_tf.core.encoders.encoder import ImageNetwork
from wsuic_tf.core.encoders.loading import EncoderSource, load_encoder, load_resnet
from wsuic_tf.core.encoders.resnet import ResNet
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.object_recognition.layers import compute_grid_size, resize_pixels
from wsuic_tf.object_recognition.settings import ClassifierConfig

type Backbone = ResNet | PatchPyramid
"""Pixels [B, H, W, 3] to five maps, whose channel counts are its `widths`."""


def compute_contrast(maps: tf.Tensor) -> tf.Tensor:
    """The gradient magnitude [B, h, w, 1] of [B, h, w, C], divided by its mean in each image."""
    padded = tf.pad(tf.cast(maps, tf.float32), [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    dy, dx = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1], padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    magnitude = tf.sqrt(tf.reduce_sum(tf.square(dy) + tf.square(dx), axis=-1, keepdims=True))
    return magnitude / (tf.reduce_mean(magnitude, axis=[1, 2], keepdims=True) + 1e-6)


@register_model
class PatchPyramid(ConfiguredModel):
    """Gives a network with one coarse map, such as a vision transformer, a ResNet's interface.

    The two maps at stride 4 hold the contrast of the colours, that of the patches, and their
    geometric mean: the first locates an edge, and the second tells an outline from a texture.
    The other three are the patches, resampled to stride 8.
    """

    def __init__(self, network: ImageNetwork, name: str = "patch_pyramid") -> None:
        super().__init__({}, name=name, autocast=False, dtype=network.dtype_policy)
        self.network = network
        self.widths = (3, 3, *[network.widths[-1]] * 3)

    def call(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        patches, size = self.network(pixels)[-1], compute_grid_size(pixels)
        color_contrast = compute_contrast(resize_pixels(pixels, size))
        patch_contrast = resize_pixels(compute_contrast(patches), size)
        joint_contrast = tf.sqrt(color_contrast * patch_contrast)
        fine = tf.concat([color_contrast, patch_contrast, joint_contrast], axis=-1)
        coarse = resize_pixels(patches, [(side + 1) // 2 for side in size])
        return [fine, fine, coarse, coarse, coarse]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"network": keras.saving.serialize_keras_object(self.network)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"])
        return super().from_config(config | {"network": network})


def can_localize(config: ClassifierConfig) -> bool:
    """Whether the head applies to cells. A class token, for one, is not the mean of the patches."""
    return config.multiple_instance or EncoderSource(config.encoder).family == "resnet"


def load_backbone(config: ClassifierConfig, precision: str, frozen: bool = False) -> Backbone:
    """The pretrained network. With `frozen`, `config.trainable_stages` is ignored."""
    encoder, trainable_stages = config.encoder, 0 if frozen else config.trainable_stages
    if config.multiple_instance and EncoderSource(encoder).family != "resnet":
        return PatchPyramid(load_encoder(encoder, precision).network)
    return load_resnet(
        encoder.name, precision, config.last_stride, trainable_stages, revision=encoder.revision
    )
