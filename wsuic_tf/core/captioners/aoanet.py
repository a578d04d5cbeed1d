"""AoANet (Huang et al., 2019): attention on attention, in a region refiner and in the decoder."""

import keras
import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import (
    EncoderOutput,
    Features,
    StepOutput,
    compute_mean_region,
    compute_padding_bias,
)
from wsuic_tf.core.captioners.recurrent import Offsets, RecurrentCaptioner
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.attention import apply_attention, split_heads, split_projections
from wsuic_tf.core.layers.dense import MixedDense
from wsuic_tf.core.layers.model import register_model
from wsuic_tf.core.layers.normalization import LayerNorm
from wsuic_tf.core.layers.recurrence import Carry, Project, update_lstm
from wsuic_tf.core.settings import CaptionerConfig

# The paper's smaller dropout rates (0.1 and 0.3) relative to its main one (0.5), a setting.
_LIGHT_DROPOUT, _MEDIUM_DROPOUT = 0.2, 0.6


def _scale_dropout(config: CaptionerConfig, factor: float) -> float:
    """The keep probability whose dropout rate is `factor` times the configured one."""
    return 1 - factor * (1 - config.keep_prob)


def _apply_glu(values: tf.Tensor) -> tf.Tensor:
    information, gate = tf.split(values, 2, axis=-1)
    return information * tf.sigmoid(gate)


class RefinerBlock(keras.layers.Layer):
    """Gated self-attention over the regions [B, R, D], with a residual connection."""

    def __init__(self, config: CaptionerConfig, precision: str, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.config, width = config, config.mem_dim
        self.norm = LayerNorm(width, "norm")
        self.query_key_value = MixedDense(width, 3 * width, precision, "query_key_value")
        self.gate = MixedDense(2 * width, 2 * width, precision, "gate")
        self.built = True

    def call(self, regions: tf.Tensor, padding_bias: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        light_keep_prob = _scale_dropout(self.config, _LIGHT_DROPOUT)
        normalized = self.norm(regions)
        queries, keys, values = split_projections(
            self.query_key_value(normalized), 3, self.config.heads
        )
        attended, _ = apply_attention(
            queries, keys, values, padding_bias[:, None], light_keep_prob, rng
        )
        inputs = rng.apply_dropout(
            tf.concat([attended, normalized], -1), _scale_dropout(self.config, _MEDIUM_DROPOUT)
        )
        return regions + rng.apply_dropout(_apply_glu(self.gate(inputs)), light_keep_prob)


@register_model
class AoANet(RecurrentCaptioner):
    carry_size = 3

    def _add_layers(self, embedding_dim: int, width: int) -> None:
        self._add_token_layers()
        self.grid_projection = self._create_feature_projection("grid", width)
        self.refiners = [
            RefinerBlock(self.config, self.precision, f"refiner_{index}")
            for index in range(self.config.refiner_layers)
        ]
        self.region_norm = LayerNorm(width, "region_norm")
        self.value_key = self._create_dense("value_key", width, 2 * width)
        self.token_gates = self._create_dense("token_gates", embedding_dim, 4 * width)
        self.lstm = self._create_dense("lstm", 2 * width, 4 * width, use_bias=False)
        self.query_norm = LayerNorm(width, "query_norm")
        self.query = self._create_dense("query", width, width)
        self.gate = self._create_dense("gate", 2 * width, 2 * width)

    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput:
        regions = self._project_features(features, "grid", rng)
        padding_bias = compute_padding_bias(features)
        for refiner in self.refiners:
            regions = refiner(regions, padding_bias, rng=rng)
        regions = self.region_norm(regions)
        values, keys = split_projections(self.value_key(regions), 2, self.config.heads)
        return EncoderOutput(compute_mean_region(regions, padding_bias), keys, values, padding_bias)

    def _compute_offsets(
        self, embeddings: tf.Tensor, encoded: EncoderOutput, image_indices: tf.Tensor
    ) -> Offsets:
        return {
            self.lstm: self.token_gates(embeddings),
            self.query: self.query.bias.value,
            self.gate: self.gate.bias.value,
        }

    def _run_cell(
        self, project: Project, carry: Carry, encoded: EncoderOutput, rng: StatelessRng
    ) -> StepOutput:
        context, hidden, cell = carry
        config, width = self.config, self.config.mem_dim
        image = encoded.repeat_per_caption(encoded.image, ops.shape(hidden)[0])
        visual = image + rng.apply_dropout(context, config.keep_prob)
        hidden, cell = update_lstm(project(self.lstm, tf.concat([visual, hidden], -1)), cell)
        query = project(self.query, self.query_norm(hidden))
        queries = split_heads(tf.reshape(query, [encoded.image_count, -1, width]), config.heads)
        keep_prob = _scale_dropout(config, _LIGHT_DROPOUT)
        attended, attention = apply_attention(
            queries, encoded.keys, encoded.values, encoded.padding_bias[:, None], keep_prob, rng
        )
        inputs = tf.concat([tf.reshape(attended, [-1, width]), hidden], -1)
        context = _apply_glu(project(self.gate, inputs))
        return StepOutput(context, (context, hidden, cell), tf.reduce_mean(attention, 1))
