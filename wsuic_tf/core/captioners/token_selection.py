"""Top-k selection and sampling over a large vocabulary.

`top_k` and `categorical` scan the vocabulary one token at a time. Selecting among groups of
tokens first leaves nearly all of that work to a vectorised reduction.
"""

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.text.vocabulary import END, PAD, START, UNKNOWN

MASKED_LOGIT = -1e9
_GROUP_SIZE = 64


def build_logit_mask(vocabulary_size: int, masked_tokens: tuple[int, ...] = ()) -> tf.Tensor:
    """A logit bias [V] that excludes padding, START, the unknown token and `masked_tokens`."""
    logit_bias = np.zeros(vocabulary_size, np.float32)
    logit_bias[[PAD, START, UNKNOWN, *masked_tokens]] = MASKED_LOGIT
    return tf.constant(logit_bias)


def _compute_grouped_probabilities(logits: tf.Tensor) -> tf.Tensor:
    """[N, V] to [N, groups, _GROUP_SIZE], padded with zeros."""
    padding = -logits.shape[-1] % _GROUP_SIZE
    probabilities = tf.pad(tf.nn.softmax(logits), [[0, 0], [0, padding]])
    return tf.reshape(probabilities, [-1, (logits.shape[-1] + padding) // _GROUP_SIZE, _GROUP_SIZE])


def select_top_k_tokens(logits: tf.Tensor, k: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The log-probabilities and ids of each row's best tokens, [N, k] each, best first."""
    grouped = _compute_grouped_probabilities(logits)
    groups = tf.math.top_k(tf.reduce_max(grouped, -1), tf.minimum(k, grouped.shape[1])).indices
    candidates = tf.reshape(tf.gather(grouped, groups, batch_dims=1), [tf.shape(groups)[0], -1])
    probabilities, indices = tf.math.top_k(candidates, k)
    group = tf.gather(groups, indices // _GROUP_SIZE, batch_dims=1)
    tokens = tf.where(probabilities > 0, group * _GROUP_SIZE + indices % _GROUP_SIZE, END)
    return tf.maximum(tf.math.log(probabilities), MASKED_LOGIT), tokens


def _sample_indices(weights: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
    """One index [N] per row of `weights` [N, K], by inverting the cumulative distribution."""
    cumulative = tf.cumsum(weights, -1)
    threshold = (1 - rng.sample_uniform(tf.shape(weights)[0], 1)) * cumulative[:, -1:]
    return tf.reduce_sum(tf.cast(cumulative < threshold, tf.int32), -1)


def sample_tokens(logits: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
    """Samples [N] from logits [N, V]: first a group, then a token within it."""
    grouped = _compute_grouped_probabilities(logits)
    group = _sample_indices(tf.reduce_sum(grouped, -1), rng)
    return group * _GROUP_SIZE + _sample_indices(tf.gather(grouped, group, batch_dims=1), rng)
