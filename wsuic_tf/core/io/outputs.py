"""The guard and the writer for output files that users name. Does not import TensorFlow.

Call `OutputGuard.check_path` before the work starts, and `open_output` to write:

    guard = OutputGuard([job_dir, *image_paths], overwrite=overwrite)
    path = guard.check_path(output, is_results_file)
    with open_output(path) as file:
        ...
"""

import contextlib
import functools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import write_atomically

type PathLike = str | os.PathLike[str]
type FileId = tuple[int, int]
"""Device and inode, which all symlinks and hard links to a file share."""

_STANDARD_DESCRIPTORS = (1, 2)


def expand_path(path: PathLike) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, accepts a file name such as `~copy.jpg`."""
    return Path(os.path.expanduser(path))


class OutputGuard:
    """Decides which paths one command may write.

    Args:
        inputs: what the command reads; None is ignored. A directory (a job, model, export or data
            directory) protects every file below it, except earlier outputs. For a directory of
            images, pass the listed files, so that its other files count as unrelated.
        overwrite: allows replacing a file that is neither an input nor an earlier output.
    """

    def __init__(self, inputs: Iterable[PathLike | None], *, overwrite: bool = False) -> None:
        self._inputs = [os.path.expanduser(path) for path in inputs if path]
        self._overwrite = overwrite
        self._flags_by_target: dict[str, str] = {}

    def check_path(
        self, path: PathLike, is_earlier_output: Callable[[Path], bool], flag: str = "--output"
    ) -> Path:
        """Returns `path` with `~` expanded, or raises UserError if it must not be written.

        `is_earlier_output` recognises an output of the same kind by its content. It gets only
        non-empty regular files, and may raise ValueError (a parse error) in place of False.
        """
        path = expand_path(path)
        if path.is_dir():
            raise UserError(f"{flag}={path} is a directory; give a file name")
        if path.is_file() and _get_file_id(path) in self._input_ids:
            raise UserError(f"{flag}={path} is an input of this command; give another path")
        if is_stream(path):
            return path
        target = os.path.realpath(path)
        if (other_flag := self._flags_by_target.setdefault(target, flag)) != flag:
            raise UserError(f"{other_flag} and {flag} both name {path}; give two different paths")
        if path.is_file() and not _matches_predicate(path, is_earlier_output):
            self._check_replaceable(path, flag)
        _check_writable(Path(target), f"{flag}={path}")
        return path

    def _check_replaceable(self, path: Path, flag: str) -> None:
        if directory := self._directories_by_file_id.get(_get_file_id(path)):
            raise UserError(
                f"{flag}={path} is a file of the input directory {directory}; give another path"
            )
        if path.stat().st_size and not self._overwrite:
            raise UserError(
                f"{flag}={path} exists and is not an earlier output of this kind; "
                "give another path, or add --overwrite to replace it"
            )

    @functools.cached_property
    def _input_ids(self) -> set[FileId | None]:
        """Includes the archive of each input of the form `shard.tar/member.jpg`."""
        parents = {Path(parent) for parent in set(map(os.path.dirname, self._inputs))}
        ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
        archives = [str(ancestor) for ancestor in ancestors if ancestor.is_file()]
        return set(map(_get_file_id, self._inputs + archives))

    @functools.cached_property
    def _directories_by_file_id(self) -> dict[FileId | None, str]:
        return {
            file_id: directory
            for directory in filter(os.path.isdir, self._inputs)
            for file_id in _walk_file_ids(directory)
        }


@contextlib.contextmanager
def open_output(path: Path, mode: Literal["w", "wb"] = "w") -> Iterator[IO[Any]]:
    """Opens a checked path, as UTF-8 text without newline translation or as bytes.

    A regular file, or the target of a symlink, is replaced atomically when the block succeeds, and
    keeps its permissions. A FIFO, a device or a redirected /dev/stdout is written directly.
    """
    options: dict[str, Any] = {"encoding": "utf-8", "newline": ""} if mode == "w" else {}
    if is_stream(path):
        descriptor = _find_standard_descriptor(path)
        sys.stdout.flush()
        # Reopening a redirected /dev/stdout would truncate the file behind it.
        with open(os.dup(descriptor) if descriptor else path, mode, **options) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    with write_atomically(target) as temporary_path, open(temporary_path, mode, **options) as file:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield file


def _get_file_id(path: PathLike) -> FileId | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _walk_file_ids(directory: str) -> Iterator[FileId | None]:
    """Follows symlinks to subdirectories, visiting each directory once."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (parent_id := _get_file_id(parent)) in visited:
            subdirectories.clear()
        else:
            visited.add(parent_id)
            yield from (_get_file_id(os.path.join(parent, name)) for name in names)


def _find_standard_descriptor(path: Path) -> int | None:
    """1 or 2 if `path` is the file behind this process's stdout or stderr."""
    for descriptor in _STANDARD_DESCRIPTORS:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether `path` is a FIFO, a device, or the file behind stdout or stderr."""
    if not path.exists():
        return False
    return not stat.S_ISREG(path.stat().st_mode) or _find_standard_descriptor(path) is not None


def _matches_predicate(path: Path, predicate: Callable[[Path], bool]) -> bool:
    try:
        return path.stat().st_size > 0 and predicate(path)
    except OSError, ValueError, RecursionError:
        return False


def _check_writable(target: Path, description: str) -> None:
    if target.is_symlink():  # `realpath` leaves a link unresolved only in a cycle.
        raise UserError(f"{description} is a symlink cycle; give another path")
    directory = next(parent for parent in target.parents if os.path.lexists(parent))
    if not directory.is_dir():
        raise UserError(f"{description}: {directory} is not a directory; give another path")
    for entry in (directory, target):
        if entry.exists() and not os.access(entry, os.W_OK):
            raise UserError(f"{description}: {entry} is not writable; give another path")
