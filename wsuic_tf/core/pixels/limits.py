"""The size limits of an input image."""

from wsuic_tf.core.io.errors import UserError

MAX_PIXELS = 120_000_000
MAX_SIDE = 65_535
MAX_IMAGE_BYTES = 128_000_000


def validate_byte_count(byte_count: int) -> None:
    if byte_count > MAX_IMAGE_BYTES:
        raise UserError(
            f"{byte_count:,} bytes is past the limit of {MAX_IMAGE_BYTES:,}; scale it down"
        )


def validate_dimensions(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(f"more pixels than the limit of {MAX_PIXELS:,}; scale it down")
    if max(width, height) > MAX_SIDE:
        raise UserError(f"a side longer than the limit of {MAX_SIDE:,}; scale it down")
