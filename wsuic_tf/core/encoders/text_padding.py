"""Runs SigLIP's text tower on a sentence and a few padding positions, instead of all 64.

The tower does not mask its padding and computes in it, so dropping the padding ruins the embedding.
But the padding is redundant: in each block, the keys and values of most positions are nearly a
linear function of those at the others. Those positions are predicted instead of computed.
"""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.text import TextEncoder
from wsuic_tf.core.layers.attention import apply_attention, split_heads

CALIBRATION_SENTENCES = (
    "Two horses graze beside a wooden fence.",
    "A nurse checks a chart in a bright hallway",
    "sailboats at anchor",
    "A bowl of noodles with shrimp, lime and chopped herbs.",
    "Children in yellow raincoats jump over a puddle near the school gate.",
    "an old tram crossing a stone bridge at dusk",
    "A woman is repairing the chain of her bicycle.",
    "Rows of solar panels cover the roof of a warehouse.",
    "A gray cat sleeps on folded laundry",
    "The goalkeeper dives to the left as the ball reaches the net and the crowd stands up.",
    "A narrow bathroom with blue tiles and a round mirror.",
    "three men unload crates of fish from a truck",
    "Snow covers a mountain road lined with pine trees.",
    "A close-up of a bee on a purple flower.",
    "There are many houses, a pool and some lawns along a curved street.",
    "A laptop, a notebook and a mug on a cluttered desk",
    "a red sign above a shop door",
    "An elephant and its calf walk through shallow water.",
    "A boy flies a kite while his father watches from a bench.",
    "Passengers wait with their luggage beside a small plane.",
    "A chef slices bread in a restaurant kitchen.",
    "A rusty tractor parked in a field of wheat under dark clouds",
    "Someone is holding a phone.",
    "A surfer in a black wetsuit rides a tall wave.",
    "一只白色的小狗在雪地里追着球跑",
    "几个孩子坐在公园的长椅上吃冰淇淋。",
    "Eine Frau liest am Fenster eine Zeitung.",
    "Un hombre toca la guitarra en una plaza llena de gente.",
    "Des vaches traversent une route de campagne.",
    "駅のホームで電車を待つ人々",
    "Девочка кормит уток у пруда.",
    "Um barco de pesca parado na areia da praia",
)
"""Fixed, so that a sentence's cached embedding does not depend on the corpus that it came with."""

_RIDGE = 1e-4
_SHORTEST_PREFIX = 8


@dataclasses.dataclass(frozen=True)
class _BlockStatistics:
    """Of one block on the calibration sentences. The leading axis of 2 is (keys, values)."""

    means: np.ndarray
    """[2, T, D]"""
    covariances: np.ndarray
    """[2, T, T], between positions, summed over the D channels."""
    attention: np.ndarray
    """[T]: the mean weight that each position receives."""


def _fit_regression(covariances: np.ndarray, positions: list[int]) -> np.ndarray:
    """[..., T, P]: the least-squares weights that predict every position from `positions`."""
    rows = covariances[..., positions, :]
    scale = np.einsum("...ii->...", covariances)[..., None, None] / covariances.shape[-1]
    ridge = (_RIDGE * scale + 1e-12) * np.eye(len(positions))
    return np.linalg.solve(rows[..., positions] + ridge, rows).mT


def _select_padding(blocks: list[_BlockStatistics], count: int) -> list[int]:
    """The last position, which is pooled, and greedily the `count` that best predict the values."""
    covariances = np.stack([block.covariances[1] for block in blocks])
    attention = np.stack([block.attention for block in blocks])
    variances, length = np.einsum("lii->li", covariances), attention.shape[-1]
    scales = (np.sqrt(variances) * attention).sum(-1, keepdims=True) + 1e-12

    def compute_error(padding: list[int]) -> float:
        positions = sorted({*range(min(_SHORTEST_PREFIX + 4, length)), *padding})
        explained = (_fit_regression(covariances, positions) * covariances[..., positions]).sum(-1)
        return float((np.sqrt(np.maximum(variances - explained, 0)) * attention / scales).sum())

    selected = [length - 1]
    for _ in range(min(count, length - 1)):
        candidates = (position for position in range(length) if position not in selected)
        selected.append(min(candidates, key=lambda position: compute_error([*selected, position])))
    return selected


def round_prefix_length(token_count: int, length: int) -> int:
    """The number of leading positions to compute. Few distinct values keep the batches full."""
    return min(max(token_count + token_count % 2, _SHORTEST_PREFIX), length)


class ReducedTextEncoder:
    """Token ids [B, L], the first L positions of each sentence -> float32 [B, D]."""

    def __init__(
        self, encoder: TextEncoder, calibration_ids: np.ndarray, padding_id: int, padding_count: int
    ) -> None:
        """`calibration_ids` [N, T] are the tokens of `CALIBRATION_SENTENCES`."""
        self._encoder, self._length = encoder, calibration_ids.shape[1]
        self._padding_id = padding_id
        self._blocks: list[_BlockStatistics] = []
        hooks = [self._record_statistics] * len(encoder.transformer.blocks)
        encoder.pool_tokens(encoder.embedding(tf.constant(calibration_ids)), hooks)
        self._padding = _select_padding(self._blocks, padding_count)

    def _record_statistics(
        self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        head_count = self._encoder.architecture.transformer.head_count
        heads = [split_heads(each, head_count) for each in (queries, keys, values)]
        _, weights = apply_attention(heads[0], heads[1], heads[2], prescaled=True)
        weights = tf.cast(weights, tf.float32).numpy()
        # Later positions collect the sentence's meaning; the first mostly attend to each other.
        attention = weights[:, :, -(self._length * 3 // 4) :].mean((0, 1, 2))
        both = tf.cast(tf.stack([keys, values]), tf.float32).numpy()
        means = both.mean(1)
        deviations = both - means[:, None]
        covariances = (deviations @ deviations.mT).sum(1, dtype=np.float64)
        self._blocks.append(_BlockStatistics(means, covariances, attention))
        return keys, values

    def __call__(self, token_ids: tf.Tensor) -> tf.Tensor:
        prefix_length = token_ids.shape[1]
        positions = sorted({*range(prefix_length), *self._padding})
        paddings = [[0, 0], [0, self._length - prefix_length]]
        padded_ids = tf.pad(token_ids, paddings, constant_values=self._padding_id)
        tokens = tf.gather(self._encoder.embedding(padded_ids), positions, axis=1)
        hooks = [functools.partial(_predict_padding, block, positions) for block in self._blocks]
        return self._encoder.pool_tokens(tokens, hooks)


def _predict_padding(
    block: _BlockStatistics,
    positions: list[int],
    queries: tf.Tensor,
    keys: tf.Tensor,
    values: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Keys and values [B, P, D] at `positions` -> both at all positions, [B, T, D]."""
    weights = _fit_regression(block.covariances, positions)
    weights[:, positions] = np.eye(len(positions))
    offsets = block.means - weights @ block.means[:, positions]

    def predict_positions(index: int, known: tf.Tensor) -> tf.Tensor:
        # In float32: the weights cancel large means.
        expanded = tf.matmul(weights[index].astype(np.float32), tf.cast(known, tf.float32))
        return tf.cast(expanded + offsets[index].astype(np.float32), known.dtype)

    return predict_positions(0, keys), predict_positions(1, values)
