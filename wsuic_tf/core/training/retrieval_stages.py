"""The stages of `use_retrieval`, for either method: a captioner from sentences and SigLIP.

`retrieval` embeds the sentences, and `text_decoder` learns to rebuild each from its embedding. If
there are images, that model captions them in `image_pairs`, and learns those in `distillation`.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.io.arrays import Batch, batch_indices, sample_evenly, stack_padded
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable, write_table
from wsuic_tf.core.jobs.feature_cache import embed_sentences, validate_language
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stages import Stage
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.retrieval.memory import MEMORY_FILE, CorpusMemory, complete_embeddings
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.captioning import CaptionerStage, get_captioner_settings
from wsuic_tf.core.training.features import FeatureSource, get_encoder_config, load_image_features
from wsuic_tf.core.training.initial_model import get_initial_directory, get_initial_settings
from wsuic_tf.core.training.pairs import (
    Pairs,
    append_end_token,
    build_pair_row,
    get_pairs_directory,
    load_pairs,
    remove_end_token,
    write_described_pairs,
)
from wsuic_tf.core.training.sentence_task import create_sentence_task

RETRIEVAL_STAGE, TEXT_STAGE = "retrieval", "text_decoder"
PAIRS_STAGE, DISTILLATION_STAGE = "image_pairs", "distillation"
_MEAN_IMAGES, _BATCH_SIZE = 4096, 64
_MIN_IMAGES = 32
"""The mean of fewer images says more about their subjects than about images in general."""


def build_retrieval_stages(job: Job, recipe: Recipe, described: np.ndarray) -> Iterator[Stage]:
    """`described` are the training images whose captions may be read."""
    has_images = len(job.train_split) > 0
    if get_encoder_config(job, recipe) is None:
        raise UserError("use_retrieval needs images, not region features; set use_regions=false")
    if not recipe.distillation.keep_sentences and len(job.train_split) < _MIN_IMAGES:
        raise UserError(
            f"keep_sentences=false needs at least {_MIN_IMAGES} training images, and "
            f"{job.data.directory} has {len(job.train_split)}; run prepare with --images"
        )
    if len(job.data.sentences):  # Before any image is encoded.
        validate_language(recipe.encoder.name, job.data.sentences, recipe.encoder.revision)
    stages = _RetrievalStages(job, recipe, described)
    yield Stage(
        RETRIEVAL_STAGE,
        stages.write_memory,
        {
            "retrieval": recipe.retrieval,
            "encoder": recipe.encoder,
            "described": len(described),
            "max_caption_length": recipe.decoding.max_caption_length,
        },
    )
    settings = get_captioner_settings(job, recipe) | get_initial_settings(recipe)
    settings[TEXT_STAGE] = recipe.text_decoder
    yield Stage(TEXT_STAGE, stages.train_text_decoder, settings, [RETRIEVAL_STAGE])
    if has_images and (len(described) or len(job.train_split) >= _MIN_IMAGES):
        yield Stage(
            PAIRS_STAGE, stages.write_pairs, {PAIRS_STAGE: recipe.image_pairs}, [TEXT_STAGE]
        )
        settings = {DISTILLATION_STAGE: recipe.distillation}
        yield Stage(DISTILLATION_STAGE, stages.distill_pairs, settings, [PAIRS_STAGE])


@dataclasses.dataclass(frozen=True)
class _RetrievalStages:
    job: Job
    recipe: Recipe
    described: np.ndarray

    def _read_captions(self, index: int) -> list[str]:
        return self.job.train_split.annotations[index]["captions"]

    def _iterate_sentences(self) -> Iterator[Row]:
        """At most `max_sentences`, evenly spaced; the captions come first."""
        data, limit = self.job.data, self.recipe.retrieval.max_sentences
        images = sample_evenly(self.described, limit)
        captions = [text for index in images for text in self._read_captions(index)]
        texts = [captions[index] for index in sample_evenly(range(len(captions)), limit)]
        corpus = sample_evenly(range(len(data.sentences)), limit - len(texts))
        for text in (*texts, *(data.sentences[index]["text"] for index in corpus)):
            if tokens := data.vocabulary.encode(text):
                yield {"text": text, "tokens": np.array(tokens, np.int32)}

    def _write_sentences(self, name: str, rows: Iterable[Row]) -> RecordTable:
        directory = self.job.get_stage_directory(RETRIEVAL_STAGE) / name
        self.job.distribution.run_on_chief(lambda: write_table(directory, rows, 2**16))
        return RecordTable.open(directory)

    def _embed_sentences(self, sentences: RecordTable, tokens: np.ndarray) -> np.ndarray:
        job, encoder, config = self.job, self.recipe.encoder, self.recipe.retrieval
        rows = sample_evenly(range(len(sentences)), config.embedded_sentences or len(sentences))
        if is_subset := len(rows) < len(sentences):
            sentences = self._write_sentences("embedded", map(sentences.__getitem__, rows))
        embeddings = embed_sentences(
            job.cache_dir,
            encoder.name,
            sentences,
            job.distribution,
            encoder.revision,
            config.computed_padding,
        ).read_batch(range(len(sentences)))["embedding"]
        if is_subset:
            return complete_embeddings(tokens, rows, embeddings, len(job.data.vocabulary))
        return embeddings

    def write_memory(self) -> dict[str, Any]:
        job, recipe = self.job, self.recipe
        sentences = self._write_sentences("sentences", self._iterate_sentences())
        max_length = recipe.decoding.max_caption_length
        words = stack_padded([row["tokens"][:max_length] for row in sentences])
        tokens, size = append_end_token(words, max_length), len(job.data.vocabulary)
        embeddings = self._embed_sentences(sentences, tokens)
        images = embeddings[:0]
        if len(job.train_split) >= _MIN_IMAGES:
            features = load_image_features(job, recipe, job.train_split)
            images = features.read_batch(sample_evenly(features.indices, _MEAN_IMAGES))["pooled"]
        memory = CorpusMemory.build(recipe.retrieval, embeddings, tokens, images, size)
        memory_path = job.get_stage_directory(RETRIEVAL_STAGE) / MEMORY_FILE
        job.distribution.run_on_chief(lambda: memory.save_arrays(memory_path))
        if len(self.described):
            write_described_pairs(job, RETRIEVAL_STAGE, self.described)
        return {"sentences": len(sentences), "distinct_sentences": len(memory)}

    def _load_memory(self) -> CorpusMemory:
        return CorpusMemory.load(self.job.get_stage_directory(RETRIEVAL_STAGE) / MEMORY_FILE)

    def _load_true_pairs(self) -> Pairs | None:
        return load_pairs(self.job, self.recipe, RETRIEVAL_STAGE) if len(self.described) else None

    def _load_features(self, memory: CorpusMemory) -> FeatureSource:
        """The training images; without any, the sentences stand in for them."""
        if len(self.job.train_split):
            return load_image_features(self.job, self.recipe, self.job.train_split)
        return FeatureSource(np.arange(len(memory)), lambda i: {"pooled": memory.embeddings[i]})

    def train_text_decoder(self) -> dict[str, Any]:
        memory, pairs = self._load_memory(), self._load_true_pairs()
        config = self.recipe.text_decoder.limit_steps(int(memory.counts.sum()))
        stage = CaptionerStage(
            self.job,
            self.recipe,
            TEXT_STAGE,
            self._load_features(memory),
            get_initial_directory(self.recipe),
            true_pairs=pairs,
            memory=memory,
        )
        return stage.train(lambda: create_sentence_task(stage, memory, pairs, config), config)

    def write_pairs(self) -> dict[str, Any]:
        """Each image gets its own captions, or its best beams and its retrieved sentences."""
        job, config, true_pairs = self.job, self.recipe.image_pairs, self._load_true_pairs()
        features = load_image_features(job, self.recipe, job.train_split)
        with job.distribution.strategy.scope():
            model_directory = job.get_stage_directory(TEXT_STAGE) / "model"
            model = CaptionModel.load(model_directory, job.distribution.precision)

        @tf.function(
            input_signature=[features.signature],
            autograph=False,
            jit_compile=job.distribution.jit_compile,
        )
        def generate_targets(batch: Batch) -> tuple[tf.Tensor, ...]:
            assert model.memory is not None
            beams = model.rank_beams(batch, model.search_beams(model.create_decoder(batch))).tokens
            return beams[:, : config.kept_beams], *model.memory.retrieve_references(batch["pooled"])

        def produce_pairs(indices: range) -> Iterator[Row]:
            batches = map(features.read_batch, batch_indices(indices, _BATCH_SIZE))
            outputs = job.distribution.map(generate_targets, batches)
            rows = (row for output in outputs for row in zip(*output, strict=True))
            for index, (beams, references, weights) in zip(indices, rows, strict=True):
                if true_pairs and len((own_row := true_pairs.table[index])["tokens"]):
                    yield own_row
                    continue
                beams = beams[(beams == END).any(-1)]
                beam_weights = np.full(len(beams), 1 - config.reference_share) / max(len(beams), 1)
                yield build_pair_row(
                    [*remove_end_token(beams), *remove_end_token(references)],
                    np.concatenate([beam_weights, weights * config.reference_share + 1e-6]),
                )

        directory, row_count = get_pairs_directory(job, PAIRS_STAGE), len(job.train_split)
        job.distribution.build_table(directory, row_count, produce_pairs, PAIRS_STAGE)
        return {"images_with_captions": row_count}

    def distill_pairs(self) -> dict[str, Any]:
        job, config, memory = self.job, self.recipe.distillation, self._load_memory()
        pairs = load_pairs(job, self.recipe, PAIRS_STAGE).repeat_images(
            self.described, config.described_repeats
        )
        keeps_sentences = config.keep_sentences
        if keeps_sentences == "auto":  # Retrieval among few sentences limits the student.
            keeps_sentences = len(job.train_split) < max(len(memory) + 1, _MIN_IMAGES)
        stage = CaptionerStage(
            job,
            self.recipe,
            DISTILLATION_STAGE,
            self._load_features(memory),
            job.get_stage_directory(TEXT_STAGE),
            true_pairs=self._load_true_pairs(),
            memory=memory if keeps_sentences else memory.remove_sentences(),
        )
        return stage.train(lambda: create_sentence_task(stage, memory, pairs, config), config)
