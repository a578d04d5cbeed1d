"""The `pseudo_pairs` stage: `obj2sen` generates captions from each image's concepts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.decoding import Decoder, beam_search, sample_captions
from wsuic_tf.core.data.input_pipeline import trim_padding
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import Recipe
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.pairs import build_pair_row, get_pairs_directory, remove_end_token
from wsuic_tf.unpaired_captioning.concept_predictions import ConceptPredictions
from wsuic_tf.unpaired_captioning.sequence_encoder import pack_tokens
from wsuic_tf.unpaired_captioning.settings import PseudoPairsConfig
from wsuic_tf.unpaired_captioning.text_stages import Autoencoder
from wsuic_tf.unpaired_captioning.text_streams import get_class_tokens

_BATCH_SIZE = 64


def select_keywords(
    kinds: Sequence[ConceptPredictions], indices: np.ndarray, config: PseudoPairsConfig, seed: int
) -> Batch:
    """Class tokens by descending confidence: `recognised` [B, K], `sampled` [B x captions, K]."""
    batches = zip(*(kind.read_batch(indices) for kind in kinds), strict=True)
    confidence, recognised = (np.concatenate(parts, -1) for parts in batches)
    repeated = np.repeat(confidence, config.drawn_captions, 0)
    uniform = np.random.default_rng([seed, indices[0]]).random(repeated.shape)
    mentioned = uniform < config.mention_rate * repeated
    # A caption that sampled no object gets the one that came closest.
    mentioned[np.arange(len(repeated)), (repeated / (uniform + 1e-9)).argmax(-1)] = True

    def pack_keywords(scores: np.ndarray, mask: np.ndarray) -> tf.Tensor:
        tokens = pack_tokens(get_class_tokens(scores.shape[-1]), -scores, mask)
        return trim_padding(tokens[:, : config.max_keywords], -1)

    return {
        "recognised": pack_keywords(confidence, recognised),
        "sampled": pack_keywords(repeated, mentioned),
        "seed": np.array([seed, indices[0]], np.int64),
    }


def create_pair_generator(
    job: Job, recipe: Recipe, kinds: Sequence[ConceptPredictions], config: PseudoPairsConfig
) -> Callable[[range], Iterator[Row]]:
    """Image indices to their rows of pairs. The first caption is the one from beam search."""
    concepts = Concepts.from_parts([kind.concepts for kind in kinds])
    with job.distribution.strategy.scope():
        obj2sen = Autoencoder.create(job, recipe, concepts, "obj2sen")
    decoding, max_length = recipe.decoding, recipe.decoding.max_caption_length
    keywords = tf.TensorSpec([None, None], tf.int32)
    signature = {"recognised": keywords, "sampled": keywords, "seed": tf.TensorSpec([2], tf.int64)}

    @tf.function(
        input_signature=[signature], autograph=False, jit_compile=job.distribution.jit_compile
    )
    def generate_captions(batch: Batch) -> list[tf.Tensor]:
        encoded = obj2sen.encode(batch["recognised"], StatelessRng())
        beams = beam_search(
            Decoder.create(obj2sen.decoder, encoded),
            decoding.beam_size,
            max_length,
            decoding.length_normalization_factor,
        )
        has_objects = batch["recognised"][:, :1, None] > 0
        captions = [tf.where(has_objects, beams.tokens[:, :1], 0)]
        if config.drawn_captions:
            sampled = obj2sen.encode(batch["sampled"], StatelessRng())
            decoder = Decoder.create(obj2sen.decoder, sampled, config.word_temperature)
            tokens = sample_captions(decoder, 1, max_length, StatelessRng(batch["seed"]))
            captions.append(tf.reshape(tokens, [encoded.image_count, config.drawn_captions, -1]))
        return captions

    def produce_pairs(indices: range) -> Iterator[Row]:
        batches = (
            select_keywords(kinds, batch, config, job.seed)
            for batch in batch_indices(indices, _BATCH_SIZE)
        )
        for outputs in job.distribution.map(generate_captions, batches):
            for groups in zip(*outputs, strict=True):
                finished = [remove_end_token(t) for group in groups for t in group if END in t]
                yield build_pair_row(finished)

    return produce_pairs


def write_pseudo_pairs(
    job: Job, recipe: Recipe, kinds: Sequence[ConceptPredictions], config: PseudoPairsConfig
) -> dict[str, Any]:
    """Writes `pseudo_pairs/pairs`."""
    table = job.distribution.build_table(
        get_pairs_directory(job, "pseudo_pairs"),
        len(job.train_split),
        create_pair_generator(job, recipe, kinds, config),
        "pseudo_pairs",
    )
    return {"images_with_captions": sum(len(row["tokens"]) > 0 for row in table)}
