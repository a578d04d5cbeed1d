"""Instances as the nodes of a graph: a box, and a small masked crop of four feature scales."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from keras import ops
from PIL import Image
from scipy import linalg

from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.object_recognition.instances import STRIDE, Instance
from wsuic_tf.object_recognition.layers import (
    Float32Layer,
    PointwiseConv,
    get_spatial_size,
    upsample_features,
)

SCENE_LABEL = -1
"""The label of the node that represents the whole image."""
_SAMPLED_CELL_COUNT = 128


class ChannelBias(Float32Layer):
    def __init__(self, width: int, name: str) -> None:
        super().__init__(name)
        self.bias = self.add_weight((width,), "zeros", name="bias")

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(maps, self.bias)


@register_model
class AppearanceProjection(ConfiguredModel):
    """Reduces each of c2 to c5 to its whitened principal components: [B, h, w, 4 * width].

    It is not trained, so the crops can be stored once, at a fraction of their size.
    """

    def __init__(self, input_widths: Sequence[int], width: int, name: str = "projection") -> None:
        super().__init__({"input_widths": input_widths, "width": width}, name=name, autocast=False)
        levels = list(enumerate(input_widths, 2))
        # Stored weights list all kernels before all biases.
        self.convs = [PointwiseConv(n, width, f"c{level}_conv", "zeros") for level, n in levels]
        self.biases = [ChannelBias(width, f"c{level}_bias") for level, _ in levels]

    def adapt(self, samples: Sequence[np.ndarray]) -> None:
        """Fits the projections to feature vectors [N, D] of each scale."""
        for conv, bias, cells in zip(self.convs, self.biases, samples, strict=True):
            (input_width, width), mean = conv.kernel.shape, cells.mean(axis=0)
            centered = cells - mean
            largest = max(input_width - width, 0), input_width - 1
            covariance = centered.T @ centered / len(cells)
            variances, axes = linalg.eigh(covariance, subset_by_index=largest)
            axes = axes / np.sqrt(variances + 1e-3 * variances[-1] + 1e-12)
            axes = np.pad(axes, ((0, 0), (0, width - len(variances))))
            conv.kernel.assign(axes)
            bias.bias.assign(-mean @ axes)

    def call(self, features: list[tf.Tensor]) -> tf.Tensor:
        layers = zip(self.convs, self.biases, features, strict=True)
        finest, *coarser = (bias(conv(maps)) for conv, bias, maps in layers)
        size = get_spatial_size(finest)
        return tf.concat([finest, *(upsample_features(maps, size) for maps in coarser)], axis=-1)


def sample_cells(maps: tf.Tensor) -> tf.Tensor:
    """Evenly spaced cells of [B, h, w, D], as float32 [B, N, D]."""
    batch_size, height, width, channels = ops.shape(maps)
    cells = tf.reshape(maps, [batch_size, height * width, channels])
    indices = tf.range(_SAMPLED_CELL_COUNT) * (height * width) // _SAMPLED_CELL_COUNT
    return tf.cast(tf.gather(cells, indices, axis=1), tf.float32)


def _compute_bounding_box(mask: np.ndarray) -> tuple[int, int, int, int]:
    """Top, left, bottom and right of a non-empty mask; the last two are exclusive."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1


def _compute_bin_weights(start: float, stop: float, bin_count: int, cell_count: int) -> np.ndarray:
    """[bin_count, cell_count]: averages the cells in each of the equal bins from start to stop."""
    edges = np.linspace(start, stop, bin_count + 1)
    overlaps = np.diff(np.clip(edges[:, None] - np.arange(cell_count), 0, 1), axis=0)
    return (overlaps * bin_count / (stop - start)).astype(np.float32)


def _pool_masked_crop(appearance: np.ndarray, mask: np.ndarray, size: int) -> np.ndarray:
    height, width, channels = appearance.shape
    top, left, bottom, right = np.array(_compute_bounding_box(mask)) / STRIDE
    coverage = np.asarray(Image.fromarray(mask.astype(np.float32)).reduce(STRIDE))
    rows = _compute_bin_weights(top, bottom, size, height)
    columns = _compute_bin_weights(left, right, size, width)
    weights = rows[:, None, :, None] * columns[None, :, None, :] * coverage
    crop = weights.reshape(size * size, -1) @ appearance.reshape(-1, channels)
    return crop.reshape(size, size, channels)


def _average_masked_cells(grid: np.ndarray, mask: np.ndarray) -> np.ndarray:
    side = math.isqrt(len(grid))
    resized = Image.fromarray(mask.astype(np.float32)).resize((side, side), Image.Resampling.BOX)
    coverage = np.asarray(resized).ravel()
    return coverage @ grid / coverage.sum()


def _build_nodes(
    instances: Sequence[Instance],
    shape: tuple[int, int],
    pool_appearance: Callable[[np.ndarray], np.ndarray],
) -> Row:
    scene = Instance(SCENE_LABEL, 1.0, np.ones(shape, bool))
    labels, scores, masks = zip(scene, *instances, strict=True)
    boxes = np.array(list(map(_compute_bounding_box, masks)), np.float32)
    return {
        "labels": np.array(labels, np.int32),
        "scores": np.array(scores, np.float32),
        "crops": np.array(list(map(pool_appearance, masks)), np.float16),
        "boxes": boxes / math.sqrt(math.prod(shape)),
    }


def build_nodes(
    instances: Sequence[Instance], appearance: np.ndarray, shape: tuple[int, int], size: int
) -> Row:
    """GNN-BR's input for an image of `shape`. The first of the n nodes is the whole image.

    `labels` int32 [n]; `scores` float32 [n]; `crops` float16 [n, size, size, channels];
    `boxes` float32 [n, 4] as top, left, bottom, right, scaled to give the image an area of 1.
    """
    return _build_nodes(instances, shape, lambda mask: _pool_masked_crop(appearance, mask, size))


def build_grid_nodes(instances: Sequence[Instance], grid: np.ndarray) -> Row:
    """As `build_nodes`, but `crops` [n, D] are the masked means of an encoder's `grid` [N, D]."""
    shape, grid = instances[0].mask.shape if instances else (1, 1), grid.astype(np.float32)
    return _build_nodes(instances, shape, lambda mask: _average_masked_cells(grid, mask))
