"""Decodes the JPEG or PNG bytes from `normalization` to upright RGB pixels.

The feature cache, `caption` and exports all decode here, so they agree exactly. Only core
ops are used, which is all that TF Serving has. Data that is unreadable or past the limits raises
`tf.errors.InvalidArgumentError` when the graph runs.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf

from wsuic_tf.core.pixels import headers
from wsuic_tf.core.pixels.limits import MAX_PIXELS, MAX_SIDE

_JPEG_RATIOS = (1, 2, 4, 8)
_STRIP_ROWS = 64
# By EXIF orientation: the order of the stored axes, then the steps that rows and columns take.
_AXES = [[0, 1, 2]] * 4 + [[1, 0, 2]] * 4
_STEPS = [[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1], [1, -1], [-1, -1], [-1, 1]]

type _OutputSizeFunction = Callable[[tf.Tensor], tf.Tensor]
"""Maps the stored height and width, int32[2], to the output size."""


@tf.autograph.experimental.do_not_convert
def decode_image(data: tf.Tensor, size: int, max_pixels: int = MAX_PIXELS) -> tf.Tensor:
    """A string scalar to uint8[size, size, 3], ignoring the aspect ratio."""
    pixels = _decode_and_resize(data, lambda stored: tf.constant([size, size]), max_pixels)
    return tf.ensure_shape(pixels, [size, size, 3])


@tf.autograph.experimental.do_not_convert
def decode_upright(data: tf.Tensor, longest_side: int | None = None) -> tf.Tensor:
    """A string scalar to uint8[H, W, 3], scaled up or down to `longest_side` if that is given."""

    def compute_output_size(stored: tf.Tensor) -> tf.Tensor:
        if longest_side is None:
            return stored
        scaled = tf.round(stored / tf.reduce_max(stored) * longest_side)
        return tf.maximum(tf.cast(scaled, tf.int32), 1)

    return tf.ensure_shape(
        _decode_and_resize(data, compute_output_size, MAX_PIXELS), [None, None, 3]
    )


@tf.autograph.experimental.do_not_convert
def decode_upright_size(data: tf.Tensor) -> tf.Tensor:
    """A string scalar to int32[2], the height and width of `decode_upright`, from headers alone."""
    data = tf.convert_to_tensor(data, tf.string)
    size, exif = tf.cond(
        headers.is_jpeg(data),
        lambda: (tf.io.extract_jpeg_shape(data)[:2], headers.find_jpeg_exif(data)),
        lambda: (headers.read_png_size(data), headers.read_png_metadata(data)[1]),
    )
    return tf.where(headers.parse_exif_orientation(exif) > 4, size[::-1], size)


def trace_decoder(decode: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[bytes], np.ndarray]:
    """Traces a decoding function into a thread-safe callable that runs on the CPU."""
    traced = tf.function(decode, autograph=False).get_concrete_function(
        tf.TensorSpec([], tf.string)
    )

    def decode_on_cpu(data: bytes) -> np.ndarray:
        with tf.device("CPU"):
            return traced(tf.constant(data)).numpy()

    return decode_on_cpu


def _decode_and_resize(
    data: tf.Tensor, get_output_size: _OutputSizeFunction, max_pixels: int
) -> tf.Tensor:
    data = tf.convert_to_tensor(data, tf.string)
    is_jpeg = headers.is_jpeg(data)
    # TensorFlow's decoders also take GIF, BMP and WebP, whose size would go unchecked.
    with assert_condition(is_jpeg | headers.is_png(data), "the image is neither JPEG nor PNG"):
        pixels, size, exif = tf.cond(
            is_jpeg,
            lambda: _decode_jpeg(data, get_output_size, max_pixels),
            lambda: _decode_png(data, get_output_size, max_pixels),
        )
    rounded = tf.cast(tf.clip_by_value(_resize_bicubic(pixels, size) + 0.5, 0, 255), tf.uint8)
    return _apply_orientation(rounded, headers.parse_exif_orientation(exif))


def _resize_bicubic(pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """[H, W, 3] to float32 [*size, 3], with Pillow's BICUBIC filter, as in pretraining.

    TensorFlow vectorises its pass over rows but not the one over columns. Two passes over rows,
    each followed by a transposition, give the same numbers four times as fast.
    """
    for side in tf.unstack(size, num=2):
        rows = tf.reshape(pixels, [1, tf.shape(pixels)[0], 1, -1])
        rows = tf.image.resize(rows, [side, 1], "bicubic", antialias=True)
        pixels = tf.transpose(tf.reshape(rows, [side, -1, 3]), [1, 0, 2])
    return pixels


def assert_condition(condition: tf.Tensor, message: str) -> AbstractContextManager[None]:
    """Ops created in this context run only if the condition holds."""
    return tf.control_dependencies([tf.debugging.Assert(condition, [message])])


def _assert_within_limits(stored: tf.Tensor, max_pixels: int) -> AbstractContextManager[None]:
    pixel_count = tf.reduce_prod(tf.cast(stored, tf.int64))
    return assert_condition(
        (pixel_count <= max_pixels) & (tf.reduce_max(stored) <= MAX_SIDE),
        f"the image has more than {max_pixels:,} pixels, or more than {MAX_SIDE:,} on a side",
    )


def _decode_jpeg(
    data: tf.Tensor, get_output_size: _OutputSizeFunction, max_pixels: int
) -> tuple[tf.Tensor, ...]:
    """Decodes at the smallest of libjpeg's scales that still covers the output size."""
    stored = tf.io.extract_jpeg_shape(data)[:2]
    size = get_output_size(stored)
    max_ratio = tf.reduce_min(stored // size)
    ratio_index = tf.reduce_sum(tf.cast(max_ratio >= _JPEG_RATIOS[1:], tf.int32))
    decode = functools.partial(tf.io.decode_jpeg, data, channels=3, dct_method="INTEGER_ACCURATE")
    with _assert_within_limits(stored, max_pixels):
        pixels = tf.switch_case(
            ratio_index, [functools.partial(decode, ratio=ratio) for ratio in _JPEG_RATIOS]
        )
    return pixels, size, headers.find_jpeg_exif(data)


def _decode_png(
    data: tf.Tensor, get_output_size: _OutputSizeFunction, max_pixels: int
) -> tuple[tf.Tensor, ...]:
    stored = headers.read_png_size(data)
    has_transparency, exif = headers.read_png_metadata(data)
    with _assert_within_limits(stored, max_pixels):
        # With channels=4, the decoder gives opaque images of under 8 bits a near-zero alpha.
        pixels = tf.cond(
            has_transparency,
            lambda: _composite_on_white(tf.io.decode_png(data, channels=4)),
            lambda: tf.io.decode_png(data, channels=3),
        )
    return pixels, get_output_size(stored), exif


def _composite_on_white(rgba: tf.Tensor) -> tf.Tensor:
    """Composites uint8[H, W, 4] on white in strips, to bound the float32 temporaries."""

    def blend_strip(strip: tf.Tensor, blended: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        rows = tf.cast(rgba[strip * _STRIP_ROWS : (strip + 1) * _STRIP_ROWS], tf.float32)
        colour = 255.5 - (255 - rows[..., :3]) * (rows[..., 3:] / 255)
        return strip + 1, blended.write(strip, tf.cast(colour, tf.uint8))

    strip_count = (tf.shape(rgba)[0] - 1) // _STRIP_ROWS + 1
    empty = tf.TensorArray(tf.uint8, strip_count, infer_shape=False, element_shape=[None, None, 3])
    _, blended = tf.while_loop(
        lambda strip, _: strip < strip_count, blend_strip, (0, empty), parallel_iterations=1
    )
    return blended.concat()


def _apply_orientation(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    pixels = tf.transpose(pixels, tf.gather(_AXES, orientation - 1))
    row_step, column_step = tf.unstack(tf.gather(_STEPS, orientation - 1))
    return pixels[::row_step, ::column_step]
