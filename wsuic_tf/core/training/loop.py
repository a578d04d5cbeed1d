"""The one training loop: resume, log, validate, checkpoint, and keep the best weights."""

import collections
import contextlib
import json
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from wsuic_tf.core.data.input_pipeline import InputPipeline
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.io.console import log, show_progress
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import make_temporary_path, remove_path, write_json, write_text
from wsuic_tf.core.io.weights import load_weights, save_weights
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.job_files import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    TIMING_FILE,
    VALIDATION_PREFIX,
)
from wsuic_tf.core.metrics.display import SELECTION_KEY, format_metrics, scale_metrics
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training.checkpoint import TrainingState, copy_to_numpy
from wsuic_tf.core.training.task import Task
from wsuic_tf.core.training.trainer import Trainer


def train_task(
    job: Job, stage: str, create_task: Callable[[], Task], config: TrainingConfig
) -> tuple[Task, dict[str, Any]]:
    """Trains `stage`, continuing from its checkpoint if it has one.

    The best weights end up in the task's models and in `<stage>/<model>.safetensors`. Returns
    the task and the validation metrics of those weights, with their `step`.
    """
    job.time_estimator.start_loop(config)
    keras.utils.set_random_seed(job.seed)
    with job.distribution.strategy.scope():
        task = create_task()
    return task, _TrainingRun(job, stage, task, config).train()


class _TrainingRun:
    def __init__(self, job: Job, stage: str, task: Task, config: TrainingConfig) -> None:
        self.stage, self.task, self.config = stage, task, config
        self.distribution, self.directory = job.distribution, job.get_stage_directory(stage)
        self.time_estimator = job.time_estimator
        self.seed = zlib.crc32(f"{stage} {job.seed}".encode())
        self.trainer = Trainer(task, config, job.distribution, self.seed)
        self.state = TrainingState(task, self.trainer)
        self.progress = self.state.restore(self.directory / CHECKPOINT_FILE)
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.summary_writer = (
            tf.summary.create_file_writer(str(self.directory / "tensorboard"))
            if job.distribution.is_chief
            else tf.summary.create_noop_writer()
        )

    def train(self) -> dict[str, Any]:
        step = int(self.trainer.step.numpy())
        if step:
            log.info("%s: resuming at step %d", self.stage, step)
        elif self.task.validate_initial:
            self._validate(0)
        if step < self.config.max_steps:
            with self._open_input(step) as iterator:
                self._run_steps(iterator, step)
        self.summary_writer.close()
        self._save_best_weights()
        self.seconds["waiting_for_input"] = float(self.trainer.input_seconds.numpy())
        self.distribution.run_on_chief(
            lambda: write_json(self.directory / TIMING_FILE, self.seconds)
        )
        return dict(self.progress.best_metrics)

    @contextlib.contextmanager
    def _open_input(self, first_step: int) -> Iterator[Iterator[Batch]]:
        """The stage's example records exist only while it trains."""
        config = self.config
        directory = make_temporary_path(self.directory / "examples", is_shared=True)
        self.distribution.run_on_chief(lambda: remove_path(directory))
        with self._measure_time("writing_examples"):
            sizes = config.batch_size, config.max_steps
            pipeline = InputPipeline(
                self.task.streams, directory, *sizes, self.seed, self.distribution
            )
        with self._measure_time("tracing"):
            iterator = pipeline.create_iterator(first_step)
        yield iterator
        self.distribution.run_on_chief(lambda: remove_path(directory))

    def _run_steps(self, iterator: Iterator[Batch], first_step: int) -> None:
        config, step = self.config, first_step
        periods = (config.save_summary_steps, config.save_checkpoint_steps)
        with show_progress(None, self.stage, config.max_steps, step, "step") as bar:
            while step < config.max_steps:
                # The first step is timed separately: it traces the graph and loads the examples.
                is_first = step == first_step
                end = min(config.max_steps, *((step // n + 1) * n for n in periods))
                end = step + 1 if is_first else end
                with self._measure_time("tracing" if is_first else "steps"):
                    means = self.trainer.run_steps(iterator, end - step)
                if is_first:
                    self.trainer.input_seconds.assign(0)
                self._require_finite(means.values(), end)
                if end == 1 or not is_first:
                    self._record_metrics(end, means)
                if end % config.save_checkpoint_steps == 0 or end == config.max_steps:
                    self._validate_and_checkpoint(end)
                losses = {name: means[name] for name in self.task.loss_weights if name in means}
                bar.set_postfix(losses, refresh=False)
                bar.update(end - step)
                self.time_estimator.record_step(end)
                step = end

    @contextlib.contextmanager
    def _measure_time(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start

    def _require_finite(self, values: Iterable[float], step: int) -> None:
        if not all(map(math.isfinite, values)):
            raise UserError(
                f"{self.stage}: the loss is not finite at step {step}; the last good checkpoint "
                "is kept. Lower the learning rate or use --precision=float32"
            )

    def _record_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.progress.history.append({"step": step, **metrics})
        with self.summary_writer.as_default(step):
            for name, value in scale_metrics(metrics).items():
                tf.summary.scalar(name, value)

    def _validate_and_checkpoint(self, step: int) -> None:
        # The loss was computed before the last update, which may itself have overflowed.
        self._require_finite((np.sum(w.numpy()) for w in self.state.weights.values()), step)
        with self._use_averaged_weights():
            self._validate(step)
        with self._measure_time("checkpoints"):
            self.distribution.run_on_chief(self._write_checkpoint)

    def _write_checkpoint(self) -> None:
        lines = "".join(json.dumps(entry) + "\n" for entry in self.progress.history)
        write_text(self.directory / HISTORY_FILE, lines)
        self.state.save(self.directory / CHECKPOINT_FILE, self.progress)

    @contextlib.contextmanager
    def _use_averaged_weights(self) -> Iterator[None]:
        weights, averages = self.state.weights, self.state.averages
        trained = copy_to_numpy({name: weights[name] for name in averages})
        for name, average in averages.items():
            weights[name].assign(average.numpy())
        yield
        for name, value in trained.items():
            weights[name].assign(value)

    def _validate(self, step: int) -> None:
        with self._measure_time("validation"):
            metrics = self.task.validate() if self.task.validate else {}
        metrics = {name: float(value) for name, value in metrics.items()}
        if metrics:
            self._record_metrics(step, {VALIDATION_PREFIX + name: v for name, v in metrics.items()})
        if description := format_metrics(metrics):
            log.info("%s step %d: %s", self.stage, step, description)
        best_score = self.progress.best_metrics.get(SELECTION_KEY, -math.inf)
        if metrics.get(SELECTION_KEY, math.inf) >= best_score:
            self.progress.best_metrics = {"step": step, **metrics}
            self.progress.best_weights = copy_to_numpy(self.state.weights)

    def _save_best_weights(self) -> None:
        """Every worker ends with the weights that the chief selected."""
        paths = {name: self.directory / f"{name}.safetensors" for name in self.task.models}
        for name, weight in self.state.weights.items():
            weight.assign(self.progress.best_weights[name])

        def save_models() -> None:
            for name, model in self.task.models.items():
                save_weights(model, paths[name])

        self.distribution.run_on_chief(save_models)
        if not self.distribution.is_chief:
            for name, model in self.task.models.items():
                load_weights(model, paths[name])
