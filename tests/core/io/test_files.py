"""Atomic writes, and the journal that attributes them."""

import pytest

from wsuic_tf import UserError
from wsuic_tf.core.io.files import make_temporary_path, write_atomically, write_text
from wsuic_tf.core.io.owned_files import journal_writes, list_files, read_journals


def write_directory(path, *names):
    with write_atomically(path) as temporary_directory:
        for name in names:
            write_text(temporary_directory / name, "ours")


def test_write_keeps_files_with_temporary_looking_names(tmp_path):
    names = {".out.partial", ".out.replaced"}
    for name in names:
        (tmp_path / name).write_text("mine")
    write_text(make_temporary_path(tmp_path / "out") / "abandoned", "")
    write_directory(tmp_path / "out", "old")
    write_directory(tmp_path / "out", "new")
    assert list_files(tmp_path) == {*names, "out/new"}


def test_concurrent_writers_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / ("é" * 127)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("outer")
        write_text(path, "inner")
    assert path.read_text() == "outer"


def test_failed_write_leaves_the_previous_content(tmp_path):
    write_text(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "out") as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_journaled_writes_never_replace_other_files(tmp_path):
    with journal_writes(tmp_path, (), 0):
        write_directory(tmp_path / "table", "old")
    (tmp_path / "table" / "notes").write_text("mine")
    with journal_writes(tmp_path, (), 1):
        write_directory(tmp_path / "table", "new")
        with pytest.raises(UserError, match="notes is not a file that"):
            write_text(tmp_path / "table" / "notes", "ours")
    assert read_journals(tmp_path) == {"table/new"}
    assert (tmp_path / "table" / "notes").read_text() == "mine"
