"""Lists users' image files, in directories, path lists and WebDataset tar shards."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.pixels.storage import SHARD_SUFFIX, index_shard
from wsuic_tf.core.readers.image_names import IMAGE_SUFFIXES
from wsuic_tf.core.readers.text_files import read_nonblank_lines, translate_read_errors

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class ImageFile(NamedTuple):
    path: Path
    """`shard.tar/member.jpg` for a member of a tar shard, which `read_image` accepts."""
    name: str
    """The path relative to the given directory, with forward slashes. Unique in a listing."""


def _is_visible(*path_parts: str) -> bool:
    return not any(part.startswith(".") or part in _SYSTEM_DIRECTORIES for part in path_parts)


def _select_subdirectories(parent: str, names: Sequence[str], real_root: Path) -> list[str]:
    """Drops aliases, so that a directory is listed under its own name and not a symlink's."""
    candidates = []
    for name in filter(_is_visible, names):
        path = Path(parent, name)
        target, is_link = path.resolve(), path.is_symlink()
        is_internal = target.is_relative_to(real_root)
        if is_link and is_internal and _is_visible(*target.relative_to(real_root).parts):
            continue
        is_chained = is_link and Path(parent, path.readlink()).is_symlink()
        candidates.append((is_chained, name != target.name, name, target))
    # Of several symlinks to one external directory, the last assignment is the most direct.
    preferred = {target: name for *_, name, target in sorted(candidates, reverse=True)}
    return sorted(preferred.values())


def walk_files(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yields the visible files below `directory` that end in one of `suffixes`, sorted."""

    def raise_user_error(error: OSError) -> None:
        with translate_read_errors(Path(error.filename)):
            raise error

    visited, real_root = set(), directory.resolve()
    for parent, subdirectories, names in os.walk(
        directory, onerror=raise_user_error, followlinks=True
    ):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # Breaks symlink cycles.
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = _select_subdirectories(parent, subdirectories, real_root)
        for name in sorted(names):
            if name[0] != "." and name.lower().endswith(suffixes):
                yield Path(parent, name)


def _read_path_list(list_path: Path) -> list[Path]:
    """Missing files stay in the result, so that reading them reports their names."""
    paths: list[Path] = []
    for line in read_nonblank_lines(list_path):
        entry = list_path.parent / os.path.expanduser(line.strip('"'))
        if not os.path.exists(entry):
            entry = list_path.parent / line.strip('",;\t ').replace("\\", "/")
        if os.path.isdir(entry) and entry != list_path.parent:
            paths += walk_files(entry, IMAGE_SUFFIXES)
        elif os.path.isfile(entry) or entry.name.lower().endswith(IMAGE_SUFFIXES):
            paths.append(entry)
    return paths


def _name_files(paths: Sequence[Path], root: Path | None = None) -> list[ImageFile]:
    """Names files by their path relative to `root`, by default their deepest common directory."""
    if not paths:
        return []
    absolute_paths = [os.path.abspath(path) for path in paths]
    prefix = os.path.abspath(root or os.path.commonpath(map(os.path.dirname, absolute_paths)))
    names = (path[len(prefix) :].lstrip(os.sep).replace(os.sep, "/") for path in absolute_paths)
    return list(map(ImageFile, paths, map(escape_file_name, names), strict=True))


def _list_shard(shard: Path) -> list[ImageFile]:
    with translate_read_errors(shard):
        members = index_shard(shard)
    return [
        ImageFile(shard / name, escape_file_name(name))
        for name in members
        if name.lower().endswith(IMAGE_SUFFIXES) and _is_visible(*name.split("/"))
    ]


def _list_source(path: Path) -> list[ImageFile]:
    with translate_read_errors(path):
        path.stat()
    suffix = path.suffix.lower()
    if path.is_dir():
        # Shards beside image files are usually the archives that those were extracted from.
        return _name_files(list(walk_files(path, IMAGE_SUFFIXES)), path) or [
            image for shard in walk_files(path, (SHARD_SUFFIX,)) for image in _list_shard(shard)
        ]
    if suffix == SHARD_SUFFIX:
        return _list_shard(path)
    if suffix in _ARCHIVE_SUFFIXES:
        raise UserError(f"{path} is a compressed archive; extract it, or give a plain .tar shard.")
    return _name_files(_read_path_list(path) if suffix in _LIST_SUFFIXES else [path])


def escape_file_name(name: str) -> str:
    """Backslash-escapes the bytes of a file name that are not UTF-8, so that JSON can hold it."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def list_images(paths: Sequence[Path | str]) -> list[ImageFile]:
    """Returns the images in files, directories, tar shards and path lists, in order, each once."""
    images: dict[str, ImageFile] = {}
    for path in map(os.path.expanduser, paths):
        source_images = _list_source(Path(path))
        if not source_images:
            raise UserError(
                f"{path} holds no images; give a directory of images or a text file of their paths."
            )
        for image in source_images:
            images.setdefault(os.path.abspath(image.path), image)
    listing = list(images.values())
    if len({image.name for image in listing}) < len(listing):
        return _name_files([image.path for image in listing])
    return listing
