"""The discriminator's losses and rewards, and the generator's policy gradient on token rewards."""

from typing import NamedTuple

import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Captioner, EncoderOutput
from wsuic_tf.core.captioners.decoding import pad_tokens
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.text.vocabulary import PAD
from wsuic_tf.core.training.self_critical import (
    compute_advantages,
    compute_caption_length,
    compute_policy_loss,
)
from wsuic_tf.core.training.task import Mean, Terms
from wsuic_tf.unpaired_captioning.sequence_encoder import SequenceEncoder
from wsuic_tf.unpaired_captioning.settings import AdversarialConfig

REAL_TARGET = 0.875
"""One-sided label smoothing."""
DISCRIMINATOR_LOSS_WEIGHTS = {"real": 1.0, "fake": 1.0}


class DiscriminatorOutput(NamedTuple):
    rewards: tf.Tensor
    """[B, rollouts, T]: the log-probability that the caption is real so far; 0 at padding."""
    latents: tf.Tensor
    """[B, rollouts, E]"""
    terms: Terms


def run_discriminator(
    discriminator: SequenceEncoder,
    rollouts: tf.Tensor,
    sentences: tf.Tensor,
    sample_count: int,
    rng: StatelessRng,
) -> DiscriminatorOutput:
    """Classifies `rollouts` [B, rollouts, T] and real `sentences` [N, L] in one pass.

    Only the first `sample_count` rollouts of each image count as fakes; the rest is the baseline.
    """
    image_count, rollout_count, length = ops.shape(rollouts)
    sentence_count, sentence_length = ops.shape(sentences)
    fake_count, max_length = image_count * rollout_count, tf.maximum(length, sentence_length)
    parts = tf.reshape(rollouts, [fake_count, length]), sentences
    tokens = tf.concat([pad_tokens(part, max_length) for part in parts], 0)
    tokens = tf.reshape(tokens, [fake_count + sentence_count, max_length])  # Static row count.
    logits, latents = discriminator.encode(tokens, rng)
    rollout_logits = tf.reshape(logits[:fake_count, :length], [image_count, rollout_count, length])
    fake, fake_mask = rollout_logits[:, :sample_count], rollouts[:, :sample_count] != PAD
    real, real_mask = logits[fake_count:, :sentence_length], sentences != PAD
    correct = Mean.from_values(fake < 0, fake_mask), Mean.from_values(real > 0, real_mask)
    terms = {
        "real": Mean.from_values(tf.nn.softplus(real) - REAL_TARGET * real, real_mask),
        "fake": Mean.from_values(tf.nn.softplus(fake), fake_mask),
        "discriminator_accuracy": Mean(*map(tf.add, *correct, strict=True)),
    }
    rewards = tf.where(rollouts != PAD, tf.math.log(tf.sigmoid(rollout_logits) + 1e-7), 0.0)
    latents = tf.reshape(latents[:fake_count], [image_count, rollout_count, latents.shape[-1]])
    return DiscriminatorOutput(tf.stop_gradient(rewards), latents, terms)


def compute_discounted_returns(rewards: tf.Tensor, discount: float) -> tf.Tensor:
    """Each step's return [..., T]: its reward plus the discounted later ones."""
    steps = tf.range(ops.shape(rewards)[-1], dtype=tf.float32)
    delay = steps[:, None] - steps
    return rewards @ tf.where(delay >= 0, discount ** tf.maximum(delay, 0.0), 0.0)


def compute_generator_terms(
    generator: Captioner,
    encoded: EncoderOutput,
    rollouts: tf.Tensor,
    token_rewards: tf.Tensor,
    caption_rewards: tf.Tensor | float,
    config: AdversarialConfig,
) -> Terms:
    """The `policy` loss of `rollouts` [B, rollouts, T], and its logged terms.

    `token_rewards` [B, rollouts, T] are discounted; `caption_rewards` [B, rollouts, 1] are not.
    """
    returns = compute_discounted_returns(token_rewards, config.discount) + caption_rewards
    advantages, limit = compute_advantages(returns, config.baseline), config.max_advantage
    samples, clipped = rollouts[:, : config.samples], tf.clip_by_value(advantages, -limit, limit)
    total = tf.reduce_sum(token_rewards, -1, keepdims=True) + caption_rewards
    return {
        "policy": compute_policy_loss(
            generator, encoded, samples, clipped, config.sample_temperature
        ),
        "reward": Mean.from_values(total[:, : config.samples]),
        "clipped_advantages": Mean.from_values(tf.abs(advantages) > limit, samples != PAD),
        "length": compute_caption_length(samples),
    }
