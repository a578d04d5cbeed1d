"""Multi-label classification from image-level labels: the hold-out, a linear head, predictions."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from wsuic_tf.core.data.dataset import Dataset, Split
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.io.arrays import Batch, batch_indices, sample_evenly
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.core.layers.normalization import FeatureNormalization
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training import calibration
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.core.training.task import Mean, OptimizerSpec, Task, Terms, TrainingStep

type Predictor = Callable[[np.ndarray], np.ndarray]
"""Row indices [N] to probabilities [N, C]."""

_READ_BATCH_SIZE, _FEATURE_BATCH_SIZE = 1024, 128
_ADAPT_SAMPLE_SIZE = 4096
_MAX_TRAINING_CELL_COUNT = 64
_REFERENCE_FREQUENCY = 0.02
"""The class frequency at which the prior's standard deviation is `prior_std`."""


class LabeledImages:
    """The labelled rows of the `concept` split: `training_indices` and `held_out_indices`."""

    def __init__(self, data: Dataset, kind: Literal["objects", "relations"]) -> None:
        concepts, split = getattr(data, kind), data.split("concept")
        if concepts is None or split is None:
            raise UserError(f"the data has no labels of {kind}; run prepare again with --{kind}")
        indices = getattr(split, f"with_{kind}")
        if len(indices) < 2:
            raise UserError(f"--{kind} labels {len(indices)} image; label at least two")
        self.split, self.class_names, self._kind = split, concepts.names, kind
        self.held_out_indices = calibration.select_held_out_indices(indices, split.digests)
        self.training_indices = np.setdiff1d(indices, self.held_out_indices)
        batches = batch_indices(self.training_indices, _READ_BATCH_SIZE)
        counts = sum(self.read_targets(batch).sum(axis=0) for batch in batches)
        self.frequencies = np.float32((counts + 0.5) / (len(self.training_indices) + 1))

    def read_targets(self, indices: np.ndarray) -> np.ndarray:
        """Multi-hot uint8 [N, C]."""
        return np.array([self.split.annotations[index][self._kind] for index in indices], np.uint8)

    def sample_indices(self, max_count: int | None) -> np.ndarray:
        """At most `max_count` training indices, evenly spaced."""
        return sample_evenly(self.training_indices, max_count or len(self.training_indices))

    def validate(self, predict: Predictor) -> dict[str, float]:
        """For `Task.validate`."""
        indices = self.held_out_indices
        return calibration.compute_validation_metrics(predict(indices), self.read_targets(indices))

    def evaluate(self, predict: Predictor, threshold: float | None) -> dict[str, float]:
        """Held-out metrics at `threshold`, or at the calibrated threshold if it is None."""
        targets = self.read_targets(self.held_out_indices)
        probabilities = predict(self.held_out_indices)
        return calibration.compute_classification_metrics(probabilities, targets, threshold)


@register_model
class MultiLabelHead(ConfiguredModel):
    """A linear classifier on standardised features: [B, D] to float32 logits [B, C].

    On a grid [B, N, D] it is a multiple-instance classifier: an image's logit is the log of the
    mean exponential of its cells' logits, so a small object is not averaged away.
    """

    def __init__(self, feature_dim: int, class_count: int, name: str = "head") -> None:
        super().__init__({"feature_dim": feature_dim, "class_count": class_count}, name=name)
        self.feature_dim = feature_dim
        self.logits = keras.layers.Dense(
            class_count, kernel_initializer="zeros", dtype="float32", name="logits"
        )
        self.logits.build((None, feature_dim))
        self.normalization = FeatureNormalization(feature_dim, "normalization")

    @classmethod
    def load(cls, directory: Path, feature_dim: int, class_count: int) -> Self:
        head = cls(feature_dim, class_count)
        load_weights(head, directory / "head.safetensors")
        return head

    def adapt(self, sample: np.ndarray) -> None:
        """Centres features like `sample` [N, D], and scales them to a mean squared norm of 1.

        A scale per channel would amplify the nearly constant channels, and measures worse.
        """
        self.normalization.adapt(sample, self.feature_dim**-0.5)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        logits = self.logits(self.normalization(features))
        if logits.shape.rank == 2:
            return logits
        cell_count = tf.cast(tf.shape(logits)[1], tf.float32)
        return tf.reduce_logsumexp(logits, axis=1) - tf.math.log(cell_count)

    def compute_probabilities(self, features: np.ndarray) -> np.ndarray:
        return special.expit(self(features).numpy())

    def create_predictor(self, features: RecordTable) -> Predictor:
        """Reads a table of cached `pooled` or `grid` features."""

        def predict(indices: np.ndarray) -> np.ndarray:
            batches = _read_features(features, indices)
            return np.concatenate(list(map(self.compute_probabilities, batches)))

        return predict


