"""From class activation maps to the confident labels that IRNet is trained on."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage, special

from wsuic_tf.object_recognition.instances import STRIDE
from wsuic_tf.object_recognition.settings import IrnetConfig

IGNORED, BACKGROUND = 0, 1
"""An image's own classes follow from 2, so uint8 suffices for any number of classes in the data."""
PASTED = 255
"""The label of a copy that augmentation pastes in."""
_MAX_CLASS_COUNT = PASTED - 2

_UNARY_CONFIDENCE = 0.7
_ITERATION_COUNT = 10
_SMOOTHNESS_WEIGHT, _SMOOTHNESS_SIGMA = 3.0, 3.0
_BILATERAL_WEIGHT = 10.0
_SOURCE_COUNT = 1024


class DenseCrf:
    """Mean-field inference on the grid of cells, in time and memory linear in their number.

    The bilateral message to a cell comes from a regular sample of about a thousand cells.
    """

    def __init__(self, pixels: np.ndarray, spatial_sigma: float, color_sigma: float) -> None:
        """`pixels` is uint8 [H, W, 3]; the sigmas are in pixels and in 8-bit levels."""
        colors = np.asarray(Image.fromarray(pixels).reduce(STRIDE))
        height, width = colors.shape[:2]
        positions = np.indices((height, width)).transpose(1, 2, 0) * STRIDE
        points = np.concatenate([positions / spatial_sigma, colors / color_sigma], axis=-1)
        points = (points - points.mean(axis=(0, 1))).astype(np.float32)
        step = math.ceil(math.sqrt(height * width / _SOURCE_COUNT))
        self._sources = np.s_[::step, ::step]
        targets, sources = points.reshape(-1, 5), points[self._sources].reshape(-1, 5)
        # Of the squared distance, the target's own term cancels when each row is normalised.
        kernel = targets @ sources.T
        kernel -= 0.5 * np.square(sources).sum(axis=1)
        kernel -= kernel.max(axis=1, keepdims=True)
        np.exp(np.maximum(kernel, -30, out=kernel), out=kernel)
        self._kernel = kernel / kernel.sum(axis=1, keepdims=True)

    def refine_labels(self, labels: np.ndarray) -> np.ndarray:
        """Aligns `labels` [h, w] with the edges of the image."""
        values, indices = np.unique(labels, return_inverse=True)
        other_probability = (1 - _UNARY_CONFIDENCE) / max(len(values) - 1, 1)
        one_hot = indices[..., None] == np.arange(len(values))
        unary = np.log(np.where(one_hot, _UNARY_CONFIDENCE, other_probability), dtype=np.float32)
        logits = unary
        for _ in range(_ITERATION_COUNT):
            marginals = special.softmax(logits, axis=-1)
            smoothness = ndimage.gaussian_filter(marginals, _SMOOTHNESS_SIGMA / STRIDE, axes=(0, 1))
            bilateral = self._kernel @ marginals[self._sources].reshape(-1, len(values))
            logits = unary + _SMOOTHNESS_WEIGHT * smoothness
            logits += _BILATERAL_WEIGHT * bilateral.reshape(marginals.shape)
        return values[logits.argmax(axis=-1)]


def compute_pixel_labels(cams: np.ndarray, pixels: np.ndarray, config: IrnetConfig) -> np.ndarray:
    """uint8 [h, w] from `cams` [P, h, w]: IGNORED, BACKGROUND, or 2 + the index of a CAM."""

    def assign_labels(threshold: float) -> np.ndarray:
        background = np.full((1, *cams.shape[1:]), threshold, cams.dtype)
        return np.concatenate([background, cams[:_MAX_CLASS_COUNT]]).argmax(axis=0) + BACKGROUND

    strict, lenient = assign_labels(config.conf_fg_thres), assign_labels(config.conf_bg_thres)
    if config.refine:
        crf = DenseCrf(pixels, config.refine_distance, config.refine_colour)
        strict, lenient = crf.refine_labels(strict), crf.refine_labels(lenient)
    is_uncertain = (strict == BACKGROUND) & (lenient != BACKGROUND)
    return np.where(is_uncertain, IGNORED, strict).astype(np.uint8)
