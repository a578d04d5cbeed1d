"""Converts any supported image to JPEG or PNG bytes that `decoding` decodes correctly.

Every subcommand reads images through `read_image`. This module does not import TensorFlow.
"""

import contextlib
import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.pixels import color
from wsuic_tf.core.pixels.limits import MAX_PIXELS, validate_byte_count, validate_dimensions
from wsuic_tf.core.pixels.storage import read_image_bytes

type ImageSource = str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray

_JPEG_FORMATS = ("JPEG", "MPO")
_MAX_LOSSLESS_PHOTO_PIXELS = 2_000_000
"""A larger JPEG or HEIC photo is transcoded to JPEG, since PNG would be ten times its size."""
_MIN_DRAFT_SIDE = 64
# Excludes stuffed bytes, padding and the markers that have no length field.
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
# Pillow's plugins report a corrupt file through all of these.
_PILLOW_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    IndexError,
    TypeError,
    RuntimeError,
    struct.error,
)
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()
# MAX_PIXELS is the limit; Pillow's warning starts below it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Corrupt EXIF data is ignored, and the warning does not name the file.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


class NormalizedImage(NamedTuple):
    data: bytes
    """JPEG or PNG."""
    stored: Image.Image
    """The source's pixels before any metadata is applied. A JPEG's may be at a reduced scale."""
    orientation: int
    box: tuple[float, float, float, float] | None = None
    """The extent of the picture in `stored`, which is fractional at a reduced scale."""

    def create_thumbnails(self, side: int) -> list[Image.Image]:
        """Returns RGB squares: the image as displayed and, if that differs, as stored.

        Many tools drop the orientation, the profile or the alpha channel when they save a copy.
        """
        views = [(color.convert_to_srgb(self.stored), self.orientation)]
        if views[0][0].mode == "RGBA":
            views = [(color.composite_on_white(views[0][0]), self.orientation), (views[0][0], 1)]
        elif self.orientation != 1 or color.find_srgb_transform(self.stored):
            views.append((self.stored, 1))
        options = (side, side), Image.Resampling.LANCZOS, self.box
        return [
            transpose_image(view.convert("RGB").resize(*options, reducing_gap=4), orientation)
            for view, orientation in views
        ]


def read_image(source: ImageSource) -> bytes:
    """Returns JPEG or PNG bytes for a path, encoded bytes, a PIL image or an array.

    An array is [H, W] or [H, W, 1, 3 or 4]. An intact sRGB JPEG or PNG is returned unchanged.
    Raises `UserError`, whose message starts with the path if `source` is one.
    """
    return normalize_image(source).data


def normalize_image(source: ImageSource) -> NormalizedImage:
    """Like `read_image`, but also keeps the pixels that it decoded."""
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        try:
            return _normalize_bytes(read_image_bytes(path))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    if isinstance(source, bytes | bytearray | memoryview):
        return _normalize_bytes(bytes(source))
    image = source if isinstance(source, Image.Image) else _convert_array(source)
    validate_dimensions(*image.size)
    try:
        return _transcode_image(image, "PNG")
    except _PILLOW_ERRORS as error:  # Pillow reads a file only when its pixels are needed.
        raise UserError(f"cannot read the PIL image ({error})") from None


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _normalize_bytes(data: bytes) -> NormalizedImage:
    with open_image(data) as image:
        if image.format in (*_JPEG_FORMATS, "PNG"):
            header_orientation = get_header_orientation(image)
            # At a reduced scale, libjpeg still reads the whole file and detects truncation.
            draft = image.draft(None, (_MIN_DRAFT_SIDE, _MIN_DRAFT_SIDE))
            image.load()
            if header_orientation == _get_orientation(image) and _is_graph_decodable(image, data):
                return NormalizedImage(data, image, header_orientation, draft and draft[1])
    with open_image(data) as image:
        is_photo = image.format in (*_JPEG_FORMATS, "HEIF") and not image.has_transparency_data
        is_large = image.width * image.height > _MAX_LOSSLESS_PHOTO_PIXELS
        return _transcode_image(image, "JPEG" if is_photo and is_large else "PNG")


