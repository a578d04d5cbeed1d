"""Classifies a caller's inputs, and reads region features. Does not import TensorFlow."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.pixels.normalization import ImageSource
from wsuic_tf.core.readers.regions import read_regions

type Source = ImageSource
"""A path, an encoded image, a PIL image, or an array of pixels or of region features."""


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_single_source(value: object, reads_regions: bool) -> bool:
    """Distinguishes an image from a collection; an array with one more axis is a batch."""
    if isinstance(value, bytes | bytearray | memoryview | Image.Image) or is_path(value):
        return True
    if hasattr(value, "__array__") and np.asarray(value).dtype.kind not in "OSU":
        return np.ndim(value) != (3 if reads_regions else 4)
    return not hasattr(value, "__iter__")


def read_region_features(source: Source, region_dim: int) -> np.ndarray:
    """float32 [N, region_dim], from a .npz file or an array."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz":
        source = read_regions(expand_path(source))
    regions = np.asarray(source)
    if regions.ndim != 2 or regions.dtype.kind not in "uif":
        raise UserError(
            f"this model reads region features; give a .npz file or an array [N, {region_dim}]"
        )
    if regions.shape[1] != region_dim:
        raise UserError(f"the model takes regions of {region_dim} values, not {regions.shape[1]}")
    if not regions.any() or not (np.abs(regions) <= np.finfo(np.float16).max).all():
        raise UserError("the features must be finite, within float16's range, and not all zero")
    return regions.astype(np.float32)


def stack_regions(batch: Sequence[np.ndarray]) -> np.ndarray:
    """[B, N, D], padded with rows of zeros."""
    region_count = max(map(len, batch))
    return np.stack([np.pad(rows, [(0, region_count - len(rows)), (0, 0)]) for rows in batch])
