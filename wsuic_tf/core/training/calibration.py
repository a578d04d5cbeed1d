"""The held-out labels of a multi-label classifier: their selection, metrics and threshold.

scikit-learn is imported on first use, because inference needs none of it.
"""

import math
from collections.abc import Sequence

import numpy as np

_MAX_HELD_OUT_COUNT = 5000
_DEFAULT_THRESHOLD = 0.5


def select_held_out_indices(indices: np.ndarray, digests: Sequence[str]) -> np.ndarray:
    """A tenth of `indices`: up to a quarter of a small set, and at most 5,000.

    They are selected by content digest, so that copies of an image stay together and stages with
    the same labelled images hold out the same ones.
    """
    size = len(indices)
    count = min(max(math.ceil(size / 10), min(size // 4, 100)), _MAX_HELD_OUT_COUNT)
    return np.sort(sorted(indices, key=digests.__getitem__)[:count])


def compute_average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    """Micro-averaged over all entries; 0 if no target is positive."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(targets.ravel(), scores.ravel())) if targets.any() else 0.0


def compute_mean_average_precision(scores: np.ndarray, targets: np.ndarray) -> float:
    """The mean over those classes of [N, C] that have a positive target."""
    class_ids = np.flatnonzero(targets.any(axis=0))
    total = sum(compute_average_precision(scores[:, c], targets[:, c]) for c in class_ids)
    return total / max(len(class_ids), 1)


def calibrate_threshold(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The threshold with the highest micro-F1. Most classes are too rare for their own."""
    from sklearn.metrics import confusion_matrix_at_thresholds

    if not targets.any():
        return _DEFAULT_THRESHOLD
    _, false_positives, false_negatives, true_positives, thresholds = (
        confusion_matrix_at_thresholds(targets.ravel(), probabilities.ravel())
    )
    best = np.argmax(true_positives / (2 * true_positives + false_positives + false_negatives))
    return float(np.append(thresholds, 0)[best : best + 2].mean())


def compute_log_likelihood(probabilities: np.ndarray, targets: np.ndarray) -> float:
    return float(np.log(np.where(targets, probabilities, 1 - probabilities) + 1e-6).mean())


def compute_validation_metrics(probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The `score` is the likelihood, which still ranks checkpoints once precision saturates."""
    log_likelihood = compute_log_likelihood(probabilities, targets)
    return {
        "score": log_likelihood,
        "log_likelihood": log_likelihood,
        "micro_ap": compute_average_precision(probabilities, targets),
    }


def compute_classification_metrics(
    probabilities: np.ndarray, targets: np.ndarray, threshold: float | None
) -> dict[str, float]:
    """Metrics for [N, C]. If `threshold` is None, it is calibrated on these same targets."""
    if threshold is None:
        threshold = calibrate_threshold(probabilities, targets)
    predictions = probabilities > threshold
    true_positives = targets[predictions].sum()
    return {
        "held_out_images": len(targets),
        "mAP": compute_mean_average_precision(probabilities, targets),
        "micro_ap": compute_average_precision(probabilities, targets),
        "threshold": threshold,
        "precision": float(true_positives / max(predictions.sum(), 1)),
        "recall": float(true_positives / max(targets.sum(), 1)),
    }
