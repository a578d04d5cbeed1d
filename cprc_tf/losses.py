"""CPRC's equations, one value for each image. Views lie on axis 1, the original first."""

from typing import NamedTuple

import tensorflow as tf

from cprc_tf.settings import ConsistencyConfig


class ModalityOutputs(NamedTuple):
    """One modality of B images with K augmented views each."""

    embeddings: tf.Tensor
    """[B, K + 1, D]"""
    logits: tf.Tensor
    """[B, K + 1, C]"""


def compute_binary_cross_entropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Summed over the classes: [..., C] to [...]."""
    return tf.reduce_sum(tf.nn.softplus(logits) - targets * logits, -1)


def _compute_log_relations(predictions: tf.Tensor) -> tf.Tensor:
    """Eq. 6: one softmax over the negated distances of all pairs of views, [B, (K + 1)^2]."""
    differences = predictions[:, :, None] - predictions[:, None]
    # The square root has no gradient at 0, which the diagonal always is.
    distances = tf.sqrt(tf.reduce_sum(tf.square(differences), -1) + 1e-12)
    return tf.nn.log_softmax(tf.reshape(-distances, [tf.shape(distances)[0], -1]))


def compute_relation_consistency(image: tf.Tensor, sentence: tf.Tensor) -> tf.Tensor:
    """Eq. 5, from the probabilities [B, K + 1, C] of both modalities."""
    target, predicted = _compute_log_relations(image), _compute_log_relations(sentence)
    return tf.reduce_sum(tf.exp(target) * (target - predicted), -1)


def compute_confidence_gate(image_logits: tf.Tensor, tau: float) -> tf.Tensor:
    """Eq. 8: 1 where the original view's most likely class reaches `tau`, else 0."""
    return tf.cast(tf.reduce_max(tf.sigmoid(image_logits[:, 0]), -1) >= tau, tf.float32)


def compute_consistency_losses(
    image: ModalityOutputs, sentence: ModalityOutputs, config: ConsistencyConfig
) -> tuple[tf.Tensor, tf.Tensor]:
    """Eq. 4 for each view, [B, K + 1], and eq. 5, [B]; or their ablations."""
    if config.stop_targets:
        image = ModalityOutputs(*map(tf.stop_gradient, image))
    image_probabilities, sentence_probabilities = (
        tf.sigmoid(image.logits),
        tf.sigmoid(sentence.logits),
    )
    is_hard = config.prediction_consistency == "pseudo_label"
    targets = tf.cast(image_probabilities >= 0.5, tf.float32) if is_hard else image_probabilities
    match config.relation_consistency:
        case "relation":
            relation = compute_relation_consistency(image_probabilities, sentence_probabilities)
        case "augmentation":
            differences = sentence_probabilities[:, 1:] - tf.stop_gradient(
                sentence_probabilities[:, :1]
            )
            relation = tf.reduce_mean(tf.reduce_sum(tf.square(differences), -1), 1)
        case "embedding":
            relation = tf.reduce_mean(tf.square(sentence.embeddings - image.embeddings), [1, 2])
        case "semantic":
            relation = tf.reduce_mean(
                tf.square(sentence_probabilities - image_probabilities), [1, 2]
            )
    return compute_binary_cross_entropy(targets, sentence.logits), relation
