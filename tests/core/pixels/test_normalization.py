"""`read_image`, followed by the graph decoder, gives what a viewer shows."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.pixels import limits
from wsuic_tf.core.pixels.decoding import decode_upright, decode_upright_size, trace_decoder
from wsuic_tf.core.pixels.normalization import read_image

decode_bytes = trace_decoder(decode_upright)
decode_size = trace_decoder(decode_upright_size)

RAMP = np.arange(0, 256, 5).reshape(4, 13)
XMP_ROTATED = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def read_pixels(source):
    return decode_bytes(read_image(source)).astype(int)


def encode_image(image, image_format, **options):
    image.save(output := io.BytesIO(), image_format, **options)
    return output.getvalue()


def create_image():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)
    return Image.fromarray(pixels).resize((40, 24), Image.Resampling.BICUBIC)


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def append_png_chunk(png, chunk_type, content):
    chunk = chunk_type + content
    framed = struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:-12] + framed + png[-12:]


def create_profile(swap_red_and_blue):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    if swap_red_and_blue:
        return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("profile", [None, create_profile(False), b"corrupt"], ids=range(3))
def test_srgb_jpeg_and_png_are_unchanged(image_format, profile):
    data = encode_image(create_image(), image_format, icc_profile=profile, exif=create_exif(6))
    assert read_image(data) == data
    assert decode_size(data).tolist() == [40, 24]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_icc_profile_is_applied(image_format):
    data = encode_image(create_image(), image_format, icc_profile=create_profile(True))
    expected = np.asarray(Image.open(io.BytesIO(data)))[..., ::-1]
    np.testing.assert_allclose(read_pixels(data), expected, atol=1)
    np.testing.assert_allclose(read_pixels(Image.open(io.BytesIO(data))), expected, atol=1)


def test_large_transcoded_photo_stays_jpeg():
    image = Image.new("RGB", (2000, 1200), (200, 100, 0))
    data = read_image(encode_image(image, "JPEG", icc_profile=create_profile(True)))
    assert data.startswith(b"\xff\xd8")
    np.testing.assert_allclose(decode_bytes(data)[0, 0], [0, 100, 200], atol=3)


@pytest.mark.parametrize(
    ("image_format", "options", "trailing_chunk"),
    [
        ("JPEG", {"xmp": XMP_ROTATED}, None),
        ("JPEG", {"exif": create_exif(6), "xmp": XMP_ROTATED.replace(b'"6"', b'"3"')}, None),
        ("PNG", {}, (b"eXIf", create_exif(6).tobytes()[6:])),
        ("PNG", {}, (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP_ROTATED)),
        ("WEBP", {"exif": create_exif(6), "lossless": True}, None),
        ("TIFF", {"exif": create_exif(6)}, None),
    ],
)
def test_orientation_is_applied_exactly_once(image_format, options, trailing_chunk):
    plain = encode_image(create_image(), "JPEG" if image_format == "JPEG" else "PNG")
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(plain))), -1)
    data = encode_image(create_image(), image_format, **options)
    if trailing_chunk:
        data = append_png_chunk(data, *trailing_chunk)
    for source in (data, read_image(data), Image.open(io.BytesIO(data))):
        np.testing.assert_allclose(read_pixels(source), expected, atol=1)
        assert decode_size(read_image(source)).tolist() == [40, 24]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("float32", 0, 1),
        ("float32", 0, 4),
        ("float32", 0, 255),
        ("float32", 0, 65535),
        ("float32", -2, 2),
        ("int32", 0, 255),
        ("int32", 0, 65535),
        ("int32", 0, 2**31 - 128),
        ("uint16", 0, 255),
        ("uint16", 0, 4095),
        ("uint16", 0, 65535),
    ],
)
def test_wide_samples_are_scaled_to_eight_bits(dtype, black, white):
    samples = (black + RAMP * ((white - black) / 255)).astype(dtype)
    image = Image.fromarray(samples)
    sources = [encode_image(image, "TIFF"), image]
    if dtype == "uint16":
        sources += [encode_image(image, "PNG"), samples, np.stack([samples] * 3, axis=-1)]
    for source in sources:
        np.testing.assert_allclose(read_pixels(source)[..., 0], RAMP, atol=1)


def test_unsigned_32_bit_tiff_is_not_read_as_signed():
    signed_tiff = encode_image(Image.fromarray((RAMP * 0x01010101).astype(np.uint32)), "TIFF")
    sample_format = struct.pack("<HHI", 339, 3, 1)
    data = signed_tiff.replace(sample_format + b"\2", sample_format + b"\1")
    assert data != signed_tiff
    np.testing.assert_allclose(read_pixels(data)[..., 0], RAMP, atol=1)


def test_dark_and_constant_samples_keep_their_level():
    assert read_pixels(np.array([[0, 3, 9]], np.uint16))[0, :, 0].tolist() == [0, 3, 9]
    assert read_pixels(np.array([[0, 3, 9]], np.float32))[0, :, 0].tolist() == [0, 3, 9]
    with_nan = Image.fromarray(np.array([[np.nan, 0.2, 0.2]], np.float32))
    assert read_pixels(with_nan)[0, :, 0].tolist() == [0, 51, 51]


def test_heic_is_read_upright():
    pixels = read_pixels(Path(__file__).with_name("rotated.heic"))
    assert pixels.shape == (96, 64, 3)
    np.testing.assert_allclose(pixels[[8, 88], 32], [[200, 30, 30], [30, 30, 200]], atol=5)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
def test_graph_decodes_every_corrupted_file_that_is_accepted(image_format):
    data = encode_image(create_image(), image_format, exif=create_exif(6))
    variants = [data[:-length] for length in range(1, 30)]
    variants += [data[:i] + b"\xff" + data[i + 1 :] for i in range(0, len(data), 3)]
    transcoded_count = 0
    for variant in variants:
        try:
            accepted = read_image(variant)
        except UserError:
            continue
        transcoded_count += accepted != variant
        assert decode_bytes(accepted).shape == (*decode_size(accepted), 3)
    assert transcoded_count > 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_or_oversized_image_raises_user_error(tmp_path, monkeypatch):
    (path := tmp_path / "a.jpg").write_bytes(b"<html>not found</html>")
    for source, cause in [
        (b"P5 11000 11000 255 ", "more pixels"),
        (encode_image(Image.new("1", (70_000, 1)), "PNG"), "a side longer"),
        (path, r"a\.jpg: not an image"),
        (tmp_path, "not a regular file"),
        (tmp_path / "b.jpg", "No such file"),
        (np.full((2, 2), -1.0), "must lie in"),
        (np.zeros((2, 2, 5)), r"not \[2, 2, 5\]"),
    ]:
        with pytest.raises(UserError, match=cause):
            read_image(source)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 10)
    with pytest.raises(UserError, match="past the limit"):
        read_image(path)


def test_import_does_not_load_tensorflow():
    code = "import sys, wsuic_tf.core.pixels.normalization; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
