"""Multi-head dot-product attention, on inputs that are already projected."""

import tensorflow as tf
from keras import ops

from wsuic_tf.core.distribution.rng import StatelessRng

MASKED_SCORE = -1e9
"""The bias that excludes a key from attention."""


def split_heads(values: tf.Tensor, head_count: int) -> tf.Tensor:
    """[B, R, D] to [B, heads, R, D / heads]."""
    shape = [*ops.shape(values)[:2], head_count, values.shape[-1] // head_count]
    return tf.transpose(tf.reshape(values, shape), [0, 2, 1, 3])


def split_projections(values: tf.Tensor, count: int, head_count: int) -> list[tf.Tensor]:
    """`count` concatenated projections [B, R, count * D], each in the layout of `split_heads`."""
    return [split_heads(part, head_count) for part in tf.split(values, count, axis=-1)]


def apply_attention(
    queries: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
    bias: tf.Tensor | None = None,
    keep_prob: float = 1.0,
    rng: StatelessRng | None = None,
    prescaled: bool = False,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Inputs from `split_heads` to the results [B, Q, D] and the weights [B, heads, Q, R].

    `bias` [B or 1, Q or 1, R] is added to the scores. They are divided by sqrt(D / heads) first,
    unless the queries are `prescaled`. `keep_prob` and `rng` apply dropout to the weights.
    """
    _, head_count, _, head_width = values.shape
    scores = tf.matmul(queries, keys, transpose_b=True)
    if not prescaled:
        scores *= head_width**-0.5
    weights = tf.nn.softmax(scores if bias is None else scores + bias[:, None])
    kept_weights = rng.apply_dropout(weights, keep_prob) if rng else weights
    attended = tf.transpose(kept_weights @ values, [0, 2, 1, 3])
    return tf.reshape(attended, [*ops.shape(attended)[:2], head_count * head_width]), weights
