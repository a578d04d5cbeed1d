"""The `teacher` stage: undescribed images get the beams that agree with their neighbours."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cprc_tf.labeled_split import DESCRIBED_STAGE
from cprc_tf.settings import CprcRecipe, NeighborTeacherConfig
from wsuic_tf.core.io.arrays import Batch, batch_indices, sample_evenly
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.retrieval.matching import match_sentences, normalize_vectors
from wsuic_tf.core.settings import MatchingConfig
from wsuic_tf.core.training.features import FeatureSource, load_image_features
from wsuic_tf.core.training.pairs import Pairs, load_pairs
from wsuic_tf.core.training.self_training import Teacher, write_teacher_pairs

_MEAN_IMAGES = 1024
_RIDGE, _MIN_WEIGHT = 1.0, 1e-6


class NeighborCaptions:
    """The captions of the described images nearest to each of the sorted `indices`."""

    def __init__(
        self,
        features: FeatureSource,
        described: Pairs,
        indices: np.ndarray,
        config: NeighborTeacherConfig,
    ) -> None:
        def read_roots(rows: np.ndarray) -> np.ndarray:
            # The square root keeps a few strong channels from deciding the similarity.
            pooled = features.read_batch(rows)["pooled"].astype(np.float32)
            return np.sign(pooled) * np.sqrt(np.abs(pooled))

        def read_vectors(rows: np.ndarray) -> np.ndarray:
            batches = batch_indices(rows, _MEAN_IMAGES)
            return np.concatenate([normalize_vectors(read_roots(b) - mean) for b in batches])

        mean = read_roots(sample_evenly(features.indices, _MEAN_IMAGES)).mean(0)
        self._described, self._indices, self._config = described, indices, config
        self._queries, self._keys = read_vectors(indices), read_vectors(described.indices)
        matching = MatchingConfig(sentences_per_image=2 * config.neighbors, hub_correction=0)
        self._nearest, _ = match_sentences(
            self._queries, self._keys.__getitem__, len(self._keys), matching
        )

    def _select_neighbors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Described rows [B, K] and their weights: the largest coefficients of a ridge regression
        that rebuilds the image from its 2K nearest, so that similar neighbours share a weight."""
        nearest = self._nearest[rows]
        keys = self._keys[nearest]
        gram = keys @ keys.mT + _RIDGE * np.eye(nearest.shape[1], dtype=np.float32)
        coefficients = np.linalg.solve(gram, keys @ self._queries[rows, :, None])[..., 0]
        best = np.argsort(-coefficients)[:, : self._config.neighbors]
        weights = np.take_along_axis(coefficients, best, 1).clip(_MIN_WEIGHT)
        return np.take_along_axis(nearest, best, 1), weights

    def read_references(self, indices: np.ndarray) -> Batch:
        """As `Pairs.read_references`; a neighbour's captions share its weight."""
        rows = np.searchsorted(self._indices, indices)
        neighbors, neighbor_weights = self._select_neighbors(rows)
        batch = self._described.read_references(self._described.indices[neighbors.ravel()])
        references, weights = batch["references"], batch["reference_weights"]
        weights *= neighbor_weights.reshape(-1, 1)
        return {
            "references": references.reshape(len(rows), -1, references.shape[-1]),
            "reference_weights": weights.reshape(len(rows), -1),
        }


def run_teacher(
    job: Job, recipe: CprcRecipe, model_stage: str, undescribed: np.ndarray
) -> dict[str, Any]:
    """Writes `teacher/pairs`. The described images keep their own captions."""
    described = load_pairs(job, recipe, DESCRIBED_STAGE)
    features = load_image_features(
        job, recipe, job.train_split, np.union1d(described.indices, undescribed)
    )
    neighbors = NeighborCaptions(features, described, undescribed, recipe.teacher)
    teacher = Teacher(job, model_stage, features, recipe.teacher, described.create_cider())

    def produce_pairs(rows: range) -> Iterator[Row]:
        is_taught = np.isin(rows, undescribed)
        generated = teacher.generate_pairs(np.asarray(rows)[is_taught], neighbors.read_references)
        for row, uses_teacher in zip(rows, is_taught, strict=True):
            yield next(generated) if uses_teacher else described.table[row]

    return write_teacher_pairs(job, produce_pairs)
