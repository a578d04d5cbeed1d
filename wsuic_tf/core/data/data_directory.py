"""The layout of a data directory, its integrity checks, and its atomic replacement.

The tables are in a subdirectory named after their content. Replacing the manifest that points to
it is the only moment at which the content changes for a reader.
"""

import contextlib
import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from wsuic_tf.core.data.leases import Lease, delete_unless_leased
from wsuic_tf.core.data.staged_tables import VOCABULARY_FILE, StagedTables
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_file_checksum, compute_fingerprint, remove_path
from wsuic_tf.core.io.migration import data_directory as migration
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.table_files import list_table_files
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json

_FORMAT = "wsuic-tf data"
_MANIFEST_FILE, _LOCK_FILE, _STAGING_DIRECTORY = "manifest.json", ".prepare.lock", ".tables.partial"
_TABLES_DIRECTORY = re.compile(r"tables-[0-9a-f]{16}")
_EXPECTED_ENTRIES = (
    *(_LOCK_FILE, _STAGING_DIRECTORY, f".{_MANIFEST_FILE}.partial"),
    *("cache", ".DS_Store", "lost+found"),
)


def open_tables(data_dir: Path) -> tuple[dict[str, Any], Lease]:
    """Returns the manifest, and a lease on its tables, after verifying the files that it lists.

    Of a TFRecord file only the size is verified; each record is checksummed when it is read.
    """
    if not _has_own_manifest(data_dir):
        raise UserError(
            f"{data_dir} is not a prepared data directory; "
            f"run `wsuic prepare --data_dir={data_dir}`."
        )
    try:
        while True:
            manifest = _read_manifest(data_dir)
            try:
                lease = Lease(data_dir / manifest["tables"] / VOCABULARY_FILE)
                for name, expected in manifest["files"].items():
                    _verify_file(data_dir / manifest["tables"] / name, expected)
                return manifest, lease
            except FileNotFoundError as error:
                if _read_manifest(data_dir) == manifest:  # Otherwise `prepare` just replaced it.
                    raise CorruptFileError(error.filename, "the file is missing") from None
    except CorruptFileError as error:
        remedy = f"run `wsuic prepare --data_dir={data_dir}` again to repair it"
        raise CorruptFileError(error.path, error.cause, remedy) from None


def _read_manifest(data_dir: Path) -> dict[str, Any]:
    manifest = read_versioned_json(data_dir / _MANIFEST_FILE, "data")
    content = {key: manifest[key] for key in manifest.keys() - {"checksum", "format_version"}}
    if manifest.get("checksum") != compute_fingerprint(content):
        raise CorruptFileError(data_dir / _MANIFEST_FILE, "checksum mismatch")
    return manifest


def _describe_file(path: Path) -> dict[str, Any]:
    digest = None if path.suffix == ".tfrecord" else compute_file_checksum(path)
    return {"bytes": path.stat().st_size, "sha256": digest}


def _verify_file(path: Path, expected: dict[str, Any]) -> None:
    actual = _describe_file(path)
    if actual["bytes"] != expected["bytes"]:
        raise CorruptFileError(path, f"{actual['bytes']:,} bytes, expected {expected['bytes']:,}")
    if actual != expected:
        raise CorruptFileError(path, "checksum mismatch")


def _list_tables_directories(data_dir: Path) -> list[Path]:
    entries = data_dir.glob("tables-*/")
    return [e for e in entries if _TABLES_DIRECTORY.fullmatch(e.name) and not e.is_symlink()]


def _has_own_manifest(data_dir: Path) -> bool:
    """Also true of a corrupt manifest, which is recognised by the tables beside it."""
    if not (data_dir / _MANIFEST_FILE).is_file():
        return False
    has_tables = any((d / VOCABULARY_FILE).is_file() for d in _list_tables_directories(data_dir))
    return has_tables or f'"{_FORMAT}"'.encode() in (data_dir / _MANIFEST_FILE).read_bytes()


