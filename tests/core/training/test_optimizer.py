"""The optimizers against stock Keras, and the schedules against worked values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.regression import INPUTS
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training.optimizer import StageSchedule, create_optimizer
from wsuic_tf.core.training.task import OptimizerSpec


@pytest.mark.parametrize(
    ("name", "reference_class", "options"),
    [("adam", keras.optimizers.Adam, {"epsilon": 1e-8}), ("sgd", keras.optimizers.SGD, {})],
)
def test_update_with_clipping_and_decay_matches_keras(name, reference_class, options):
    actual, expected = ([keras.Variable(INPUTS), keras.Variable(INPUTS[0])] for _ in range(2))
    config = TrainingConfig(optimizer=name, schedule="constant", clip_norm=1.0, weight_decay=0.1)
    optimizer = create_optimizer(OptimizerSpec(actual, 0.05), config, "float32")
    reference = reference_class(0.05, weight_decay=0.1, global_clipnorm=1.0, **options)
    reference.exclude_from_weight_decay(expected[1:])
    for _ in range(5):
        optimizer.apply([tf.sin(variable.value) for variable in actual])
        reference.apply([tf.sin(variable.value) for variable in expected], expected)
    for actual_variable, expected_variable in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_variable.numpy(), expected_variable.numpy(), atol=1e-5)


def test_moving_average_starts_as_the_plain_mean():
    variable = keras.Variable([0.0])
    config = TrainingConfig(optimizer="sgd", schedule="constant", average_decay=0.75)
    optimizer = create_optimizer(OptimizerSpec([variable], 1.0), config, "float32")
    averages = []
    for _ in range(5):  # The variable takes the values 1 to 5.
        optimizer.apply([tf.constant([-1.0])])
        averages.append(optimizer.get_slots()["average"][0].numpy().item())
    assert averages == pytest.approx([1, 1.5, 2, 2.5, 0.75 * 2.5 + 0.25 * 5])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant"}, [2, 2, 2]),
        ({"schedule": "cosine"}, [2, 1 + 0.5**0.5, 1]),
        ({"schedule": "polynomial"}, [2, 2 * 0.75**0.9, 2 * 0.5**0.9]),
        ({"schedule": "staircase", "decay_steps": 20}, [2, 1.6, 1.28]),
        ({"schedule": "constant", "warmup_steps": 39}, [0.05, 1.3, 2]),
    ],
)
def test_schedule_values(settings, expected):
    schedule = StageSchedule(2.0, TrainingConfig(max_steps=100, **settings))
    restored = StageSchedule.from_config(schedule.get_config())
    assert [float(restored(step)) for step in (0, 25, 50)] == pytest.approx(expected, rel=1e-5)
