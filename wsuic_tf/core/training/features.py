"""What a captioner is trained on: cached encoder features, region features, or other vectors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.architectures import ARCHITECTURES
from wsuic_tf.core.data.dataset import Split
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.jobs.feature_cache import View
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import EncoderConfig, Recipe

_INFERENCE_BATCH_SIZE = 128


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """Features by row index. They need not come from images.

    Attributes:
        indices: The rows that may be read.
        read_batch: Row indices [B] to float16 `pooled` [B, F] and, optionally, `grid` [B, R, F].
        split: The images of those rows, if there are any, for the report.
        has_padded_regions: Whether R varies between rows.
    """

    indices: np.ndarray
    read_batch: Callable[[np.ndarray], Batch]
    split: Split | None = None
    has_padded_regions: bool = False

    @functools.cached_property
    def signature(self) -> dict[str, tf.TensorSpec]:
        sample = self.read_batch(self.indices[:1])
        shapes = {kind: [None, *values.shape[1:]] for kind, values in sample.items()}
        for kind, axis in self.trimmed_axes.items():
            if kind in shapes:
                shapes[kind][axis] = None
        return {kind: tf.TensorSpec(shapes[kind], sample[kind].dtype) for kind in sample}

    @property
    def feature_dim(self) -> int:
        return self.signature["pooled"].shape[-1]

    @property
    def trimmed_axes(self) -> dict[str, int]:
        """For `Stream.trimmed_axes`."""
        return {"grid": -2} if self.has_padded_regions else {}

    def iterate_batches(self, indices: np.ndarray) -> Iterator[Batch]:
        return map(self.read_batch, batch_indices(indices, _INFERENCE_BATCH_SIZE))


def get_encoder_config(job: Job, recipe: Recipe) -> EncoderConfig | None:
    """None where the captioner reads the data directory's region features."""
    uses_regions = recipe.use_regions and job.train_split.regions is not None
    return None if uses_regions else recipe.encoder


def load_image_features(
    job: Job,
    recipe: Recipe,
    split: Split,
    indices: np.ndarray | None = None,
    view: View | None = None,
    with_grid: bool = False,
) -> FeatureSource:
    """Encodes the images at `indices` (by default all) unless they are cached.

    `grid` is included if the recipe's captioner uses attention, or `with_grid`.
    """
    encoder = get_encoder_config(job, recipe)
    rows = np.arange(len(split)) if indices is None else np.sort(indices)
    with_grid |= ARCHITECTURES[recipe.captioner.architecture].uses_attention
    if encoder is None:
        return FeatureSource(rows, functools.partial(_read_regions, split, with_grid), split, True)
    cached = job.get_feature_cache(encoder).get_features(split, view, rows)

    def read_batch(indices: np.ndarray) -> Batch:
        positions = np.searchsorted(rows, indices)
        grid = cached.grid.read_batch(positions) if with_grid else {}
        return cached.pooled.read_batch(positions) | grid

    return FeatureSource(rows, read_batch, split)


def _read_regions(split: Split, with_grid: bool, indices: np.ndarray) -> Batch:
    assert split.regions is not None
    grid = split.regions.read_batch(indices)["grid"]
    counts = np.maximum(grid.any(-1).sum(-1, keepdims=True), 1)
    pooled = (grid.sum(1, dtype=np.float32) / counts).astype(np.float16)
    return {"pooled": pooled} | ({"grid": grid} if with_grid else {})
