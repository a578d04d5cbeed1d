"""The captioners with additive attention: Att2in (Rennie et al.) and Up-Down (Anderson et al.)."""

import dataclasses

import tensorflow as tf

from wsuic_tf.core.captioners.base import (
    EncoderOutput,
    Features,
    StepOutput,
    compute_mean_region,
    compute_padding_bias,
)
from wsuic_tf.core.captioners.recurrent import Offsets, RecurrentCaptioner
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.model import register_model
from wsuic_tf.core.layers.recurrence import Carry, Project, update_lstm

_MAX_ATTENTION_WIDTH = 512


class _AdditiveAttentionCaptioner(RecurrentCaptioner):
    def _add_layers(self, embedding_dim: int, width: int) -> None:
        attention_width = min(width, _MAX_ATTENTION_WIDTH)
        self._add_token_layers()
        self.grid_projection = self._create_feature_projection("grid", width)
        self.key = self._create_dense("key", width, attention_width, use_bias=False)
        self.query = self._create_dense("query", width, attention_width)
        self.score = self._create_dense("score", attention_width, 1, use_bias=False)

    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput:
        regions = self._project_features(features, "grid", rng)
        padding_bias = compute_padding_bias(features)
        image = compute_mean_region(regions, padding_bias)
        return EncoderOutput(image, self.key(regions), regions, padding_bias)

    def _apply_attention(
        self, query: tf.Tensor, encoded: EncoderOutput
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`query` [N, A] to the attended region [N, D] and the weights [B, copies, R]."""
        query = tf.reshape(query, [encoded.image_count, -1, 1, query.shape[-1]])
        activations = tf.tanh(query + encoded.keys[:, None])
        scores = tf.reduce_sum(activations * self.score.kernel.value[:, 0], -1)
        attention = tf.nn.softmax(scores + encoded.padding_bias[:, None])
        return tf.reshape(attention @ encoded.values, [-1, self.config.mem_dim]), attention


@register_model
class Att2in(_AdditiveAttentionCaptioner):
    """A maxout cell in which the attended region enters the candidates, but not the gates."""

    def _add_layers(self, embedding_dim: int, width: int) -> None:
        super()._add_layers(embedding_dim, width)
        self.token_gates = self._create_dense("token_gates", embedding_dim, 5 * width)
        self.maxout = self._create_dense("maxout", width, 5 * width, use_bias=False)
        self.region_candidates = self._create_dense("region_candidates", width, 2 * width)

    def _compute_offsets(
        self, embeddings: tf.Tensor, encoded: EncoderOutput, image_indices: tf.Tensor
    ) -> Offsets:
        return {
            self.maxout: self.token_gates(embeddings),
            self.query: self.query.bias.value,
            self.region_candidates: self.region_candidates.bias.value,
        }

    def _run_cell(
        self, project: Project, carry: Carry, encoded: EncoderOutput, rng: StatelessRng
    ) -> StepOutput:
        hidden, cell = carry
        region, attention = self._apply_attention(project(self.query, hidden), encoded)
        gates = tf.split(project(self.maxout, hidden), 5, axis=-1)
        input_gate, forget_gate, output_gate, first, second = gates
        first_region, second_region = tf.split(project(self.region_candidates, region), 2, axis=-1)
        candidate = tf.maximum(first + first_region, second + second_region)
        cell = tf.sigmoid(forget_gate) * cell + tf.sigmoid(input_gate) * candidate
        hidden = tf.sigmoid(output_gate) * tf.tanh(cell)
        return StepOutput(hidden, (hidden, cell), attention)


@register_model
class UpDown(_AdditiveAttentionCaptioner):
    """An attention LSTM selects regions; a language LSTM predicts tokens from them."""

    carry_size = 4

    def _add_layers(self, embedding_dim: int, width: int) -> None:
        super()._add_layers(embedding_dim, width)
        self.pooled_projection = self._create_feature_projection("pooled", width)
        self.token_gates = self._create_dense("token_gates", embedding_dim, 4 * width)
        self.image_gates = self._create_dense("image_gates", width, 4 * width, use_bias=False)
        self.attention_lstm = self._create_dense(
            "attention_lstm", 2 * width, 4 * width, use_bias=False
        )
        self.language_lstm = self._create_dense("language_lstm", 3 * width, 4 * width)

    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput:
        encoded = super().encode(features, rng)
        image = self._project_features(features, "pooled", rng)
        return dataclasses.replace(encoded, image=image, image_gates=self.image_gates(image))

    def _compute_offsets(
        self, embeddings: tf.Tensor, encoded: EncoderOutput, image_indices: tf.Tensor
    ) -> Offsets:
        image_gates = tf.gather(encoded.image_gates, image_indices)
        return {
            self.attention_lstm: self.token_gates(embeddings) + image_gates,
            self.query: self.query.bias.value,
            self.language_lstm: self.language_lstm.bias.value,
        }

    def _run_cell(
        self, project: Project, carry: Carry, encoded: EncoderOutput, rng: StatelessRng
    ) -> StepOutput:
        language_hidden, language_cell, attention_hidden, attention_cell = carry
        inputs = tf.concat([language_hidden, attention_hidden], -1)
        attention_carry = update_lstm(project(self.attention_lstm, inputs), attention_cell)
        region, attention = self._apply_attention(project(self.query, attention_carry[0]), encoded)
        inputs = tf.concat([region, attention_carry[0], language_hidden], -1)
        language_carry = update_lstm(project(self.language_lstm, inputs), language_cell)
        return StepOutput(language_carry[0], (*language_carry, *attention_carry), attention)
