"""Assigns sentences to images by a dot product, in blocks, corrected for hubs.

Some sentences score well with every image, and some images with every sentence. Sinkhorn's
normalisation removes both: each sentence's score is lowered by its column potential.
Only the image vectors and `BLOCK_SCORES` scores are ever in memory.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from wsuic_tf.core.io.arrays import batch_indices, sample_evenly
from wsuic_tf.core.io.console import show_progress
from wsuic_tf.core.settings import MatchingConfig

SentenceVectors = Callable[[np.ndarray], np.ndarray]
"""Sentence indices [S] to their vectors [S, D]."""

BLOCK_SCORES = 2**25
_MAX_BLOCK_SENTENCES = 768  # With thousands of images, a block then stays in the CPU's cache.
_MIN_ROW_SUM = 1e-35
_SINKHORN_SENTENCES, _SINKHORN_ITERATIONS = 4096, 3


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def _compute_block_size(image_count: int, block_scores: int = BLOCK_SCORES) -> int:
    return min(max(block_scores // image_count, 1), _MAX_BLOCK_SENTENCES)


def _compute_column_potentials(
    scores: tf.Tensor, row_potentials: tf.Tensor, temperature: float
) -> tf.Tensor:
    """One Sinkhorn update: scores [I, S] and row potentials [I, 1] to [1, S]."""
    logits = (scores - row_potentials) * (1 / temperature)
    maximum = tf.reduce_max(logits, 0, keepdims=True)
    # The floor keeps the exponentials clear of denormal numbers, which are very slow.
    exponentials = tf.exp(tf.maximum(logits - maximum, -60.0))
    return temperature * (maximum + tf.math.log(tf.reduce_sum(exponentials, 0, keepdims=True)))


def _estimate_row_potentials(
    vectors: tf.Tensor,
    sentences: SentenceVectors,
    sentence_count: int,
    temperature: float,
    block_size: int,
) -> tf.Tensor:
    """[I, 1] for the image `vectors`. A sample suffices, so the corpus is read only once."""
    sample = sample_evenly(range(sentence_count), _SINKHORN_SENTENCES)
    blocks = [
        tf.constant(sentences(rows), tf.float32) for rows in batch_indices(sample, block_size)
    ]

    @functools.lru_cache(None if len(sample) * len(vectors) <= BLOCK_SCORES else 0)
    def compute_logits(block_index: int) -> tf.Tensor:
        return tf.matmul(blocks[block_index] / temperature, vectors, transpose_b=True)

    # The softmax over the images normalises each sentence; its sums are then the images' errors.
    potentials = tf.zeros(len(vectors))
    for _ in range(_SINKHORN_ITERATIONS):
        sums = sum(
            tf.reduce_sum(tf.nn.softmax(compute_logits(index) - potentials), 0)
            for index in range(len(blocks))
        )
        potentials += tf.math.log(tf.maximum(sums, _MIN_ROW_SUM))
    return temperature * potentials[:, None]


def compute_hubness(images: np.ndarray, sentences: np.ndarray, temperature: float) -> np.ndarray:
    """The centred column potentials [S] of `sentences` [S, D] for `images` [I, D], if any."""
    if not len(images):
        return np.zeros(len(sentences), np.float32)
    vectors, block_size = tf.constant(images, tf.float32), _compute_block_size(len(images))
    row_potentials = _estimate_row_potentials(
        vectors, sentences.__getitem__, len(sentences), temperature, block_size
    )
    blocks = batch_indices(range(len(sentences)), block_size)
    scores = (tf.matmul(vectors, sentences[block], transpose_b=True) for block in blocks)
    potentials = np.concatenate(
        [_compute_column_potentials(each, row_potentials, temperature)[0] for each in scores]
    )
    return potentials - potentials.mean()


def match_sentences(
    images: np.ndarray,
    sentences: SentenceVectors,
    sentence_count: int,
    config: MatchingConfig,
    seed: int = 0,
    block_scores: int = BLOCK_SCORES,
) -> tuple[np.ndarray, np.ndarray]:
    """For `images` [I, D], the indices [I, K] of each one's best sentences, and weights [I, K]."""
    vectors = tf.constant(images, tf.float32)
    k, temperature = min(config.sentences_per_image, sentence_count), config.temperature
    block_size = _compute_block_size(len(images), block_scores)

    @tf.function(reduce_retracing=True, autograph=False)
    def merge_top_k(
        texts: tf.Tensor,
        first: tf.Tensor,
        row_potentials: tf.Tensor,
        best: tf.Tensor,
        selected: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        scores = tf.matmul(vectors, texts, transpose_b=True)
        if config.hub_correction:
            potentials = _compute_column_potentials(scores, row_potentials, temperature)
            scores -= config.hub_correction * potentials
        if config.sampled:  # The top k under Gumbel noise are a sample without replacement.
            uniform = tf.random.stateless_uniform(tf.shape(scores), [seed, first], 1e-30)
            scores -= config.weight_temperature * tf.math.log(-tf.math.log(uniform))
        best, positions = tf.math.top_k(tf.concat([best, scores], 1), k)
        earlier = tf.gather(selected, tf.minimum(positions, k - 1), batch_dims=1)
        return best, tf.where(positions < k, earlier, positions - k + first)

    def read_vectors(indices: np.ndarray) -> tf.Tensor:
        return tf.constant(sentences(indices), tf.float32)

    row_potentials = tf.zeros([len(images), 1])
    if config.hub_correction:
        row_potentials = _estimate_row_potentials(
            vectors, sentences, sentence_count, temperature, block_size
        )

    best, selected = tf.fill([len(images), k], -np.inf), tf.zeros([len(images), k], tf.int32)
    for indices in show_progress(
        batch_indices(range(sentence_count), block_size),
        "matching",
        -(-sentence_count // block_size),
    ):
        best, selected = merge_top_k(
            read_vectors(indices), tf.constant(indices[0], tf.int32), row_potentials, best, selected
        )
    logits = tf.zeros_like(best) if config.sampled else best / config.weight_temperature
    return selected.numpy(), tf.nn.softmax(logits).numpy()
