"""Reads what TensorFlow's decoders ignore in JPEG and PNG headers, with core ops only.

Every read is clamped to the data, so a damaged header yields zeros instead of an error and the
decoder determines whether the file is readable.
"""

import tensorflow as tf

_MAX_BLOCKS = 1024  # Bounds the time spent on a file made of empty segments or chunks.
_MAX_EXIF_ENTRIES = 256
_ORIENTATION_TAG = 0x0112
_START_OF_SCAN = 0xDA


def _slice_string(data: tf.Tensor, start: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
    return tf.strings.substr(data, tf.minimum(start, tf.strings.length(data)), count)


def _read_octets(data: tf.Tensor, start: tf.Tensor | int, count: int) -> tf.Tensor:
    """Returns int32[count], with zeros past the end of the data."""
    octets = tf.io.decode_raw(_slice_string(data, start, count), tf.uint8, fixed_length=count)
    return tf.cast(octets, tf.int32)


def _parse_big_endian(octets: tf.Tensor) -> tf.Tensor:
    """Big-endian bytes [..., n] as int32[...], capped so that sums of offsets cannot overflow."""
    weights = [256**power for power in reversed(range(octets.shape[-1]))]
    value = tf.reduce_sum(tf.cast(octets, tf.int64) * weights, axis=-1)
    return tf.cast(tf.minimum(value, 2**29), tf.int32)


def is_jpeg(data: tf.Tensor) -> tf.Tensor:
    return _slice_string(data, 0, 3) == b"\xff\xd8\xff"


def is_png(data: tf.Tensor) -> tf.Tensor:
    """Checks the signature and the IHDR chunk, whose offset `read_png_size` relies on."""
    return _slice_string(data, 0, 16) == b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def read_png_size(data: tf.Tensor) -> tf.Tensor:
    """Returns int32[2]: height, width."""
    return tf.reverse(_parse_big_endian(tf.reshape(_read_octets(data, 16, 8), [2, 4])), [0])


def read_png_metadata(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns whether the image can be transparent, and its EXIF block (empty if there is none)."""

    def is_before_pixel_data(start: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return (start < tf.strings.length(data)) & (_slice_string(data, start + 4, 4) != b"IDAT")

    def read_chunk(
        start: tf.Tensor, has_transparency: tf.Tensor, exif: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        length, chunk_type = (
            _parse_big_endian(_read_octets(data, start, 4)),
            _slice_string(data, start + 4, 4),
        )
        exif = tf.where(chunk_type == b"eXIf", _slice_string(data, start + 8, length), exif)
        return start + length + 12, has_transparency | (chunk_type == b"tRNS"), exif

    has_alpha = _parse_big_endian(_read_octets(data, 25, 1)) >= 4  # The colour type.
    _, has_transparency, exif = tf.while_loop(
        is_before_pixel_data, read_chunk, (8, has_alpha, b""), maximum_iterations=_MAX_BLOCKS
    )
    return has_transparency, exif


def find_jpeg_exif(data: tf.Tensor) -> tf.Tensor:
    """Returns the first EXIF block before the scan data; empty if there is none."""

    def read_segment(start: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        prefix, marker, high, low = tf.unstack(_read_octets(data, start, 4), num=4)
        length = high * 256 + low
        is_exif = (marker == 0xE1) & (_slice_string(data, start + 4, 6) == b"Exif\0\0")
        exif = _slice_string(data, start + 10, tf.where(is_exif, length, 0))
        in_header = (prefix == 0xFF) & (marker != _START_OF_SCAN)
        # Any number of 0xFF bytes may pad the space before a marker.
        return start + tf.where(marker == 0xFF, 1, length + 2), exif, in_header & ~is_exif

    _, exif, _ = tf.while_loop(
        lambda start, exif, is_searching: is_searching,
        read_segment,
        (2, b"", True),
        maximum_iterations=_MAX_BLOCKS,
    )
    return exif


def parse_exif_orientation(exif: tf.Tensor) -> tf.Tensor:
    """Returns the orientation, 1 to 8, in an EXIF block's first IFD; 1 if absent or invalid."""
    little_endian = _slice_string(exif, 0, 2) == b"II"

    def parse_integer(octets: tf.Tensor) -> tf.Tensor:
        return _parse_big_endian(tf.where(little_endian, tf.reverse(octets, [-1]), octets))

    ifd_offset = parse_integer(_read_octets(exif, 4, 4))
    count = parse_integer(_read_octets(exif, ifd_offset, 2))
    entries = tf.reshape(_read_octets(exif, ifd_offset + 2, 12 * _MAX_EXIF_ENTRIES), [-1, 6, 2])
    # An entry in 16-bit words: tag, type, count (two), value (two). The standard specifies a
    # one-word value, padded with zeros; some software writes two. The sum reads either.
    words = parse_integer(entries[:count])
    values = tf.reduce_sum(words[:, 4:], axis=1)
    orientation = tf.reduce_max(tf.where(words[:, 0] == _ORIENTATION_TAG, values, 1))
    return tf.where((orientation >= 1) & (orientation <= 8), orientation, 1)
