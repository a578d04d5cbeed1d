"""The classifier that images and sentences share."""

from typing import Any

import tensorflow as tf

from wsuic_tf.core.layers.dense import MixedDense, TokenMatrix
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.core.layers.normalization import standardize
from wsuic_tf.core.text.vocabulary import PAD

_WORD_VECTOR_LIMIT = 0.1


@register_model
class SharedClassifier(ConfiguredModel):
    """With a `vocabulary_size`, it has word vectors of its own to embed sentences with."""

    def __init__(
        self,
        input_dim: int,
        width: int,
        class_count: int,
        precision: str = "float32",
        vocabulary_size: int = 0,
        **kwargs: Any,
    ) -> None:
        sizes = {"input_dim": input_dim, "width": width, "class_count": class_count}
        sizes["vocabulary_size"] = vocabulary_size
        super().__init__(sizes | {"precision": precision}, **kwargs)
        self.word_vectors: TokenMatrix | None = None
        if vocabulary_size:
            shape = vocabulary_size, input_dim
            self.word_vectors = TokenMatrix(shape, _WORD_VECTOR_LIMIT, precision, "word_vectors")
        self.first_hidden = MixedDense(input_dim, width, precision, "first_hidden")
        self.second_hidden = MixedDense(width, width, precision, "second_hidden")
        self.class_logits = MixedDense(width, class_count, precision, "class_logits")

    def call(self, embeddings: tf.Tensor, frozen: bool = False) -> tf.Tensor:
        """[..., D] to logits [..., C]. With `frozen`, gradients reach the embeddings only."""
        hidden = tf.nn.relu(self.first_hidden(standardize(embeddings), frozen=frozen))
        hidden = tf.nn.relu(self.second_hidden(hidden, frozen=frozen))
        return self.class_logits(hidden, frozen=frozen)

    def embed_words(self, tokens: tf.Tensor) -> tf.Tensor:
        """[N, T] to [N, D], from the words alone."""
        assert self.word_vectors is not None
        return compute_sentence_embedding(self.word_vectors(tokens), tokens)


def compute_sentence_embedding(hidden: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """The mean of the vectors [N, T, D] of `tokens` [N, T], END included: [N, D]."""
    mask = tf.cast(tokens != PAD, tf.float32)[..., None]
    return tf.reduce_sum(hidden * mask, 1) / tf.maximum(tf.reduce_sum(mask, 1), 1.0)
