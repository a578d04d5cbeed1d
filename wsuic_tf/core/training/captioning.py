"""What every stage that trains a captioner does: build, validate, detect collapse, and save."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.decoding import Hypotheses
from wsuic_tf.core.io.arrays import Batch, sample_evenly, stack_padded
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.files import write_json
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import RESULTS_FILE
from wsuic_tf.core.jobs.model_location import find_model_directory
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.metrics.scores import References, compute_caption_statistics
from wsuic_tf.core.report import gallery
from wsuic_tf.core.report.pictures import write_section
from wsuic_tf.core.retrieval.confidence import MIN_IMAGES, ConfidenceModel
from wsuic_tf.core.retrieval.memory import CorpusMemory
from wsuic_tf.core.settings import CrossEntropyConfig, Recipe, TrainingConfig
from wsuic_tf.core.text.repetition import find_repeatable_words
from wsuic_tf.core.training.cross_entropy import compute_cross_entropy
from wsuic_tf.core.training.features import FeatureSource, get_encoder_config, load_image_features
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.task import OptimizerSpec, Task, Terms, TrainingStep

type Criterion = Callable[[np.ndarray, np.ndarray], dict[str, float]]
"""(training indices [B], their captions [B, T]) to metrics with a `score`, using no true pairs."""

_ADAPTATION_IMAGES = _UNSCORED_IMAGES = 512
_REPETITION_SAMPLE = 10_000
_COLLAPSED_SHARE, _COLLAPSE_MIN_IMAGES, _COLLAPSE_PENALTY = 0.8, 10, 100.0


class _Decoded(NamedTuple):
    """Each image's best caption [B, T], and the inputs of `CaptionModel.compute_confidence`."""

    tokens: Any
    signals: Any
    pooled: Any


def get_captioner_settings(job: Job, recipe: Recipe) -> dict[str, Any]:
    """The settings that every captioner stage depends on."""
    return {
        "encoder": get_encoder_config(job, recipe),
        "captioner": recipe.captioner,
        "decoding": recipe.decoding,
        "validation": recipe.validation,
    }


def detect_mode_collapse(captions: list[str]) -> bool:
    max_count = max(collections.Counter(captions).values())
    return len(captions) >= _COLLAPSE_MIN_IMAGES and max_count > _COLLAPSED_SHARE * len(captions)


