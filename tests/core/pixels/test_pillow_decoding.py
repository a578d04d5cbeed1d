"""Decoding without TensorFlow, against the graph's."""

import numpy as np
import pytest
from PIL import Image

from tests.core.pixels.test_decoding import create_exif, decode_square, encode_image
from wsuic_tf.core.pixels.pillow_decoding import decode_with_pillow


def create_noise(width, height, mode):
    """Noise has sharp edges, where a different filter, scale or clipping would show."""
    pixels = np.random.default_rng(0).integers(0, 2, (height, width, 4), np.uint8) * 255
    if mode == "I;16":
        return Image.fromarray(pixels[..., 0].astype(np.uint16) * 200)
    image = Image.fromarray(pixels)
    return image if mode == "RGBA" else image.convert("RGB").convert(mode)


@pytest.mark.parametrize("size", [(7, 9), (95, 60), (97, 101), (191, 300), (401, 385)])
@pytest.mark.parametrize("orientation", [1, 2, 5, 6])
def test_jpeg_scale_filter_and_orientation_match_the_graph(size, orientation):
    data = encode_image(create_noise(*size, "RGB"), "JPEG", exif=create_exif(orientation, "<"))
    difference = np.abs(decode_with_pillow(data, 48) - decode_square(data))
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "L"), ("JPEG", "CMYK"), *(("PNG", m) for m in ("1", "P", "LA", "RGBA", "I;16"))],
)
def test_color_modes_match_the_graph(image_format, mode):
    data = encode_image(create_noise(70, 110, mode), image_format, exif=create_exif(8, ">"))
    np.testing.assert_allclose(decode_with_pillow(data, 48), decode_square(data), atol=2)
