"""Decoding, on tables of probabilities whose best captions are known."""

import itertools
import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from wsuic_tf.core.captioners.decoding import (
    FREE_TOKEN,
    Decoder,
    beam_search,
    fill_free_tokens,
    sample_captions,
)
from wsuic_tf.core.captioners.token_selection import sample_tokens, select_top_k_tokens
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.text.vocabulary import END, START, UNKNOWN, Vocabulary

VOCABULARY = Vocabulary(["a", "the", "cat", "dog", "bus"])
GREEDY_COUNTEREXAMPLE = {
    "<S>": {"a": 0.6, "the": 0.4},
    "a": {"cat": 0.55, "dog": 0.45},
    "the": {"bus": 1.0},
}


def create_rng(seed=0):
    return StatelessRng(tf.constant([seed, 0], tf.int64))


def create_table_decoder(table, images=1):
    """The next word depends on the last one; a word without a row ends the caption."""
    logits = np.full((len(VOCABULARY),) * 2, -30, np.float32)
    for word, row in VOCABULARY.ids.items():
        for next_word, probability in table.get(word, {"</S>": 1.0}).items():
            logits[row, VOCABULARY.ids[next_word]] = math.log(probability)
    return Decoder(
        tf.constant(images),
        len(VOCABULARY),
        lambda *_: (),
        lambda tokens, _, state, logit_bias: (tf.gather(logits, tokens) + logit_bias, state),
    )


def decode_best_caption(table, beam_size, length=5, factor=0.0):
    tokens, scores = beam_search(create_table_decoder(table), beam_size, length, factor)
    return VOCABULARY.decode(tokens[0, 0].numpy()), math.exp(scores[0, 0])


def test_beam_search_finds_what_greedy_misses():
    assert decode_best_caption(GREEDY_COUNTEREXAMPLE, 1) == ("a cat", pytest.approx(0.33))
    assert decode_best_caption(GREEDY_COUNTEREXAMPLE, 2) == ("the bus", pytest.approx(0.4))


def test_length_normalization_prefers_the_longer_caption():
    table = {"<S>": {"cat": 0.55, "the": 0.45}, "the": {"bus": 1.0}}
    assert decode_best_caption(table, 2)[0] == "cat"
    assert decode_best_caption(table, 2, factor=1.0)[0] == "the bus"


def test_no_caption_is_empty_or_holds_an_unknown_word():
    table = {"<S>": {"</S>": 0.5, "<UNK>": 0.4, "dog": 0.1}}
    assert decode_best_caption(table, 3)[0] == "dog"
    assert not np.isin(
        sample_captions(create_table_decoder(table), 200, 5, create_rng())[..., 0], [END, UNKNOWN]
    ).any()


def test_finished_caption_outranks_a_truncated_one():
    table = {"<S>": {"a": 0.9, "dog": 0.1}, "a": {"a": 1.0}}
    assert decode_best_caption(table, 2)[0] == "dog"


@pytest.mark.parametrize("beam_size", [1, 2])
def test_only_repeatable_words_occur_twice(beam_size):
    table = {
        "<S>": {"a": 1.0},
        "a": {"cat": 0.7, "dog": 0.3},
        "cat": {"a": 0.9, "</S>": 0.1},
    }
    is_repeatable = np.isin(VOCABULARY.words, ["a"])
    tokens, scores = beam_search(create_table_decoder(table), beam_size, 9, 1.0, is_repeatable)
    assert VOCABULARY.decode(tokens[0, 0].numpy()) == "a cat a dog"
    assert math.exp(scores[0, 0]) == pytest.approx(0.7 * 0.9 * 0.3)


def test_wide_beam_equals_exhaustive_search_when_the_state_matters():
    """The state is a nest with a preallocated cache, as a Transformer's, and follows its beam."""
    size = len(VOCABULARY)
    logits = np.random.default_rng(0).normal(0, 2, (size, size, size)).astype(np.float32)

    def create_state(caption_count, max_length):
        return {"layer": [tf.zeros([caption_count, max_length], tf.int32)]}

    def step(tokens, position, state, logit_bias):
        (cache,) = state["layer"]
        context = tf.stack([cache[:, position - 1], tokens], 1)
        cache = tf.where(tf.range(4) == position, tokens[:, None], cache)
        return tf.gather_nd(logits, context) + logit_bias, {"layer": [cache]}

    def compute_log_probability(words):
        total, context = 0.0, (0, START)
        for word in [*words, END]:
            allowed = [*range(4, size)] + [END] * (context[1] != START)
            total += logits[context][word] - np.log(np.exp(logits[context][allowed]).sum())
            context = (context[1], word)
        return total

    decoder = Decoder(tf.constant(2), size, create_state, step)
    captions = [c for n in (1, 2, 3) for c in itertools.product(range(4, size), repeat=n)]
    expected = max(captions, key=compute_log_probability)
    tokens, scores = beam_search(decoder, 200, 4)
    assert VOCABULARY.decode(tokens[1, 0].numpy()) == VOCABULARY.decode(expected)
    assert float(scores[1, 0]) == pytest.approx(compute_log_probability(expected), abs=1e-4)


def test_samples_follow_the_table_and_the_greedy_caption_comes_last():
    tokens = sample_captions(
        create_table_decoder(GREEDY_COUNTEREXAMPLE), 4000, 5, create_rng(), greedy=True
    )[0].numpy()
    *samples, greedy = map(VOCABULARY.decode, tokens)
    assert greedy == "a cat"
    for caption, probability in {"a cat": 0.33, "a dog": 0.27, "the bus": 0.4}.items():
        assert samples.count(caption) / len(samples) == pytest.approx(probability, abs=0.025)


def test_token_sampling_matches_probabilities_across_groups():
    probabilities = np.zeros(150)
    probabilities[[0, 63, 64, 149]] = 0.1, 0.2, 0.3, 0.4
    logits = tf.constant(np.tile(np.log(probabilities + 1e-30), (8000, 1)), tf.float32)
    counts = np.bincount(sample_tokens(logits, create_rng()), minlength=150)
    np.testing.assert_allclose(counts / 8000, probabilities, atol=0.02)


def test_fill_free_tokens_keeps_forced_tokens():
    forced = tf.constant([[VOCABULARY.ids["the"], FREE_TOKEN, END, 0]])
    filled = fill_free_tokens(create_table_decoder(GREEDY_COUNTEREXAMPLE), forced, create_rng())
    assert filled.numpy().tolist() == [[*VOCABULARY.encode("the bus"), END, 0]]


@given(st.integers(5, 400), st.integers(1, 5), st.integers(0, 99), st.booleans())
def test_top_k_tokens_match_a_full_sort(size, count, seed, is_sorted):
    logits = np.random.default_rng(seed).normal(0, 3, (3, size)).astype(np.float32)
    if is_sorted:  # Then the best words share a group, which is the padded one.
        logits.sort()
    log_probabilities, tokens = select_top_k_tokens(tf.constant(logits), count)
    expected = np.argsort(-logits)[:, :count]
    np.testing.assert_array_equal(tokens, expected)
    log_softmax = special.log_softmax(logits, -1)
    np.testing.assert_allclose(
        log_probabilities, np.take_along_axis(log_softmax, expected, -1), atol=1e-4
    )
