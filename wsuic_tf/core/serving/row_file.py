"""A CSV or JSON Lines file with a row for each image, which a later run continues."""

import collections
import contextlib
import copy
import dataclasses
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import filelock

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import make_temporary_path
from wsuic_tf.core.io.outputs import is_stream, open_output
from wsuic_tf.core.readers.caption_rows import is_error_row, is_unedited_row
from wsuic_tf.core.serving.image_inputs import (
    UNREADABLE_CHECKSUM,
    InputImage,
    compute_image_checksum,
    find_stored_file,
    get_content_digest,
)
from wsuic_tf.core.serving.row_formats import Row, RowFormat
from wsuic_tf.core.serving.rows import RowBuilder
from wsuic_tf.core.text.content_words import extract_tags


@dataclasses.dataclass(slots=True)
class _RowState:
    """All that stays in memory of an existing row."""

    path: str
    file_name: str
    image_checksum: str
    is_edited: bool
    error: str | None
    is_outdated: bool = False
    is_updated: bool = False
    """Whether one of the first three fields differs from the file's."""

    def update_fields(self, **values: str) -> None:
        for name, value in values.items():
            self.is_updated |= getattr(self, name) != value
            setattr(self, name, value)


class RunPlan(NamedTuple):
    pending: dict[str, str]
    """The `file_name` of each image that needs a row, by `path`."""
    errors: list[str]
    """Those of the unchanged images whose rows report one."""


class RowFile:
    """Inside `lock_file`, call `plan_run`, then `write_row` for each pending image.

    Outdated rows are removed atomically before any is appended, so a kill at any moment leaves no
    duplicates. A row that the user has edited is never removed.
    """

    def __init__(self, path: Path, row_format: RowFormat, builder: RowBuilder) -> None:
        self.path, self._format, self._builder = path, row_format, builder
        row_format.set_columns(builder.columns)
        self.is_resumable = False
        """Whether the file holds rows that a run with the same model keeps."""
        self._file: IO[str] | None = None
        self._resources = contextlib.ExitStack()

    @contextlib.contextmanager
    def lock_file(self) -> Iterator[None]:
        with self._resources:
            if not is_stream(self.path):
                self._resources.enter_context(_lock_path(self.path))
            yield

    def plan_run(self, images: Iterable[InputImage], overwrite: bool) -> RunPlan:
        """With `overwrite`, a file that cannot be continued is replaced at the first new row."""
        states: dict[str, _RowState] = {}
        if (
            self.path.exists()
            and not is_stream(self.path)
            and self._format.has_own_header(self.path)
        ):
            file_format = copy.copy(self._format)  # Reading adopts the file's columns.
            try:
                states = self._read_states(file_format)
                self._format, self.is_resumable = file_format, True
            except UserError:
                if not overwrite:
                    raise
        plan = _match_images(images, states.values())
        is_changed = any(state.is_outdated or state.is_updated for state in states.values())
        if is_changed or (self.is_resumable and not _ends_with_newline(self.path)):
            self._rewrite_rows(states)
        return plan

    def read_rows(self) -> Iterator[Row]:
        """The rows that `plan_run` kept."""
        stored_rows = self._format.read_rows(self.path) if self.is_resumable else ()
        return map(self._format.decode_row, stored_rows)

    def write_row(self, row: Row) -> None:
        line = self._format.format_row(self._format.encode_row(row))
        if self._file is None and is_stream(self.path):
            self._file = self._resources.enter_context(open_output(self.path))
            line = self._format.format_header() + line
        elif self._file is None and not self.is_resumable:
            with open_output(self.path) as file:
                file.write(self._format.format_header() + line)
            self.is_resumable = True
            return
        elif self._file is None:
            appended_file = self.path.open("a", encoding="utf-8", newline="")
            self._file = self._resources.enter_context(appended_file)
        self._file.write(line)
        self._file.flush()

    def _read_states(self, file_format: RowFormat) -> dict[str, _RowState]:
        """By `path`. Raises UserError unless this run's rows would be like the file's."""
        states: dict[str, _RowState] = {}
        mismatch, edited_count = None, 0
        for row in map(file_format.decode_row, file_format.read_rows(self.path)):
            mismatch = mismatch or self._builder.describe_mismatch(row)
            state = _RowState(
                path=str(row.get("path") or ""),
                file_name=str(row.get("file_name") or ""),
                image_checksum=str(row.get("image_checksum") or ""),
                is_edited=self._is_edited(row),
                error=str(row.get("error") or "unreadable image") if is_error_row(row) else None,
            )
            edited_count += state.is_edited
            states.setdefault(state.path, state).is_edited |= state.is_edited
        if mismatch:
            loss = f", which discards {edited_count:,} edited rows" if edited_count else ""
            raise UserError(
                f"{self.path} was written {mismatch}; give another --output, "
                f"or add --overwrite to start again{loss}"
            )
        return states

    def _is_edited(self, row: Row) -> bool:
        """Whether the user changed the caption or the tags, or filled a column of their own."""
        if not is_unedited_row(row):
            return True
        if "tags" in row and row["tags"] != extract_tags(row.get("caption") or ""):
            return True
        return any(row[name] not in ("", None) for name in row.keys() - self._builder.columns)

    def _rewrite_rows(self, states: dict[str, _RowState]) -> None:
        with open_output(self.path) as file:
            file.write(self._format.format_header())
            for stored_row in self._format.read_rows(self.path):
                state = states.get(str(self._format.decode_row(stored_row).get("path") or ""))
                if state and state.is_updated:
                    names = stored_row.keys() & {"path", "file_name", "image_checksum"}
                    stored_row |= self._format.encode_row({n: getattr(state, n) for n in names})
                if not (state and state.is_outdated):
                    file.write(self._format.format_row(stored_row))


