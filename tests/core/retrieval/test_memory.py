"""The corpus memory, its consensus score and the confidence, against worked examples."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.retrieval.confidence import ConfidenceModel
from wsuic_tf.core.retrieval.matching import normalize_vectors
from wsuic_tf.core.retrieval.memory import CorpusMemory, complete_embeddings, fit_word_vectors
from wsuic_tf.core.retrieval.ngram_consensus import compute_idf, score_consensus
from wsuic_tf.core.settings import RetrievalConfig

SENTENCES = st.lists(st.lists(st.integers(4, 8), min_size=1, max_size=7), min_size=2, max_size=5)


def pad_rows(rows):
    return stack_padded([np.array(row, np.int32) for row in rows])


def compute_expected_consensus(candidate, references, weights):
    def count_ngrams(row, order):
        return collections.Counter(zip(*(row[start:] for start in range(order)), strict=False))

    total = 0.0
    for order in range(1, 5):
        corpus = sum((count_ngrams(row, order) for row in references), collections.Counter())

        def build_vector(row, order=order, corpus=corpus):
            counts = count_ngrams(row, order)
            idf = {g: max(math.log((len(references) + 1) / max(corpus[g], 1)), 0) for g in counts}
            norm = math.hypot(*(idf[g] * count for g, count in counts.items())) or 1
            return {g: value / norm for g, value in idf.items()}

        own = build_vector(candidate)
        for reference, weight in zip(references, weights, strict=True):
            total += weight * sum(own.get(g, 0) * v for g, v in build_vector(reference).items())
    return total / 4


@settings(max_examples=25, deadline=None, derandomize=True)
@given(SENTENCES, SENTENCES)
def test_consensus_equals_a_direct_count(candidates, references):
    weights = np.arange(1, len(references) + 1, dtype=np.float32) / 10
    padded = pad_rows(references)
    scores = score_consensus(
        tf.constant(pad_rows(candidates)[None]),
        tf.constant(padded[None]),
        tf.constant(weights[None]),
        compute_idf(padded),
    )
    expected = [compute_expected_consensus(row, references, weights) for row in candidates]
    np.testing.assert_allclose(scores[0], expected, atol=1e-5)


def test_repeating_a_word_lowers_the_consensus():
    references = pad_rows([[4, 5, 6, 7], [5, 5, 5, 8], *[[9]] * 10])
    candidates = tf.constant(pad_rows([[4, 5, 6], [4, 5, 6, 4, 5, 6]])[None])
    weights = tf.constant([[1.0] + [0.0] * 11])
    once, twice = score_consensus(candidates, references[None], weights, compute_idf(references))[0]
    assert twice < 0.7 * once


def test_word_vectors_recover_an_additive_embedding():
    generator = np.random.default_rng(0)
    tokens, expected = generator.integers(4, 12, (2000, 4)), generator.normal(size=(14, 3))
    vectors = fit_word_vectors(tokens, expected[tokens].sum(1) / 2, 14)
    np.testing.assert_allclose(vectors[4:12], expected[4:12], atol=0.01)
    assert not vectors[[0, 12, 13]].any()


@pytest.fixture
def memory():
    """Three sentences along the first three axes; images also extend along the fourth."""
    config = RetrievalConfig(image_weight=0, reference_count=2, reference_temperature=0.1)
    tokens, images = pad_rows([[4, 2], [5, 2], [6, 7, 2]]), np.eye(4)[:3] + np.eye(4)[3]
    return CorpusMemory.build(config, 3 * np.eye(4)[:3], tokens, images, 8)


def test_an_image_is_projected_onto_its_nearest_sentences(memory):
    images = tf.constant([[0, 2.0, 0, 2], [2, 0, 2, 1]])
    expected = memory.center_sentences(normalize_vectors(np.array([[0, 1, 0, 0], [1, 0, 1, 0]])))
    np.testing.assert_allclose(memory.project_images(images), expected, atol=1e-3)
    tokens, weights = memory.retrieve_references(tf.constant([[0, 0.6, 0.8, 0]]))
    assert tokens[0].numpy().tolist() == [[6, 7, 2], [5, 2, 0]]
    np.testing.assert_allclose(weights[0], [1 / (1 + math.exp(-2)), 1 / (1 + math.exp(2))], 1e-3)


def test_copies_weigh_more_and_a_hub_weighs_less():
    config = RetrievalConfig(hub_correction=0, reference_temperature=0.1)
    tokens, embeddings = pad_rows([[4, 2], [4, 2], [4, 2], [5, 2]]), np.eye(3)[[0, 0, 0, 1]]
    images = np.array([[0.5, 0.1, 1], [0.6, 0.2, 1]])
    memory = CorpusMemory.build(config, embeddings, tokens, images, 6)
    _, weights = memory.retrieve_references(tf.constant([[1.0, 1, 0]]))
    np.testing.assert_allclose(weights[0], [0.75, 0.25], 1e-4)
    # The first sentence is nearer to both images, by about 0.35.
    assert memory.hubness[0] - memory.hubness[1] == pytest.approx(0.345, abs=0.02)
    corrected = dataclasses.replace(memory, config=config.model_copy(update={"hub_correction": 1}))
    assert corrected.retrieve_references(tf.constant([[1.0, 1, 0]]))[0][0, 0, 0] == 5


def test_scores_survive_saving_and_a_new_vocabulary(memory, tmp_path):
    image, tokens = tf.constant([[0, 1.0, 0, 1]]), np.int32([[[5, 2], [4, 2]]])
    consensus, agreement = map(np.asarray, memory.score_captions(image, tf.constant(tokens)))
    assert consensus[0, 0] > 0.45 > 0.02 > consensus[0, 1]
    assert agreement[0, 0] > 0.99 and agreement[0, 1] == pytest.approx(-0.5, abs=0.02)
    new_ids = np.int32([0, 1, 2, 3, 9, 4, 8, 5])
    memory.map_tokens(new_ids, 10).save_arrays(tmp_path / "memory")
    scores = CorpusMemory.load(tmp_path / "memory").score_captions(image, new_ids[tokens])
    np.testing.assert_allclose(scores, [consensus, agreement], atol=1e-6)


def test_retrieval_is_disabled_only_near_a_corrected_image(memory):
    images = normalize_vectors(np.array([[1, 0, 0, 1], [1, 0.1, 0, 1], [0, 1, 0, 1]]))
    reliability = memory.add_corrected_images(
        images[:1], memory.image_mean, 0.65
    ).compute_reliability(images)
    np.testing.assert_allclose(reliability, [0, 0, 1], atol=0.01)


def test_confidence_is_a_percentile_that_vanishes_for_unfamiliar_images(tmp_path):
    generator = np.random.default_rng(0)

    def sample_images(axes):
        images = generator.normal(size=(500, 64)) * 0.05 + 1
        images[:, axes] += generator.normal(size=(500, 8))
        return images.astype(np.float32)

    signals = generator.normal([-1, 0.2, 0.1], [0.3, 0.1, 0.02], (500, 3)).astype(np.float32)
    ConfidenceModel.calibrate_on_images(signals, sample_images(slice(8))).save_arrays(
        tmp_path / "confidence"
    )
    model = ConfidenceModel.load(tmp_path / "confidence")
    familiar = model.compute_confidence(signals, sample_images(slice(8))).numpy()
    quantiles = [0.1, 0.25, 0.5, 0.75, 0.9]
    np.testing.assert_allclose(np.quantile(familiar, quantiles), quantiles, atol=0.05)
    assert np.corrcoef(familiar, signals[:, 1])[0, 1] > 0.8
    assert model.compute_confidence(signals, sample_images(slice(8, 16))).numpy().max() < 1e-3


def test_missing_embeddings_are_estimated_from_words_and_known_ones_are_kept():
    random = np.random.default_rng(0)
    tokens = random.integers(4, 12, (300, 3))
    expected = normalize_vectors(random.normal(size=(12, 64))[tokens].sum(1))
    rows = np.arange(0, 300, 2)
    actual = complete_embeddings(tokens, rows, 3 * expected[rows], 12)
    np.testing.assert_allclose(actual[rows], expected[rows], atol=1e-6)
    assert (normalize_vectors(actual) * expected).sum(1).min() > 0.98
