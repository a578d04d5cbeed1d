"""Merges a vision transformer's redundant tokens, so that its later blocks compute fewer rows.

As in ToMe (Bolya et al. 2023), a merged token is attended to in proportion to its patches. Unlike
there, the attention that a token receives decides which ones merge, and weights their mean.
"""

import math

import tensorflow as tf

_KEPT_SHARES = {1 / 3: 0.55, 1 / 2: 0.6}
"""By relative depth, the share of the tokens that remain. Earlier merges lose much more."""
_INFINITE_COST = 1e9


def assign_tokens(tokens: tf.Tensor, importance: tf.Tensor, kept_count: int) -> tf.Tensor:
    """float32 one-hot [B, T, kept_count]: the nearest kept token for each of `tokens` [B, T, D].

    Those are kept whose merge into a more important token would add the most variance, weighted
    by `importance` [B, T] (Ward's criterion).
    """
    vectors = tf.math.l2_normalize(tokens - tf.reduce_mean(tokens, -1, keepdims=True), -1)
    distances = 1 - tf.matmul(vectors, vectors, transpose_b=True)
    own, other = importance[:, :, None], importance[:, None]
    costs = tf.where(other > own, distances * own * other / (own + other), _INFINITE_COST)
    kept = tf.math.top_k(tf.reduce_min(costs, -1), kept_count).indices
    nearest = tf.argmin(tf.gather(distances, kept, batch_dims=1), 1, tf.int32)
    return tf.one_hot(nearest, kept_count)


class TokenMerger:
    """The state of one forward pass through `block_count` blocks, from `token_count` tokens."""

    def __init__(self, block_count: int, token_count: int) -> None:
        self._kept_shares = {int(depth * block_count): x for depth, x in _KEPT_SHARES.items()}
        self._block_index, self._token_count = 0, token_count
        self._membership: tf.Tensor | None = None
        """One-hot [B, patches, T]."""

    def _count_patches(self) -> tf.Tensor:
        """[B, 1, T]. Of identical kept tokens, all but one stay empty."""
        return tf.reduce_sum(self._membership, 1, keepdims=True)

    def compute_key_bias(self, dtype: tf.DType) -> tf.Tensor | None:
        """[B, 1, T], to add to the attention scores."""
        if self._membership is None:
            return None
        return tf.cast(tf.math.log(self._count_patches() + 1e-20), dtype)

    def merge_rows(self, rows: tf.Tensor, attention: tf.Tensor) -> tf.Tensor:
        """Every block calls it with its `rows` [B * T, D] and `attention` [B, heads, T, T]."""
        kept_share = self._kept_shares.get(self._block_index)
        self._block_index += 1
        if kept_share is None:
            return rows
        width, is_first = rows.shape[-1], self._membership is None
        tokens = tf.cast(tf.reshape(rows, [-1, self._token_count, width]), tf.float32)
        attention = tf.reduce_mean(tf.cast(attention, tf.float32), 1)
        received = tf.reduce_sum(attention, 1) if is_first else self._count_patches() @ attention
        importance = tf.reshape(received, [-1, self._token_count]) + 1e-9
        self._token_count = math.ceil(self._token_count * kept_share)
        assignment = assign_tokens(tokens, importance, self._token_count)
        self._membership = assignment if is_first else self._membership @ assignment
        weights = tf.transpose(assignment, [0, 2, 1]) * importance[:, None]
        merged = (weights / (tf.reduce_sum(weights, -1, keepdims=True) + 1e-20)) @ tokens
        return tf.cast(tf.reshape(merged, [-1, width]), rows.dtype)

    def restore_patches(self, tokens: tf.Tensor) -> tf.Tensor:
        """[B, T, D] to [B, patches, D]: each patch gets the token that it was merged into."""
        return tf.cast(self._membership, tokens.dtype) @ tokens
