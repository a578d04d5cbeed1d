"""The training step as a `tf.function` under a strategy, with or without XLA."""

import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training.optimizer import create_optimizer
from wsuic_tf.core.training.task import ScoreTokens, Task, Terms, TrainingStep

_MAX_TERMS = 64
type _Gradients = list[list[tf.Tensor]]
"""One list for each optimizer."""

# AutoGraph would double the time to trace.
_compile = functools.partial(tf.function, jit_compile=True, autograph=False)


def _sum_over_replicas[Nest](values: Nest) -> Nest:
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def _stack_terms(terms: Terms) -> tf.Tensor:
    """[2, terms]: the totals, then the sizes."""
    return tf.stack([tf.stack(term) for term in terms.values()], 1)


class Trainer:
    """Owns a task's optimizers and its step counter."""

    def __init__(
        self, task: Task, config: TrainingConfig, distribution: DistributionContext, seed: int
    ) -> None:
        self._task, self._config, self._seed = task, config, seed
        self._strategy = distribution.strategy
        self._is_distributed = self._strategy.num_replicas_in_sync > 1
        self._jit_compile = distribution.jit_compile and not (
            task.uses_collectives and self._is_distributed
        )
        self._term_names: list[str] = []
        with self._strategy.scope():
            self.optimizers = [
                create_optimizer(spec, config, distribution.precision) for spec in task.optimizers
            ]
            self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._term_sums = tf.Variable(tf.zeros([2, _MAX_TERMS]), trainable=False)
        self.input_seconds = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        """The time that the steps have waited for their batches."""
        self.train_step = tf.function(self._run_step, autograph=False)

    def run_steps(self, iterator: Iterator[Batch], step_count: int) -> dict[str, float]:
        """Returns the mean of each of the task's terms over the steps."""
        self._term_sums.assign(tf.zeros_like(self._term_sums))
        # A Python loop costs well under a millisecond per step, and handles SIGINT at once.
        for _ in range(step_count):
            self.train_step(iterator)
        totals, sizes = self._term_sums.numpy().tolist()
        terms = zip(self._term_names, totals, sizes, strict=False)
        return {name: total / size for name, total, size in terms if size != 0}

    def _run_step(self, iterator: Iterator[Batch]) -> None:
        strategy = self._strategy
        start_time = tf.timestamp()
        with tf.control_dependencies([start_time]):
            batch = next(iterator)
        with tf.control_dependencies(tf.nest.flatten(strategy.experimental_local_results(batch))):
            timed = self.input_seconds.assign_add(tf.timestamp() - start_time)
        with tf.control_dependencies([timed]):  # Or the clock could be read after the step.
            sums = strategy.run(self._run_replica_step, (batch,))
        self._term_sums.assign_add(strategy.experimental_local_results(sums)[0])
        self.step.assign_add(1)

    @tf.autograph.experimental.do_not_convert
    def _run_replica_step(self, batch: Batch) -> tf.Tensor:
        replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
        seed = tf.stack([self._seed + replica * 2**32, tf.identity(self.step)])
        # One backward pass serves all optimizers, so it uses the smallest of their loss scales.
        scales = [optimizer.scale_loss(1.0) for optimizer in self.optimizers]
        loss_scale = functools.reduce(tf.minimum, scales)
        if self._jit_compile:
            sums, gradients = self._compute_compiled_gradients(batch, seed, loss_scale)
        else:
            score = functools.partial(self._score_tokens, batch=batch)
            sums, gradients = self._compute_gradients(
                batch, seed, loss_scale, score, _sum_over_replicas
            )
        sums, gradients = _sum_over_replicas((sums, gradients))
        # An in-place update is only correct, and avoids a copy, once nothing reads the weights.
        with tf.control_dependencies(tf.nest.flatten(gradients)):
            for optimizer, scale, group in zip(self.optimizers, scales, gradients, strict=True):
                self._apply_gradients(optimizer, group, scale, loss_scale)
        return tf.pad(sums, [[0, 0], [0, _MAX_TERMS - sums.shape[1]]])

    def _apply_gradients(
        self,
        optimizer: keras.optimizers.Optimizer,
        gradients: list[tf.Tensor],
        own_scale: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> None:
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            gradients = [gradient * (own_scale / loss_scale) for gradient in gradients]
        if self._config.clip_value:  # Keras cannot clip both by value and by norm.
            limit = self._config.clip_value * own_scale
            gradients = [_clip_finite(gradient, limit, optimizer) for gradient in gradients]
        optimizer.apply(gradients)

    def _score_tokens(self, tokens: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        assert self._task.host_reward is not None
        return tokens, self._task.host_reward(tokens, batch)

    def _compute_terms(self, batch: Batch, seed: tf.Tensor, score: ScoreTokens) -> Terms:
        terms = self._task.compute_losses(batch, TrainingStep(StatelessRng(seed), seed[1], score))
        self._term_names = list(terms)
        return terms

    def _compute_gradients(
        self,
        batch: Batch,
        seed: tf.Tensor,
        loss_scale: tf.Tensor,
        score: ScoreTokens,
        get_global_sizes: Callable[[tf.Tensor], tf.Tensor],
    ) -> tuple[tf.Tensor, _Gradients]:
        """This replica's term sums [2, terms], and its share of the gradients."""
        with tf.GradientTape() as tape:
            terms = self._compute_terms(batch, seed, score)
            sums = tf.stop_gradient(_stack_terms(terms))
            sizes = dict(zip(terms, tf.unstack(get_global_sizes(sums[1])), strict=True))
            loss = tf.add_n([
                terms[name].total * tf.math.divide_no_nan(loss_scale * weight, sizes[name])
                for name, weight in self._task.loss_weights.items()
                if weight
            ])  # fmt: skip
        variables = [[v.value for v in spec.variables] for spec in self._task.optimizers]
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        return sums, tf.nest.map_structure(tf.convert_to_tensor, gradients)

    def _compute_compiled_gradients(
        self, batch: Batch, seed: tf.Tensor, loss_scale: tf.Tensor
    ) -> tuple[tf.Tensor, _Gradients]:
        """Splits the step around what XLA cannot compile: the host reward and the all-reduce.

        Each part traces the whole loss, and XLA removes whatever the part's results do not need.
        """
        scored, global_sizes = None, None
        if self._task.host_reward:
            scored = self._score_tokens(_compile(self._sample_tokens)(batch, seed), batch)

        @_compile
        def compute_sizes(batch: Batch, seed: tf.Tensor, scored: tf.Tensor) -> tf.Tensor:
            return _stack_terms(self._compute_terms(batch, seed, lambda _: scored))[1]

        @_compile
        def compute_gradients(
            batch: Batch, seed: tf.Tensor, scale: tf.Tensor, scored: tf.Tensor, sizes: tf.Tensor
        ) -> tuple[tf.Tensor, _Gradients]:
            return self._compute_gradients(
                batch, seed, scale, lambda _: scored, lambda own: own if sizes is None else sizes
            )

        if self._is_distributed:
            global_sizes = _sum_over_replicas(compute_sizes(batch, seed, scored))
        return compute_gradients(batch, seed, loss_scale, scored, global_sizes)

    def _sample_tokens(self, batch: Batch, seed: tf.Tensor) -> tf.Tensor:
        """The tokens that the losses pass to `TrainingStep.score_on_host`."""
        recorded = []

        def record_tokens(tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            recorded.append(tokens)
            return tokens, tf.zeros_like(tokens[..., 0], tf.float32)

        self._compute_terms(batch, seed, record_tokens)
        (tokens,) = recorded
        return tokens


def _clip_finite(
    gradient: tf.Tensor, limit: tf.Tensor, optimizer: keras.optimizers.Optimizer
) -> tf.Tensor:
    """Clips to `limit`, but leaves an overflow for the loss scaling to detect."""
    clipped = tf.clip_by_value(gradient, -limit, limit)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return tf.where(tf.math.is_finite(gradient), clipped, gradient)
    return clipped