def _match_images(images: Iterable[InputImage], states: Collection[_RowState]) -> RunPlan:
    """Finds each image's row, by path or else as a moved file, and updates `states` in place."""
    plan, kept_edit_count = RunPlan({}, []), 0
    states_by_path = {state.path: state for state in states}
    orphans = _index_orphans(states)
    for image in images:
        row_state, checksum = states_by_path.get(image.path), ""
        if row_state:
            checksum = compute_image_checksum(image.source, row_state.image_checksum)
        elif namesakes := orphans.get(os.path.basename(image.path)):
            checksum = compute_image_checksum(image.source)
            candidates = namesakes.get(get_content_digest(checksum))
            row_state = candidates.popleft() if candidates else None
        if row_state is None:
            plan.pending[image.path] = image.file_name
        elif checksum == UNREADABLE_CHECKSUM:  # An unmounted disk must not erase its captions.
            plan.errors.append(f"{image.label}: {row_state.error or 'it cannot be read'}")
        elif get_content_digest(checksum) == get_content_digest(row_state.image_checksum):
            # Of two names for one path, the longer is relative to a higher directory.
            is_longer = row_state.path == image.path and row_state.file_name.endswith(
                image.file_name
            )
            file_name = row_state.file_name if is_longer else image.file_name
            row_state.update_fields(path=image.path, file_name=file_name, image_checksum=checksum)
            if row_state.error:
                plan.errors.append(f"{image.label}: {row_state.error}")
        elif row_state.is_edited:
            kept_edit_count += 1
        else:
            row_state.is_outdated = True
            plan.pending[image.path] = row_state.file_name or image.file_name
    if kept_edit_count:
        log.warning(
            "%s images have changed, and keep their edited rows; delete a row to caption it again",
            f"{kept_edit_count:,}",
        )
    _disambiguate_file_names(plan.pending, [state for state in states if not state.is_outdated])
    return plan


def _index_orphans(
    states: Iterable[_RowState],
) -> dict[str, dict[str, collections.deque[_RowState]]]:
    """The rows whose file no longer exists, by its base name and then by its content digest."""
    orphans: dict[str, dict[str, collections.deque[_RowState]]] = {}
    for state in states:
        is_file_row = os.path.isabs(state.path) and state.image_checksum != UNREADABLE_CHECKSUM
        if is_file_row and not find_stored_file(Path(state.path)):
            namesakes = orphans.setdefault(os.path.basename(state.path), {})
            digest = get_content_digest(state.image_checksum)
            namesakes.setdefault(digest, collections.deque()).append(state)
    return orphans


def _disambiguate_file_names(pending: dict[str, str], states: list[_RowState]) -> None:
    """Readers identify an image by `file_name`, which runs on different directories may repeat."""
    counts = collections.Counter([*pending.values(), *(state.file_name for state in states)])
    pending.update({path: path for path, name in pending.items() if counts[name] > 1})
    for state in states:
        if state.file_name and state.path and counts[state.file_name] > 1:
            state.update_fields(file_name=state.path)


def _ends_with_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"


@contextlib.contextmanager
def _lock_path(path: Path) -> Iterator[None]:
    lock_path = make_temporary_path(Path(os.path.realpath(path)), is_shared=True)
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another process is writing {path}; wait for it to end") from None
    try:
        yield
    finally:
        with contextlib.suppress(PermissionError):  # Windows deletes it on release instead.
            lock_path.unlink(missing_ok=True)
        lock.release()
