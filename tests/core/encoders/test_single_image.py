"""The padding that keeps a single image away from oneDNN's reference convolution."""

import numpy as np
import pytest
import tensorflow as tf

from tests.core.encoders.encoder_references import generate_pixels
from tests.core.encoders.helpers import load_by_name, run_traced
from wsuic_tf.core.encoders.single_image import apply_to_padded_batch, trace_for_runtime


@pytest.mark.parametrize(
    ("may_use_onednn", "dtype", "image_count", "expected_count"),
    [
        (True, tf.float32, 1, 2),
        (True, tf.float32, 3, 3),
        (True, tf.bfloat16, 1, 1),
        (False, tf.float32, 1, 1),
    ],
)
def test_only_a_single_float32_image_is_padded(may_use_onednn, dtype, image_count, expected_count):
    def add_batch_size(images):
        return [images + tf.cast(tf.shape(images)[0], dtype)]

    with trace_for_runtime(may_use_onednn=may_use_onednn):
        [outputs] = run_traced(
            lambda images: apply_to_padded_batch(add_batch_size, images),
            tf.zeros([image_count, 1, 1, 1], dtype),
        )
    assert outputs.numpy().ravel().tolist() == [expected_count] * image_count


def test_a_single_image_gets_the_features_that_it_has_in_a_batch(checkpoints):
    encoder, pixels = load_by_name(checkpoints["resnet"], image_size=32), generate_pixels(32, 32)
    with trace_for_runtime(may_use_onednn=True):
        single = encoder(pixels[:1])
    for name, expected in run_traced(encoder, pixels).items():
        np.testing.assert_allclose(single[name], expected[:1], atol=1e-4)
