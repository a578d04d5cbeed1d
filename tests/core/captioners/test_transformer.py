"""The Transformer against a NumPy implementation, and its key-value cache under beam search."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import log_softmax, softmax

from tests.core.captioners.examples import FEATURES, TARGETS, create_captioner, run_steps
from tests.gpu_kernels import find_ops_without_gpu_kernel
from wsuic_tf.core.captioners.decoding import Decoder, beam_search
from wsuic_tf.core.captioners.token_selection import build_logit_mask
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.weights import get_named_weights
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.vocabulary import END, PAD, START
from wsuic_tf.core.training.cross_entropy import compute_caption_loss


def create_random_transformer(**settings):
    """No bias is zero and no norm is the identity, so every weight affects the result."""
    captioner = create_captioner("transformer", decoder_layers=2, **settings)
    random = np.random.default_rng(0)
    for weight in captioner.trainable_weights:
        weight.assign_add(random.normal(0, 0.2, weight.shape))
    return captioner


@pytest.fixture(scope="module")
def captioner():
    return create_random_transformer()


def compute_reference_logits(captioner, image_index, tokens):
    """The logits [T, V] that predict one caption's `tokens`: no batch, cache or padding."""
    config = captioner.config
    weights = {name: weight.numpy() for name, weight in get_named_weights(captioner).items()}

    def apply_dense(name, inputs):
        return inputs @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]

    def apply_layer_norm(name, inputs):
        centered = inputs - inputs.mean(-1, keepdims=True)
        standardized = centered / np.sqrt(inputs.var(-1, keepdims=True) + 1e-6)
        return standardized * weights[f"{name}/gamma"] + weights[f"{name}/beta"]

    def compute_attention(queries, keys, values, causal=False):
        heads = []
        for channels in np.split(np.arange(config.mem_dim), config.heads):
            scores = queries[:, channels] @ keys[:, channels].T / np.sqrt(len(channels))
            if causal:
                scores[np.triu_indices(len(scores), 1)] = -np.inf
            heads.append(softmax(scores, -1) @ values[:, channels])
        return np.hstack(heads)

    def add_sublayer(name, inputs, transform):
        projected = apply_dense(
            f"{name}/input_projection", apply_layer_norm(f"{name}/norm", inputs)
        )
        return inputs + apply_dense(f"{name}/output_projection", transform(projected))

    def run_block(name, rows, regions=None):
        causal = regions is not None
        rows = add_sublayer(
            f"{name}/self_attention", rows, lambda x: compute_attention(*np.hsplit(x, 3), causal)
        )
        if causal:
            keys, values = np.hsplit(apply_dense(f"{name}/key_value", regions), 2)
            rows = add_sublayer(
                f"{name}/cross_attention", rows, lambda x: compute_attention(x, keys, values)
            )
        return add_sublayer(f"{name}/feed_forward", rows, lambda x: x.clip(0))

    regions = apply_dense("grid_projection", FEATURES["grid"][image_index]).clip(0)
    for index in range(config.refiner_layers):
        regions = run_block(f"encoder_block_{index}", regions)
    rows = weights["embedding/kernel"][[START, *tokens[:-1]]] * np.sqrt(config.emb_dim)
    if config.emb_dim != config.mem_dim:
        rows = apply_dense("token_projection", rows)
    angles = np.arange(len(rows))[:, None] / 1e4 ** np.arange(0, 1, 2 / config.mem_dim)
    rows = rows + np.dstack([np.sin(angles), np.cos(angles)]).reshape(rows.shape)
    rows += apply_dense("pooled_projection", FEATURES["pooled"][image_index]).clip(0)
    for index in range(config.decoder_layers):
        rows = run_block(f"decoder_block_{index}", rows, apply_layer_norm("region_norm", regions))
    matrix = weights["embedding/kernel" if config.tie_embedding else "output_projection/kernel"]
    return apply_layer_norm("output_norm", rows) @ matrix.T + weights["output_bias"]


