"""Validates images and copies them, with their region features, into a split's tables."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from wsuic_tf.core.data.caption_files import HELD_OUT_SPLITS
from wsuic_tf.core.data.duplicates import DuplicateIndex, Signature, compute_signatures
from wsuic_tf.core.data.staged_tables import StagedTables
from wsuic_tf.core.data.summary import Summary
from wsuic_tf.core.io.console import show_progress
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.threads import DECODING_THREADS, map_with_prefetch
from wsuic_tf.core.pixels.normalization import compute_digest, normalize_image
from wsuic_tf.core.readers.regions import read_regions


class _LoadedImage(NamedTuple):
    data: bytes
    digest: str
    signatures: list[Signature]


@dataclass
class StoredImages:
    rows: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    duplicate_rows: list[int] = field(default_factory=list)
    """The rows that were not stored because they are copies of a held-out image."""


@dataclass
class ImageTableWriter:
    """Writes the splits of one data directory. The held-out splits must be written first."""

    tables: StagedTables
    paths: Sequence[Path]
    region_files: dict[int, Path] | None
    summary: Summary
    _held_out: DuplicateIndex | None = None
    _feature_dim: int | None = None

    def write_split(self, split: str, rows: Sequence[int]) -> StoredImages:
        stored = StoredImages()
        files = None if split == "concept" else self.region_files
        if files is not None:
            rows = [row for row in rows if self._has_valid_regions(row, files)]
        if split in HELD_OUT_SPLITS:
            self._held_out = self._held_out or DuplicateIndex()
        with contextlib.closing(self._select_images(split, rows, stored)) as images:
            self.tables.write_images(split, images)
        if files is not None:
            regions = ({"grid": read_regions(files[row])} for row in stored.rows)
            self.tables.write_rows(f"{split}/regions", regions)
        return stored

    def _load_image(self, row: int) -> _LoadedImage | UserError:
        try:
            image = normalize_image(self.paths[row])
        except UserError as error:
            return error
        signatures = compute_signatures(image) if self._held_out else []
        return _LoadedImage(image.data, compute_digest(image.data), signatures)

    def _select_images(
        self, split: str, rows: Sequence[int], stored: StoredImages
    ) -> Generator[bytes]:
        """Yields the images to store, and records every row's outcome in `stored` or `summary`."""
        images = map_with_prefetch(self._load_image, rows, DECODING_THREADS, 2 * DECODING_THREADS)
        progress = show_progress(images, f"{split} images", len(rows), unit="image")
        for row, image in zip(rows, progress, strict=True):
            if isinstance(image, UserError):
                self.summary.add_skipped_file(str(image))
                continue
            if self._held_out and split in HELD_OUT_SPLITS:
                self._held_out.add_image(image.signatures)
            elif self._held_out and self._held_out.contains_copy(image.signatures):
                stored.duplicate_rows.append(row)
                continue
            stored.rows.append(row)
            stored.digests.append(image.digest)
            yield image.data

    def _has_valid_regions(self, row: int, files: dict[int, Path]) -> bool:
        try:
            if row not in files:
                raise UserError(f"{self.paths[row]}: no file in --features")
            feature_dim = read_regions(files[row]).shape[1]
        except UserError as error:
            self.summary.add_skipped_file(str(error))
            return False
        self._feature_dim = self._feature_dim or feature_dim
        if feature_dim != self._feature_dim:
            raise UserError(
                f"{files[row]} has feature dimension {feature_dim}, but earlier files have "
                f"{self._feature_dim}; use features from one detector."
            )
        return True
