"""CIDEr-D (Vedantam et al., 2015) on token ids: the metric and the self-critical reward."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from wsuic_tf.core.metrics.ngrams import (
    MAX_ORDER,
    Ngrams,
    Sentences,
    find_key_indices,
    match_ngram_rows,
)

_LENGTH_SIGMA = 6.0
_IMAGES_PER_BLOCK = 4096


class CiderD:
    """CIDEr-D with the document frequencies of a fixed set of images."""

    def __init__(self, blocks: Iterable[Sentences]) -> None:
        """Counts over blocks of references. Image indices start at 0 in each block."""
        image_count = 0
        # Per order, an n-gram's key once for each image that has it.
        occurrences = [[np.empty(0, np.uint64)] for _ in range(MAX_ORDER)]
        for block in blocks:
            image_count += int(block.image[-1]) + 1
            for order_occurrences, ngrams in zip(occurrences, block.ngrams, strict=True):
                order_occurrences.append(ngrams.keys.repeat(ngrams.count_images()))
        self._keys: list[np.ndarray] = []
        self._idf: list[np.ndarray] = []
        while occurrences:
            keys = np.concatenate(occurrences.pop(0))
            keys.sort()
            # Most n-grams occur in one image and have the same IDF as unseen ones, so they are not
            # stored. That IDF is the last element.
            repeated, repeats = np.unique(keys[1:][keys[1:] == keys[:-1]], return_counts=True)
            self._keys.append(repeated)
            self._idf.append(np.log(max(image_count, 1) / np.append(repeats + 1, 1)))

    @classmethod
    def from_references(cls, images: Iterable[np.ndarray]) -> Self:
        """Streams each image's references, int[R, L] where 0 pads. Skips images that have none."""
        return cls(_batch_images(images))

    def score(
        self, candidates: np.ndarray, references: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Scores candidates int[B, S, T] against references int[B, R, L]; returns float32[B, S].

        0 pads, and a reference of zeros is absent. `weights` float[B, R] turn the mean over an
        image's references into a weighted mean. An image without references scores 0.
        """
        candidates, references = np.asarray(candidates), np.asarray(references)
        effective_weights = references.any(-1) * (
            1.0 if weights is None else np.asarray(weights, np.float64)
        )
        scores = self.score_sentences(
            Sentences.from_padded(candidates),
            Sentences.from_padded(references),
            effective_weights.ravel(),
        )
        return scores.reshape(candidates.shape[:2]).astype(np.float32)

    def score_sentences(
        self, candidates: Sentences, references: Sentences, weights: np.ndarray
    ) -> np.ndarray:
        """float64[candidates]: the mean over each image's references, weighted by `weights`."""
        normalized_weights = _divide_safely(
            weights, np.bincount(references.image, weights)[references.image]
        )
        # The COCO evaluation measures a sentence's length in bigrams.
        candidate_lengths = np.maximum(candidates.lengths - 1, 0)
        reference_lengths = np.maximum(references.lengths - 1, 0)
        scores = np.zeros(len(candidates))
        for order, (candidate_ngrams, reference_ngrams) in enumerate(
            zip(candidates.ngrams, references.ngrams, strict=True)
        ):
            candidate_weights, candidate_norms = self._compute_tf_idf(order, candidate_ngrams)
            reference_weights, reference_norms = self._compute_tf_idf(order, reference_ngrams)
            reference_terms = (
                _divide_safely(reference_weights, reference_norms)
                * normalized_weights[reference_ngrams.sentence]
            )
            candidate_rows, reference_rows = match_ngram_rows(candidate_ngrams, reference_ngrams)
            length_difference = candidate_lengths[candidate_ngrams.sentence][candidate_rows]
            length_difference -= reference_lengths[reference_ngrams.sentence][reference_rows]
            terms = np.minimum(candidate_weights[candidate_rows], reference_weights[reference_rows])
            terms *= reference_terms[reference_rows] * np.exp(
                length_difference * length_difference / (-2 * _LENGTH_SIGMA**2)
            )
            per_row = _divide_safely(
                np.bincount(candidate_rows, terms, len(candidate_norms)), candidate_norms
            )
            scores += np.bincount(candidate_ngrams.sentence, per_row, len(scores))
        return scores * (10 / MAX_ORDER)

    def _compute_tf_idf(self, order: int, ngrams: Ngrams) -> tuple[np.ndarray, np.ndarray]:
        """Per row: its weight, and the norm of its sentence's weights."""
        idf = self._idf[order][find_key_indices(ngrams.keys, self._keys[order])]
        weights = ngrams.count * idf[ngrams.key_index]
        return weights, np.sqrt(np.bincount(ngrams.sentence, weights**2))[ngrams.sentence]


def _divide_safely(values: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    return values / np.where(divisors == 0, 1, divisors)


def _batch_images(images: Iterable[np.ndarray]) -> Iterator[Sentences]:
    nonempty_images = (rows for rows in map(np.asarray, images) if rows.any())
    for block in itertools.batched(nonempty_images, _IMAGES_PER_BLOCK, strict=False):
        yield Sentences(
            tokens=np.concatenate([rows[rows != 0] for rows in block]),
            lengths=np.concatenate([(rows != 0).sum(-1) for rows in block]),
            image=np.arange(len(block)).repeat([len(rows) for rows in block]),
        )
