"""A caption's confidence, from 0 to 1, calibrated on training images without their captions.

It is the product of two factors. One is about the share of the training images whose captions have
weaker evidence. The other is 1 for an image like those, and falls to 0 for one far from them.
"""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from wsuic_tf.core.io.weights import Arrays, read_arrays, write_arrays
from wsuic_tf.core.retrieval.matching import normalize_vectors

CONFIDENCE_FILE = "confidence.safetensors"
MIN_IMAGES = 32
"""With fewer training images, the defaults apply."""

# The signals are the mean log-probability of a token, the consensus and the agreement. Their
# typical values are those of a model from COCO sentences alone, on COCO photos.
_TYPICAL_MEANS, _TYPICAL_DEVIATIONS = (-0.85, 0.15, 0.3), (0.25, 0.065, 0.04)
_WEIGHTS_WITH_CONSENSUS, _WEIGHTS_WITHOUT_CONSENSUS = (0.1, 1.0, 0.5), (0.7, 0.0, 1.0)
_NORMAL_CDF_SLOPE = 1.7  # sigmoid(1.7 z) is within 0.01 of the normal distribution function.
_MAX_COMPONENTS = 64
_UNFAMILIAR_DEVIATIONS, _UNFAMILIAR_SLOPE = 4.0, 2.0


@dataclasses.dataclass(frozen=True)
class ConfidenceModel:
    signal_weights: np.ndarray
    """[4]: the weights of the three signals and a bias, which give the first factor's logit."""
    image_mean: np.ndarray
    components: np.ndarray
    """[K, D]: the principal components of the training images' unit embeddings. K may be 0."""
    distance_weights: np.ndarray
    """[2]: the weight of an image's distance from those components, and a bias."""

    @classmethod
    def create_default(cls, has_consensus: bool, has_agreement: bool) -> Self:
        """For a model without training images: signals are compared with typical values."""
        is_present = np.array([True, has_consensus, has_agreement])
        weights = _get_relative_weights(has_consensus) * is_present
        weights *= _NORMAL_CDF_SLOPE / np.linalg.norm(weights) / _TYPICAL_DEVIATIONS
        empty = np.zeros((0, 0), np.float32)
        bias = -weights @ _TYPICAL_MEANS
        return cls(np.append(weights, bias).astype(np.float32), empty, empty, empty)

    @classmethod
    def calibrate_on_images(cls, signals: np.ndarray, pooled: np.ndarray) -> Self:
        """From at least `MIN_IMAGES` training images' `signals` [I, 3] and embeddings [I, D]."""
        deviations = signals.std(0)
        weights = _get_relative_weights(bool(deviations[1])) / np.maximum(deviations, 1e-3)
        weights *= _NORMAL_CDF_SLOPE / max((signals @ weights).std(), 1e-3)
        images = normalize_vectors(pooled)
        # The distances are measured on other images than the components were fitted to.
        fitted, held_out = images[::2], images[1::2]
        mean = fitted.mean(0)
        component_count = min(_MAX_COMPONENTS, len(fitted) // 4, images.shape[1] // 4)
        components = np.linalg.svd(fitted - mean, full_matrices=False).Vh[:component_count].copy()
        distances = _compute_distances(held_out, mean, components).numpy()
        slope = _UNFAMILIAR_SLOPE / max(distances.std(), 1e-3)
        bias = slope * distances.mean() + _UNFAMILIAR_SLOPE * _UNFAMILIAR_DEVIATIONS
        return cls(
            np.append(weights, -(signals @ weights).mean()).astype(np.float32),
            mean,
            components,
            np.array([-slope, bias], np.float32),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**read_arrays(path)[0])

    def get_arrays(self) -> Arrays:
        return dataclasses.asdict(self)

    def save_arrays(self, path: Path) -> None:
        write_arrays(path, self.get_arrays())

    def compute_confidence(self, signals: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        """`signals` [B, 3] and the image embeddings `pooled` [B, D] to [B]."""
        weights = self.signal_weights
        confidence = tf.sigmoid(tf.reduce_sum(signals * weights[:-1], -1) + weights[-1])
        if not len(self.components):
            return confidence
        images = tf.math.l2_normalize(tf.cast(pooled, tf.float32), -1)
        distances = _compute_distances(images, self.image_mean, self.components)
        slope, bias = self.distance_weights
        return confidence * tf.sigmoid(distances * slope + bias)


def _get_relative_weights(has_consensus: bool) -> np.ndarray:
    return np.array(_WEIGHTS_WITH_CONSENSUS if has_consensus else _WEIGHTS_WITHOUT_CONSENSUS)


def _compute_distances(images: tf.Tensor, mean: np.ndarray, components: np.ndarray) -> tf.Tensor:
    centered = tf.convert_to_tensor(images) - mean
    explained = tf.matmul(tf.matmul(centered, components, transpose_b=True), components)
    return tf.sqrt(tf.reduce_sum(tf.square(centered - explained), -1))
