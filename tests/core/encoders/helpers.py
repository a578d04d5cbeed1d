"""Loading, tracing and comparison with the stored references."""

import numpy as np
import tensorflow as tf

from tests.core.encoders import encoder_references as references
from wsuic_tf.core.encoders.loading import load_encoder, load_text_checkpoint, load_text_encoder
from wsuic_tf.core.settings import EncoderConfig

EXPECTED = dict(np.load(references.PATH))


def load_by_name(name, precision="float32", **settings):
    return load_encoder(EncoderConfig(name=str(name), **settings), precision)


def load_text_by_name(name, precision="float32"):
    return load_text_encoder(load_text_checkpoint(str(name)), precision)


def trace_model(model, inputs, **options):
    """A graph with an unknown batch size, as in the product, so that its ops fuse."""
    spec = tf.TensorSpec([None, *inputs.shape[1:]], inputs.dtype)
    return tf.function(model, autograph=False, **options).get_concrete_function(spec)


def run_traced(model, inputs, **options):
    return trace_model(model, inputs, **options)(tf.constant(inputs))


def assert_matches_reference(values, key, tolerance=1e-3):
    """A relative error below 1e-2 implies a cosine above 0.9999, and also checks the scale."""
    error = references.sample_values(values) - EXPECTED[key]
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(EXPECTED[key])