def _read_features(features: RecordTable, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Batches of the table's only column."""
    for batch in batch_indices(indices, _FEATURE_BATCH_SIZE):
        (values,) = features.read_batch(batch).values()
        yield values


def _read_training_features(features: RecordTable, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Each image's vector [D], or a random subset of its cells that depends only on its index."""
    rows = itertools.chain.from_iterable(_read_features(features, indices))
    for index, values in zip(indices, rows, strict=True):
        if values.ndim == 2:
            order = np.random.default_rng(index).permutation(len(values))
            values = values[order[:_MAX_TRAINING_CELL_COUNT]]
        yield values


def compute_multilabel_loss(logits: tf.Tensor, targets: tf.Tensor) -> Mean:
    """The multi-label soft-margin loss: binary cross-entropy, averaged over images and classes."""
    losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), logits)
    return Mean.from_values(losses)


def train_head(
    job: Job,
    stage: str,
    features: RecordTable,
    labeled: LabeledImages,
    config: TrainingConfig,
    learning_rate: float,
    prior_std: float,
) -> MultiLabelHead:
    """Logistic regression on cached `pooled` or `grid` features, whose rows are the split's.

    The kernel has a Gaussian prior, so one setting suits thirty images and a hundred thousand.
    The prior is wider for rare classes, whose few positives would leave their weights near zero.
    """
    rows = _read_training_features(features, labeled.sample_indices(_ADAPT_SAMPLE_SIZE))
    sample = np.stack([np.atleast_2d(values)[0] for values in rows])
    class_stds = prior_std * (labeled.frequencies / _REFERENCE_FREQUENCY) ** -0.25

    def read_examples(indices: np.ndarray) -> Iterator[dict[str, Any]]:
        rows = _read_training_features(features, indices)
        for values, targets in zip(rows, labeled.read_targets(indices), strict=True):
            yield {"features": values, "targets": targets}

    def create_task() -> Task:
        head = MultiLabelHead(sample.shape[1], len(labeled.class_names))
        head.adapt(sample)
        head.logits.bias.assign(special.logit(labeled.frequencies))

        def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
            penalties = tf.reduce_sum(tf.square(head.logits.kernel / class_stds), axis=0)
            return {
                "labels": compute_multilabel_loss(head(batch["features"]), batch["targets"]),
                "prior": Mean.from_values(penalties),
            }

        return Task(
            models={"head": head},
            streams={"features": Stream(labeled.training_indices, read_examples)},
            compute_losses=compute_losses,
            loss_weights={"labels": 1.0, "prior": 0.5 / len(labeled.training_indices)},
            optimizers=[OptimizerSpec(head.trainable_weights, learning_rate)],
            validate=lambda: labeled.validate(head.create_predictor(features)),
        )

    return train_task(job, stage, create_task, config)[0].models["head"]


def write_predictions(
    job: Job, directory: Path, image_count: int, predict: Predictor, threshold: float
) -> None:
    """Writes a table of `probability` float32 [C] and `recognised` bool [C] for each image."""

    def produce_rows(indices: range) -> Iterator[Row]:
        for probability in predict(np.array(indices)).astype(np.float32):
            yield {"probability": probability, "recognised": probability > threshold}

    job.distribution.build_table(directory, image_count, produce_rows, "Labelling images")


def list_prediction_splits(data: Dataset) -> list[Split]:
    """The splits that get predictions: `train`, and `concept` if it is a separate one."""
    splits = (data.split("train"), data.split("concept"))
    return list({split.name: split for split in splits if split is not None}.values())
