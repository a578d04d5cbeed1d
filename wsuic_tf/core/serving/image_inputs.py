"""The images that `caption` is given, and checksums that detect changes to them."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.pixels.normalization import compute_digest
from wsuic_tf.core.pixels.storage import SHARD_SUFFIX, read_image_bytes
from wsuic_tf.core.readers.image_files import ImageFile, escape_file_name, list_images, walk_files
from wsuic_tf.core.readers.image_names import infer_image_id

UNREADABLE_CHECKSUM = "unreadable"


class InputImage(NamedTuple):
    source: Path | bytes | np.ndarray
    label: str
    """The name in printed lines and in messages."""
    path: str
    """Absolute, so it identifies the image from any directory. In a split, the file name."""
    file_name: str
    image_id: int | str


class InputImages(NamedTuple):
    image_count: int
    iterate_images: Callable[[], Iterator[InputImage]]
    paths: Sequence[Path] = ()
    """The files that the images are read from."""


def list_files(paths: Sequence[Path], reads_regions: bool) -> InputImages:
    files = _list_region_files(paths) if reads_regions else list_images(paths)

    def iterate_images() -> Iterator[InputImage]:
        for path, name in files:
            label, absolute_path = map(escape_file_name, (str(path), os.path.abspath(path)))
            yield InputImage(path, label, absolute_path, name, infer_image_id(name))

    return InputImages(len(files), iterate_images, [file.path for file in files])


def _list_region_files(paths: Sequence[Path]) -> list[ImageFile]:
    """Names each file without its suffix, as `prepare --features` does to pair it with an image."""
    files: dict[str, ImageFile] = {}
    for path in paths:
        root = path if path.is_dir() else path.parent
        region_paths = list(walk_files(path, (".npz",))) if path.is_dir() else [path]
        if not region_paths or region_paths[0].suffix.lower() != ".npz":
            raise UserError(
                f"this model reads region features, and {path} contains none; "
                "give .npz files, or a --data_dir that was prepared with --features"
            )
        for file in region_paths:
            name = escape_file_name(file.relative_to(root).with_suffix("").as_posix())
            files.setdefault(os.path.abspath(file), ImageFile(file, name))
    return list(files.values())


def open_split(data_dir: Path, name: str, reads_regions: bool) -> InputImages:
    from wsuic_tf.core.data.dataset import SPLITS, Dataset  # Imports TensorFlow.

    dataset = Dataset.open(data_dir)
    split = dataset.split(name)
    if split is None:
        split_names = ", ".join(filter(dataset.split, SPLITS))
        raise UserError(f"{data_dir} has no {name} split; choose from {split_names}")
    table, column = (split.regions, "grid") if reads_regions else (split.images, "image")
    if table is None:
        raise UserError(f"this model reads region features; prepare {data_dir} with --features")

    def iterate_images() -> Iterator[InputImage]:
        for annotation, row in zip(split.annotations, table, strict=True):
            file_name = annotation["file_name"]
            yield InputImage(row[column], file_name, file_name, file_name, annotation["image_id"])

    return InputImages(len(split), iterate_images)


def find_stored_file(path: Path) -> Path | None:
    """`path` if it is a file, or else the tar shard that would hold it."""
    if os.path.isfile(path):
        return path
    shards = (parent for parent in path.parents if parent.suffix.lower() == SHARD_SUFFIX)
    return next(filter(os.path.isfile, shards), None)


def compute_image_checksum(source: Path | bytes | np.ndarray, recorded: str = "") -> str:
    """A digest of the content, then a hyphen and one of the file's size and timestamps.

    If the second part equals that of `recorded`, the file is not read.
    """
    if not isinstance(source, Path):
        return f"i{compute_digest(source if isinstance(source, bytes) else source.tobytes())[:16]}"
    try:
        status = (find_stored_file(source) or source).stat()
        suffix = compute_fingerprint([status.st_size, status.st_mtime_ns, status.st_ctime_ns])[:8]
        if recorded.endswith(f"-{suffix}"):
            return recorded
        return f"{compute_image_checksum(read_image_bytes(source))}-{suffix}"
    except OSError, UserError:
        return UNREADABLE_CHECKSUM


def get_content_digest(image_checksum: str) -> str:
    return image_checksum.partition("-")[0]
