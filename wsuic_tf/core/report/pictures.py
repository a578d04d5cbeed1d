"""Images that a stage stores for the report, which therefore needs only the job directory."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from wsuic_tf.core.io.files import read_json, write_json

THUMBNAIL_SIZE = 224
PICTURES_DIRECTORY = "pictures"


class Card(NamedTuple):
    """The visualisations of one image, each with a label that may be empty."""

    pictures: Sequence[tuple[Image.Image, str]]
    caption: str = ""
    detail: str = ""
    references: Sequence[str] = ()


def _encode_jpeg_base64(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()


def write_section(stage_directory: Path, name: str, cards: Iterable[Card]) -> None:
    entries = [
        card._asdict()
        | {"pictures": [(_encode_jpeg_base64(p), label) for p, label in card.pictures]}
        for card in cards
    ]
    write_json(stage_directory / PICTURES_DIRECTORY / f"{name}.json", entries)


def read_sections(stage_files: Iterable[Path]) -> dict[str, dict[str, Any]]:
    """Returns each section's `stage` and `cards`, from the last of `stage_files` that holds it."""
    paths = {
        path.stem: path
        for path in stage_files
        if path.parent.name == PICTURES_DIRECTORY and path.exists()
    }
    return {
        name: {"stage": path.parents[1].name, "cards": read_json(path)}
        for name, path in paths.items()
    }
