"""Writes `photo.txt` beside `photo.jpg`, the layout that image-generation trainers read.

A hidden journal in each directory records the checksum of every sidecar before it is written. A
file without a matching record is the user's, even after the directory has moved.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.files import compute_file_checksum, write_atomically
from wsuic_tf.core.serving.image_inputs import compute_image_checksum, get_content_digest

JOURNAL_FILE = ".wsuic-sidecars.jsonl"


class _Record(NamedTuple):
    """A line of the journal. The last one for a sidecar is valid."""

    sidecar_name: str
    image_name: str
    checksums: list[str]
    """While a sidecar is being replaced, that of its old content too."""
    model_version: str
    image_checksum: str


class SidecarWriter:
    def __init__(self, model_version: str) -> None:
        self._model_version = model_version
        self._journals: dict[Path, dict[str, _Record]] = {}
        self._written_count = 0
        self._user_files: set[Path] = set()

    def needs_caption(self, image_path: Path) -> bool:
        """False if the sidecar is the user's, or is from this model and this image's content."""
        path, record = self._find_sidecar(image_path)
        if self._is_user_file(path, record):
            return False
        if not (record and path.exists() and record.model_version == self._model_version):
            return True
        checksum = compute_image_checksum(image_path, record.image_checksum)
        return get_content_digest(checksum) != get_content_digest(record.image_checksum)

    def write_sidecar(self, image_path: Path, image_checksum: str, caption: str) -> None:
        path, old_record = self._find_sidecar(image_path)
        if self._is_user_file(path, old_record):
            return
        content = " ".join(caption.split()).encode()
        checksum, old_checksum = hashlib.sha256(content).hexdigest(), compute_file_checksum(path)
        record = _Record(
            path.name, image_path.name, [checksum], self._model_version, image_checksum
        )
        if old_checksum != checksum:
            checksums = [checksum, old_checksum] if old_checksum else [checksum]
            pending_record = record._replace(checksums=checksums, model_version="")
            self._append_record(path.parent, pending_record if old_checksum else record)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
            self._written_count += 1
        self._append_record(path.parent, record)

    def write_log(self) -> None:
        log.info("Wrote %s sidecars", f"{self._written_count:,}")
        if self._user_files:
            log.warning(
                "kept %s sidecars that were written or edited elsewhere, such as %s; "
                "delete one to get a new caption",
                f"{len(self._user_files):,}",
                min(self._user_files),
            )

    def _find_sidecar(self, image_path: Path) -> tuple[Path, _Record | None]:
        """`a.txt`, or `a.png.txt` if `a.txt` belongs to another image, such as `a.jpg`."""
        journal = self._get_journal(image_path.parent)
        path, long_path = image_path.with_suffix(".txt"), Path(f"{image_path}.txt")
        owner_name = journal[path.name].image_name if path.name in journal else image_path.name
        is_taken = owner_name != image_path.name and (path.parent / owner_name).exists()
        path = long_path if is_taken or long_path.name in journal else path
        return path, journal.get(path.name)

    def _is_user_file(self, path: Path, record: _Record | None) -> bool:
        if not os.path.lexists(path):
            return False
        if record and not path.is_symlink() and compute_file_checksum(path) in record.checksums:
            return False
        self._user_files.add(path)
        return True

    def _get_journal(self, directory: Path) -> dict[str, _Record]:
        if directory not in self._journals:
            records = self._journals[directory] = {}
            with (
                contextlib.suppress(FileNotFoundError),
                open(directory / JOURNAL_FILE, "rb") as file,
            ):
                for line in file:
                    with contextlib.suppress(ValueError, TypeError):  # An interrupted write.
                        record = _Record(**json.loads(line))
                        records[record.sidecar_name] = record
        return self._journals[directory]

    def _append_record(self, directory: Path, record: _Record) -> None:
        journal = self._get_journal(directory)
        if journal.get(record.sidecar_name) != record:
            with open(directory / JOURNAL_FILE, "a", encoding="utf-8") as file:
                # A leading newline separates the record from one that was truncated.
                file.write("\n" + json.dumps(record._asdict()))
            journal[record.sidecar_name] = record
