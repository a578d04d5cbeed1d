"""Finds, rewards and penalises the concepts in a batch of captions, inside the graph."""

import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.text.concepts import Concepts

_HASH_BASE = 1_000_003


class ConceptMatcher:
    """Finds the phrases that name concepts. A phrase counts at its last token."""

    def __init__(self, concepts: Concepts) -> None:
        phrases, lengths = concepts.phrases.astype(np.int64), (concepts.phrases > 0).sum(-1)
        keys = np.zeros(len(phrases), np.int64)
        for index in range(phrases.shape[1]):
            keys = np.where(index < lengths, keys * _HASH_BASE + phrases[:, index], keys)
        order = np.argsort(keys)
        self._keys = np.append(keys[order], np.iinfo(np.int64).max)
        self._max_phrase_length = phrases.shape[1]
        self._covers = concepts.covers.astype(np.float32)
        # Each phrase's classes, numbered from 1 and repeated to one width; row 0 is no phrase.
        classes = [np.flatnonzero(row) + 1 for row in concepts.phrase_classes[order]]
        width = max(map(len, classes), default=1)
        self._phrase_classes = np.array(
            [np.resize(row, width) for row in [np.zeros(1, int), *classes]], np.int32
        )

    def match_tokens(self, tokens: tf.Tensor) -> tf.Tensor:
        """[B, S, T] to the classes [B, S, T, M] that end at each token, from 1; 0 is none."""
        tokens = tf.cast(tokens, tf.int64)
        key = tf.zeros_like(tokens)
        phrases = phrase_lengths = tf.zeros_like(tokens, tf.int32)
        for distance in range(self._max_phrase_length):
            earlier = _shift_in_time(tokens, distance)
            key += earlier * np.full(distance, _HASH_BASE, np.int64).prod()
            index = tf.reshape(tf.searchsorted(self._keys, tf.reshape(key, [-1])), tf.shape(tokens))
            is_match = (tf.gather(self._keys, index) == key) & (earlier > 0)
            phrases = tf.where(is_match, index + 1, phrases)
            phrase_lengths = tf.where(is_match, distance + 1, phrase_lengths)
        for distance in range(1, self._max_phrase_length):  # "traffic light" excludes "traffic".
            is_inside = _shift_in_time(phrase_lengths, -distance) >= phrase_lengths + distance
            phrases = tf.where(is_inside, 0, phrases)
        return tf.gather(self._phrase_classes, phrases)

    def find_mentions(self, tokens: tf.Tensor) -> tf.Tensor:
        """[B, S, T] to whether each class is mentioned at all, float32 [B, S, C]."""
        return tf.reduce_max(tf.one_hot(self.match_tokens(tokens) - 1, len(self._covers)), [2, 3])

    def compute_rewards(self, matches: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        """Rewards [B, S, T]: scores[b, c] at the first token that matches class c, else 0."""
        candidates = _gather_by_class(scores, matches)
        classes = tf.gather(matches, tf.argmax(candidates, -1), batch_dims=3)
        positions = tf.range(ops.shape(classes)[-1])
        is_repeat = (classes[..., :, None] == classes[..., None, :]) & (
            positions[:, None] > positions
        )
        return tf.where(tf.reduce_any(is_repeat, -1), 0.0, tf.reduce_max(candidates, -1))

    def compute_penalties(
        self, matches: tf.Tensor, recognised: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        """Penalties [B, S, T]: weights[b, c] at every mention of an unrecognised class c."""
        is_false = tf.cast(recognised, tf.float32) @ self._covers == 0
        return tf.reduce_min(_gather_by_class(tf.where(is_false, weights, 0.0), matches), -1)


def _shift_in_time(values: tf.Tensor, steps: int) -> tf.Tensor:
    """Moves `values` [B, S, T] later by `steps`, or earlier if negative, filling with zeros."""
    *leading, length = ops.shape(values)
    zeros = tf.zeros([*leading, abs(steps)], values.dtype)
    if steps >= 0:
        return tf.concat([zeros, values], -1)[..., :length]
    return tf.concat([values, zeros], -1)[..., -steps:]


def _gather_by_class(values: tf.Tensor, matches: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.pad(values, [[0, 0], [1, 0]]), matches, batch_dims=1)
