"""Decoding in the graph, against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from wsuic_tf.core.pixels import decode_image
from wsuic_tf.core.pixels.decoding import decode_upright
from wsuic_tf.core.pixels.limits import MAX_SIDE

ORIENTATION = 0x0112


def trace_function(function):
    compiled = tf.function(function, [tf.TensorSpec([], tf.string)], autograph=False)
    return lambda data: compiled(data).numpy().astype(int)


decode_full_size = trace_function(decode_upright)
decode_square = trace_function(lambda data: decode_image(data, 48, max_pixels=1_000_000))


def create_image(width=40, height=24):
    """Returns a smooth image that differs from all of its flips and rotations."""
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_with_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode == "I;16":
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def create_exif(orientation, byte_order):
    tags = Image.Exif()
    tags.endian = byte_order
    tags[0x010F] = "A camera"  # Comes before the orientation.
    tags[ORIENTATION] = orientation
    return tags.tobytes()


def insert_segment(jpeg, marker, content):
    return (
        jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content + jpeg[2:]
    )


def create_png_declaring_size(width, height):
    png = encode_image(create_image(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def create_jpeg_declaring_size(width, height):
    jpeg = encode_image(create_image(), "JPEG")
    size = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:size] + struct.pack(">HH", height, width) + jpeg[size + 4 :]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_exif_orientation_matches_pillow(image_format, byte_order):
    for orientation in range(10):
        data = encode_image(create_image(), image_format, exif=create_exif(orientation, byte_order))
        np.testing.assert_allclose(decode_full_size(data), decode_with_pillow(data), atol=1)


def test_exif_search_follows_segment_boundaries():
    rotated = encode_image(create_image(), "JPEG", exif=create_exif(6, "<"))
    behind = insert_segment(rotated, 0xE1, b"http://ns.adobe.com/xap/1.0/\0" + bytes(60_000))
    padded = rotated[:2] + b"\xff\xff" + rotated[2:]
    inside = insert_segment(encode_image(create_image(), "JPEG"), 0xFE, rotated)
    assert decode_full_size(behind).shape == decode_full_size(padded).shape == (40, 24, 3)
    assert decode_full_size(inside).shape == (24, 40, 3)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(6, 60), st.binary(max_size=8), st.integers(6, 70))
def test_corrupt_exif_does_not_prevent_decoding(offset, noise, length):
    block = create_exif(6, "<")
    corrupt = (block[:offset] + noise + block[offset + len(noise) :])[:length]
    plain = encode_image(create_image(), "JPEG")
    assert (
        decode_full_size(insert_segment(plain, 0xE1, corrupt)).sum()
        == decode_full_size(plain).sum()
    )


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("PNG", "1", {}),
        ("PNG", "P", {"bits": 4}),
        ("PNG", "P", {"transparency": bytes(range(256))}),
        ("PNG", "L", {"transparency": 128}),
        ("PNG", "LA", {}),
        ("PNG", "RGBA", {}),
    ],
)
def test_colour_modes_match_pillow(image_format, mode, options):
    image = create_image(40, 150).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    data = encode_image(image, image_format, **options)
    np.testing.assert_allclose(decode_full_size(data), decode_with_pillow(data), atol=1)


def test_sixteen_bits_are_scaled_not_clipped():
    levels = np.array([[0, 0x4040, 0x8080, 0xFFFF]], np.uint16)
    assert decode_full_size(encode_image(Image.fromarray(levels), "PNG"))[0, :, 1].tolist() == [
        0,
        64,
        128,
        255,
    ]


def test_sample_files_match_pillow(shared_data):
    directory = shared_data / "image-formats"
    paths = [*directory.glob("pngsuite/*.png"), *directory.glob("pillow/*.jpg")]
    paths += directory.glob("exif/Portrait_[2-8].jpg")
    assert len(paths) > 100
    for path in paths:
        data = path.read_bytes()
        assert np.abs(decode_full_size(data) - decode_with_pillow(data)).max() <= 2, path.name


@pytest.mark.parametrize("size", [(20, 30), (48, 48), (90, 31), (200, 100), (200, 300), (800, 600)])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_scaling_matches_pillows_bicubic_at_every_jpeg_scale(size, mode):
    data = encode_image(
        create_image(*size).convert(mode), "JPEG", quality=95, exif=create_exif(7, ">")
    )
    expected = decode_with_pillow(data).resize((48, 48), Image.Resampling.BICUBIC)
    assert np.abs(decode_square(data) - expected).mean() < 1.5


@pytest.mark.parametrize("size", [(40, 24), (131, 77), (1, 90)])
def test_two_pass_resize_matches_tf_image_resize(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    expected = tf.image.resize(pixels, [48, 48], "bicubic", antialias=True).numpy().clip(0, 255)
    np.testing.assert_allclose(
        decode_square(encode_image(Image.fromarray(pixels), "PNG")), expected, atol=0.501
    )


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (333, 167))
    assert (
        np.abs(decode_square(encode_image(Image.fromarray(stripes), "PNG"))[:, 2:-2] - 127.5).max()
        < 2
    )


def test_longest_side_keeps_the_aspect_ratio():
    decode_scaled = trace_function(lambda data: decode_upright(data, 20))
    assert decode_scaled(
        encode_image(create_image(400, 240), "JPEG", exif=create_exif(8, "<"))
    ).shape == (20, 12, 3)
    assert decode_scaled(encode_image(create_image(10, 4), "PNG")).shape == (8, 20, 3)
    assert decode_scaled(encode_image(create_image(500, 1), "PNG")).shape == (1, 20, 3)


@pytest.mark.parametrize(
    "data",
    [
        create_png_declaring_size(1001, 1000),
        create_png_declaring_size(MAX_SIDE + 1, 1),
        create_png_declaring_size(2**32 - 1, 2**32 - 1),
        create_jpeg_declaring_size(65_000, 65_000),
    ],
    ids=["pixels", "side", "overflow", "jpeg"],
)
def test_oversized_header_raises_invalid_argument(data):
    with pytest.raises(tf.errors.InvalidArgumentError, match="more than 1,000,000 pixels"):
        decode_square(data)


def test_unsupported_or_truncated_data_raises_invalid_argument():
    for data in (
        b"",
        b"text",
        encode_image(create_image(), "GIF"),
        encode_image(create_image(), "BMP"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match="neither JPEG nor PNG"):
            decode_square(data)
    for image_format in ("JPEG", "PNG"):
        data = encode_image(create_image(200, 200), image_format)
        for length in (17, 30, len(data) // 2):
            with pytest.raises(tf.errors.InvalidArgumentError):
                decode_square(data[:length])
