"""The inputs and options of `prepare`. This module does not import TensorFlow."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.settings import Settings, UnitInterval


class PrepareConfig(Settings):
    """The keyword arguments of `prepare`."""

    images: Path | None = None
    """The training images."""
    sentences: Path | None = None
    """Text that describes no image in particular."""
    captions: Path | None = None
    """Captions of some or all training images."""
    objects: Path | None = None
    """Image-level object labels."""
    relations: Path | None = None
    """Image-level relation labels."""
    concept_images: Path | None = None
    """The labelled images, if they are not `images`."""
    val_images: Path | None = None
    """The validation images."""
    val_captions: Path | None = None
    """Their reference captions."""
    features: Path | None = None
    """A directory of region features, one .npz file for each image."""

    image_column: str | None = None
    """The column that names the image."""
    text_column: str | None = None
    """The column that holds the caption or sentence."""
    label_column: str | None = None
    """The column that holds the labels."""
    tokenize: Literal["auto", "words", "characters"] = "auto"
    """The token unit."""

    class_descriptions: Path | None = None
    """OpenImages' file of class ids and names."""
    object_aliases: Path | None = None
    """A file with the names of one object on each line."""
    relation_aliases: Path | None = None
    """A file with the names of one relation on each line."""
    groups: Path | None = None
    """A file with a general name and then its members on each line."""
    max_objects: PositiveInt | None = None
    """Keeps this many of the most frequent object classes."""
    max_relations: PositiveInt | None = None
    """Keeps this many of the most frequent relation classes."""
    language: str = "en"
    """The language code for the inflections of labels, or `none`."""

    min_count: PositiveInt | None = None
    """Rarer words are unknown. By default from 1 to 4, growing with the amount of text."""
    deduplicate: bool = False
    """Keeps each sentence once."""
    min_sentence_length: PositiveInt = 1
    """Drops sentences with fewer words."""
    max_unknown_share: UnitInterval = 1.0
    """Drops sentences with a larger share of unknown words."""
    known_words: Path | None = None
    """A file whose lines start with the only words allowed."""

    @field_validator("*")
    @classmethod
    def _expand_home_directory(cls, value: Any) -> Any:
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value

    @property
    def columns(self) -> ColumnNames:
        return ColumnNames(self.image_column, self.text_column, self.label_column)

    @property
    def labeled_split(self) -> str:
        """The split that --objects and --relations describe."""
        return "concept" if self.concept_images else "train"

    def get_paths(self) -> dict[str, Path]:
        return {name: value for name, value in self if isinstance(value, Path)}
