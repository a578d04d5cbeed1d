"""Token merging on worked examples, and in whole encoders."""

import numpy as np
import pytest
import tensorflow as tf

from tests.core.encoders.encoder_references import generate_pixels
from tests.core.encoders.helpers import load_by_name, run_traced, trace_model
from tests.gpu_kernels import find_ops_without_gpu_kernel
from wsuic_tf.core.encoders.token_merging import assign_tokens
from wsuic_tf.core.io.errors import UserError


def test_the_nearest_tokens_merge_even_if_others_are_less_important():
    tokens = tf.constant([[[1, -1, 0], [0, 1, -1], [1, -1, 0.1], [-1, 0, 1]]])
    assignment = assign_tokens(tokens, tf.constant([[1, 0.5, 2, 0.6]]), 3)
    first, second, third, fourth = np.argmax(assignment[0], 1)
    assert first == third and len({first, second, fourth}) == 3


def test_merging_equal_patches_changes_nothing(checkpoints):
    """Three kinds of patches, in unequal numbers, so that attention must be proportional."""
    colours = np.random.default_rng(0).integers(256, size=(3, 3), dtype=np.uint8)
    kinds = np.array([0] * 10 + [1] * 5 + [2]).reshape(4, 4)
    pixels = colours[kinds].repeat(8, 0).repeat(8, 1)[None]
    outputs = []
    for merge_tokens in (False, True):
        encoder = load_by_name(checkpoints["siglip"], merge_tokens=merge_tokens)
        positions = encoder.network.patches.positions
        # Exactly equal tokens would tie in importance.
        positions.assign(1e-3 * positions.numpy())
        outputs.append(run_traced(encoder, pixels))
    for name, expected in outputs[0].items():
        np.testing.assert_allclose(outputs[1][name], expected, atol=0.02)


def test_merged_features_have_their_own_identity_and_agree_under_xla(checkpoints):
    exact = load_by_name(checkpoints["siglip"])
    merged = load_by_name(checkpoints["siglip"], merge_tokens=True)
    assert merged.identity != exact.identity
    pixels = generate_pixels(32, 32)
    grid = run_traced(merged, pixels)["grid"].numpy()
    assert [len(np.unique(rows, axis=0)) for rows in grid] == [6, 6]  # From 16, through 9.
    np.testing.assert_allclose(run_traced(merged, pixels[1:])["grid"], grid[1:], atol=1e-4)
    np.testing.assert_allclose(
        run_traced(merged, pixels, jit_compile=True)["grid"], grid, atol=1e-4
    )
    assert find_ops_without_gpu_kernel(trace_model(merged, pixels)) == set()


def test_other_encoders_refuse_to_merge(checkpoints):
    with pytest.raises(UserError, match="merge_tokens=true needs a SigLIP encoder"):
        load_by_name(checkpoints["resnet"], merge_tokens=True)
