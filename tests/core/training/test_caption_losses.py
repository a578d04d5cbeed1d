"""Cross-entropy and policy-gradient losses against their dense definitions."""

import numpy as np
import pytest
import tensorflow as tf

from tests.core.captioners.examples import (
    FEATURES,
    TARGETS,
    VOCABULARY_SIZE,
    create_captioner,
    run_steps,
)
from wsuic_tf.core.captioners.token_selection import build_logit_mask
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.captioning import detect_mode_collapse
from wsuic_tf.core.training.cross_entropy import (
    apply_scheduled_sampling,
    compute_softmax_losses,
    compute_token_loss,
)
from wsuic_tf.core.training.pairs import Pairs, append_end_token, build_pair_row, sample_targets
from wsuic_tf.core.training.self_critical import (
    CiderReward,
    compute_advantages,
    compute_policy_loss,
)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("tie_embedding", [False, True])
def test_label_smoothing_matches_the_dense_target(tie_embedding, jit_compile):
    captioner = create_captioner("lstm", tie_embedding=tie_embedding)
    hidden, weights = run_steps(captioner), tf.reshape(tf.range(16.0), [4, 4])
    loss = tf.function(
        lambda: compute_token_loss(captioner, hidden, TARGETS, weights, smoothing=0.2),
        jit_compile=jit_compile,
        autograph=False,
    )()
    dense = tf.one_hot(TARGETS, VOCABULARY_SIZE, 0.8, 0.2 / (VOCABULARY_SIZE - 1))
    losses = tf.nn.softmax_cross_entropy_with_logits(dense, captioner.compute_logits(hidden))
    assert float(loss.total) == pytest.approx(np.sum((losses * weights)[TARGETS > 0]), rel=1e-5)
    assert loss.size == 13


def test_scheduled_sampling_replaces_words_and_keeps_end_tokens():
    captioner = create_captioner("lstm")
    encoded, targets = captioner.encode(FEATURES, StatelessRng()), TARGETS.numpy()

    def sample_inputs(probability):
        rng = StatelessRng(tf.ones(2, tf.int64))
        return apply_scheduled_sampling(captioner, encoded, TARGETS, probability, rng).numpy()

    np.testing.assert_array_equal(sample_inputs(0.0), targets)
    is_word, sampled = targets > END, sample_inputs(1.0)
    np.testing.assert_array_equal(sampled[~is_word], targets[~is_word])
    assert (sampled[is_word] != targets[is_word]).any()


def test_policy_loss_weights_log_probabilities_up_to_the_end_token():
    captioner = create_captioner("lstm")
    encoded, advantages = captioner.encode(FEATURES, StatelessRng()), np.float32([1, -2, 0.5, 0])
    samples = tf.reshape(TARGETS, [2, 2, 4])
    loss = compute_policy_loss(captioner, encoded, samples, advantages.reshape(2, 2, 1), 0.5)
    logits = 2 * captioner.compute_logits(run_steps(captioner)) + build_logit_mask(VOCABULARY_SIZE)
    log_probabilities = tf.gather(tf.nn.log_softmax(logits), TARGETS, batch_dims=2).numpy()
    expected = -(log_probabilities * advantages[:, None])[TARGETS.numpy() > 0].sum()
    assert float(loss.total) == pytest.approx(expected, abs=1e-4)
    assert loss.size == 13


def test_advantages_under_both_baselines():
    rewards = tf.constant([[1.0, 2.0, 6.0]])
    np.testing.assert_allclose(compute_advantages(rewards, "greedy"), [[-5, -4]])
    np.testing.assert_allclose(compute_advantages(rewards, "mean"), [[-3, -1.5, 4.5]])


def test_truncated_caption_gets_no_end_token():
    words = np.array([[4, 5, 6, 7], [4, 0, 0, 0], [0, 0, 0, 0]])
    assert append_end_token(words, 3).tolist() == [[4, 5, 6], [4, END, 0], [0, 0, 0]]


@pytest.mark.parametrize("uniform", [0.0, 0.5, 0.999999])
def test_targets_are_sampled_in_proportion_to_their_weights(uniform):
    references, weights = tf.constant([[[4], [5], [6], [0]]]), tf.constant([[0.25, 0, 0.75, 0]])
    targets = sample_targets(references, weights, 4, tf.constant([uniform]))
    assert targets.numpy().ravel().tolist() == [4, 6, 6, 6]


def test_cider_reward_counts_the_end_token(tmp_path):
    captions = [[4, 5, 6, 7], [8, 9, 10], [11, 12]]
    write_table(tmp_path / "pairs", (build_pair_row([np.array(words)]) for words in captions))
    pairs = Pairs.open(tmp_path / "pairs", 8)
    candidates = tf.constant([[[4, 5, 6, 7, END], [4, 5, 6, 7, 0], [8, 9, 10, END, 0]]])
    rewards = CiderReward(pairs)(candidates, pairs.read_references(np.array([0])))
    finished, truncated, unrelated = rewards[0].numpy()
    assert finished == pytest.approx(10) and finished > truncated > unrelated == 0


def test_mode_collapse_is_one_caption_for_nearly_every_image():
    assert detect_mode_collapse(["a dog"] * 19 + ["a cat"])
    assert not detect_mode_collapse(["a dog", "a cat"] * 10)


@pytest.mark.parametrize("scale", [1, 200])
def test_softmax_losses_equal_tensorflows_even_where_the_probability_underflows(scale):
    logits = tf.constant(np.random.default_rng(0).normal(0, scale, (6, 40)), tf.float32)
    targets = tf.constant([0, 39, 7, 7, 20, 3])

    @tf.function(autograph=False)
    def compute_with_gradient(compute_losses):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = compute_losses(logits, targets) * tf.range(-2.0, 4.0)
        return losses, tape.gradient(losses, logits)

    expected = compute_with_gradient(
        lambda logits, labels: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    )
    for pair in zip(compute_with_gradient(compute_softmax_losses), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
