"""The stages of generated pairs: `im_caption`, `teacher` and `self_training`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import CrossEntropyConfig
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.features import FeatureSource
from wsuic_tf.core.training.pairs import (
    Pairs,
    build_pair_row,
    get_pairs_directory,
    load_pairs,
    remove_end_token,
)
from wsuic_tf.core.training.self_training import Teacher, train_student, write_teacher_pairs
from wsuic_tf.core.training.task import Task
from wsuic_tf.unpaired_captioning.concept_predictions import ConceptPredictions
from wsuic_tf.unpaired_captioning.settings import ConceptTeacherConfig, ImCaptionConfig
from wsuic_tf.unpaired_captioning.text_stages import Autoencoder


def train_im_caption(
    stage: CaptionerStage, pairs: Pairs, config: ImCaptionConfig, obj2sen_classes: Concepts | None
) -> dict[str, Any]:
    """With `obj2sen_classes`, the decoder starts from the weights of that stage's."""
    if not len(pairs.indices):
        raise UserError(
            f"{stage.name} has no pair to learn from, since no object was recognised in any "
            "image; label more images or lower classifier.threshold"
        )

    def create_task() -> Task:
        if obj2sen_classes:
            source = Autoencoder.create(stage.job, stage.recipe, obj2sen_classes, "obj2sen").decoder
            weights = stage.model.captioner.decoder_weights
            for weight, source_weight in zip(weights, source.decoder_weights, strict=True):
                weight.assign(source_weight.numpy())
        return stage.create_pair_task(pairs, config)

    return stage.train(create_task, config)


def train_on_own_captions(
    stage: CaptionerStage, objects: ConceptPredictions, config: CrossEntropyConfig
) -> dict[str, Any]:
    """Captions the training images, and trains on the captions that name a recognised object."""
    job, directory = stage.job, get_pairs_directory(stage.job, stage.name)
    with job.distribution.strategy.scope():
        _ = stage.model  # Its variables must be created under the strategy's scope.

    def produce_pairs(rows: range) -> Iterator[Row]:
        indices = np.asarray(rows)
        words = remove_end_token(stack_padded(list(stage.decode_tokens(stage.features, indices))))
        _, recognised = objects.read_batch(indices)
        is_grounded = (objects.concepts.find_mentions(words) & recognised).any(-1)
        for caption, is_kept in zip(words, is_grounded, strict=True):
            yield build_pair_row([caption] if is_kept else [])

    job.distribution.build_table(directory, len(job.train_split), produce_pairs, "Captioning")
    return train_student(stage, load_pairs(job, stage.recipe, stage.name), config)


def run_teacher(
    job: Job,
    features: FeatureSource,
    references: Pairs,
    objects: ConceptPredictions,
    config: ConceptTeacherConfig,
) -> dict[str, Any]:
    """Reranks the beams of `im_caption_full` by `references` and by the objects that they name."""
    teacher = Teacher(job, "im_caption_full", features, config, references.create_cider())

    def compute_bonus(indices: np.ndarray, beams: np.ndarray) -> np.ndarray:
        return -config.absence_penalty * objects.compute_absence(indices, beams)

    return write_teacher_pairs(
        job,
        lambda rows: teacher.generate_pairs(
            np.asarray(rows), references.read_references, compute_bonus
        ),
    )