class CaptionerStage:
    """One stage's captioner, which trains on `features` and validates on the validation images."""

    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        name: str,
        features: FeatureSource,
        initial_directory: Path | None = None,
        criterion: Criterion | None = None,
        true_pairs: Pairs | None = None,
        memory: CorpusMemory | None = None,
        repeatable_words: list[str] | None = None,
    ) -> None:
        """`initial_directory` is a stage or job directory whose model gives the initial weights.

        Unless `repeatable_words` are given, the corpus and the captions of `true_pairs` show them.
        """
        self._true_pairs, self._memory, self._repeatable_words = (
            true_pairs,
            memory,
            repeatable_words,
        )
        self.job, self.recipe, self.name, self.features = job, recipe, name, features
        self._initial_directory, self._criterion = initial_directory, criterion
        self._unit = job.data.vocabulary.unit
        self._validation_split = split = job.data.split("val")
        self._scored_features = load_image_features(job, recipe, split) if split else features

    @functools.cached_property
    def model(self) -> CaptionModel:
        """Built at first use, which training makes under the strategy's scope."""
        job, recipe = self.job, self.recipe
        encoder, precision = get_encoder_config(job, recipe), job.distribution.precision
        model = CaptionModel.create(
            recipe.captioner,
            job.data.vocabulary,
            self.features.feature_dim,
            encoder,
            job.get_feature_cache(encoder).identity if encoder else None,
            recipe.decoding,
            precision,
        )
        model = dataclasses.replace(
            model, memory=self._memory, repeatable_words=self._repeatable_words
        )
        initial = None
        if self._initial_directory:
            initial = CaptionModel.load(find_model_directory(self._initial_directory), precision)
            model.copy_weights_from(initial)
        if model.memory:
            model.memory.create_variables()
        # With a memory, the captioner's inputs have another mean and scale than without one.
        if initial is None or bool(initial.memory) != bool(model.memory):
            sample = sample_evenly(self.features.indices, _ADAPTATION_IMAGES)
            inputs = model.prepare_features(self.features.read_batch(sample))
            model.captioner.adapt({name: np.asarray(values) for name, values in inputs.items()})
        if (min_rate := recipe.decoding.min_repeat_rate) and self._repeatable_words is None:
            words = find_repeatable_words(self._sample_sentences(), model.vocabulary, min_rate)
            model = dataclasses.replace(model, repeatable_words=words)
        return model

    def _sample_sentences(self) -> Iterator[list[int]]:
        data, pairs = self.job.data, self._true_pairs
        for index in sample_evenly(range(len(data.sentences)), _REPETITION_SAMPLE):
            yield data.vocabulary.encode(data.sentences[index]["text"])
        if pairs:
            for index in sample_evenly(pairs.indices, _REPETITION_SAMPLE):
                yield from pairs.table[index]["tokens"].tolist()

    @functools.cached_property
    def _decode(self) -> Callable[..., _Decoded]:
        def decode_batch(features: Batch) -> _Decoded:
            tokens, scores = self.model.decode(features)
            best = Hypotheses(tokens[:, None], scores[:, None])
            return _Decoded(tokens, self.model.compute_signals(features, best), features["pooled"])

        return tf.function(
            decode_batch,
            input_signature=[self.features.signature],
            autograph=False,
            jit_compile=self.job.distribution.jit_compile,
        )

    def decode_tokens(self, features: FeatureSource, indices: np.ndarray) -> Iterator[np.ndarray]:
        """The caption of each of `indices`, as tokens [T]."""
        for batch in self.job.distribution.map(self._decode, features.iterate_batches(indices)):
            yield from batch.tokens

    def _decode_captions(self, indices: np.ndarray) -> list[str]:
        tokens = self.decode_tokens(self._scored_features, indices)
        return list(map(self.model.vocabulary.decode, tokens))

    def _decode_with_signals(self, features: FeatureSource, indices: np.ndarray) -> _Decoded:
        batches = list(self.job.distribution.map(self._decode, features.iterate_batches(indices)))
        tokens = stack_padded([row for batch in batches for row in batch.tokens])
        signals = np.concatenate([batch.signals for batch in batches])
        return _Decoded(tokens, signals, np.concatenate([batch.pooled for batch in batches]))

    def _read_references(self, indices: np.ndarray) -> References:
        assert self._validation_split is not None
        annotations = self._validation_split.annotations
        return References([annotations[index]["captions"] for index in indices], self._unit)

    @functools.cached_property
    def _selection_set(self) -> tuple[np.ndarray, References] | None:
        """The validation images that select checkpoints, if any do, and their references."""
        config, split = self.recipe.validation, self._validation_split
        # CIDEr is 0 on a single image, whatever its caption.
        if not (config.use_captions and split and len(split.described) > 1):
            return None
        indices = sample_evenly(split.described, config.max_images)
        return indices, self._read_references(indices)

    def validate(self) -> dict[str, float]:
        """Scores by validation CIDEr-D, else by the criterion; with neither, the last is kept."""
        metrics = {"score": 0.0}
        # The criterion is logged beside CIDEr-D too, which shows how well it tracks it.
        if self._criterion or not self._selection_set:
            indices = sample_evenly(self.features.indices, self.recipe.validation.max_images)
            tokens = stack_padded(list(self.decode_tokens(self.features, indices)))
            captions = list(map(self.model.vocabulary.decode, tokens))
            metrics = self._criterion(indices, tokens) if self._criterion else metrics
        if self._selection_set:
            indices, references = self._selection_set
            captions = self._decode_captions(indices)
            metrics["score"] = references.score(captions, metrics=("cider",)).overall["CIDEr"]
            metrics["CIDEr"] = metrics["score"]
        if detect_mode_collapse(captions):
            metrics["score"] -= _COLLAPSE_PENALTY
            log.warning("%s: nearly every image gets the caption %r", self.name, captions[0])
        return metrics | compute_caption_statistics(captions, self._unit)

    def create_pair_task(self, pairs: Pairs, config: CrossEntropyConfig) -> Task:
        """Plain cross-entropy on `pairs`. An initial model competes with the checkpoints."""
        captioner = self.model.captioner

        def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
            encoded = captioner.encode(batch, step.rng)
            loss, _ = compute_cross_entropy(captioner, encoded, batch["targets"], config, step)
            return {"caption": loss}

        return Task(
            models={"captioner": captioner},
            streams={"pairs": pairs.create_stream(self.features, config.captions_per_image)},
            compute_losses=compute_losses,
            loss_weights={"caption": 1.0},
            optimizers=[OptimizerSpec(captioner.trainable_weights, config.lr)],
            validate=self.validate,
            validate_initial=self._initial_directory is not None,
        )

    def train(self, create_task: Callable[[], Task], config: TrainingConfig) -> dict[str, Any]:
        _, results = train_task(self.job, self.name, create_task, config)
        if results["step"] == 0:
            log.warning("%s: no checkpoint beat the initial model, which is kept", self.name)
        return results | self.save_results()

    def save_results(self) -> dict[str, Any]:
        """Saves the model as `<stage>/model`, scores it, and writes pictures for the report."""
        directory, split = self.job.get_stage_directory(self.name), self._validation_split
        run_on_chief, model = self.job.distribution.run_on_chief, self.model
        indices = sample_evenly(self.features.indices, _UNSCORED_IMAGES)
        can_calibrate = self.features.split is not None and len(indices) >= MIN_IMAGES
        if can_calibrate or not split:
            decoded = self._decode_with_signals(self.features, indices)
        if can_calibrate:
            calibrated = ConfidenceModel.calibrate_on_images(decoded.signals, decoded.pooled)
            model = dataclasses.replace(model, confidence=calibrated)
        if split:
            indices = self._scored_features.indices
            decoded = self._decode_with_signals(self._scored_features, indices)
        rows = indices.tolist()
        captions = dict(zip(rows, map(model.vocabulary.decode, decoded.tokens), strict=True))
        values = model.compute_confidence(decoded.signals, decoded.pooled).numpy().tolist()
        confidence = {row: round(value, 6) for row, value in zip(rows, values, strict=True)}
        results: dict[str, Any] = {
            "statistics": compute_caption_statistics(captions.values(), self._unit),
            "mode_collapse": detect_mode_collapse(list(captions.values())),
        }
        model = dataclasses.replace(model, mode_collapse=results["mode_collapse"])
        run_on_chief(lambda: model.save(directory / "model"))
        cider: dict[int, float] = {}
        if split:
            entries = [
                {"image_id": image["image_id"], "file_name": image["file_name"]}
                | {"caption": captions[row], "confidence": confidence[row]}
                for row, image in enumerate(split.annotations)
            ]
            run_on_chief(lambda: write_json(directory / RESULTS_FILE, entries))
        if split and len(described := split.described):
            scores = self._read_references(described).score([captions[i] for i in described])
            results["scores"] = scores.overall
            cider = dict(zip(described.tolist(), scores.per_image.get("CIDEr", ()), strict=False))
        run_on_chief(lambda: self._write_pictures(directory, captions, cider, confidence))
        return results

    def _write_pictures(
        self,
        directory: Path,
        captions: dict[int, str],
        cider: dict[int, float],
        confidence: dict[int, float],
    ) -> None:
        features = self._scored_features
        if features.split is None:
            return
        gallery.write_gallery(directory, features.split, captions, cider, confidence)
        if self.model.captioner.uses_attention and self.model.encoder and not self.model.memory:
            indices = sample_evenly(features.indices, gallery.ATTENTION_CARDS)
            tokens = stack_padded(list(self.decode_tokens(features, indices)))
            cards = gallery.build_attention_cards(
                self.model, features.split, indices, features.read_batch(indices), tokens
            )
            write_section(directory, "attention", cards)
