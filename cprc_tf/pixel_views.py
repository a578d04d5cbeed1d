"""Augmented views of an image's pixels, which the feature cache encodes."""

from collections.abc import Callable
from types import ModuleType

import tensorflow as tf

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.feature_cache import View

_OCCLUDED_SIDE = 0.5
GREY = 128


def import_augment_module() -> ModuleType:
    """tf-models-official's image operations: optional, and slow to import."""
    try:
        from official.vision.ops import augment
    except ImportError as error:
        raise UserError(
            f"augmentation=strong requires tf-models-official ({error}); run: pip install "
            "gin-config matplotlib opencv-python-headless tensorflow-datasets 'tf-keras==2.22.*' "
            "&& pip install --no-deps tf-models-official"
        ) from error
    return augment


def create_pixel_view(augmentation: str, index: int) -> View:
    """A grey square of half the side, at random; `strong` applies RandAugment first."""

    def transform_pixels(pixels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        size = pixels.shape[0]
        if augmentation == "strong":
            pixels = _apply_rand_augment(pixels, seed)
        center = tf.random.stateless_uniform([2, 1], seed, 0, size, tf.int32)
        offsets, half_side = tf.range(size) - center, int(size * _OCCLUDED_SIDE / 2)
        rows, columns = tf.unstack((offsets >= -half_side) & (offsets < half_side))
        occluded = (rows[:, None] & columns)[..., None]
        return tf.where(occluded, tf.constant(GREY, tf.uint8), pixels)

    return View(f"{augmentation}-{index}", transform_pixels)


def _apply_rand_augment(pixels: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Two of RandAugment's operations. Its own class selects them without a seed."""
    augment = import_augment_module()
    grey, size = [GREY] * 3, pixels.shape[0]
    for iteration in (1, 2):
        uniform = tf.random.stateless_uniform([2], seed + iteration)
        level = 2 * uniform[1] - 1

        def list_operations(
            image: tf.Tensor = pixels, level: tf.Tensor = level
        ) -> list[Callable[[], tf.Tensor]]:
            return [
                lambda: augment.autocontrast(image),
                lambda: augment.equalize(image),
                lambda: augment.posterize(image, 4),
                lambda: augment.solarize(image, 192),
                lambda: augment.wrapped_rotate(image, 30 * level, grey),
                lambda: augment.shear_x(image, 0.3 * level, grey),
                lambda: augment.shear_y(image, 0.3 * level, grey),
                lambda: augment.translate_x(image, 0.3 * size * level, grey),
                lambda: augment.translate_y(image, 0.3 * size * level, grey),
                lambda: augment.color(image, 1.8),
                lambda: augment.contrast(image, 0.5),
                lambda: augment.brightness(image, 1.5),
                lambda: augment.sharpness(image, 1.8),
            ]

        choices = list_operations()
        pixels = tf.switch_case(tf.cast(uniform[0] * len(choices), tf.int32), choices)
        pixels = tf.ensure_shape(pixels, [size, size, 3])
    return pixels
