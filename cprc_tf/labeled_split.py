"""Which training images are described, and the captions, classes and vocabulary that they give."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from cprc_tf.settings import CprcRecipe, PredictionConfig
from wsuic_tf.core.io.arrays import Batch, sample_evenly
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import Vocabulary
from wsuic_tf.core.training.pairs import (
    Pairs,
    write_described_pairs,
)

DESCRIBED_STAGE = "described"
_SUBSET_MIN_COUNT = 2
_PRIOR_IMAGES = 1024


def _sample_subset(indices: np.ndarray, share: float, seed: int) -> np.ndarray:
    count = max(round(share * len(indices)), 1)
    return np.sort(np.random.default_rng(seed).permutation(indices)[:count])


def select_described_images(job: Job, recipe: CprcRecipe) -> np.ndarray:
    if not len(job.train_split.described):
        raise UserError(
            f"{job.data.directory} has no captioned training image; run prepare with --captions, "
            "or use `wsuic train`"
        )
    return _sample_subset(job.train_split.described, recipe.described_share, recipe.seed)


def select_undescribed_images(job: Job, recipe: CprcRecipe) -> np.ndarray:
    """The `undescribed_share` of the other images, sorted."""
    rows = np.setdiff1d(np.arange(len(job.train_split)), select_described_images(job, recipe))
    return _sample_subset(rows, recipe.consistency.undescribed_share, recipe.seed)


def select_consistency_images(job: Job, recipe: CprcRecipe) -> np.ndarray:
    """The images of the consistency losses; none if all are described."""
    if recipe.consistency.consistency_images == "described":
        return select_described_images(job, recipe)
    return select_undescribed_images(job, recipe)


def restrict_vocabulary(job: Job, recipe: CprcRecipe) -> Job:
    """The job without the words of the captions that `described_share` withholds."""
    if recipe.described_share == 1:
        return job

    def iterate_texts() -> Iterator[str]:
        yield from (sentence["text"] for sentence in job.data.sentences)
        for index in select_described_images(job, recipe):
            yield from job.train_split.annotations[index]["captions"]

    data = copy.copy(job.data)
    data.vocabulary = Vocabulary.build(iterate_texts(), _SUBSET_MIN_COUNT, data.vocabulary.unit)
    data.vocabulary.style = job.data.vocabulary.style
    return dataclasses.replace(job, data=data)


def run_described_stage(job: Job, recipe: CprcRecipe) -> dict[str, Any]:
    """Writes `described/pairs`: the selected images' captions, in the job's vocabulary."""
    selected = select_described_images(job, recipe)
    write_described_pairs(job, DESCRIBED_STAGE, selected)
    return {"described": len(selected), "undescribed": len(job.train_split) - len(selected)}


class ClassTargets:
    """The shared classifier's targets: object labels, or the words of an image's captions."""

    def __init__(
        self, job: Job, config: PredictionConfig, pairs: Pairs, described: np.ndarray
    ) -> None:
        data, self._pairs, self._annotations = job.data, pairs, job.train_split.annotations
        self._labelled = np.intersect1d(job.train_split.with_objects, described)
        self._uses_labels = config.classes == "labels" and len(self._labelled) > 0
        language = data.manifest["inputs"]["language"]
        if self._uses_labels and data.objects:
            self.concepts = Concepts.from_names(
                data.objects.names, data.vocabulary, language=language
            )
        else:
            captions = (row for index in pairs.indices for row in pairs.table[index]["tokens"])
            self.concepts = Concepts.from_sentences(
                captions, data.vocabulary, config.word_classes, language
            )
        indices = self._labelled if self._uses_labels else pairs.indices
        self.prior = self.read_batch(sample_evenly(indices, _PRIOR_IMAGES))["labels"].mean(0)
        """How often each class is present, [C]."""

    def read_batch(self, indices: np.ndarray) -> Batch:
        """`labels` float32 [B, C], and `is_labelled` bool [B]."""
        if self._uses_labels:
            labels = self._annotations.read_batch(indices)["objects"]
            is_labelled = np.isin(indices, self._labelled)
        else:
            captions = self._pairs.read_references(indices)["references"]
            mentions = self.concepts.find_mentions(captions.reshape(-1, captions.shape[-1]))
            labels = mentions.reshape(*captions.shape[:2], -1).any(1)
            is_labelled = np.ones(len(indices), bool)
        return {"labels": labels.astype(np.float32), "is_labelled": is_labelled}
