"""`init_from` on data with corrections: the model learns those, and keeps its other captions.

A correction also applies to the images that closely resemble the corrected one. Every other image
trains on the initial model's own caption, which keeps the model from forgetting.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from wsuic_tf.core.io.arrays import batch_indices, sample_evenly
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import read_json, write_json
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.metrics.scores import References
from wsuic_tf.core.retrieval.matching import normalize_vectors
from wsuic_tf.core.retrieval.memory import compute_proximity
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.captioning import CaptionerStage, get_captioner_settings
from wsuic_tf.core.training.features import FeatureSource, load_image_features
from wsuic_tf.core.training.initial_model import get_initial_directory, get_initial_settings
from wsuic_tf.core.training.pairs import build_pair_row, get_pairs_directory, load_pairs
from wsuic_tf.core.training.sentence_task import create_sentence_task

INITIAL_STAGE, CORRECTION_STAGE = "initial", "correction"
_CAPTIONS_FILE = "captions.json"
_BATCH_SIZE, _MIN_PROXIMITY = 256, 0.05


def build_correction_stages(job: Job, recipe: Recipe) -> Iterator[Stage]:
    stages = _CorrectionStages(job, recipe)
    settings = get_captioner_settings(job, recipe) | get_initial_settings(recipe)
    settings[CORRECTION_STAGE] = recipe.correction
    yield Stage(INITIAL_STAGE, stages.record_initial_model, settings)
    yield Stage(CORRECTION_STAGE, stages.learn_corrections, settings, [INITIAL_STAGE])


@dataclasses.dataclass(frozen=True)
class _CorrectionStages:
    job: Job
    recipe: Recipe

    @functools.cached_property
    def _features(self) -> FeatureSource:
        """The described images, and a bounded sample of the others."""
        split = self.job.train_split
        others = sample_evenly(range(len(split)), self.recipe.correction.max_images)
        return load_image_features(
            self.job, self.recipe, split, np.union1d(split.described, others)
        )

    def _read_embeddings(self, indices: np.ndarray) -> np.ndarray:
        batches = map(self._features.read_batch, batch_indices(indices, _BATCH_SIZE))
        return np.concatenate([normalize_vectors(batch["pooled"]) for batch in batches])

    @functools.cached_property
    def _image_mean(self) -> np.ndarray:
        """Shrunk towards zero, so that it does not cancel a single image."""
        images = self._read_embeddings(self._features.indices)
        return images.sum(0) / (len(images) + 1)

    def _iterate_repeated_words(self) -> Iterator[str]:
        """The words that occur twice in a correction, which beam search must then permit."""
        split = self.job.train_split
        for index in split.corrected:
            for caption in split.annotations[index]["captions"]:
                counts = collections.Counter(tokenize(caption, self.job.data.vocabulary.unit))
                yield from (word for word, count in counts.items() if count > 1)

    def _create_stage(self, name: str) -> CaptionerStage:
        directory, vocabulary = get_initial_directory(self.recipe), self.job.data.vocabulary
        assert directory is not None
        initial = CaptionModel.load(directory, "float32")
        if memory := initial.memory:
            ids = np.array(vocabulary.encode_words(initial.vocabulary.words))
            memory = memory.map_tokens(ids, len(vocabulary))
            if name == CORRECTION_STAGE:
                corrected = self._read_embeddings(self.job.train_split.corrected)
                memory = memory.add_corrected_images(
                    corrected, self._image_mean, self.recipe.correction.similarity
                )
        repeatable_words = initial.repeatable_words
        if repeatable_words is not None and name == CORRECTION_STAGE:
            repeatable_words = sorted({*repeatable_words, *self._iterate_repeated_words()})
        return CaptionerStage(
            self.job,
            self.recipe,
            name,
            self._features,
            directory,
            memory=memory,
            repeatable_words=repeatable_words,
        )

    def _decode_captions(self, stage: CaptionerStage) -> dict[int, list[int]]:
        """Each image's tokens before END; none for an unfinished caption."""
        indices = self._features.indices
        rows: Iterator[list[int]] = (
            tokens.tolist() for tokens in stage.decode_tokens(self._features, indices)
        )
        captions = (row[: row.index(END)] if END in row else [] for row in rows)
        return dict(zip(indices.tolist(), captions, strict=True))

    def record_initial_model(self) -> dict[str, Any]:
        stage = self._create_stage(INITIAL_STAGE)
        with self.job.distribution.strategy.scope():
            _ = stage.model
        path = self.job.get_stage_directory(INITIAL_STAGE) / _CAPTIONS_FILE
        captions = list(self._decode_captions(stage).items())
        self.job.distribution.run_on_chief(lambda: write_json(path, captions))
        return stage.save_results()

    def _write_pairs(self, initial_captions: dict[int, list[int]]) -> np.ndarray:
        """Returns the images that a correction applies to, the corrected ones included."""
        job, split, config = self.job, self.job.train_split, self.recipe.correction
        indices = self._features.indices
        images, corrected = self._read_embeddings(indices), self._read_embeddings(split.corrected)
        nearest, shares = dict[int, int](), dict[int, float]()
        for rows in batch_indices(range(len(indices)), _BATCH_SIZE):
            proximity = compute_proximity(
                images[rows], corrected, self._image_mean, config.similarity
            )
            nearest.update(
                zip(indices[rows], split.corrected[np.argmax(proximity, 1)], strict=True)
            )
            shares.update(zip(indices[rows], np.max(proximity, 1), strict=True))

        def read_captions(index: int) -> list[list[int]]:
            return list(map(job.data.vocabulary.encode, split.annotations[index]["captions"]))

        def produce_pairs(rows: range) -> Iterator[Row]:
            for index in rows:
                captions = read_captions(index)
                weights = [1.0] * len(captions)
                if not captions and index in shares:
                    if shares[index] > _MIN_PROXIMITY:
                        captions = read_captions(nearest[index])
                        weights = [shares[index] / len(captions)] * len(captions)
                    if own := initial_captions[index]:
                        captions, weights = [*captions, own], [*weights, 1.001 - shares[index]]
                yield build_pair_row(list(map(np.array, captions)), np.array(weights))

        directory = get_pairs_directory(job, CORRECTION_STAGE)
        job.distribution.build_table(directory, len(split), produce_pairs, "Writing pairs")
        return np.union1d(split.corrected, [index for index in shares if shares[index] > 0.5])

    def learn_corrections(self) -> dict[str, Any]:
        job, split, config = self.job, self.job.train_split, self.recipe.correction
        before = dict(read_json(job.get_stage_directory(INITIAL_STAGE) / _CAPTIONS_FILE))
        affected = self._write_pairs(before)
        repeats = config.corrected_share * len(before) / len(split.corrected)
        pairs = load_pairs(job, self.recipe, CORRECTION_STAGE)
        pairs = pairs.repeat_images(split.corrected, max(round(repeats), 1))
        stage = self._create_stage(CORRECTION_STAGE)
        results = stage.train(
            lambda: create_sentence_task(stage, stage.model.memory, pairs, config), config
        )
        after, vocabulary = self._decode_captions(stage), job.data.vocabulary
        corrections = [split.annotations[index]["captions"] for index in split.corrected]
        references = References(corrections, vocabulary.unit)
        scores = [
            references.score(
                [vocabulary.decode(captions[index]) for index in split.corrected],
                metrics=("rouge",),
            ).overall["ROUGE_L"]
            for captions in (before, after)
        ]
        others = np.setdiff1d(list(before), affected)
        changed_count = sum(before[index] != after[index] for index in others)
        log.info(
            "ROUGE-L against the %d corrections: %.1f before, %.1f after. They also apply to %d "
            "similar images; of %d other images, %d have a new caption",
            len(corrections),
            *(100 * score for score in scores),
            len(affected) - len(corrections),
            len(others),
            changed_count,
        )
        return results | {
            "corrections": len(corrections),
            "rouge_before": scores[0],
            "rouge_after": scores[1],
            "similar_images": len(affected) - len(corrections),
            "other_captions_changed": changed_count / max(len(others), 1),
        }
