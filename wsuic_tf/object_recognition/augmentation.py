"""Augmentations of one image, in the graph: zoom, crop, mirror and copy-paste."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import ndimage

from wsuic_tf.object_recognition.instances import STRIDE
from wsuic_tf.object_recognition.pixel_labels import BACKGROUND, PASTED

FILL_COLOR = (124, 116, 104)
"""ImageNet's mean."""
_PASTE_DISTANCE_RANGE = (0.65, 0.95)
"""In units of the object's extent along the direction of the shift."""
_PASTE_BLUR_SIGMA, _PASTE_OPACITY_THRESHOLD = 1.5, 0.6


def scale_to_range(uniform: tf.Tensor, bounds: tuple[float, float]) -> tf.Tensor:
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def _gather_grid(values: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """`values` [H, W, ...] at the outer product of the indices; 0 where one is out of range."""
    for axis, indices in enumerate((rows, columns)):
        size = tf.shape(values)[axis]
        padded = tf.pad(values, [[0, int(other == axis)] for other in range(values.shape.rank)])
        values = tf.gather(
            padded, tf.where(indices < 0, size, tf.minimum(indices, size)), axis=axis
        )
    return values


class Crop(NamedTuple):
    """A zoomed and possibly mirrored square of an image, padded where it exceeds the image."""

    size: int
    origin: tf.Tensor
    """The image coordinates (y, x) of the crop's top left corner."""
    step: tf.Tensor
    """The (dy, dx) in the image per pixel of the crop; dx is negative if it is mirrored."""

    @classmethod
    def sample(cls, pixels: tf.Tensor, size: int, zoom: tf.Tensor, uniforms: tf.Tensor) -> Crop:
        """`uniforms` [3] in [0, 1) select the top, the left, and whether to mirror."""
        side = size / zoom
        corner = (tf.cast(tf.shape(pixels)[:2], tf.float32) - side) * uniforms[:2]
        is_mirrored = tf.cast(uniforms[2] < 0.5, tf.float32) * [0, 1]
        return cls(size, corner + side * is_mirrored, (1 - 2 * is_mirrored) / zoom)

    def extract_pixels(self, pixels: tf.Tensor) -> tf.Tensor:
        """uint8 [H, W, 3] to uint8 [size, size, 3], by bilinear interpolation."""
        # `crop_and_resize` takes the centres of the first and last pixels, as shares of H - 1.
        centers = self.origin + self.step * [[0.5], [self.size - 0.5]] - 0.5
        box = centers / tf.maximum(tf.cast(tf.shape(pixels)[:2], tf.float32) - 1, 1)
        shape = self.size, self.size
        crop = tf.image.crop_and_resize(
            pixels[None], tf.reshape(box, [1, 4]), [0], shape, extrapolation_value=-1
        )[0]
        fill = tf.tile(tf.constant([[FILL_COLOR]], tf.float32), [*shape, 1])
        return tf.cast(tf.where(crop < 0, fill, crop + 0.5), tf.uint8)

    def extract_cells(self, cells: tf.Tensor) -> tf.Tensor:
        """The same square of a map [h, w], by nearest neighbour, padded with 0."""
        centers = np.arange(self.size // STRIDE, dtype=np.float32)[:, None] + 0.5
        indices = tf.cast(tf.floor(self.origin / STRIDE + self.step * centers), tf.int32)
        return _gather_grid(cells, indices[:, 0], indices[:, 1])


def label_components(labels: np.ndarray) -> np.ndarray:
    """int16 [h, w]: an id from 1 for each connected region of object cells; 0 elsewhere."""
    return ndimage.label(labels > BACKGROUND)[0].astype(np.int16)


def _shift_grid(values: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    indices = tf.range(values.shape[0])
    return _gather_grid(values, indices - shift[0], indices - shift[1])


def paste_object_copy(
    pixels: tf.Tensor, labels: tf.Tensor, components: tf.Tensor, uniforms: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Pastes a copy of one object so that the two overlap slightly, and labels it PASTED.

    CAMs merge touching objects of one class. Where that is common, IRNet would learn to do so too.

    Args:
        pixels: uint8 [S, S, 3].
        labels: uint8 [S / STRIDE, S / STRIDE].
        components: `label_components` of the labels, with at least one object.
        uniforms: [3] in [0, 1), which select the object, the direction and the distance.
    """
    component_ids, _ = tf.unique(tf.boolean_mask(components, components > 0))
    index = tf.cast(uniforms[0] * tf.cast(tf.size(component_ids), tf.float32), tf.int32)
    mask = tf.cast(components == component_ids[index], tf.float32)

    angle = 2 * np.pi * uniforms[1]
    direction = tf.stack([tf.sin(angle), tf.cos(angle)])
    projections = tf.linalg.matvec(tf.cast(tf.where(mask), tf.float32), direction)
    extent = tf.reduce_max(projections) - tf.reduce_min(projections) + 1
    distance = extent * scale_to_range(uniforms[2], _PASTE_DISTANCE_RANGE)
    shift = tf.cast(tf.round(direction * distance), tf.int32)

    # Upsampling and blurring are linear and separable, so one matrix per axis does both.
    upsampling = np.eye(labels.shape[0], dtype=np.float32).repeat(STRIDE, axis=0)
    smoothing = ndimage.gaussian_filter1d(upsampling, _PASTE_BLUR_SIGMA, axis=0)
    opacity = _shift_grid(tf.matmul(smoothing, mask) @ smoothing.T, STRIDE * shift)
    is_opaque = opacity[..., None] > _PASTE_OPACITY_THRESHOLD
    return (
        tf.where(is_opaque, _shift_grid(pixels, STRIDE * shift), pixels),
        tf.where(_shift_grid(mask, shift) > 0, tf.constant(PASTED, tf.uint8), labels),
    )
