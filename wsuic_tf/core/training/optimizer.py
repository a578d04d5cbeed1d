"""Keras optimizers and schedules for a stage's settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers import schedules

from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training.task import OptimizerSpec

_ADAM_EPSILON = 1e-8
_STAIRCASE_FACTOR, _POLYNOMIAL_POWER = 0.8, 0.9


class StageSchedule(schedules.LearningRateSchedule):
    """The decay that `config.schedule` names, times a linear warm-up that starts above zero."""

    def __init__(self, peak_rate: float, config: TrainingConfig | dict[str, Any]) -> None:
        self._peak_rate, self._config = peak_rate, TrainingConfig.model_validate(config)
        max_steps, decay_steps = self._config.max_steps, self._config.decay_steps
        self._decay = {
            "constant": lambda _: peak_rate,
            "cosine": schedules.CosineDecay(peak_rate, max_steps),
            "polynomial": schedules.PolynomialDecay(peak_rate, max_steps, 0.0, _POLYNOMIAL_POWER),
            "staircase": schedules.ExponentialDecay(
                peak_rate, decay_steps, _STAIRCASE_FACTOR, True
            ),
        }[self._config.schedule]

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        return self._decay(step) * tf.minimum(1.0, (step + 1) / (self._config.warmup_steps + 1))

    def get_config(self) -> dict[str, Any]:
        config = self._config.model_dump(include=set(TrainingConfig.model_fields))
        return {"peak_rate": self._peak_rate, "config": config}


class _LocalOptimizer(keras.optimizers.Optimizer):
    """Applies gradients that are already summed over the replicas, each replica to its own copy.

    Keras would clip each replica's gradients before it sums them, so the update would depend on
    the number of devices.
    """

    def _backend_update_step(
        self, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            _subtract_scaled(variable, rate, gradient)

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        if self.weight_decay:
            rate = self.learning_rate * self.weight_decay
            for variable in variables:
                if len(variable.shape) > 1:
                    _subtract_scaled(variable, rate, tf.identity(variable.value))

    @property
    def ema_momentum(self) -> tf.Tensor:
        """The average starts as the plain mean of the steps so far, not at the initial weights."""
        return tf.minimum(self._ema_momentum, 1 - 1 / tf.cast(self.iterations + 1, tf.float32))

    @ema_momentum.setter
    def ema_momentum(self, value: float) -> None:
        self._ema_momentum = float(value)

    def get_slots(self) -> dict[str, Sequence[keras.Variable]]:
        """The state that is kept for each model variable, in their order, by kind."""
        return {"average": self._model_variables_moving_average} if self.use_ema else {}


class LocalSGD(_LocalOptimizer, keras.optimizers.SGD):
    """Without momentum."""


class FusedAdam(_LocalOptimizer, keras.optimizers.Adam):
    """Adam as one op per variable, where Keras makes about ten passes over each."""

    def _backend_update_step(
        self, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        count = tf.cast(self.iterations + 1, tf.float32)
        beta_1, beta_2 = tf.constant(float(self.beta_1)), tf.constant(self.beta_2)
        scalars = {"beta1": beta_1, "beta2": beta_2, "lr": rate, "epsilon": self.epsilon}
        scalars |= {"beta1_power": beta_1**count, "beta2_power": beta_2**count}
        for gradient, variable in zip(gradients, variables, strict=True):
            index = self._get_variable_index(variable)
            tf.raw_ops.ResourceApplyAdam(
                var=variable.value.handle,
                m=self._momentums[index].value.handle,
                v=self._velocities[index].value.handle,
                grad=gradient,
                **scalars,
            )

    def get_slots(self) -> dict[str, Sequence[keras.Variable]]:
        return {"momentum": self._momentums, "velocity": self._velocities} | super().get_slots()


def _subtract_scaled(variable: keras.Variable, scale: tf.Tensor, values: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.value.handle, alpha=scale, delta=values)


def create_optimizer(
    spec: OptimizerSpec, config: TrainingConfig, precision: str
) -> keras.optimizers.Optimizer:
    """A built optimizer; in float16, with dynamic loss scaling. Call it in the strategy's scope."""
    options = {
        "learning_rate": StageSchedule(spec.learning_rate, config),
        "weight_decay": config.weight_decay,
        "global_clipnorm": config.clip_norm,
        "use_ema": bool(config.average_decay),
        "ema_momentum": config.average_decay,
    }
    if config.optimizer == "adam":
        optimizer = FusedAdam(beta_1=config.beta_1, epsilon=_ADAM_EPSILON, **options)
    else:
        optimizer = LocalSGD(**options)
    if precision == "float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(list(spec.variables))
    return optimizer


def get_optimizer_state(
    optimizer: keras.optimizers.Optimizer, index: int, weight_names: Sequence[str]
) -> Mapping[str, keras.Variable]:
    """The variables that resuming needs, by name. `weight_names` are those of its variables."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    state = {f"optimizer_{index}/iterations": inner.iterations}
    for kind, slots in inner.get_slots().items():
        state |= {f"{kind}/{name}": slot for name, slot in zip(weight_names, slots, strict=True)}
    return state