def _is_graph_decodable(image: Image.Image, data: bytes) -> bool:
    """TensorFlow ignores ICC profiles, and rejects some defects that Pillow and viewers accept."""
    if color.find_srgb_transform(image):
        return False
    if image.format in _JPEG_FORMATS:
        return _reaches_end_marker(data)
    if image.mode == "I;16" and color.infer_sample_range(np.asarray(image)) != (0, 65535):
        return False
    try:
        Image.open(io.BytesIO(data)).verify()
    except _PILLOW_ERRORS:
        return False
    return data[12:16] == b"IHDR" and b"\0\0\0\0IEND\xaeB`\x82" in data


def _reaches_end_marker(jpeg: bytes) -> bool:
    """Follows the segment lengths to the end-of-image marker, as TensorFlow's decoder does."""
    offset = 0
    while (marker := _JPEG_MARKER.search(jpeg, offset)) and marker[1] != b"\xd9":
        offset = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return marker is not None


def _transcode_image(image: Image.Image, output_format: str) -> NormalizedImage:
    """Encodes the current frame upright, in 8-bit sRGB, with its transparency."""
    image.load()  # The TIFF plugin applies the orientation here and removes the tag.
    orientation = _get_orientation(image)
    upright = transpose_image(color.convert_to_srgb(image), orientation)
    output = io.BytesIO()
    if output_format == "JPEG":
        upright.save(output, "JPEG", quality=95, subsampling="4:4:4")
    else:
        upright.save(output, "PNG", compress_level=1)
    validate_byte_count(output.tell())
    return NormalizedImage(output.getvalue(), image, orientation)


def _get_orientation(image: Image.Image) -> int:
    """Returns the orientation, 1 to 8, from EXIF or else XMP; 1 if absent or invalid."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _PILLOW_ERRORS:
        return 1
    return orientation if orientation in _TRANSPOSITIONS else 1


def get_header_orientation(image: Image.Image) -> int:
    """Returns the orientation that the graph applies: that of an EXIF block before the pixels.

    `image` must not be loaded yet, since loading a PNG adds its trailing chunks to `info`.
    """
    exif_only = Image.Image()
    exif_only.info["exif"] = image.info.get("exif")
    return _get_orientation(exif_only)


def transpose_image(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_TRANSPOSITIONS[orientation])


def _convert_array(source: object) -> Image.Image:
    array = np.asarray(source)
    if array.dtype.kind not in "buif":
        raise UserError(f"give a path, bytes, a PIL image or an array, not {type(source).__name__}")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))) or array.size == 0:
        raise UserError(f"pixels must be [H, W] or [H, W, 1, 3 or 4], not {list(array.shape)}")
    validate_dimensions(*array.shape[:2])
    # The statistics of a standardised array are unknown, so its colours cannot be recovered.
    if array.dtype != np.uint16 and not 0 <= array.min() <= array.max() <= 255:
        raise UserError("pixels must lie in 0..255, or in 0..1 as floats; do not normalise them")
    return Image.fromarray(color.scale_to_uint8(array))


@contextlib.contextmanager
def open_image(data: bytes) -> Iterator[Image.Image]:
    """Yields an image within the limits, and translates Pillow's errors in the block."""
    validate_byte_count(len(data))
    try:
        image = Image.open(io.BytesIO(data))
        if image.format == "EPS":  # Pillow would run it through Ghostscript.
            raise Image.UnidentifiedImageError
        validate_dimensions(*image.size)
        yield image
    except Image.DecompressionBombError:
        raise UserError(f"more pixels than the limit of {MAX_PIXELS:,}; scale it down") from None
    except Image.UnidentifiedImageError:
        raise UserError("not an image in a known format; save it as JPEG or PNG") from None
    except _PILLOW_ERRORS as error:
        raise UserError(f"damaged image ({' '.join(str(error).split())})") from None
