"""Atomic writes, which a killed process leaves either complete or absent, and checksums."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from wsuic_tf.core.io.errors import CorruptFileError

type WriteHook = Callable[[Path, Path], None]
"""Called with the target and the complete temporary path, just before the rename."""

_TEMPORARY_NAME = re.compile(r"\.(.*)\.wsuic-[0-9a-f]{16}\.partial")
_MAX_PREFIX_LENGTH = 48  # Keeps a temporary name within 255 bytes of UTF-8.
_write_hooks: list[WriteHook] = []


def remove_path(path: Path) -> None:
    """Deletes a file or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def make_temporary_path(path: Path, is_shared: bool = False) -> Path:
    """Returns a hidden sibling of `path` whose name is never a user's file.

    The name is random, unless it `is_shared` between processes.
    """
    prefix = path.name[:_MAX_PREFIX_LENGTH]
    token = "0" * 16 if is_shared else secrets.token_hex(8)
    return path.with_name(f".{prefix}.wsuic-{token}.partial")


def is_temporary_name(name: str) -> bool:
    return _TEMPORARY_NAME.fullmatch(name) is not None


def remove_temporary_paths(directory: Path, target_name: str | None = None) -> None:
    """Deletes what killed writes left in `directory`, for `target_name` or for every target."""
    for path in list(directory.glob(".*.partial")):
        if (match := _TEMPORARY_NAME.fullmatch(path.name)) and target_name in (None, match[1]):
            remove_path(path)


@contextlib.contextmanager
def register_write_hook(hook: WriteHook) -> Iterator[None]:
    """Applies `hook` to the atomic writes of every thread while the block runs."""
    _write_hooks.append(hook)
    try:
        yield
    finally:
        _write_hooks.remove(hook)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, for a file or a directory, that becomes `path` on success.

    A directory has one writer at a time, so writing it also deletes what killed attempts left.
    """
    temporary_path = make_temporary_path(path)
    previous_path = temporary_path.with_suffix(".replaced")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        for hook in _write_hooks:
            hook(path, temporary_path)
        is_directory = temporary_path.is_dir()
        if is_directory and path.is_dir():  # A rename cannot replace a non-empty directory.
            path.rename(previous_path)
        os.replace(temporary_path, path)
        if is_directory:
            remove_path(previous_path)
            remove_temporary_paths(path.parent, path.name)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Reads a JSON file that this package wrote."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(path, error) from error


def compute_fingerprint(value: Any) -> str:
    """Returns a short, stable digest of a JSON-serialisable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_checksum(path: Path) -> str | None:
    """Returns the SHA-256 of a regular file, or None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
