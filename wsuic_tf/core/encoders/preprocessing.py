"""Normalisation of pixels to a network's input range."""

import numpy as np
import tensorflow as tf

from wsuic_tf.core.settings import Settings


class Preprocessing(Settings):
    """The input that a network was trained on; `mean` and `std` are per channel, for 0..1."""

    image_size: int
    # An integer stays an integer, because the JSON of these values is part of `identity`.
    mean: tuple[int | float, ...]
    std: tuple[int | float, ...]

    def normalize_pixels(self, pixels: tf.Tensor, dtype: str) -> tf.Tensor:
        """Pixels [B, H, W, 3] in 0..255, of any dtype, to the network's input."""
        mean, std = np.array([self.mean, self.std], np.float32)
        return tf.cast(tf.cast(pixels, tf.float32) * (1 / (255 * std)) - mean / std, dtype)


IMAGENET = Preprocessing(image_size=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
SYMMETRIC = Preprocessing(image_size=224, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
INCEPTION = SYMMETRIC.model_copy(update={"image_size": 299})
