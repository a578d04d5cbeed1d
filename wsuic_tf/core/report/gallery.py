"""A captioner's gallery: its random, least confident, best and worst captions, and attention."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from wsuic_tf.core.captioners.base import Features, prepend_start_token
from wsuic_tf.core.data.dataset import Split
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.pixels.decoding import decode_upright
from wsuic_tf.core.report.pictures import THUMBNAIL_SIZE, Card, write_section
from wsuic_tf.core.text.vocabulary import END, PAD

CARDS = 8
ATTENTION_CARDS = 3
_WORD_SIDE = 112


def load_photo(split: Split, row: int, side: int = THUMBNAIL_SIZE) -> Image.Image:
    """A grey placeholder where the data has region features and no pixels."""
    if not len(split.images) or not split.images[row]["image"]:
        return Image.new("RGB", (side, side), "grey")
    return Image.fromarray(decode_upright(split.images[row]["image"], side).numpy())


def write_gallery(
    directory: Path,
    split: Split,
    captions: Mapping[int, str],
    scores: Mapping[int, float],
    confidence: Mapping[int, float],
) -> None:
    """`captions`, their `confidence` and their CIDEr-D `scores`, if any, are keyed by row."""

    def build_card(row: int) -> Card:
        image = split.annotations[row]
        score = f" · CIDEr-D {100 * scores[row]:.0f}" if row in scores else ""
        detail = f"{image['file_name']} · confidence {confidence[row]:.2f}{score}"
        return Card([(load_photo(split, row), "")], captions[row], detail, image["captions"])

    shuffled = np.random.default_rng(0).permutation(list(captions))
    write_section(directory, "random", map(build_card, shuffled[:CARDS]))
    least_confident = sorted(confidence, key=confidence.__getitem__)[: 2 * CARDS]
    write_section(directory, "least_confident", map(build_card, least_confident))
    if ranked := sorted(scores, key=scores.__getitem__):
        write_section(directory, "best", map(build_card, ranked[::-1][:CARDS]))
        write_section(directory, "worst", map(build_card, ranked[:CARDS]))


def compute_attention_maps(
    model: CaptionModel, features: Features, tokens: np.ndarray
) -> np.ndarray:
    """The weights [B, T, R] with which each of `tokens` [B, T] was predicted."""
    captioner = model.captioner
    encoded = captioner.encode(features, StatelessRng())
    state, maps = captioner.create_state(encoded, *tokens.shape), []
    for position, inputs in enumerate(tf.unstack(prepend_start_token(tokens), axis=1)):
        _, state, attention = captioner.step(inputs, tf.constant(position), state, encoded)
        maps.append(np.asarray(attention)[:, 0])
    return np.stack(maps, 1)


def build_attention_cards(
    model: CaptionModel, split: Split, rows: np.ndarray, features: Features, tokens: np.ndarray
) -> Iterator[Card]:
    """For a model that attends to an encoder's square grid."""
    for row, words, maps in zip(
        rows, tokens, compute_attention_maps(model, features, tokens), strict=True
    ):
        picture = load_photo(split, row, _WORD_SIDE)
        tiles = [
            (_highlight_regions(picture, weights), model.vocabulary.words[word])
            for word, weights in zip(words, maps, strict=True)
            if word not in (PAD, END)
        ]
        yield Card(tiles, model.vocabulary.decode(words), split.annotations[row]["file_name"])


def _highlight_regions(picture: Image.Image, weights: np.ndarray) -> Image.Image:
    brightness = (0.12 + 0.88 * weights / weights.max()).reshape(math.isqrt(len(weights)), -1)
    mask = Image.fromarray((255 * brightness).astype(np.uint8))
    mask = mask.resize(picture.size, Image.Resampling.BICUBIC)
    return Image.composite(picture, Image.new("RGB", picture.size), mask)