@pytest.mark.parametrize(
    "settings", [{}, {"tie_embedding": True, "refiner_layers": 0}, {"emb_dim": 6, "heads": 4}]
)
def test_teacher_forcing_and_stepping_match_numpy(settings):
    captioner = create_random_transformer(**settings)
    padded = FEATURES | {"grid": np.pad(FEATURES["grid"], [(0, 0), (1, 2), (0, 0)])}
    forced = captioner(padded | {"tokens": tf.pad(TARGETS, [(0, 0), (0, 3)])})
    stepped = captioner.compute_logits(run_steps(captioner, padded))
    for index, tokens in enumerate(TARGETS.numpy()):
        expected = compute_reference_logits(captioner, index // 2, tokens[tokens != PAD])
        for logits in (forced, stepped):
            np.testing.assert_allclose(logits[index, : len(expected)], expected, atol=1e-4)


def test_beam_search_matches_search_without_cache(captioner):
    beam_size, max_length, reorder_count = 3, 5, 0
    decoder = Decoder.create(captioner, captioner.encode(FEATURES, StatelessRng()))
    never_end = build_logit_mask(captioner.vocabulary_size, (END,)).numpy()

    def step_without_end(tokens, position, state, logit_bias):
        return decoder.step(tokens, position, state, never_end)

    actual = beam_search(decoder._replace(step=step_without_end), beam_size, max_length)
    for image_index in range(2):
        beams = [(0.0, [], 0)]
        for position in range(max_length):
            candidates = []
            for parent, (score, prefix, _) in enumerate(beams):
                logits = compute_reference_logits(captioner, image_index, [*prefix, PAD])[-1]
                for token, token_score in enumerate(log_softmax(logits + never_end)):
                    candidates.append((score + token_score, [*prefix, token], parent))
            beams = sorted(candidates, reverse=True)[:beam_size]
            scores, tokens, parents = zip(*beams, strict=True)
            reorder_count += 1 < position < max_length - 1 and parents != (0, 1, 2)
        np.testing.assert_array_equal(actual.tokens[image_index], tokens)
        np.testing.assert_allclose(actual.scores[image_index], scores, atol=1e-4)
    assert reorder_count > 0


def test_beams_share_region_keys_and_cache_is_preallocated(captioner):
    encoded = captioner.encode(FEATURES, StatelessRng())
    assert [tuple(part.shape) for part in encoded.keys + encoded.values] == [(2, 2, 3, 4)] * 4
    state = captioner.create_state(encoded, 6, 7)
    _, state, attention = captioner.step(tf.fill([6], START), tf.constant(0), state, encoded)
    for cache in tf.nest.flatten(state):
        assert cache.shape == (6, 2, 7, 4)
        assert np.any(cache, (0, 1, 3)).tolist() == [True] + [False] * 6
    np.testing.assert_allclose(np.sum(attention, -1), np.ones((2, 3)), atol=1e-6)


def test_compiled_gradients_match_uncompiled_and_ops_have_gpu_kernels():
    captioner = create_captioner("transformer", refiner_layers=0)
    variables = [weight.value for weight in captioner.trainable_weights]

    def compute_gradients(targets):
        with tf.GradientTape() as tape:
            encoded = captioner.encode(FEATURES, StatelessRng())
            loss = compute_caption_loss(captioner, encoded, targets, StatelessRng()).total
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, variables))]

    compiled = tf.function(compute_gradients, jit_compile=True, autograph=False)(TARGETS)
    for actual, expected in zip(compiled, compute_gradients(TARGETS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    def run_both_paths():
        decoder = Decoder.create(captioner, captioner.encode(FEATURES, StatelessRng()))
        return beam_search(decoder, 2, 3), captioner(FEATURES | {"tokens": TARGETS})

    graph = tf.function(run_both_paths, autograph=False).get_concrete_function()
    assert find_ops_without_gpu_kernel(graph) == set()


def test_width_must_be_a_multiple_of_the_head_count():
    with pytest.raises(ValueError, match="mem_dim=10 must be a multiple of heads=4"):
        CaptionerConfig(architecture="transformer", mem_dim=10, heads=4)
