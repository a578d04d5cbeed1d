"""Listing image files, matching names to them, and reading region features."""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.pixels.normalization import read_image
from wsuic_tf.core.readers.image_files import list_images
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher
from wsuic_tf.core.readers.regions import read_regions


def create_files(directory: Path, *names: str) -> None:
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_directory_listing_skips_hidden_files_and_cycles(tmp_path):
    create_files(tmp_path, "b/1.JPG", "a/1.jpg", "a/кот 2.webp", os.fsdecode(b"\xff.png"))
    create_files(tmp_path, ".DS_Store", "a/._1.jpg", "__MACOSX/1.jpg", "notes.txt", ".git/1.png")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    names = [image.name for image in list_images([tmp_path])]
    assert names == ["\\xff.png", "a/1.jpg", "a/кот 2.webp", "b/1.JPG"]


def test_path_lists_and_multiple_sources_give_unique_names(tmp_path):
    create_files(tmp_path, "a/1.jpg", "a/2.jpg", "b/1.jpg", "lists/empty.txt")
    list_path = tmp_path / "lists" / "a.txt"
    list_path.write_text('path\n"../a/2.jpg"\n\n..\\a\\1.jpg\n../a/2.jpg\n../a/gone.jpg\n')
    images = list_images([list_path])
    assert [image.name for image in images] == ["2.jpg", "1.jpg", "gone.jpg"]
    assert [image.path.exists() for image in images] == [True, True, False]
    both = list_images([tmp_path / "b" / "1.jpg", tmp_path / "a"])
    assert [image.name for image in both] == ["b/1.jpg", "a/1.jpg", "a/2.jpg"]
    for path, cause in [("lists/empty.txt", "no images"), ("absent", "does not exist")]:
        with pytest.raises(UserError, match=cause):
            list_images([tmp_path / path])


@pytest.mark.parametrize("target", ["photos/test", "elsewhere/test"])
def test_directory_is_listed_under_its_own_name_not_an_alias(tmp_path, target):
    create_files(tmp_path, "photos/a.jpg", f"{target}/b.jpg")
    if not (tmp_path / "photos/test").exists():
        (tmp_path / "photos/test").symlink_to(tmp_path / target)
    (tmp_path / "photos/latest").symlink_to("test")
    assert [image.name for image in list_images([tmp_path / "photos"])] == ["a.jpg", "test/b.jpg"]


def test_tar_shards_are_listed_by_member_name(tmp_path):
    Image.new("RGB", (4, 4), "red").save(photo := tmp_path / "photo.jpg")
    (shards := tmp_path / "shards").mkdir()
    for shard, names in {"0.tar": ["./a.jpg", "a.txt", "._a.jpg"], "1.tar": ["x/b.jpg"]}.items():
        with tarfile.open(shards / shard, "w") as archive:
            for name in names:
                archive.add(photo, name)
    images = list_images([shards])
    assert [image.name for image in images] == ["a.jpg", "x/b.jpg"]
    assert [read_image(image.path) for image in images] == [photo.read_bytes()] * 2
    (shards / "1.tar").write_bytes((shards / "0.tar").read_bytes()[:1700])
    with pytest.raises(UserError, match=r"1\.tar is not a complete"):
        list_images([shards])


def match_keys(known, keys, root=None):
    def build_key(value):
        return (
            ImageKey.from_references(*value)
            if isinstance(value, tuple)
            else ImageKey.from_references(value)
        )

    paths = root and [Path(root, name) for name in known]
    found = ImageMatcher(list(map(build_key, known)), paths).match_keys(
        map(build_key, keys), "file"
    )
    return [found.get(build_key(value)) for value in keys]


@pytest.mark.parametrize(
    ("known", "keys", "rows"),
    [
        (["a/1.jpg", "b/1.jpg"], ["b\\1.jpg", "./a/1.JPG", "c/1.jpg"], [1, 0, None]),
        (["1.jpg", "a/1.jpg"], ["1.jpg", "a/1"], [0, 1]),
        (["a.jpg", "A.jpg", "a.png"], ["A.jpg", "a.png", "a.gif"], [1, 2, None]),
        (["cafe\u0301.jpg"], ["caf\u00e9.jpg"], [0]),
        (["a.jpg", "b.jpg"], ["C:\\old\\b.jpg", "C:\\old\\a.jpg"], [1, 0]),
        (["000000000139.jpg"], ["val2014/COCO_val2014_000000000139.jpg"], [0]),
        (["000000000139.jpg", "VG/7.jpg"], [139, 7.0, "139", 8], [0, 1, 0, None]),
        ([("2.jpg", 1), ("1.jpg", 2)], [1, "1.jpg"], [0, 1]),
        ([("val.jpg", 1)], [("train.jpg", 1)], [None]),
        ([7, 139], ["7.jpg", ("000000000139.jpg", 139)], [0, 1]),
    ],
)
def test_keys_match_by_name_or_id(known, keys, rows):
    assert match_keys(known, keys) == rows


def test_parent_directories_disambiguate_names():
    keys = ["train/1.jpg", "val/1.jpg", "train/2.jpg"]
    assert match_keys(["1.jpg", "2.jpg"], keys, "/data/val") == [None, 0, None]


@pytest.mark.parametrize(
    ("known", "keys"), [(["a/1.jpg", "b/1.jpg"], ["1.jpg"]), (["1.jpg"], ["a/1.jpg", "b/1.jpg"])]
)
def test_ambiguous_name_raises_user_error(known, keys):
    with pytest.raises(UserError, match="could be"):
        match_keys(known, keys)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.ones((2, 2))}, "array of numbers `feat`"),
        ({"feat": np.array([[{}]])}, "array of numbers `feat`"),
        ({"feat": np.ones(3)}, r"not numbers \[regions, D\]"),
        ({"feat": np.array([[np.nan]])}, "not finite"),
        ({"feat": np.array([[1e6]])}, "not finite"),
    ],
)
def test_invalid_region_file_raises_user_error(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=cause):
        read_regions(tmp_path / "a.npz")
