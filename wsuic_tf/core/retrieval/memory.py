"""What a model keeps of its corpus, in the space of an image-text encoder.

Image and text embeddings lie in separate regions of that space. A decoder that was trained on text
therefore reads the mean of the sentences nearest to the image, and those sentences and a linear
model of the text tower then rank its beams.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Self

import numpy as np
import scipy
import tensorflow as tf

from wsuic_tf.core.io.weights import Arrays, read_arrays, write_arrays
from wsuic_tf.core.retrieval.matching import compute_hubness, normalize_vectors
from wsuic_tf.core.retrieval.ngram_consensus import compute_idf, score_consensus
from wsuic_tf.core.settings import RetrievalConfig
from wsuic_tf.core.text.vocabulary import PAD

MEMORY_FILE = "memory.safetensors"
_PROJECTED_SENTENCES = 128
_RIDGE, _MAX_FITTED_WORDS = 0.1, 8192
_HUBNESS_TEMPERATURE = 0.01
_PROXIMITY_TEMPERATURE = 0.03


def _count_words(tokens: np.ndarray, vocabulary_size: int) -> scipy.sparse.csc_array:
    """[M, V]: the counts of each row of `tokens` [M, L], over the square root of its length."""
    rows, columns = np.nonzero(tokens != PAD)
    scales = np.count_nonzero(tokens, axis=1)[rows] ** -0.5
    shape = len(tokens), vocabulary_size
    return scipy.sparse.csc_array((scales, (rows, tokens[rows, columns])), shape, np.float32)


def fit_word_vectors(tokens: np.ndarray, targets: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """[V, D] whose sum over a row of `tokens` [M, L], over sqrt(length), is near its target."""
    counts = _count_words(tokens, vocabulary_size)
    frequencies = np.diff(counts.indptr)
    words = np.argsort(-frequencies, kind="stable")[: min(_MAX_FITTED_WORDS, sum(frequencies > 0))]
    counts = counts[:, words]
    gram = (counts.T @ counts).toarray() + _RIDGE * np.eye(len(words), dtype=np.float32)
    vectors = np.zeros((vocabulary_size, targets.shape[1]), np.float16)
    vectors[words] = scipy.linalg.solve(gram, counts.T @ targets, assume_a="pos")
    return vectors


def complete_embeddings(
    tokens: np.ndarray, known_rows: np.ndarray, known: np.ndarray, vocabulary_size: int
) -> np.ndarray:
    """[M, D] for `tokens` [M, L]: `known` [K, D] at `known_rows`, and estimates elsewhere."""
    known = normalize_vectors(known)
    mean = known.mean(0)
    vectors = fit_word_vectors(tokens[known_rows], known - mean, vocabulary_size)
    embeddings = _count_words(tokens, vocabulary_size) @ vectors.astype(np.float32) + mean
    embeddings[known_rows] = known
    return embeddings


@dataclasses.dataclass(frozen=True)
class CorpusMemory:
    """M sentences, where M may be 0, and statistics of the corpus and the training images."""

    config: RetrievalConfig
    embeddings: np.ndarray
    """float16 [M, D], of unit length."""
    tokens: np.ndarray
    """int32 [M, L], with END."""
    counts: np.ndarray
    """int32 [M]: how often the corpus has each of these distinct sentences."""
    hubness: np.ndarray
    """[M]: how well each fits all training images; zeros without any."""
    word_vectors: np.ndarray
    """float16 [V, D], from `fit_word_vectors` on the centred embeddings."""
    text_mean: np.ndarray
    image_mean: np.ndarray
    """[D]; zeros without training images."""
    corrected_images: np.ndarray
    """float16 [C, D]: the unit embeddings of images near which retrieval proved wrong."""
    correction_similarities: np.ndarray
    """[C]: the similarity to each from which retrieval is disabled."""
    correction_mean: np.ndarray
    """[D]: subtracted from images before they are compared with the corrected ones."""

    @classmethod
    def build(
        cls,
        config: RetrievalConfig,
        embeddings: np.ndarray,
        tokens: np.ndarray,
        images: np.ndarray,
        vocabulary_size: int,
    ) -> Self:
        """From the sentences' `embeddings` and `tokens`, and a sample `images` [I, D]."""
        embeddings = normalize_vectors(embeddings)
        text_mean = embeddings.mean(0)
        # Copies of a stock sentence would otherwise fill every list of nearest sentences.
        _, rows, counts = np.unique(tokens, axis=0, return_index=True, return_counts=True)
        images = normalize_vectors(images)
        return cls(
            config,
            embeddings[rows].astype(np.float16),
            tokens[rows].astype(np.int32),
            counts.astype(np.int32),
            compute_hubness(images, embeddings, _HUBNESS_TEMPERATURE)[rows],
            fit_word_vectors(tokens, embeddings - text_mean, vocabulary_size),
            text_mean,
            images.sum(0) / max(len(images), 1),
            np.zeros((0, len(text_mean)), np.float16),
            np.zeros(0, np.float32),
            np.zeros_like(text_mean),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, metadata = read_arrays(path)
        return cls(RetrievalConfig(**metadata["config"]), **arrays)

    def get_arrays(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    def save_arrays(self, path: Path) -> None:
        write_arrays(path, self.get_arrays(), config=self.config.model_dump())

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        return True

    def remove_sentences(self) -> Self:
        names = ("embeddings", "tokens", "counts", "hubness")
        return dataclasses.replace(self, **{name: getattr(self, name)[:0] for name in names})

    def add_corrected_images(self, images: np.ndarray, mean: np.ndarray, similarity: float) -> Self:
        return dataclasses.replace(
            self,
            correction_mean=mean,
            corrected_images=np.concatenate([self.corrected_images, images], dtype=np.float16),
            correction_similarities=np.append(
                self.correction_similarities, np.full(len(images), similarity, np.float32)
            ),
        )

    def map_tokens(self, new_ids: np.ndarray, vocabulary_size: int) -> Self:
        """For a vocabulary in which token i has the id `new_ids[i]`."""
        word_vectors = np.zeros((vocabulary_size, len(self.text_mean)), np.float16)
        word_vectors[new_ids] = self.word_vectors
        tokens = new_ids[self.tokens].astype(np.int32)
        return dataclasses.replace(self, tokens=tokens, word_vectors=word_vectors)

    @functools.cached_property
    def _variables(self) -> dict[str, tf.Variable]:
        """As constants, these would be copied into every graph that reads them."""
        with tf.init_scope():
            arrays = {"word_vectors": self.word_vectors}
            if len(self):
                idf = compute_idf(self.tokens.repeat(self.counts, 0))
                arrays |= {"embeddings": self.embeddings, "idf": idf}
            return {
                name: tf.Variable(values.astype(np.float32), trainable=False)
                for name, values in arrays.items()
            }

    def create_variables(self) -> None:
        """Called under a strategy's scope, it gives each device its own copy."""
        _ = self._variables

    def center_sentences(self, embeddings: np.ndarray) -> np.ndarray:
        """The decoder's input for sentences with these unit `embeddings`."""
        return normalize_vectors(embeddings - self.text_mean)

    def _center_images(self, pooled: tf.Tensor) -> tf.Tensor:
        return _normalize_rows(_normalize_rows(pooled) - self.image_mean)

    def _find_nearest(
        self, pooled: tf.Tensor, count: int, temperature: float
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The indices [B, count] of the nearest sentences, and their weights, which sum to 1."""
        scores = tf.matmul(_normalize_rows(pooled), self._variables["embeddings"], transpose_b=True)
        scores -= self.config.hub_correction * self.hubness
        scores, indices = tf.math.top_k(scores, min(count, len(self)))
        log_counts = tf.gather(np.log(self.counts, dtype=np.float32), indices)
        return indices, tf.nn.softmax(scores / temperature + log_counts)

    def project_images(self, pooled: tf.Tensor) -> tf.Tensor:
        """The decoder's input [B, D] for the image embeddings `pooled` [B, D]."""
        projection = self._mix_nearest_sentences(pooled)
        if not len(self.corrected_images):
            return projection
        # The mix loses what distinguishes a corrected image from those that it was mistaken for.
        own = _normalize_rows(_normalize_rows(pooled) - self.correction_mean)
        return _normalize_rows(own + self.compute_reliability(pooled)[:, None] * (projection - own))

    def _mix_nearest_sentences(self, pooled: tf.Tensor) -> tf.Tensor:
        if not len(self):
            return self._center_images(pooled)
        temperature = self.config.projection_temperature
        indices, weights = self._find_nearest(pooled, _PROJECTED_SENTENCES, temperature)
        nearest = tf.gather(self._variables["embeddings"], indices)
        mean = _normalize_rows(tf.reduce_sum(weights[:, :, None] * nearest, 1))
        projection = _normalize_rows(mean - self.text_mean)
        if not self.image_mean.any():  # Uncentred, every image would add nearly the same vector.
            return projection
        return _normalize_rows(projection + self.config.image_weight * self._center_images(pooled))

    def retrieve_references(self, pooled: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The nearest sentences' tokens [B, R, L], and weights [B, R] that sum to 1."""
        count, temperature = self.config.reference_count, self.config.reference_temperature
        indices, weights = self._find_nearest(pooled, count, temperature)
        return tf.gather(self.tokens, indices), weights

    def score_captions(self, pooled: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For `tokens` [B, S, T], each [B, S]: the consensus with the retrieved sentences (0
        without sentences), and the cosine between the image and the caption's word vectors."""
        captions = _normalize_rows(
            tf.reduce_sum(tf.gather(self._variables["word_vectors"], tokens), 2)
        )
        agreement = tf.reduce_sum(captions * self._center_images(pooled)[:, None], -1)
        if not len(self):
            return tf.zeros_like(agreement), agreement
        references = self.retrieve_references(pooled)
        return score_consensus(tokens, *references, self._variables["idf"]), agreement

    def compute_reliability(self, pooled: tf.Tensor) -> tf.Tensor:
        """[B]: 1, falling to 0 near a corrected image, where the decoder knows better."""
        if not len(self.corrected_images):
            return tf.ones_like(pooled[:, 0], tf.float32)
        threshold = self.correction_similarities
        proximity = compute_proximity(
            pooled, self.corrected_images, self.correction_mean, threshold
        )
        return tf.nn.relu(1 - 2 * tf.reduce_max(proximity, -1))


def compute_proximity(
    images: tf.Tensor, others: np.ndarray, mean: np.ndarray, threshold: np.ndarray | float
) -> tf.Tensor:
    """[B, C], from 0 to 1: 0.5 where the cosine after subtracting `mean` equals `threshold`."""
    first, second = (_normalize_rows(_normalize_rows(each) - mean) for each in (images, others))
    similarities = tf.matmul(first, second, transpose_b=True)
    return tf.sigmoid((similarities - threshold) / _PROXIMITY_TEMPERATURE)


def _normalize_rows(vectors: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(tf.cast(vectors, tf.float32), -1)
