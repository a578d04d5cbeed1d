"""How well candidate captions agree with weighted references, in ops that every runtime has.

The score is CIDEr-D without its length penalty, with each n-gram counted once. Repeating a word
therefore only lengthens a candidate's vector, which lowers its score.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.metrics.ngrams import MAX_ORDER
from wsuic_tf.core.text.vocabulary import PAD, UNKNOWN

# Primes whose product fits int32. An n-gram is identified by its hash alone.
_HASH_SIZE, _HASH_MULTIPLIER = 262_139, 8_111


def _hash_ngrams(tokens: tf.Tensor) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """For each order, the hash of the n-gram at each position of [B, S, T], and if it is whole."""
    hashes, is_valid = tf.zeros_like(tokens), tf.ones_like(tokens, tf.bool)
    for _ in range(MAX_ORDER):
        hashes = (hashes * _HASH_MULTIPLIER + tokens) % _HASH_SIZE
        is_valid &= (tokens != PAD) & (tokens != UNKNOWN)
        yield hashes, is_valid
        tokens = tf.concat([tokens[:, :, 1:], tf.zeros_like(tokens[:, :, :1])], 2)


def compute_idf(sentences: np.ndarray) -> np.ndarray:
    """float32 [orders, hashes]: the inverse frequency of each n-gram in `sentences` [M, L]."""
    counts = [
        np.bincount(hashes.numpy()[is_valid.numpy()], minlength=_HASH_SIZE)
        for hashes, is_valid in _hash_ngrams(tf.constant(sentences[None], tf.int32))
    ]
    return np.log(np.maximum((len(sentences) + 1) / np.maximum(counts, 1), 1)).astype(np.float32)


def _compute_unit_weights(hashes: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`weights` [B, S, T] over the norm of the sentence's tf-idf vector; 0 at a repetition."""
    positions = tf.range(ops.shape(hashes)[2])
    is_same = tf.cast(hashes[:, :, :, None] == hashes[:, :, None], tf.float32)
    is_earlier = tf.cast(positions[None] < positions[:, None], tf.float32)
    is_first = tf.reduce_sum(is_same * is_earlier, -1) == 0
    squared_norms = tf.reduce_sum(weights * weights * tf.reduce_sum(is_same, -1), -1, keepdims=True)
    return tf.where(is_first, weights, 0.0) * tf.math.rsqrt(squared_norms + 1e-12)


def score_consensus(
    candidates: tf.Tensor, references: tf.Tensor, reference_weights: tf.Tensor, idf: tf.Tensor
) -> tf.Tensor:
    """`candidates` [B, S, T] against `references` [B, R, L] with weights [B, R]: [B, S], 0 to 1."""
    image_count, total = ops.shape(candidates)[0], 0.0
    orders = zip(_hash_ngrams(candidates), _hash_ngrams(references), strict=True)
    for order, sides in enumerate(orders):
        (own_hashes, _), (other_hashes, _) = sides
        own, other = (
            _compute_unit_weights(hashes, tf.where(is_valid, tf.gather(idf[order], hashes), 0.0))
            for hashes, is_valid in sides
        )
        is_shared = tf.reshape(own_hashes, [image_count, -1, 1]) == tf.reshape(
            other_hashes, [image_count, 1, -1]
        )
        other = tf.reshape(other * reference_weights[:, :, None], [image_count, 1, -1])
        support = tf.reduce_sum(tf.where(is_shared, other, 0.0), -1)
        total += tf.reduce_sum(own * tf.reshape(support, ops.shape(own)), -1)
    return total / MAX_ORDER
