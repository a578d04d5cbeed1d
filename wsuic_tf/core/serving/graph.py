"""A trained model's computation from pixels or regions to tokens, for captioning and for export."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from wsuic_tf.core.captioners.base import Features, compute_mean_region, compute_padding_bias
from wsuic_tf.core.encoders.loading import Encoder, load_encoder
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.layers.dense import Kernels, use_kernels
from wsuic_tf.core.serving.search import search_captions
from wsuic_tf.core.serving.search_settings import SearchSettings


class NetworkOutputs(NamedTuple):
    tokens: tf.Tensor
    """[B, caption_count, T], best first."""
    scores: tf.Tensor
    """[B, caption_count]: log-probabilities."""
    embeddings: tf.Tensor
    """[B, F]: the encoder's pooled features."""
    confidence: tf.Tensor
    """[B]: of the best caption, from 0 to 1."""


@dataclasses.dataclass(frozen=True)
class TrainedNetworks:
    """A model with its encoder, which is None if the model reads region features."""

    model: CaptionModel
    encoder: Encoder | None

    @classmethod
    def load_encoder_for(cls, model: CaptionModel, precision: str) -> TrainedNetworks:
        if model.encoder is None:
            return cls(model, None)
        encoder = load_encoder(model.encoder, precision)
        model.verify_encoder(encoder.identity)
        return cls(model, encoder)

    @property
    def image_size(self) -> int | None:
        return None if self.encoder is None else self.encoder.image_size

    @property
    def input_spec(self) -> tf.TensorSpec:
        """Pixels, uint8 [B, S, S, 3], or regions, float32 [B, N, D] padded with zero rows."""
        if size := self.image_size:
            return tf.TensorSpec([None, size, size, 3], tf.uint8)
        return tf.TensorSpec([None, None, self.model.feature_dim], tf.float32)

    def generate_tokens(
        self, inputs: tf.Tensor, settings: SearchSettings, kernels: Kernels
    ) -> NetworkOutputs:
        """`kernels` is `CaptionModel.freeze_kernels()`, or empty to read the live weights."""
        return self.decode_features(self.extract_features(inputs), settings, kernels)

    def decode_features(
        self, features: Features, settings: SearchSettings, kernels: Kernels
    ) -> NetworkOutputs:
        """All that follows the encoder. A LiteRT file has one signature for each of the two."""
        with use_kernels(kernels):
            captions = search_captions(self.model, features, settings)
        pooled, signals = features["pooled"], self.model.compute_signals(features, captions)
        return NetworkOutputs(*captions, pooled, self.model.compute_confidence(signals, pooled))

    def extract_features(self, inputs: tf.Tensor) -> Features:
        if self.encoder is not None:
            return self.encoder(inputs)
        # Training stores regions as float16; rounding alike gives every interface the same caption.
        regions = tf.cast(tf.cast(inputs, tf.float16), tf.float32)
        pooled = compute_mean_region(regions, compute_padding_bias({"grid": regions}))
        return {"grid": regions, "pooled": pooled}
