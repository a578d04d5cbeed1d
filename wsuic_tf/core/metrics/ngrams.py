"""N-gram counts of many sentences at once, shared by BLEU and CIDEr-D."""

import dataclasses
import functools
from typing import Self

import numpy as np

MAX_ORDER = 4

# An n-gram's key is a polynomial in its token ids modulo 2**64, so counts made at different times
# agree on it. Among COCO's few million n-grams, the probability of any collision is about 1e-6.
_KEY_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True)
class Ngrams:
    """The n-grams of one order: a row per n-gram and sentence that has it, sorted by the two."""

    keys: np.ndarray  # uint64[G]: the distinct n-grams, sorted
    key_index: np.ndarray  # int64[rows], into `keys`
    sentence: np.ndarray  # int64[rows]
    image: np.ndarray  # int64[rows]
    count: np.ndarray  # int64[rows]

    def count_images(self) -> np.ndarray:
        """int64[G]: the number of images whose sentences contain each n-gram."""
        first = (np.diff(self.key_index, prepend=-1) != 0) | (np.diff(self.image, prepend=-1) != 0)
        return np.bincount(self.key_index[first], minlength=len(self.keys))


@dataclasses.dataclass(frozen=True)
class Sentences:
    """Sentences of token ids, concatenated in the order of their images."""

    tokens: np.ndarray  # int[total]
    lengths: np.ndarray  # int64[N]
    image: np.ndarray  # int64[N], ascending

    @classmethod
    def from_padded(cls, tokens: np.ndarray) -> Self:
        """tokens: int[images, sentences, length], where 0 pads."""
        image_count, sentence_count, _ = tokens.shape
        mask = tokens != 0
        return cls(
            tokens[mask], mask.sum(-1).ravel(), np.arange(image_count).repeat(sentence_count)
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def ngrams(self) -> list[Ngrams]:
        """The counts of orders 1 to MAX_ORDER."""
        tokens = self.tokens.astype(np.uint64)
        sentence = np.arange(len(self)).repeat(self.lengths)
        keys, counts = tokens, []
        for shift in range(MAX_ORDER):
            if shift:
                keys = keys[:-1] * _KEY_BASE + tokens[shift:]
            in_one_sentence = sentence[: len(keys)] == sentence[shift:]
            counts.append(
                self._count_ngrams(keys[in_one_sentence], sentence[shift:][in_one_sentence])
            )
        return counts

    def _count_ngrams(self, keys: np.ndarray, sentence: np.ndarray) -> Ngrams:
        unique_keys, key_index = np.unique(keys, return_inverse=True)
        rows, count = np.unique(key_index << 32 | sentence, return_counts=True)
        sentence = rows & 0xFFFFFFFF
        return Ngrams(unique_keys, rows >> 32, sentence, self.image[sentence], count)


def find_key_indices(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """The index of each key in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)


def match_ngram_rows(candidates: Ngrams, references: Ngrams) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a candidate row and a reference row with the same n-gram and image."""
    candidate_keys = (
        find_key_indices(candidates.keys, references.keys)[candidates.key_index] << 32
        | candidates.image
    )
    reference_keys = references.key_index << 32 | references.image
    first = np.searchsorted(reference_keys, candidate_keys, side="left")
    match_counts = np.searchsorted(reference_keys, candidate_keys, side="right") - first
    candidate_rows = np.arange(len(candidate_keys)).repeat(match_counts)
    pair_offsets = match_counts.cumsum() - match_counts
    return candidate_rows, np.arange(len(candidate_rows)) + (first - pair_offsets)[candidate_rows]
