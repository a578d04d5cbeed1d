"""The files of `concepts --overlays`: their names, their content, and how to identify them."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, PngImagePlugin

from wsuic_tf.core.io.outputs import open_output
from wsuic_tf.recognition.results import Recognition

_MARKER_KEY, _MARKER_TEXT = "Software", "wsuic-tf concepts --overlays"
_UNSAFE_PATTERN = re.compile(r"\A\.*\Z|[:\\]")
"""Matches `..`, a root, and Windows' drives and separators."""
_MAX_NAME_BYTES = 240
"""Leaves room for the suffixes within the file systems' 255."""


def _sanitize_component(name: str) -> str:
    return _UNSAFE_PATTERN.sub("_", name).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")


def _fold_name(name: str | PurePosixPath) -> str:
    """The file systems of macOS and Windows ignore these differences."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def name_overlays(image_names: Iterable[str]) -> Iterator[str]:
    """Yields distinct relative paths: `<image name>.png`, else `<image name>.<number>.png`."""
    paths = [PurePosixPath(*map(_sanitize_component, name.split("/"))) for name in image_names]
    used = {_fold_name(parent) for path in paths for parent in path.parents}
    for path in paths:
        name, numbers = f"{path}.png", itertools.count(2)
        while _fold_name(name) in used:
            name = f"{path}.{next(numbers)}.png"
        used.add(_fold_name(name))
        yield name


def write_overlay(recognition: Recognition, path: Path) -> None:
    """Writes both overlays side by side, with the text chunk that `is_overlay_file` looks for."""
    pixels = np.hstack([np.asarray(overlay) for overlay in recognition.draw_overlays()])
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_MARKER_KEY, _MARKER_TEXT)
    with open_output(path, "wb") as file:
        Image.fromarray(pixels).save(file, "PNG", compress_level=3, pnginfo=metadata)


def is_overlay_file(path: Path) -> bool:
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            return image.info.get(_MARKER_KEY) == _MARKER_TEXT
    except OSError, SyntaxError, ValueError:
        return False
