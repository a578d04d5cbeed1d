"""The in-graph crops, copy-paste and resizing, against Pillow and TensorFlow's own ops."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from wsuic_tf.object_recognition.augmentation import (
    FILL_COLOR,
    Crop,
    label_components,
    paste_object_copy,
)
from wsuic_tf.object_recognition.layers import resize_pixels, upsample_features
from wsuic_tf.object_recognition.pixel_labels import BACKGROUND, IGNORED, PASTED

PIXELS = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)


@pytest.mark.parametrize("zoom", [0.53, 1.0, 1.37])
@pytest.mark.parametrize("uniforms", [(0.21, 0.93, 0.1), (0.77, 0.35, 0.9)])
def test_crop_matches_pillow_affine_transform(zoom, uniforms):
    side = 32 / zoom
    top, left = (np.array([40, 56]) - side) * uniforms[:2]
    start, step = (left + side, -1 / zoom) if uniforms[2] < 0.5 else (left, 1 / zoom)

    def transform(array, stride, method, fill):
        affine = [step, 0, start / stride, 0, 1 / zoom, top / stride]
        size, image = (32 // stride,) * 2, Image.fromarray(array)
        return np.array(image.transform(size, Image.AFFINE, affine, method, fillcolor=fill), int)

    crop = Crop.sample(PIXELS, 32, tf.constant(zoom), tf.constant(uniforms))
    actual = crop.extract_pixels(PIXELS).numpy()
    errors = np.abs(actual - transform(PIXELS, 1, Image.BILINEAR, FILL_COLOR)).max(axis=-1)
    # Pillow clamps the image's outer half pixel, where `crop_and_resize` pads.
    assert (errors > 1).mean() < 0.07 and (actual[errors > 1] == FILL_COLOR).all()
    cells = PIXELS[::4, ::4, 0].copy()
    expected_cells = transform(cells, 4, Image.NEAREST, IGNORED)
    np.testing.assert_array_equal(crop.extract_cells(tf.constant(cells)), expected_cells)


def test_paste_shifts_selected_object_and_relabels_it():
    labels = np.full((16, 16), BACKGROUND, np.uint8)
    labels[1:3, 1:3], labels[8:13, 2:7] = 2, 3
    pixels = np.repeat(50 * labels.repeat(4, 0).repeat(4, 1)[..., None], 3, axis=2)
    inputs = map(tf.constant, (pixels, labels, label_components(labels).astype(np.int32)))
    # The second object, to the right, by 0.8 of its 5 cells.
    new_pixels, new_labels = paste_object_copy(*inputs, tf.constant([0.9, 0.0, 0.5]))
    labels[8:13, 6:11] = PASTED
    np.testing.assert_array_equal(new_labels, labels)
    assert (new_pixels.numpy()[34:50, 26:42] == 150).all()
    new_pixels = new_pixels.numpy().copy()
    new_pixels[32:52, 24:44] = pixels[32:52, 24:44]
    np.testing.assert_array_equal(new_pixels, pixels)


@pytest.mark.parametrize("size", [(40, 56), (79, 112), (160, 221)])
def test_upsample_features_matches_resize_bilinear(size):
    expected = tf.raw_ops.ResizeBilinear(images=PIXELS[None], size=size, half_pixel_centers=False)
    np.testing.assert_allclose(upsample_features(PIXELS[None], size), expected, atol=0.01)


@pytest.mark.parametrize("size", [(20, 28), (27, 13), (60, 84)])
def test_resize_pixels_matches_antialiased_resize(size):
    expected = tf.image.resize(PIXELS[None], size, antialias=True)
    np.testing.assert_allclose(resize_pixels(PIXELS[None], size), expected, atol=0.01)
