"""Matching in blocks, and its correction for hubs."""

import numpy as np
from scipy.special import logsumexp

from wsuic_tf.core.retrieval.matching import compute_hubness, match_sentences, normalize_vectors
from wsuic_tf.core.settings import MatchingConfig


def test_blockwise_matching_equals_the_dense_ranking():
    random = np.random.default_rng(0)
    images, sentences = random.normal(size=(7, 5)), random.normal(size=(40, 5))
    config = MatchingConfig(sentences_per_image=3, hub_correction=0, weight_temperature=1)
    selected, weights = match_sentences(
        images, sentences.__getitem__, 40, config, block_scores=7 * 6
    )
    scores = images @ sentences.T
    np.testing.assert_array_equal(selected, np.argsort(-scores)[:, :3])
    exponentials = np.exp(np.take_along_axis(scores, selected, 1))
    np.testing.assert_allclose(
        weights, exponentials / exponentials.sum(1, keepdims=True), atol=1e-5
    )


def test_sampled_sentences_follow_the_softmax_and_weigh_equally():
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    sentences = 2 * np.log(probabilities)[:, None]
    config = MatchingConfig(
        sentences_per_image=2, sampled=True, hub_correction=0, weight_temperature=2
    )
    selected, weights = match_sentences(
        np.ones((4000, 1)), sentences.__getitem__, 4, config, block_scores=4000 * 2
    )
    np.testing.assert_allclose(np.bincount(selected[:, 0]) / 4000, probabilities, atol=0.02)
    assert (selected[:, 0] != selected[:, 1]).all()
    np.testing.assert_allclose(weights, 0.5, atol=1e-6)


def test_hub_correction_demotes_a_sentence_that_fits_every_image():
    images = np.eye(4)
    sentences = np.vstack([np.full(4, 0.6), 0.5 * np.eye(4)])

    def select_best_sentences(correction):
        config = MatchingConfig(sentences_per_image=1, hub_correction=correction, temperature=0.1)
        return match_sentences(images, sentences.__getitem__, 5, config)[0][:, 0].tolist()

    assert select_best_sentences(0) == [0, 0, 0, 0]
    assert select_best_sentences(1) == [1, 2, 3, 4]


def test_hubness_equals_three_sinkhorn_iterations_in_the_log_domain():
    random = np.random.default_rng(0)
    images, sentences = (normalize_vectors(random.normal(size=(n, 16))) for n in (30, 1000))
    logits, rows = (images @ sentences.T).astype(np.float64) / 0.01, 0
    for _ in range(3):
        rows = logsumexp(logits - logsumexp(logits - rows, 0), 1, keepdims=True)
    expected = 0.01 * logsumexp(logits - rows, 0)
    actual = compute_hubness(images, sentences, 0.01)
    np.testing.assert_allclose(actual, expected - expected.mean(), atol=1e-5)
