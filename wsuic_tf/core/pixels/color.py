"""Converts sample ranges to 8 bits and ICC profiles to sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import SAMPLEFORMAT, TiffImageFile

_OVERSHOOT = 0.1
"""How far resampling may push float samples outside their nominal range, as a share of it."""
_MIN_RANGE_USAGE = 1 / 16
"""Samples that use less of their nominal range would be nearly black."""
_SRGB_TOLERANCE = 3
"""The largest change, in 8-bit levels, by which a profile still counts as sRGB."""
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}


def infer_sample_range(samples: np.ndarray) -> tuple[float, float]:
    """Returns the values of black and white, which a dtype wider than 8 bits does not determine.

    They are 0..1 (floats only), 0..255 or 0..65535 if the samples fit, else their extremes.
    """
    finite = samples[np.isfinite(samples)] if samples.dtype.kind == "f" else samples
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    is_float = samples.dtype.kind in "bf"
    margin = _OVERSHOOT if is_float else 0
    for white in (1, 255, 65535) if is_float else (255, 65535):
        if high <= white * (1 + margin):
            if low < -margin * high:
                break
            is_8_bit = white == 255 and np.array_equal(finite, finite.round())
            fits = white == 1 or is_8_bit or high >= white * _MIN_RANGE_USAGE
            return 0, white if fits else high
    return low, high if high > low else low + max(abs(low), 1)


def scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Maps `infer_sample_range` to 0..255. NaN becomes black."""
    if samples.dtype == np.uint8:
        return samples
    black, white = infer_sample_range(samples)
    scale = 255 / (white - black)
    levels = samples.astype(np.float32)
    levels *= scale
    levels -= black * scale
    return np.nan_to_num(levels, copy=False).clip(0, 255).round().astype(np.uint8)


def find_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Returns None if the image has no ICC profile, an unusable one, or one equivalent to sRGB."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    return _build_srgb_transform(profile, _PROFILE_MODES.get(image.mode, "RGB"))


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:  # Viewers also ignore a corrupt or mismatched profile.
        return None
    color_grid = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    probe = Image.fromarray(color_grid).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None


def _get_wide_samples(image: Image.Image) -> np.ndarray:
    """Pillow's mode "I" is signed, even for a TIFF that declares unsigned samples."""
    samples = np.asarray(image)
    if isinstance(image, TiffImageFile) and image.mode == "I":
        is_unsigned = image.tag_v2.get(SAMPLEFORMAT, (1,))[0] == 1
        return samples.view(np.uint32) if is_unsigned else samples
    return samples


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Returns an 8-bit RGB image, or RGBA if `image` has transparency, without metadata."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255.
        image = Image.fromarray(scale_to_uint8(_get_wide_samples(image)))
    converted = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if transform := find_srgb_transform(image):
        source = image if image.mode == "CMYK" else converted.convert(transform.input_mode)
        corrected = transform.apply(source)
        if converted.mode == "RGBA":
            corrected.putalpha(converted.getchannel("A"))
        converted = corrected
    converted.info.clear()
    return converted


def composite_on_white(image: Image.Image) -> Image.Image:
    """RGBA to opaque RGBA."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
