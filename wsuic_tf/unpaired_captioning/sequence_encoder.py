"""The LSTM that encodes keywords in `obj2sen`, and sentences as the discriminator."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.layers.dense import MixedDense, TokenMatrix
from wsuic_tf.core.layers.model import ConfiguredModel, create_keras_rng, register_model
from wsuic_tf.core.layers.recurrence import Carry, PackedSteps, Project, scan_cell, update_lstm
from wsuic_tf.core.settings import CaptionerConfig


class SequenceEncoding(NamedTuple):
    logits: tf.Tensor
    """[N, T]: the discriminator's logit that the sequence is real, after each token."""
    latent: tf.Tensor
    """[N, E], of unit length, in the captioner's latent space."""


def pack_tokens(tokens: tf.Tensor, order: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The `tokens` [B, T] where `mask` holds, by ascending `order`, then zeros; int32 [B, T]."""
    indices = tf.argsort(tf.where(mask, order, float("inf")), stable=True)
    return tf.gather(tf.where(mask, tf.cast(tokens, tf.int32), 0), indices, batch_dims=1)


@register_model
class SequenceEncoder(ConfiguredModel):
    def __init__(
        self,
        config: CaptionerConfig | dict[str, Any],
        vocabulary_size: int,
        precision: str = "float32",
        **kwargs: Any,
    ) -> None:
        arguments = {"config": config, "vocabulary_size": vocabulary_size, "precision": precision}
        super().__init__(arguments, **kwargs)
        self.config = CaptionerConfig.model_validate(config)
        embedding_dim, width = self.config.emb_dim, self.config.mem_dim
        self.seed_generator = keras.random.SeedGenerator()
        self.embedding = TokenMatrix((vocabulary_size, embedding_dim), 1.0, precision, "embedding")
        self.token_gates = MixedDense(embedding_dim, 4 * width, precision, "token_gates")
        self.lstm = MixedDense(width, 4 * width, precision, "lstm", use_bias=False)
        self.logit_head = MixedDense(width, 1, precision, "logit_head")
        self.latent_head = MixedDense(width, embedding_dim, precision, "latent_head")

    def call(self, tokens: tf.Tensor, training: bool | None = None) -> SequenceEncoding:
        return self.encode(tokens, create_keras_rng(self.seed_generator, training))

    def encode(self, tokens: tf.Tensor, rng: StatelessRng) -> SequenceEncoding:
        """`tokens` [N, T] is padded with zeros."""
        keep_prob = self.config.keep_prob
        last_index = tf.maximum(tf.math.count_nonzero(tokens, -1, dtype=tf.int32) - 1, 0)
        steps = PackedSteps(tf.range(ops.shape(tokens)[1])[:, None] <= last_index)
        embeddings = rng.apply_dropout(self.embedding(tf.transpose(tokens)), keep_prob)
        offsets = {self.lstm: self.token_gates(steps.pack_rows(embeddings))}

        def run_cell(project: Project, carry: Carry, _: StatelessRng) -> tuple[tf.Tensor, Carry]:
            hidden, cell = update_lstm(project(self.lstm, carry[0]), carry[1])
            return hidden, (hidden, cell)

        zeros = tf.zeros([ops.shape(tokens)[0], self.config.mem_dim])
        hidden = scan_cell(run_cell, steps, offsets, (zeros, zeros), rng)
        hidden = rng.apply_dropout(tf.transpose(hidden, [1, 0, 2]), keep_prob)
        latent = self.latent_head(tf.gather(hidden, last_index, batch_dims=1))
        return SequenceEncoding(self.logit_head(hidden)[..., 0], tf.math.l2_normalize(latent, -1))
