"""Reads a data directory that `prepare` wrote."""

from pathlib import Path
from typing import Any

import numpy as np

from wsuic_tf.core.data.data_directory import open_tables
from wsuic_tf.core.data.leases import Lease
from wsuic_tf.core.data.staged_tables import VOCABULARY_FILE
from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.table_files import TEXT_STYLE_FILE
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.vocabulary import Vocabulary

SPLITS = ("train", "val", "test", "concept")


class Split:
    """A set of images. Its tables and `digests` are aligned by row."""

    def __init__(self, directory: Path, lease: Lease) -> None:
        index = read_json(directory / "index.json")
        self._lease = lease
        self.name = directory.name
        self.digests: list[str] = index["digests"]
        self.images = RecordTable.open(directory / "images")
        """`image`: JPEG or PNG bytes."""
        self.regions = (
            RecordTable.open(directory / "regions") if (directory / "regions").is_dir() else None
        )
        """`grid`: float16 [regions, D]."""
        self.annotations = RecordTable.open(directory / "annotations")
        """`file_name`, `image_id`, `captions`, their `tokens` int32 [captions, L] padded with 0,
        and the multi-hot `objects` uint8 [C] and `relations` uint8 [K]."""
        self.described = np.array(index["described"], np.int64)
        """The rows that have captions."""
        self.corrected = np.array(index.get("corrected", []), np.int64)
        """The described rows whose captions are a user's edits to the output of `caption`."""
        self.with_objects = np.array(index["with_objects"], np.int64)
        """The rows that have object labels. In the other rows, zeros mean unknown."""
        self.with_relations = np.array(index["with_relations"], np.int64)

    def __len__(self) -> int:
        return len(self.digests)


class Dataset:
    """`prepare` does not delete the tables while this object or one of its splits exists."""

    def __init__(self, directory: Path, manifest: dict[str, Any], lease: Lease) -> None:
        tables = directory / manifest["tables"]
        self.directory = directory
        self.manifest = manifest
        """Its `summary` holds the counts, skipped files and notes that `prepare` printed."""
        self.fingerprint: str = manifest["fingerprint"]
        """Depends on the content alone, not on the paths of the inputs or of this directory."""
        self.vocabulary = Vocabulary.load(tables / VOCABULARY_FILE)
        if TEXT_STYLE_FILE in manifest["files"]:
            self.vocabulary.style = TextStyle.load(tables / TEXT_STYLE_FILE)
        self.sentences = RecordTable.open(tables / "sentences")
        """`text`, and its `tokens` int32 [L] without START and END."""
        self.objects = _load_concepts(tables / "objects.json")
        self.relations = _load_concepts(tables / "relations.json")
        self._splits = {
            name: Split(tables / name, lease)
            for name in SPLITS
            if (tables / name / "index.json").exists()
        }
        self._splits.setdefault("concept", self._splits["train"])

    @classmethod
    def open(cls, data_dir: Path | str) -> Dataset:
        directory = expand_path(data_dir)
        return cls(directory, *open_tables(directory))

    def split(self, name: str) -> Split | None:
        """Returns one of SPLITS. "concept" is "train" unless --concept_images was given.

        "train" always exists, and is empty if the directory was prepared without --images.
        """
        return self._splits.get(name)


def _load_concepts(path: Path) -> Concepts | None:
    return Concepts.from_json(read_json(path)) if path.exists() else None
