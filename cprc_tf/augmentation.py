"""The K augmented views of an image (eq. 3): of its pixels or, far cheaper, of its grid cells."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from keras import ops
from PIL import Image

from cprc_tf.pixel_views import GREY, create_pixel_view
from cprc_tf.settings import CprcRecipe
from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch, split_batch
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.feature_cache import compute_view_seed
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.pixels.decoding import decode_image
from wsuic_tf.core.report.pictures import THUMBNAIL_SIZE, Card
from wsuic_tf.core.training.features import get_encoder_config, load_image_features

_REPORT_IMAGES = 3
_MASKED_REGION_SHARE = 0.25


def sample_cell_masks(uniform: tf.Tensor, is_square: bool) -> tf.Tensor:
    """Which of R cells each view keeps, bool [B, K, R], from `uniform` [B, K, R].

    A square grid loses a block of half its side; regions, which have no layout, a random quarter.
    """
    cell_count = uniform.shape[-1]
    side = math.isqrt(cell_count)
    if not is_square or side < 2:
        return (uniform >= _MASKED_REGION_SHARE) | (tf.range(cell_count) == 0)
    block = side // 2
    offsets = tf.range(side) - tf.cast(uniform[..., :2, None] * (side - block + 1), tf.int32)
    rows, columns = tf.unstack((offsets >= 0) & (offsets < block), axis=-2)
    return ~tf.reshape(rows[..., :, None] & columns[..., None, :], uniform.shape)


def _compute_mean_cell(grid: tf.Tensor) -> tf.Tensor:
    is_real = tf.cast(tf.reduce_max(tf.abs(grid), -1, keepdims=True) > 0, tf.float32)
    return tf.reduce_sum(grid, -2) / tf.maximum(tf.reduce_sum(is_real, -2), 1.0)


class AugmentedViews:
    """Batches of images, each followed by its K views."""

    def __init__(self, job: Job, recipe: CprcRecipe, indices: np.ndarray) -> None:
        self._config = config = recipe.consistency
        self._indices, self._split = indices, job.train_split
        self._is_square = get_encoder_config(job, recipe) is not None
        self._masks_cells = config.augmentation == "cells"
        if not (self._masks_cells or self._is_square):
            raise UserError(
                f"augmentation={config.augmentation} requires pixels, but the captioner reads "
                "region features; set augmentation=cells"
            )
        view_indices = () if self._masks_cells else range(config.views)
        self._pixel_views = [create_pixel_view(config.augmentation, i) for i in view_indices]
        self._sources = [
            load_image_features(job, recipe, self._split, indices, view, with_grid=True)
            for view in [None, *self._pixel_views]
        ]

    def create_stream(self) -> Stream:
        def read_batch(indices: np.ndarray) -> Batch:
            views = [source.read_batch(indices) for source in self._sources]
            return {f"view_{kind}": np.stack([v[kind] for v in views], 1) for kind in views[0]}

        def add_cell_masks(batch: Batch, rng: BatchRng) -> Batch:
            if not self._masks_cells:
                return batch
            uniform = rng.sample_uniform(self._config.views, batch["view_grid"].shape[2])
            masks = sample_cell_masks(uniform, self._is_square)
            is_original = tf.ones_like(masks[:, :1])
            return batch | {"view_masks": tf.concat([is_original, masks], 1)}

        return Stream(
            self._indices,
            lambda indices: split_batch(read_batch(indices)),
            add_cell_masks,
            {f"view_{kind}": axis for kind, axis in self._sources[0].trimmed_axes.items()},
            self._config.undescribed_batch_size,
        )

    def compute_features(self, batch: Batch) -> dict[str, tf.Tensor]:
        """A batch of the stream as the features of B x (K + 1) images."""
        pooled, grid = (tf.cast(batch[name], tf.float32) for name in ("view_pooled", "view_grid"))
        image_count, _, cell_count, width = ops.shape(grid)
        if self._masks_cells:
            masks = tf.cast(batch["view_masks"][..., :cell_count, None], tf.float32)
            original, grid = grid, grid * masks
            pooled += _compute_mean_cell(grid) - _compute_mean_cell(original)
        view_count = image_count * (self._config.views + 1)
        return {
            "pooled": tf.reshape(pooled, [view_count, width]),
            "grid": tf.reshape(grid, [view_count, cell_count, width]),
        }

    def build_cards(self) -> Iterator[Card]:
        """A few images with their views, for the report."""
        for index in self._indices[:_REPORT_IMAGES] if self._is_square else ():
            pixels = decode_image(self._split.images[index]["image"], THUMBNAIL_SIZE)
            digest = self._split.digests[index]
            views = [v.transform(pixels, compute_view_seed(digest, v)) for v in self._pixel_views]
            if self._masks_cells:
                cell_count = self._sources[0].signature["grid"].shape[1]
                uniform = np.random.default_rng(index).random((self._config.views, cell_count))
                side = math.isqrt(cell_count)
                coordinates = np.arange(THUMBNAIL_SIZE) * side // THUMBNAIL_SIZE
                cells = coordinates[:, None, None] * side + coordinates[:, None]
                masks = sample_cell_masks(tf.constant(uniform), is_square=True).numpy()
                views = [np.where(mask[cells], pixels, GREY) for mask in masks]
            pictures = [Image.fromarray(np.asarray(view)) for view in [pixels, *views]]
            labels = ["original", *(f"view {number}" for number in range(1, len(pictures)))]
            file_name = self._split.annotations[index]["file_name"]
            yield Card(list(zip(pictures, labels, strict=True)), detail=file_name)
