"""Batches of the corpus: `sentences` as targets, and the `input_tokens` to rebuild them from."""

import numpy as np
import tensorflow as tf

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, split_batch
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import END, PAD
from wsuic_tf.core.training.pairs import append_end_token
from wsuic_tf.unpaired_captioning.sequence_encoder import pack_tokens

_SHUFFLE_DISTANCE, _WORD_KEEP_PROB = 4, 0.9
_TRIMMED_AXES = {"sentences": -1, "input_tokens": -1}


def get_class_tokens(class_count: int) -> np.ndarray:
    """The keyword encoder's token for each class, [1, C]; 0 is padding."""
    return np.arange(1, class_count + 1, dtype=np.int32)[None]


def add_word_noise(batch: Batch, rng: BatchRng) -> Batch:
    """The inputs are the sentences shuffled locally, with a tenth of their words dropped."""
    sentences = batch["sentences"]
    width = sentences.shape[1]
    order = np.arange(width, dtype=np.float32) + _SHUFFLE_DISTANCE * rng.sample_uniform(width)
    mask = (sentences != PAD) & (sentences != END) & (rng.sample_uniform(width) < _WORD_KEEP_PROB)
    lengths = tf.math.count_nonzero(mask, -1, keepdims=True, dtype=tf.int32)
    is_end = (tf.range(width) == lengths) & (lengths > 0)
    return batch | {"input_tokens": tf.where(is_end, END, pack_tokens(sentences, order, mask))}


def create_denoising_stream(corpus: RecordTable, max_length: int) -> Stream:
    def read_batch(indices: np.ndarray) -> Batch:
        return {"sentences": append_end_token(corpus.read_batch(indices)["tokens"], max_length)}

    return Stream(
        np.arange(len(corpus)),
        lambda indices: split_batch(read_batch(indices)),
        add_word_noise,
        _TRIMMED_AXES,
    )


def create_keyword_stream(
    corpus: RecordTable, max_length: int, objects: Concepts, keep_prob: float
) -> Stream:
    """The inputs are the classes that a sentence mentions, in random order.

    Each but the first is kept with `keep_prob`. A sentence that mentions none is all padding.
    """

    def read_batch(indices: np.ndarray) -> Batch:
        words = corpus.read_batch(indices)["tokens"]
        mentions = objects.find_mentions(words)
        sentences = append_end_token(words * mentions.any(-1, keepdims=True), max_length)
        return {"sentences": sentences, "mentions": mentions.astype(np.uint8)}

    def sample_keywords(batch: Batch, rng: BatchRng) -> Batch:
        mentions, order = batch["mentions"] > 0, rng.sample_uniform(len(objects))
        is_first = order == tf.reduce_min(tf.where(mentions, order, np.inf), -1, keepdims=True)
        mask = mentions & (is_first | (order < keep_prob))
        keywords = pack_tokens(get_class_tokens(len(objects)), order, mask)
        return {"sentences": batch["sentences"], "input_tokens": keywords}

    return Stream(
        np.arange(len(corpus)),
        lambda indices: split_batch(read_batch(indices)),
        sample_keywords,
        _TRIMMED_AXES,
    )
