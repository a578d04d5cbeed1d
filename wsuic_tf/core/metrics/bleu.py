"""BLEU-1 to BLEU-4 (Papineni et al., 2002), as the COCO evaluation computes them."""

import numpy as np

from wsuic_tf.core.metrics.ngrams import MAX_ORDER, Sentences, match_ngram_rows

BLEU_KEYS = tuple(f"Bleu_{order}" for order in range(1, MAX_ORDER + 1))

# The COCO evaluation's only smoothing, added to every numerator and denominator.
_NUMERATOR_EPSILON, _DENOMINATOR_EPSILON = 1e-15, 1e-9


def compute_bleu_counts(candidates: Sentences, references: Sentences) -> np.ndarray:
    """Additive counts for one candidate per image: float64[images, 9].

    The columns: 4 orders of matched n-grams, 4 of all n-grams, and the nearest reference length.
    """
    matched = []
    for candidate_ngrams, reference_ngrams in zip(
        candidates.ngrams, references.ngrams, strict=True
    ):
        candidate_rows, reference_rows = match_ngram_rows(candidate_ngrams, reference_ngrams)
        max_counts = np.zeros_like(candidate_ngrams.count)
        np.maximum.at(max_counts, candidate_rows, reference_ngrams.count[reference_rows])
        matched.append(
            np.bincount(
                candidate_ngrams.sentence,
                np.minimum(candidate_ngrams.count, max_counts),
                len(candidates),
            )
        )
    totals = [np.maximum(candidates.lengths - shift, 0) for shift in range(MAX_ORDER)]
    distance = np.abs(references.lengths - candidates.lengths[references.image])
    nearest_first = np.lexsort((references.lengths, distance, references.image))
    image_starts = np.searchsorted(references.image, candidates.image)
    nearest_lengths = references.lengths[nearest_first[image_starts]]
    return np.column_stack([*matched, *totals, nearest_lengths]).astype(np.float64)


def compute_bleu(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Four float64[...] scores from `compute_bleu_counts` [..., 9] or a sum of its rows."""
    matched, totals, reference_length = np.split(counts, [MAX_ORDER, 2 * MAX_ORDER], axis=-1)
    precisions = (matched + _NUMERATOR_EPSILON) / (totals + _DENOMINATOR_EPSILON)
    means = precisions.cumprod(-1) ** (1 / np.arange(1, MAX_ORDER + 1))
    length_ratio = (totals[..., :1] + _NUMERATOR_EPSILON) / (
        reference_length + _DENOMINATOR_EPSILON
    )
    scores = means * np.exp(np.minimum(1 - 1 / length_ratio, 0))
    return dict(zip(BLEU_KEYS, np.moveaxis(scores, -1, 0), strict=True))