def _validate_destination(data_dir: Path) -> None:
    if not data_dir.exists() or _has_own_manifest(data_dir):
        return
    if not data_dir.is_dir():
        raise UserError(f"{data_dir} is a file; give --data_dir a new or empty directory.")
    for entry in sorted(data_dir.iterdir()):
        if entry.name not in _EXPECTED_ENTRIES and not _TABLES_DIRECTORY.fullmatch(entry.name):
            raise UserError(
                f"{data_dir} holds other files ({entry.name}) and is not a data directory; "
                "give --data_dir a new or empty directory."
            )


@contextlib.contextmanager
def stage_tables(data_dir: Path) -> Iterator[StagedTables]:
    """Locks `data_dir` and yields empty tables. Without `publish_tables`, nothing changes."""
    _validate_destination(data_dir)
    created = [directory for directory in (data_dir, *data_dir.parents) if not directory.exists()]
    data_dir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(data_dir / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is preparing {data_dir}; wait for it to end.") from None
    staging_directory = data_dir / _STAGING_DIRECTORY
    try:
        remove_path(staging_directory)
        staging_directory.mkdir()
        yield StagedTables(staging_directory)
    finally:
        remove_path(staging_directory)
        with contextlib.suppress(PermissionError):  # Windows deletes it on release instead.
            remove_path(data_dir / _LOCK_FILE)
        lock.release()
        for directory in created:
            with contextlib.suppress(OSError):  # It is not empty.
                directory.rmdir()


def publish_tables(tables: StagedTables, details: dict[str, Any]) -> None:
    """Makes `tables` the content of their data directory. `details` go into the manifest."""
    data_dir, content_digest = tables.directory.parent, tables.compute_content_digest()
    destination = data_dir / f"tables-{content_digest}"
    file_names = list_table_files(tables.directory)
    manifest = details | {
        "format": _FORMAT,
        "fingerprint": _select_fingerprint(tables.directory, content_digest),
        "tables": destination.name,
        "files": {name: _describe_file(tables.directory / name) for name in file_names},
    }
    is_new = not destination.exists()
    try:
        if is_new:
            tables.directory.rename(destination)
        else:
            for name in file_names:
                _repair_file(destination / name, tables.directory / name)
        checksum = compute_fingerprint(manifest)
        write_versioned_json(data_dir / _MANIFEST_FILE, manifest | {"checksum": checksum})
    except BaseException:
        if is_new and destination.name not in _read_manifest_text(data_dir):
            remove_path(destination)
        raise
    for directory in _list_tables_directories(data_dir):
        if directory != destination:
            _delete_tables(directory)


def _read_manifest_text(data_dir: Path) -> str:
    """Returns the manifest, which may be absent or corrupt, without parsing it."""
    path = data_dir / _MANIFEST_FILE
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _select_fingerprint(staging_directory: Path, content_digest: str) -> str:
    """Keeps the fingerprint that an earlier format gave this content here, since jobs store it."""
    data_dir = staging_directory.parent
    existing = _read_manifest_text(data_dir) + " ".join(os.listdir(data_dir))
    if set(re.findall(r'(?<!"checksum": ")\b[0-9a-f]{16}\b', existing)) <= {content_digest}:
        return content_digest
    earlier = migration.compute_earlier_fingerprint(staging_directory, RecordTable.open)
    return earlier if earlier in existing else content_digest


def _repair_file(path: Path, correct_path: Path) -> None:
    """Overwrites in place without truncating first, so that leases and readers are unaffected."""
    filecmp.clear_cache()
    if path.exists() and filecmp.cmp(path, correct_path, shallow=False):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with open(correct_path, "rb") as source, open(path, "r+b") as destination:
        shutil.copyfileobj(source, destination)
        destination.truncate()


def _delete_tables(directory: Path) -> None:
    """Deletes the files that `prepare` wrote, unless a `Dataset` has them open."""
    if not delete_unless_leased(directory / VOCABULARY_FILE):
        return
    for name in list_table_files(directory):
        (directory / name).unlink()
    for parent, _, _ in directory.walk(top_down=False):
        with contextlib.suppress(OSError):  # It holds a user's file.
            parent.rmdir()
