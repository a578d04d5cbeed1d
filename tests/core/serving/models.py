"""Untrained job directories whose captions depend strongly on the input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from wsuic_tf.core.encoders.loading import load_encoder
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import CaptionerConfig, DecodingConfig, EncoderConfig
from wsuic_tf.core.text.style import PLAIN_STYLE, TextStyle
from wsuic_tf.core.text.vocabulary import END, Vocabulary

REGION_DIM = 12
WORDS = [
    "dog",
    "'s",
    "café",
    "собака",
    "कुत्ता",
    "狗",
    "-lrb-",
    "-rrb-",
    "naïve",
    "кот",
    "猫",
    "бежит",
]


def write_job(
    directory: Path,
    architecture: str,
    encoder_dir: Path | None = None,
    photos: Sequence[Path] = (),
    style: TextStyle = PLAIN_STYLE,
) -> Path:
    """Without `encoder_dir`, the model reads region features."""
    config = encoder_dir and EncoderConfig(name=str(encoder_dir))
    encoder = config and load_encoder(config, "float32")
    model = CaptionModel.create(
        CaptionerConfig(
            architecture=architecture,
            emb_dim=32,
            mem_dim=32,
            refiner_layers=1,
            decoder_layers=1,
            heads=2,
        ),
        Vocabulary(WORDS, style=style),
        encoder.feature_dim if encoder else REGION_DIM,
        config,
        encoder and encoder.identity,
        DecodingConfig(max_caption_length=8, length_normalization_factor=1.0),
        "float32",
    )
    random = np.random.default_rng(0)
    for weight in model.captioner.trainable_weights:
        if len(weight.shape) == 2:
            weight.assign(random.normal(0, 0.3, weight.shape))
    model.captioner.output_bias.assign(-1.0 * (np.arange(len(model.vocabulary)) == END))
    if photos:
        pixels = np.stack([Image.open(photo).convert("RGB").resize((64, 64)) for photo in photos])
        model.captioner.adapt({kind: value.numpy() for kind, value in encoder(pixels).items()})
    model.save(directory / "model")
    return directory
