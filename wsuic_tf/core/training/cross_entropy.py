"""Cross-entropy on captions, with label smoothing and scheduled sampling."""

from collections.abc import Callable

import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import Captioner, EncoderOutput, prepend_start_token
from wsuic_tf.core.captioners.decoding import FREE_TOKEN, Decoder, fill_free_tokens
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.distribution.xla import is_compiling
from wsuic_tf.core.settings import CrossEntropyConfig
from wsuic_tf.core.text.vocabulary import END, PAD
from wsuic_tf.core.training.task import Mean, TrainingStep


def run_teacher_forcing(
    captioner: Captioner, encoded: EncoderOutput, targets: tf.Tensor, rng: StatelessRng
) -> tf.Tensor:
    """The hidden state [N, T, D] from which each of `targets` [N, T] is predicted."""
    # END predicts nothing, so as an input it is padding too.
    input_tokens = tf.where(targets != PAD, prepend_start_token(targets), PAD)
    return captioner.teacher_force(input_tokens, encoded, rng)


def compute_softmax_losses(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The cross-entropy [M] of `logits` [M, V] at `targets` [M].

    TensorFlow's own op is slower on a CPU; `benchmarks.speed --parts ablations` compares them.
    """
    indices = tf.stack([tf.range(ops.shape(targets)[0]), targets], 1)

    @tf.custom_gradient
    def compute_losses(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        margins = tf.reduce_max(logits, -1) - tf.gather_nd(logits, indices)
        with tf.control_dependencies([margins]):  # The ops below may then reuse their buffers.
            probabilities = tf.nn.softmax(logits)
        # The target's own probability can underflow; the largest cannot.
        losses = margins - tf.math.log(tf.reduce_max(probabilities, -1))

        def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([losses]):
                errors = tf.tensor_scatter_nd_sub(probabilities, indices, tf.ones_like(losses))
            return errors * upstream[:, None]

        return losses, compute_gradient

    return compute_losses(logits)


def compute_token_loss(
    captioner: Captioner,
    hidden: tf.Tensor,
    targets: tf.Tensor,
    token_weights: tf.Tensor | float = 1.0,
    smoothing: float = 0.0,
    temperature: float = 1.0,
    logit_bias: tf.Tensor | float = 0.0,
) -> Mean:
    """The mean, over the non-padding `targets` [N, T], of `token_weights` x the cross-entropy.

    `smoothing` moves that share of each target evenly to the other tokens.
    """
    mask = tf.cast(targets != PAD, tf.float32)
    token_count, weights = tf.reduce_sum(mask), tf.reshape(mask * token_weights, [-1])
    hidden, targets = tf.reshape(hidden, [-1, hidden.shape[-1]]), tf.reshape(targets, [-1])
    if not is_compiling():  # Padding gets no logits, which needs a data-dependent shape.
        rows = tf.where(tf.reshape(mask, [-1]))
        hidden, targets, weights = (tf.gather_nd(x, rows) for x in (hidden, targets, weights))
    logits = captioner.compute_logits(hidden, temperature, logit_bias)
    losses = compute_softmax_losses(logits, targets)
    if smoothing:
        target_logit, logit_sum = captioner.summarize_logits(hidden, targets)
        mean_other_logit = (logit_sum - target_logit) / (captioner.vocabulary_size - 1)
        losses += smoothing * (target_logit - mean_other_logit)
    return Mean(tf.reduce_sum(losses * weights), token_count)


def compute_caption_loss(
    captioner: Captioner, encoded: EncoderOutput, targets: tf.Tensor, rng: StatelessRng
) -> Mean:
    """Plain cross-entropy per token of `targets` [N, T]."""
    hidden = run_teacher_forcing(captioner, encoded, targets, rng)
    return compute_token_loss(captioner, hidden, targets)


def apply_scheduled_sampling(
    captioner: Captioner,
    encoded: EncoderOutput,
    targets: tf.Tensor,
    probability: tf.Tensor,
    rng: StatelessRng,
) -> tf.Tensor:
    """Replaces each word, with `probability`, by one that the model samples at its position."""
    is_replaced = rng.sample_uniform(*ops.shape(targets)) < probability
    forced = tf.where(is_replaced & (targets != PAD) & (targets != END), FREE_TOKEN, targets)
    return fill_free_tokens(Decoder.create(captioner, encoded), forced, rng)


def compute_cross_entropy(
    captioner: Captioner,
    encoded: EncoderOutput,
    targets: tf.Tensor,
    config: CrossEntropyConfig,
    step: TrainingStep,
) -> tuple[Mean, tf.Tensor]:
    """The loss per token of `targets` [N, T], and the hidden states [N, T, D] behind it."""
    tokens = targets
    if config.scheduled_sampling:
        progress = tf.cast(step.number, tf.float32) / config.max_steps
        probability = config.scheduled_sampling * progress
        tokens = apply_scheduled_sampling(captioner, encoded, targets, probability, step.rng)
    hidden = run_teacher_forcing(captioner, encoded, tokens, step.rng)
    return compute_token_loss(captioner, hidden, targets, smoothing=config.label_smoothing), hidden
