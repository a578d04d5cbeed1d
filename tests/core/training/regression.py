"""A linear regression task, for tests of the training loop."""

import numpy as np
import tensorflow as tf

from tests.tiny_jobs import get_two_device_strategy
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.layers.dense import MixedDense
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.task import Mean, OptimizerSpec, Task

INPUTS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
CONFIG = TrainingConfig(batch_size=4, max_steps=12, save_checkpoint_steps=4, save_summary_steps=2)


def create_job(directory, device_count=1, precision="float32", jit_compile=False):
    strategy = get_two_device_strategy() if device_count > 1 else tf.distribute.get_strategy()
    return Job(directory, None, directory, DistributionContext(strategy, precision, jit_compile))


def create_regression_task(keep_prob=0.5, nan_step=-1, precision="float32", input_scale=1.0):
    """Examples have unequal weights, as captions of different lengths do."""
    model = MixedDense(3, 1, precision, "linear")

    def read_examples(indices):
        return ({"inputs": INPUTS[i] * input_scale, "weight": np.float32(i**2)} for i in indices)

    def compute_losses(batch, step):
        inputs = batch["inputs"] * tf.where(step.number == nan_step, np.nan, 1.0)
        predictions = model(step.rng.apply_dropout(inputs, keep_prob))[:, 0]
        errors = tf.square(predictions - 3 * inputs[:, 0])
        return {"error": Mean.from_values(errors, batch["weight"])}

    optimizers = [OptimizerSpec([model.kernel], 0.1), OptimizerSpec([model.bias], 0.01)]
    streams = {"points": Stream(np.arange(len(INPUTS)), read_examples)}
    return Task({"linear": model}, streams, compute_losses, {"error": 1.0}, optimizers)


def train_weights(job, create_task=create_regression_task, **settings):
    task, _ = train_task(job, "stage", create_task, CONFIG.model_copy(update=settings))
    return np.concatenate([np.ravel(weight.numpy()) for weight in task.models["linear"].weights])
