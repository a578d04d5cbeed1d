"""The files of one stage directory: which are the stage's, and whether they are intact.

A running stage's files are those in its journal; a finished stage's are listed, with checksums, in
stage.json. Any other file is the user's, and is never replaced, deleted or copied.
"""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from wsuic_tf.core.io import owned_files
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.files import compute_file_checksum, remove_temporary_paths, write_atomically
from wsuic_tf.core.jobs.job_files import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    RESULTS_FILE,
    STAGE_FILE,
    TIMING_FILE,
    StageRecord,
    read_stage_record,
    write_stage_record,
)

# TensorFlow writes these itself, so they are in no journal.
_UNJOURNALED_FILE = re.compile(r"(.*/)?tensorboard/events\.out\.tfevents\.[^/]*")
_OPTIONAL_PATH_PARTS = {
    *(HISTORY_FILE, TIMING_FILE, RESULTS_FILE, CHECKPOINT_FILE),
    *("tensorboard", "pictures"),
}


def is_optional_file(name: str) -> bool:
    """Whether no later stage reads the file, so that the user may delete it."""
    return not _OPTIONAL_PATH_PARTS.isdisjoint(PurePosixPath(name).parts)


def list_stage_files(directory: Path) -> set[str]:
    """Returns the names of the files that the stage wrote, without its record and journals."""
    if not (record := read_stage_record(directory)):
        return set()
    unjournaled = filter(_UNJOURNALED_FILE.fullmatch, owned_files.list_files(directory))
    return {*record["files"], *owned_files.read_journals(directory), *unjournaled} - {STAGE_FILE}


def find_damaged_files(directory: Path, checksums: Mapping[str, str | None]) -> list[str]:
    """Returns the names of the altered files, and of the missing ones that are not optional."""
    return [
        name
        for name, checksum in checksums.items()
        if checksum
        and ((directory / name).exists() or not is_optional_file(name))
        and compute_file_checksum(directory / name) != checksum
    ]


def build_damage_error(directory: Path, name: str, remedy: str) -> CorruptFileError:
    """`remedy` applies unless the file is optional."""
    path = directory / name
    if is_optional_file(name):
        remedy = "delete it, since training does not need it"
    return CorruptFileError(path, "checksum mismatch" if path.exists() else "missing", remedy)


def verify_stage_files(directory: Path, is_selected: Callable[[str], bool]) -> None:
    """Raises CorruptFileError if a selected file of a finished stage is damaged."""
    record = read_stage_record(directory)
    files = record["files"] if record else {}
    selected = {name: checksum for name, checksum in files.items() if is_selected(name)}
    if damaged := find_damaged_files(directory, selected):
        remedy = "restore it from a backup, or run `train` on this job with --overwrite"
        raise build_damage_error(directory, damaged[0], remedy)


def copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def start_stage(directory: Path, inputs: dict[str, Any]) -> None:
    """Creates the stage's record, unless an interrupted run left one."""
    if not (directory / STAGE_FILE).exists():
        for name in sorted(owned_files.list_files(directory)):
            # The stage would resume from these, whatever data and settings they came from.
            if name.endswith(".tfrecord") or PurePosixPath(name).name == CHECKPOINT_FILE:
                raise owned_files.build_conflict_error(directory / name)
        write_stage_record(directory, {"inputs": inputs, "files": {}})
    _remove_temporary_files(directory)


@contextlib.contextmanager
def track_stage_writes(directory: Path, worker_index: int) -> Iterator[None]:
    """Attributes to the stage every atomic write into its directory while the block runs."""
    with owned_files.journal_writes(directory, list_stage_files(directory), worker_index):
        yield


def finish_stage(directory: Path, record: StageRecord) -> None:
    """Writes `record` with the checksums of the stage's files, then deletes its checkpoints."""
    names = list_stage_files(directory)
    checkpoints = {name for name in names if PurePosixPath(name).name == CHECKPOINT_FILE}
    checksums = owned_files.compute_checksums(directory, names - checkpoints)
    write_stage_record(directory, record | {"files": {**checksums}})
    owned_files.remove_files(directory, [*checkpoints, *owned_files.list_journals(directory)])


def copy_stage(source: Path, target: Path, record: StageRecord) -> None:
    """Copies the finished stage that `record` describes."""
    discard_stage(target)
    start_stage(target, record["inputs"])
    with track_stage_writes(target, 0):
        for name in sorted(record["files"]):  # A shard's index sorts before the shard.
            if (source / name).exists():
                copy_file(source / name, target / name)
    finish_stage(target, record)


def discard_stage(directory: Path) -> None:
    """Deletes the stage's files, and its directory unless a user's files are in it."""
    if not (directory / STAGE_FILE).exists():
        return
    names = sorted(list_stage_files(directory))
    # After a kill, this record matches no inputs, so the next run completes the deletion.
    write_stage_record(directory, {"inputs": {}, "files": dict.fromkeys(names)})
    _remove_temporary_files(directory)
    owned_files.remove_files(directory, [*names, *owned_files.list_journals(directory), STAGE_FILE])


def _remove_temporary_files(directory: Path) -> None:
    for parent, _, _ in directory.walk():
        remove_temporary_paths(parent)
