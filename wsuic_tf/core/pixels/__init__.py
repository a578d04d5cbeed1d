"""Image decoding: `normalization` produces JPEG or PNG bytes, and `decoding` their pixels."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wsuic_tf.core.pixels.decoding import decode_image

__all__ = ["decode_image"]


def __getattr__(name: str) -> Any:
    """Defers the TensorFlow import, which the REST client must not trigger."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from wsuic_tf.core.pixels.decoding import decode_image

    return decode_image
