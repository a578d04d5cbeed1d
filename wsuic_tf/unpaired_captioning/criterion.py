"""Ranks checkpoints without a single image-caption pair."""

import functools

import numpy as np

from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.training.pairs import Pairs


class ConsensusCriterion:
    """CIDEr-D of the training images' captions against their matched sentences.

    Those are a sample of what could be said of each image, so this estimates the true CIDEr-D.
    """

    def __init__(self, references: Pairs) -> None:
        self._references = references

    @functools.cached_property
    def _cider(self) -> CiderD:
        return self._references.create_cider()

    def __call__(self, indices: np.ndarray, tokens: np.ndarray) -> dict[str, float]:
        batch = self._references.read_references(indices)
        scores = self._cider.score(tokens[:, None], batch["references"], batch["reference_weights"])
        return dict.fromkeys(("score", "consensus"), float(scores.mean()))
