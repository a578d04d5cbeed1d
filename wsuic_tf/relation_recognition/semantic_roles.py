"""Decides which end of an edge is the subject.

Image-level labels cannot: both directions of an edge explain the label "on" equally well. So the
corpus's word order decides or, where that is inconclusive, the vertical position.
"""

import math

import numpy as np

from wsuic_tf.core.io.arrays import batch_indices
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.text.concepts import Concepts

_MAX_SENTENCE_COUNT, _BATCH_SIZE, _MAX_TOKEN_COUNT = 20_000, 2_000, 24
_MIN_LOG_ODDS_DIFFERENCE = 1.0


def _find_first_mentions(concepts: Concepts, tokens: np.ndarray) -> np.ndarray:
    """[B, C]: the length of each sentence's shortest prefix that mentions a class; NaN if none."""
    prefixes = (tokens[:, :end] for end in range(1, tokens.shape[1] + 1))
    lengths = sum((~concepts.find_mentions(prefix) for prefix in prefixes), start=np.float32(1))
    return np.where(concepts.find_mentions(tokens), lengths, np.nan)


def compute_subject_log_odds(
    sentences: RecordTable, objects: Concepts, relations: Concepts
) -> np.ndarray:
    """Log odds [C, K] that sentences mention an object before a relation rather than after it."""
    before, after = np.ones((2, len(objects.names), len(relations.names)))
    stride = math.ceil(len(sentences) / _MAX_SENTENCE_COUNT) or 1
    for indices in batch_indices(range(0, len(sentences), stride), _BATCH_SIZE):
        tokens = sentences.read_batch(indices)["tokens"][:, :_MAX_TOKEN_COUNT]
        object_positions = _find_first_mentions(objects, tokens)
        for relation_id, positions in enumerate(_find_first_mentions(relations, tokens).T):
            before[:, relation_id] += (object_positions < positions[:, None]).sum(axis=0)
            after[:, relation_id] += (object_positions > positions[:, None]).sum(axis=0)
    return np.log(before / after)


def order_subject_first(
    pair: np.ndarray, labels: np.ndarray, boxes: np.ndarray, log_odds: np.ndarray
) -> tuple[int, int]:
    """Orders two of an image's nodes; `log_odds` [C] are the relation's. Node 0 comes last.

    If the word order is inconclusive, the subject is the node whose box has the higher bottom
    edge, as that of something above, on, inside or riding another does.
    """
    first, second = sorted(map(int, pair), reverse=True)
    if second == 0:
        return first, second
    margin = log_odds[labels[first]] - log_odds[labels[second]]
    if abs(margin) < _MIN_LOG_ODDS_DIFFERENCE:
        margin = boxes[second, 2] - boxes[first, 2]
    return (first, second) if margin > 0 else (second, first)
