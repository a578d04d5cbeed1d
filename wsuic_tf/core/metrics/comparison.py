"""The paired bootstrap over images (Koehn, 2004), which compares two sets of captions."""

import dataclasses

import numpy as np

from wsuic_tf.core.metrics.bleu import compute_bleu
from wsuic_tf.core.metrics.chair import compute_chair
from wsuic_tf.core.metrics.scores import Scores

RESAMPLE_COUNT = 2000
CONFIDENCE = 0.95

_MEAN_KEYS = ("ROUGE_L", "CIDEr", "SPICE")


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first score minus the second. METEOR has no interval: only Java can pool its counts."""

    value: float
    interval: tuple[float, float] | None


def compare_scores(first: Scores, second: Scores) -> dict[str, Difference]:
    """Compares scores of the same images, on the metrics that both have."""
    keys = [key for key in first.overall if key in second.overall]
    if not keys:
        return {}
    image_count = len(first.per_image[keys[0]])
    image_differences = {
        key: first.per_image[key] - second.per_image[key] for key in keys if key in _MEAN_KEYS
    }
    samples: dict[str, list[float]] = {key: [] for key in keys}
    rng = np.random.default_rng(0)
    for _ in range(RESAMPLE_COUNT):
        indices = rng.integers(image_count, size=image_count)
        weights = np.bincount(indices, minlength=image_count).astype(float)
        for key, difference in image_differences.items():
            samples[key].append(weights @ difference / image_count)
        # BLEU and CHAIRi are not means over images, so each resample pools their counts again.
        pooled: dict[str, np.ndarray] = {}
        if first.bleu_counts is not None and second.bleu_counts is not None:
            pooled |= compute_bleu(
                np.stack([weights @ first.bleu_counts, weights @ second.bleu_counts])
            )
        if first.chair_counts is not None and second.chair_counts is not None:
            counts = np.stack([weights @ first.chair_counts, weights @ second.chair_counts])
            pooled |= compute_chair(counts / image_count)
        for key, (first_score, second_score) in pooled.items():
            samples[key].append(first_score - second_score)
    return {
        key: Difference(first.overall[key] - second.overall[key], _compute_interval(samples[key]))
        for key in keys
    }


def _compute_interval(samples: list[float]) -> tuple[float, float] | None:
    if not samples:
        return None
    low, high = np.quantile(samples, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
