"""WS-UIC's rewards, on worked examples."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from wsuic_tf.core.distribution.rng import BatchRng, StatelessRng
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import END, Vocabulary
from wsuic_tf.core.training.concept_rewards import ConceptMatcher
from wsuic_tf.unpaired_captioning.adversarial_losses import (
    compute_discounted_returns,
    run_discriminator,
)
from wsuic_tf.unpaired_captioning.sequence_encoder import SequenceEncoder
from wsuic_tf.unpaired_captioning.text_streams import add_word_noise
from wsuic_tf.unpaired_captioning.uno_loss import MIN_UNO_WEIGHT, UnoHead, compute_uno_weights

VOCABULARY = Vocabulary.build(["a dog dogs hot man person bike bicycle cat and on"])
CLASSES = ["dog", "hot dog", "man", "person", "bicycle", "cat"]
CONCEPTS = Concepts.from_names(CLASSES, VOCABULARY)
MATCHER = ConceptMatcher(CONCEPTS)


def match_caption(caption):
    return MATCHER.match_tokens(tf.constant([[VOCABULARY.encode(caption)]]))


def create_class_row(**values):
    return tf.constant([[values.get(name.replace(" ", "_"), 0.0) for name in CLASSES]])


def test_concept_reward_counts_first_mention_only():
    rewards = MATCHER.compute_rewards(
        match_caption("dogs and a dog on a bike"), create_class_row(dog=0.9, bicycle=0.5)
    )
    np.testing.assert_allclose(rewards[0, 0], [0.9, 0, 0, 0, 0, 0, 0.5])


def test_concept_reward_matches_the_longest_phrase():
    rewards = MATCHER.compute_rewards(
        match_caption("a hot dog"), create_class_row(dog=0.9, hot_dog=0.4)
    )
    np.testing.assert_allclose(rewards[0, 0], [0, 0, 0.4])


def test_penalty_applies_to_every_unrecognised_mention():
    recognised = create_class_row(man=1.0, bicycle=1.0) > 0
    weights = create_class_row(cat=0.7, person=1.0, bicycle=1.0)
    penalties = MATCHER.compute_penalties(
        match_caption("a person on a bike cat cat"), recognised, weights
    )
    np.testing.assert_allclose(penalties[0, 0], [0, 0, 0, 0, 0, 0.7, 0.7])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(4, len(VOCABULARY) - 1), min_size=1, max_size=8))
def test_in_graph_matching_agrees_with_the_trie(tokens):
    in_graph = MATCHER.find_mentions(tf.constant([[tokens]]))[0].numpy() > 0
    np.testing.assert_array_equal(in_graph, CONCEPTS.find_mentions(np.array([tokens])))


def test_returns_are_discounted_sums():
    returns = compute_discounted_returns(tf.constant([[[1.0, 0.0, 2.0]]]), 0.9)
    np.testing.assert_allclose(returns[0, 0], [1 + 0.81 * 2, 1.8, 2], rtol=1e-6)


def test_uno_weight_is_the_floored_absence_probability_without_gradient():
    head = UnoHead(4, 2)
    head.presence.set_prior(np.array([0.2, 0.999]))
    with tf.GradientTape() as tape:
        weights = compute_uno_weights(tf.sigmoid(head(tf.constant([[1.0, 2, 3, 4]]))))
    np.testing.assert_allclose(weights, [[0.8, MIN_UNO_WEIGHT]], atol=1e-6)
    assert tape.gradient(weights, head.presence.bias.value) is None


ROLLOUTS, SENTENCES = (
    tf.constant([[[4, 5, 6, END], [7, END, 0, 0]]]),
    tf.constant([[8, 9, 4, 5, END]]),
)


def test_discriminator_scores_each_caption_at_its_own_length():
    discriminator = SequenceEncoder(CaptionerConfig(emb_dim=8, mem_dim=8), 10)
    output = run_discriminator(discriminator, ROLLOUTS, SENTENCES, 1, StatelessRng())
    logits, latent = discriminator(tf.constant([[7, END]]))
    expected = [*tf.math.log_sigmoid(logits[0]), 0, 0]
    np.testing.assert_allclose(output.rewards[0, 1], expected, atol=1e-5)
    np.testing.assert_allclose(output.latents[0, 1], latent[0], atol=1e-6)


def test_discriminator_losses_match_worked_values():
    """With a constant logit of log(3), the probability of "real" is 0.75."""
    discriminator = SequenceEncoder(CaptionerConfig(emb_dim=8, mem_dim=8), 10)
    discriminator.logit_head.kernel.assign(np.zeros((8, 1)))
    discriminator.logit_head.set_prior(np.array([0.75]))
    terms = run_discriminator(discriminator, ROLLOUTS, SENTENCES, 1, StatelessRng()).terms
    real_loss = -0.875 * np.log(0.75) - 0.125 * np.log(0.25)
    np.testing.assert_allclose(terms["real"], [5 * real_loss, 5], rtol=1e-5)
    np.testing.assert_allclose(terms["fake"], [-4 * np.log(0.25), 4], rtol=1e-5)
    np.testing.assert_allclose(terms["discriminator_accuracy"], [5, 9])


def test_word_noise_shuffles_locally_and_drops_a_tenth():
    sentences = tf.constant([[*range(4, 14), END, 0]] * 500)
    rng = BatchRng(tf.ones(2, tf.int64), 0, 1, 500)
    inputs = add_word_noise({"sentences": sentences}, rng)["input_tokens"].numpy()
    assert (inputs > END).sum() / 5000 == pytest.approx(0.9, abs=0.02)
    words = [row[: row.tolist().index(END)] for row in inputs]
    assert all((row > END).all() and len(set(row)) == len(row) for row in words)
    assert max((row[:, None] - row)[np.triu_indices(len(row))].max() for row in words) == 3
