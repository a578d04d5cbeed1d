"""Self-training from a teacher that is better than its student: beams reranked by consensus.

Beam search returns the most likely caption. The beam that agrees most with retrieved references is
a better one, and a student of those gives it with plain beam search.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.decoding import Decoder
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.metrics.cider import CiderD
from wsuic_tf.core.retrieval.consensus import ConsensusSelector
from wsuic_tf.core.settings import CrossEntropyConfig, TeacherConfig
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.features import FeatureSource
from wsuic_tf.core.training.pairs import (
    Pairs,
    build_pair_row,
    get_pairs_directory,
    remove_end_token,
)

TEACHER_STAGE = "teacher"
_BATCH_SIZE = 32


class Teacher:
    """Captions the images of `features` with the model of `model_stage`."""

    def __init__(
        self,
        job: Job,
        model_stage: str,
        features: FeatureSource,
        config: TeacherConfig,
        cider: CiderD,
    ) -> None:
        self._job, self._features, self._config, self._cider = job, features, config, cider
        directory = job.get_stage_directory(model_stage) / "model"
        with job.distribution.strategy.scope():
            model = CaptionModel.load(directory, job.distribution.precision)

        def search_beams(batch: Batch) -> tf.Tensor:
            decoder = Decoder.create(model.captioner, model.captioner.encode(batch, StatelessRng()))
            return model.search_beams(decoder, config.beams).tokens

        self._search_beams = tf.function(
            search_beams,
            input_signature=[features.signature],
            autograph=False,
            jit_compile=job.distribution.jit_compile,
        )

    def generate_pairs(
        self,
        indices: np.ndarray,
        read_references: Callable[[np.ndarray], Batch],
        compute_bonus: Callable[[np.ndarray, np.ndarray], np.ndarray | float] = lambda *_: 0.0,
    ) -> Iterator[Row]:
        """A row of a pairs table for each of `indices`.

        Args:
            read_references: Image indices [B] to the arrays of `Pairs.read_references`.
            compute_bonus: (image indices [B], beams [B, S, T]) to a term [B, S] of their scores.
        """
        selector = ConsensusSelector(self._cider, self._config)
        batches = list(batch_indices(indices, _BATCH_SIZE))
        features = map(self._features.read_batch, batches)
        all_beams = self._job.distribution.map(self._search_beams, features)
        for batch, beams in zip(batches, all_beams, strict=True):
            arrays = read_references(batch)
            for captions in selector.select_captions(
                beams,
                arrays["references"],
                arrays["reference_weights"],
                compute_bonus(batch, beams),
            ):
                yield build_pair_row(list(remove_end_token(captions)))


def write_teacher_pairs(
    job: Job, produce_pairs: Callable[[range], Iterator[Row]]
) -> dict[str, Any]:
    """Writes `teacher/pairs`, which has a row for each training image."""
    directory, row_count = get_pairs_directory(job, TEACHER_STAGE), len(job.train_split)
    table = job.distribution.build_table(directory, row_count, produce_pairs, TEACHER_STAGE)
    return {"images_with_captions": sum(len(row["tokens"]) > 0 for row in table)}


def train_student(
    stage: CaptionerStage, pairs: Pairs, config: CrossEntropyConfig
) -> dict[str, Any]:
    """Trains on generated `pairs`; the initial model is kept if it is better or they are empty."""
    results = {"captions_kept": len(pairs.indices)}
    if not len(pairs.indices):
        return stage.save_results() | results
    return stage.train(lambda: stage.create_pair_task(pairs, config), config) | results
