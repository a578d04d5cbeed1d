"""Small captioners and inputs."""

import keras
import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.architectures import ARCHITECTURES
from wsuic_tf.core.captioners.base import prepend_start_token
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.vocabulary import END

VOCABULARY_SIZE, FEATURE_DIM = 11, 6
TARGETS = tf.constant([[4, 5, 6, END], [7, END, 0, 0], [8, 9, END, 0], [10, 4, 4, END]])
FEATURES = {
    "pooled": np.random.default_rng(0).normal(size=(2, FEATURE_DIM)).astype(np.float32),
    "grid": np.random.default_rng(1).normal(size=(2, 3, FEATURE_DIM)).astype(np.float32),
}


def create_captioner(architecture, precision="float32", **settings):
    keras.utils.set_random_seed(0)
    sizes = {"emb_dim": 8, "mem_dim": 8, "refiner_layers": 2, "decoder_layers": 1, "heads": 2}
    config = CaptionerConfig(architecture=architecture, **sizes | settings)
    return ARCHITECTURES[architecture](config, VOCABULARY_SIZE, FEATURE_DIM, precision)


def run_steps(captioner, features=FEATURES):
    """The hidden states [4, 4, D] that predict TARGETS, computed one position at a time."""
    encoded = captioner.encode(features, StatelessRng())
    state, outputs = captioner.create_state(encoded, 4, 4), []
    for position, tokens in enumerate(tf.unstack(prepend_start_token(TARGETS), axis=1)):
        hidden, state, _ = captioner.step(tokens, tf.constant(position), state, encoded)
        outputs.append(hidden)
    return tf.stack(outputs, 1)
