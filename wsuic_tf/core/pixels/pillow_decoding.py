"""`decoding.decode_image` without TensorFlow, for the LiteRT runtime.

It follows the same steps with the same filter, so pixels differ only by rounding.
"""

import numpy as np
from PIL import Image

from wsuic_tf.core.pixels import color
from wsuic_tf.core.pixels.normalization import get_header_orientation, open_image, transpose_image


def decode_with_pillow(data: bytes, size: int) -> np.ndarray:
    """JPEG or PNG bytes from `read_image` to uint8[size, size, 3], ignoring the aspect ratio."""
    with open_image(data) as image:
        orientation = get_header_orientation(image)
        image.draft(None, (size, size))  # The smallest of libjpeg's scales that covers `size`.
        stored = color.convert_to_srgb(image)
    if stored.mode == "RGBA":
        stored = color.composite_on_white(stored)
    # In 8 bits, Pillow would round and clip between its horizontal and its vertical pass.
    channels = [
        stored.getchannel(name).convert("F").resize((size, size), Image.Resampling.BICUBIC)
        for name in "RGB"
    ]
    pixels = (np.stack(list(map(np.asarray, channels)), -1) + 0.5).clip(0, 255).astype(np.uint8)
    return np.asarray(transpose_image(Image.fromarray(pixels), orientation))
