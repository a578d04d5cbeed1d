"""Writes the files of a data directory, and hashes their content independently of its encoding."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import compute_fingerprint, write_json
from wsuic_tf.core.io.records import SHARD_ROWS, write_table
from wsuic_tf.core.io.table_files import TEXT_STYLE_FILE
from wsuic_tf.core.text.vocabulary import Vocabulary

VOCABULARY_FILE = "vocabulary.txt"


class StagedTables:
    """A temporary directory that `data_directory.publish_tables` makes current."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._content_digests: dict[str, str] = {}

    def write_images(self, split: str, images: Iterable[bytes]) -> None:
        """The images count towards the content through their digests in the split's index."""
        write_table(self.directory / split / "images", ({"image": data} for data in images))

    def write_rows(self, name: str, rows: Iterable[Row], shard_rows: int = SHARD_ROWS) -> int:
        """Returns the row count."""
        digest = hashlib.sha256()

        def hash_rows() -> Iterator[Row]:
            for row in rows:
                for key, value in sorted(row.items()):
                    if isinstance(value, np.ndarray):
                        digest.update(f"{key}{value.dtype.str}{value.shape}".encode())
                        digest.update(value.tobytes())
                    else:
                        digest.update(f"{key}{json.dumps(value)}\n".encode())
                yield row

        row_count = len(write_table(self.directory / name, hash_rows(), shard_rows))
        self._content_digests[name] = digest.hexdigest()
        return row_count

    def write_document(self, name: str, document: Any) -> None:
        write_json(self.directory / name, document)
        self._content_digests[name] = compute_fingerprint(document)

    def write_vocabulary(self, vocabulary: Vocabulary) -> None:
        """The style does not affect training, so it is not part of the content digest."""
        vocabulary.save(self.directory / VOCABULARY_FILE)
        vocabulary.style.save(self.directory / TEXT_STYLE_FILE)
        content = [vocabulary.unit, vocabulary.words]
        self._content_digests[VOCABULARY_FILE] = compute_fingerprint(content)

    def compute_content_digest(self) -> str:
        return compute_fingerprint(self._content_digests)
