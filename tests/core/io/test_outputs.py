"""The guard and the writer for users' output files."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import OutputGuard, open_output

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses symlinks and FIFOs")


def is_earlier_output(path):
    return path.read_text().startswith("output")


def write_output(path, inputs=(), overwrite=False):
    checked_path = OutputGuard(inputs, overwrite=overwrite).check_path(path, is_earlier_output)
    with open_output(checked_path) as file:
        file.write("output 2")


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("input_name", ["job", "job/model/weights"])
def test_input_is_rejected_through_links_even_with_overwrite(tmp_path, link, input_name):
    weights = tmp_path / "job/model/weights"
    weights.parent.mkdir(parents=True)
    weights.write_text("weights")
    link(weights, tmp_path / "alias")
    for path in (weights, tmp_path / "alias"):
        with pytest.raises(UserError, match="input"):
            write_output(path, [tmp_path / input_name], overwrite=True)
    assert weights.read_text() == "weights"


def test_symlinked_subdirectory_of_input_is_protected(tmp_path):
    for name in ("job", "external"):
        (tmp_path / name).mkdir()
    (tmp_path / "external/weights").write_text("weights")
    (tmp_path / "job/model").symlink_to(tmp_path / "external")
    for name in ("job/model/weights", "external/weights"):
        with pytest.raises(UserError, match="input directory"):
            write_output(tmp_path / name, [tmp_path / "job"], overwrite=True)


def test_earlier_output_is_replaced_unless_it_is_an_input(tmp_path):
    path = tmp_path / "out"
    path.write_text("output 1")
    path.chmod(0o600)
    with pytest.raises(UserError, match="is an input"):
        write_output(path, [path])
    write_output(path, [tmp_path])
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("output 2", 0o600)


def test_unrelated_file_needs_overwrite(tmp_path):
    path = tmp_path / "notes"
    path.write_bytes(b"\xff")
    with pytest.raises(UserError, match="--overwrite"):
        write_output(path)
    write_output(path, overwrite=True)
    assert path.read_text() == "output 2"


def test_invalid_paths_are_rejected_before_writing(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "cycle").symlink_to("cycle")
    guard = OutputGuard([])
    guard.check_path(tmp_path / "out", is_earlier_output, "--per_image")
    for name, message in [
        ("", "is a directory"),
        ("file/out", "not a directory"),
        ("cycle", "symlink cycle"),
        ("out", "--per_image and --output"),
    ]:
        with pytest.raises(UserError, match=message):
            guard.check_path(tmp_path / name, is_earlier_output)


def test_symlink_fifo_and_stdout_are_written_through(tmp_path, capfd):
    (tmp_path / "link").symlink_to("target")
    write_output(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "output 2"

    os.mkfifo(tmp_path / "fifo")
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit((tmp_path / "fifo").read_text)
        write_output(tmp_path / "fifo")
    assert content.result() == "output 2" and (tmp_path / "fifo").is_fifo()

    print("before")  # capfd redirects stdout to a regular file, which must not be truncated.
    write_output(Path("/dev/stdout"))
    assert capfd.readouterr().out == "before\noutput 2"


def test_failed_write_leaves_directory_unchanged(tmp_path):
    files = {"out": "output 1", ".out.partial": "user data"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ZeroDivisionError), open_output(tmp_path / "out") as file:
        file.write(str(1 / 0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
