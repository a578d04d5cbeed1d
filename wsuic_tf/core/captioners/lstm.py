"""WS-UIC's generator: one LSTM, conditioned on a unit vector that represents the image."""

import keras
import tensorflow as tf

from wsuic_tf.core.captioners.base import EncoderOutput, Features, StepOutput
from wsuic_tf.core.captioners.recurrent import Offsets, RecurrentCaptioner
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.model import register_model
from wsuic_tf.core.layers.recurrence import Carry, Project, update_lstm

_EMBEDDING_LIMIT = 0.08


@register_model
class LstmCaptioner(RecurrentCaptioner):
    uses_attention = False

    def _add_layers(self, embedding_dim: int, width: int) -> None:
        self.pooled_projection = self._create_feature_projection("pooled", embedding_dim)
        self._add_token_layers(_EMBEDDING_LIMIT, self.config.tie_embedding)
        self.token_gates = self._create_dense("token_gates", embedding_dim, 4 * width)
        self.lstm = self._create_dense("lstm", width, 4 * width, use_bias=False)
        if self.config.image_input == "every_step":
            self.image_gates = self._create_dense(
                "image_gates", embedding_dim, 4 * width, use_bias=False
            )

    @property
    def decoder_weights(self) -> list[keras.Variable]:
        """All weights but those that map the features to the latent space."""
        excluded = {id(weight) for weight in self.pooled_projection.weights}
        return [weight for weight in self.trainable_weights if id(weight) not in excluded]

    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput:
        pooled = self._normalize_features(features, "pooled", rng)
        return self.encode_latent(self.pooled_projection(pooled))

    def encode_latent(self, latent: tf.Tensor) -> EncoderOutput:
        """Conditions the decoder on any vector [B, E] of the shared latent space."""
        image = tf.math.l2_normalize(latent, -1)
        if self.config.image_input == "every_step":
            return EncoderOutput(image, image_gates=self.image_gates(self._scale_latent(image)))
        return EncoderOutput(image)

    def create_state(
        self, encoded: EncoderOutput, caption_count: int | tf.Tensor, max_length: int | tf.Tensor
    ) -> Carry:
        carry = update_lstm(self.token_gates(self._scale_latent(encoded.image)), 0.0)
        return tuple(encoded.repeat_per_caption(part, caption_count) for part in carry)

    def _scale_latent(self, unit_vectors: tf.Tensor) -> tf.Tensor:
        # Inputs of about unit variance train several times faster than unit-length ones.
        return unit_vectors * self.config.emb_dim**0.5

    def _embed_tokens(self, tokens: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        return rng.apply_dropout(self.embedding(tokens) / _EMBEDDING_LIMIT, self.config.keep_prob)

    def _compute_offsets(
        self, embeddings: tf.Tensor, encoded: EncoderOutput, image_indices: tf.Tensor
    ) -> Offsets:
        gates = self.token_gates(embeddings)
        if encoded.image_gates is not None:
            gates += tf.gather(encoded.image_gates, image_indices)
        return {self.lstm: gates}

    def _run_cell(
        self, project: Project, carry: Carry, encoded: EncoderOutput, rng: StatelessRng
    ) -> StepOutput:
        hidden, cell = update_lstm(project(self.lstm, carry[0]), carry[1])
        return StepOutput(hidden, (hidden, cell))
