"""What a method gives the training loop: streams of examples, and the losses of one replica."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch


class Mean(NamedTuple):
    """A sum and its count. The loop divides once, by the count over all replicas."""

    total: tf.Tensor
    size: tf.Tensor

    @classmethod
    def from_values(cls, values: tf.Tensor, weights: tf.Tensor | None = None) -> Mean:
        """The mean of `values`, weighted or masked by `weights` of the same shape."""
        values = tf.cast(values, tf.float32)
        weights = tf.ones_like(values) if weights is None else tf.cast(weights, tf.float32)
        return cls(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


type Terms = dict[str, Mean]
type ScoreTokens = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class TrainingStep(NamedTuple):
    """What the losses of one replica may depend on, besides the batch and the weights."""

    rng: StatelessRng
    number: tf.Tensor
    """int64, from 0."""
    score_on_host: ScoreTokens
    """Sampled tokens [B, S, T] to those tokens and the `Task.host_reward` [B, S] of each caption.

    Call it at most once, and use the returned tokens: under XLA, the step is split here.
    """


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """One optimizer, with its own gradient clipping."""

    variables: Sequence[keras.Variable]
    learning_rate: float


@dataclasses.dataclass(frozen=True)
class Task:
    """Something to train.

    Attributes:
        models: Every network whose weights change, by name. They are checkpointed and restored.
        streams: The examples, by a name that is unique within the task.
        compute_losses: Named means for one replica's batch, all of which are logged. It is traced.
        loss_weights: The loss is the weighted sum of these terms. A term must stop the gradient
            to any variable that it should not train.
        optimizers: Disjoint groups of the models' variables.
        validate: Metrics for the current weights, run eagerly. The checkpoint with the highest
            `score` is kept; without one, the last. `score` is not displayed, so return that metric
            under its own name too.
        validate_initial: Whether the initial weights compete too, as they should in fine-tuning.
        host_reward: (tokens [B, S, T], batch) to rewards [B, S]; it is never compiled.
        uses_collectives: Whether `compute_losses` communicates between replicas. Such a step is
            compiled only on a single device.
    """

    models: Mapping[str, keras.layers.Layer]
    streams: Mapping[str, Stream]
    compute_losses: Callable[[Batch, TrainingStep], Terms]
    loss_weights: Mapping[str, float]
    optimizers: Sequence[OptimizerSpec]
    validate: Callable[[], dict[str, float]] | None = None
    validate_initial: bool = False
    host_reward: Callable[[tf.Tensor, Batch], tf.Tensor] | None = None
    uses_collectives: bool = False
