"""Stateless random numbers, with and without XLA."""

import numpy as np
import pytest
import tensorflow as tf

from wsuic_tf.core.distribution.rng import StatelessRng


def sample_all(seed):
    rng = StatelessRng(seed)
    mask = rng.apply_dropout(tf.ones(4001), 0.75)
    return (
        mask,
        rng.sample_uniform(4001),
        rng.fold_in(1).sample_uniform(4001),
        rng.sample_normal(4001),
    )


def test_xla_draws_the_same_numbers():
    seed = tf.constant([3, 5], tf.int64)
    compiled = tf.function(sample_all, jit_compile=True, autograph=False)(seed)
    np.testing.assert_allclose(compiled, sample_all(seed), atol=1e-4)


def test_draws_have_their_distribution_and_are_uncorrelated():
    seeds = tf.constant([[3, 5], [3, 6], [4, 5]], tf.int64)
    draws = np.concatenate([sample_all(seed) for seed in seeds])
    assert draws[:4].mean(1) == pytest.approx([1, 0.5, 0.5, 0], abs=0.04)
    assert draws[:4].var(1) == pytest.approx([1 / 3, 1 / 12, 1 / 12, 1], rel=0.07)
    assert np.abs(np.corrcoef(draws) - np.eye(12)).max() < 0.06
