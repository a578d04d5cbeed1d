"""Integrity, replacement and migration of a data directory."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.data.inputs import (
    read_tree,
    write_file,
    write_photo,
)
from wsuic_tf.core.data import data_directory
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.data.leases import delete_unless_leased
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.io.errors import CorruptFileError, UserError

pytestmark = pytest.mark.usefixtures("input_files")


def test_fingerprint_depends_on_content_only():
    first = prepare("data", "train", "sentences.txt").fingerprint
    Path("data/cache").mkdir()
    write_file("data/cache/features", "kept")
    before = read_tree("data")
    prepare("data", "train", "sentences.txt")
    assert read_tree("data") == before
    shutil.copytree("train", "moved")
    assert prepare("elsewhere", "moved", "sentences.txt").fingerprint == first
    write_photo("train/2.jpg", 99)
    second = prepare("data", "train", "sentences.txt")
    assert second.fingerprint != first
    entries = {path.name for path in Path("data").iterdir()}
    assert entries == {"cache", "manifest.json", f"tables-{second.fingerprint}"}
    assert Path("data/cache/features").read_text() == "kept"


def test_missing_file_and_newer_format_raise_user_error():
    prepare("data", "train", "sentences.txt")
    next(Path("data").rglob("*.tfrecord")).unlink()
    with pytest.raises(UserError, match="the file is missing"):
        Dataset.open("data")
    manifest = prepare("data", "train", "sentences.txt").manifest
    write_file("data/manifest.json", manifest | {"format_version": 99})
    with pytest.raises(UserError, match="format version 99"):
        Dataset.open("data")


def test_unrelated_directories_are_not_modified():
    write_file("val/manifest.json", {"name": "someone else's"})
    before = read_tree(".")
    for target in ("val", "train", "sentences.txt"):
        with pytest.raises(UserError, match="new or empty directory"):
            prepare(target, "train", "sentences.txt")
        with pytest.raises(UserError, match="not a prepared data directory"):
            Dataset.open(target)
    assert read_tree(".") == before


def test_concurrent_prepare_raises_user_error():
    with data_directory.stage_tables(Path("data")) as tables:
        with pytest.raises(UserError, match="Another process"):
            prepare("data", "train", "sentences.txt")
        assert tables.directory.is_dir()


def test_interrupted_prepare_keeps_previous_content(monkeypatch):
    prepare("data", "train", "sentences.txt")
    before = read_tree("data")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(data_directory, "write_versioned_json", interrupt)  # The final step.
    with pytest.raises(KeyboardInterrupt):
        prepare("data", "val", "sentences.txt")
    assert read_tree("data") == before


_KILLED_BEFORE_THE_MANIFEST = """
import os, signal
from wsuic_tf.core.data import data_directory
from wsuic_tf.scripts import command_line, prepare
data_directory.write_versioned_json = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
command_line.run_script(prepare.main)
"""


def test_prepare_succeeds_after_sigkill():
    flags = ["--data_dir=data", "--images=train", "--sentences=sentences.txt", "--deduplicate"]
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED_BEFORE_THE_MANIFEST, *flags], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="not a prepared data directory"):
        Dataset.open("data")
    uninterrupted = prepare("uninterrupted", "train", "sentences.txt")
    assert prepare("data", "train", "sentences.txt").fingerprint == uninterrupted.fingerprint
    assert len(list(Path("data").iterdir())) == 2


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def read_all_records(data_dir):
    dataset = Dataset.open(data_dir)
    train = dataset.split("train")
    return [*dataset.sentences, *train.images, *train.annotations]


def test_flipped_byte_in_any_file_is_reported_and_repaired():
    prepare("data", "train", "sentences.txt", objects="objects.csv")
    before = read_tree("data")
    paths = [path for path, content in before.items() if content]
    assert len(paths) == 11
    for path in paths:
        flip_byte(path, len(before[path]) // 2)
        with pytest.raises(CorruptFileError) as raised:
            read_all_records("data")
        assert str(raised.value).startswith(str(path)) and "\n" not in str(raised.value)
        prepare("data", "train", "sentences.txt", objects="objects.csv")
        assert read_tree("data") == before


def test_flipped_manifest_bytes_are_reported():
    prepare("data", "train", "sentences.txt")
    path = Path("data/manifest.json")
    for offset in range(0, path.stat().st_size, 7):
        flip_byte(path, offset)
        with pytest.raises(UserError, match=r"manifest\.json"):
            Dataset.open("data")
        flip_byte(path, offset)


def test_open_split_keeps_its_tables_until_released():
    train = prepare("data", "train", "sentences.txt").split("train")
    prepare("data", "val", "sentences.txt")
    assert train.images[2]["image"] == Path("train/3.png").read_bytes()
    assert len(Dataset.open("data").split("train")) == 1
    del train
    prepare("data", "val", "sentences.txt")
    assert len(list(Path("data").glob("tables-*"))) == 1


_HOLD_LEASE = """
import sys
from wsuic_tf.core.data.leases import Lease
lease = Lease("sentences.txt")
print(flush=True)
sys.stdin.read()
"""


def test_lease_of_another_process_ends_when_it_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _HOLD_LEASE], **pipes) as process:
        process.stdout.readline()
        assert not delete_unless_leased(Path("sentences.txt"))
        process.kill()
    assert delete_unless_leased(Path("sentences.txt"))
    assert not Path("sentences.txt").exists()


def test_read_only_directory_opens_without_writing():
    prepare("data", "train", "sentences.txt")
    before = read_tree("data")
    for path in [*before, Path("data")]:
        path.chmod(0o555)
    assert len(read_all_records("data")) == 8
    assert read_tree("data") == before


def test_user_files_survive_replacement_of_tables():
    tables = Path("data", prepare("data", "train", "sentences.txt").manifest["tables"])
    names = [tables / "train/notes.txt", "data/notes.txt", f"data/tables-{'0' * 16}/notes.txt"]
    for name in names:
        write_file(name, "mine")
    prepare("data", "val", "sentences.txt")
    assert [Path(name).read_text() for name in names] == ["mine"] * 3
    assert list(read_tree(tables)) == [tables / "train", names[0]]


@pytest.fixture
def format1_inputs(format1_directory):
    """Copies the format-1 data directory, and returns the inputs that it was prepared from."""
    for name in ("data", "scenes"):
        shutil.copytree(format1_directory / name, name, dirs_exist_ok=True)
    return Dataset.open("data").manifest["inputs"]


def test_format1_fingerprint_is_kept_only_for_equal_content(format1_inputs):
    fingerprint = Dataset.open("data").fingerprint
    assert not Dataset.open("data").vocabulary.style.capitalizes_first
    for _ in range(2):
        assert prepare("data", **format1_inputs).fingerprint == fingerprint
    assert Dataset.open("data").vocabulary.style.capitalizes_first
    assert not list(Path("data").glob("tables-*/**/*.npy"))
    changed_inputs = format1_inputs | {"deduplicate": True}
    changed = prepare("data", **changed_inputs).fingerprint
    assert changed == prepare("new", **changed_inputs).fingerprint != fingerprint


def test_corrupt_format1_directory_is_reported_and_repaired(format1_inputs):
    fingerprint = Dataset.open("data").fingerprint
    flip_byte(Path(f"data/tables-{fingerprint}/vocabulary.txt"), 40)
    with pytest.raises(CorruptFileError, match=f"tables-{fingerprint}"):
        Dataset.open("data")
    assert prepare("data", **format1_inputs).fingerprint == fingerprint
