"""Policy gradient with a self-critical baseline, and CIDEr-D as its reward."""

import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Captioner, EncoderOutput
from wsuic_tf.core.captioners.decoding import Decoder, sample_captions
from wsuic_tf.core.captioners.token_selection import build_logit_mask
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.settings import PolicyConfig
from wsuic_tf.core.text.vocabulary import END, PAD
from wsuic_tf.core.training.cross_entropy import compute_token_loss, run_teacher_forcing
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.task import Mean, Terms, TrainingStep


class CiderReward:
    """A `Task.host_reward`: CIDEr-D on token ids, with the training pairs' document frequencies.

    END counts as a word; without it, captions learn to stop at "with a".
    """

    def __init__(self, pairs: Pairs) -> None:
        self._cider = pairs.create_cider()

    def __call__(self, tokens: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Scores captions [B, S, T] against the arrays of `Pairs.read_references`; [B, S]."""

        def score_captions(*arrays: np.ndarray) -> np.ndarray:
            return self._cider.score(*arrays).astype(np.float32)

        arrays = [tokens, batch["references"], batch["reference_weights"]]
        rewards = tf.numpy_function(score_captions, arrays, tf.float32, False)
        return tf.stop_gradient(tf.ensure_shape(rewards, tokens.shape[:2]))


def sample_rollouts(
    captioner: Captioner,
    encoded: EncoderOutput,
    config: PolicyConfig,
    max_length: int,
    rng: StatelessRng,
) -> tf.Tensor:
    """Sampled captions [B, samples, T]; a greedy baseline's caption is appended to them."""
    decoder = Decoder.create(captioner, encoded, config.sample_temperature)
    return sample_captions(decoder, config.samples, max_length, rng, config.baseline == "greedy")


def compute_advantages(returns: tf.Tensor, baseline: str) -> tf.Tensor:
    """The `returns` [B, rollouts, ...] less the baseline: [B, samples, ...]."""
    if baseline == "greedy":
        return returns[:, :-1] - returns[:, -1:]
    other_mean = (tf.reduce_sum(returns, 1, keepdims=True) - returns) / (returns.shape[1] - 1)
    return returns - other_mean


def compute_policy_loss(
    captioner: Captioner,
    encoded: EncoderOutput,
    tokens: tf.Tensor,
    advantages: tf.Tensor,
    temperature: float,
) -> Mean:
    """-advantage x log p(token), per token of the samples [B, S, T].

    `advantages` is [B, S, T] or [B, S, 1]. The decoder runs without dropout and at `temperature`,
    as it did when it sampled, so these are the probabilities that the tokens were drawn with.
    """
    image_count, sample_count, length = ops.shape(tokens)
    flat_shape = [image_count * sample_count, length]
    advantages = tf.broadcast_to(tf.stop_gradient(advantages), ops.shape(tokens))
    tokens, advantages = tf.reshape(tokens, flat_shape), tf.reshape(advantages, flat_shape)
    hidden = run_teacher_forcing(captioner, encoded, tokens, StatelessRng())
    logit_bias = build_logit_mask(captioner.vocabulary_size)
    return compute_token_loss(
        captioner, hidden, tokens, advantages, temperature=temperature, logit_bias=logit_bias
    )


def compute_caption_length(tokens: tf.Tensor) -> Mean:
    is_word = (tokens != PAD) & (tokens != END)
    return Mean.from_values(tf.reduce_sum(tf.cast(is_word, tf.float32), -1))


def compute_self_critical_terms(
    captioner: Captioner,
    encoded: EncoderOutput,
    config: PolicyConfig,
    max_length: int,
    step: TrainingStep,
) -> Terms:
    """The loss (`caption`) and its logged terms, for a task with a `host_reward`."""
    rollouts = sample_rollouts(captioner, encoded, config, max_length, step.rng)
    rollouts, rewards = step.score_on_host(rollouts)
    samples = rollouts[:, : config.samples]
    advantages = compute_advantages(rewards, config.baseline)[..., None]
    temperature = config.sample_temperature
    return {
        "caption": compute_policy_loss(captioner, encoded, samples, advantages, temperature),
        "reward": Mean.from_values(rewards[:, : config.samples]),
        "length": compute_caption_length(samples),
    }
