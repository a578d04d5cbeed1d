"""Updates a directory that may also hold a user's files, replacing only those that we wrote.

A file's name is its POSIX path relative to that directory.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import (
    compute_file_checksum,
    is_temporary_name,
    make_temporary_path,
    register_write_hook,
    remove_path,
    remove_temporary_paths,
)

type Checksums = dict[str, str]
"""SHA-256 by file name."""

_JOURNAL_PREFIX = ".wsuic-journal-"


def list_files(directory: Path) -> set[str]:
    """Returns the names of all files below `directory`. A symlink counts as a file."""
    root = directory.resolve()
    return {
        (parent / name).relative_to(root).as_posix()
        for parent, _, names in root.walk()
        for name in names
    }


def compute_checksums(directory: Path, names: Iterable[str]) -> Checksums:
    """Omits the names that do not exist."""
    return {
        name: checksum
        for name in sorted(names)
        if (checksum := compute_file_checksum(directory / name))
    }


def remove_files(directory: Path, names: Iterable[str]) -> None:
    """Deletes the named files, and each directory up to `directory` that this leaves empty."""
    for name in names:
        if not (directory / name).is_dir():
            (directory / name).unlink(missing_ok=True)
        for parent in PurePosixPath(name).parents:
            with contextlib.suppress(OSError):  # It is not empty.
                (directory / parent).rmdir()


def build_conflict_error(path: Path) -> UserError:
    return UserError(
        f"{path} is not a file that this command wrote, and would be replaced; move it elsewhere"
    )


def require_replaceable(directory: Path, new_files: Checksums, owned: Collection[str]) -> None:
    """Raises UserError if writing `new_files` would change a file that is not `owned`."""
    for name, checksum in new_files.items():
        path = directory / name
        if name not in owned and os.path.lexists(path) and compute_file_checksum(path) != checksum:
            raise build_conflict_error(path)


@contextlib.contextmanager
def create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields a temporary directory from which `move_files` can rename files into `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    remove_temporary_paths(directory, "staging")
    staging_directory = make_temporary_path(directory / "staging")
    staging_directory.mkdir()
    try:
        yield staging_directory
    finally:
        remove_path(staging_directory)


def move_files(source: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, target / name)


def list_journals(directory: Path) -> list[str]:
    return [path.name for path in directory.glob(f"{_JOURNAL_PREFIX}*")]


def read_journals(directory: Path) -> set[str]:
    """Returns the names of the files that `journal_writes` has recorded in `directory`."""
    texts = [(directory / name).read_bytes() for name in list_journals(directory)]
    names = {os.fsdecode(line) for text in texts for line in text.splitlines()}
    return names & list_files(directory)


@contextlib.contextmanager
def journal_writes(directory: Path, owned: Collection[str], writer_index: int) -> Iterator[None]:
    """Records each atomic write below `directory` before it happens, so that a kill loses none.

    A write may replace only files that are in `owned` or in a journal. Other files inside a
    replaced subdirectory are carried over. Each process needs its own `writer_index`.
    """

    def record_write(path: Path, temporary_path: Path) -> None:
        if not path.is_relative_to(directory):
            return
        prefix = PurePosixPath(*path.relative_to(directory).parts)
        if any(map(is_temporary_name, prefix.parts)):
            return  # It is recorded when the enclosing directory is renamed.
        new_names, old_names = (_list_names(prefix, each) for each in (temporary_path, path))
        foreign_names = old_names and old_names - read_journals(directory) - set(owned)
        for name in sorted(foreign_names):
            if name in new_names or not temporary_path.is_dir() or not path.is_dir():
                raise build_conflict_error(directory / name)
            copy = temporary_path / PurePosixPath(name).relative_to(prefix)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(directory / name, copy, follow_symlinks=False)
        with (directory / f"{_JOURNAL_PREFIX}{writer_index}").open("ab") as journal:
            # A leading newline separates each name from one that a full disk truncated.
            journal.write(b"".join(b"\n" + os.fsencode(name) for name in new_names))

    with register_write_hook(record_write):
        yield


def _list_names(prefix: PurePosixPath, path: Path) -> set[str]:
    """Returns the names that the file or directory `path` has when it is located at `prefix`."""
    if path.is_dir():
        return {str(prefix / name) for name in list_files(path)}
    return {str(prefix)} if os.path.lexists(path) else set()
