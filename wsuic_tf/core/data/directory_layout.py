"""Interprets the directories that hold the images: split names and symlink aliases."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsuic_tf.core.readers.columns import normalize_split
from wsuic_tf.core.readers.image_names import ImageKey


def infer_directory_splits(root: Path, paths: Sequence[Path]) -> list[str]:
    """Returns the split of each image: that of its outermost directory named after a split.

    A directory also has the names of its symlinks. If `root` has a single split, all are "train".
    """
    root = Path(os.path.abspath(root))
    parents = [os.path.dirname(os.path.abspath(path)) for path in paths]
    ancestors = {
        parent: [d for d in (*Path(parent).parents[::-1], Path(parent)) if root in d.parents]
        for parent in set(parents)
    }
    directories = {root}.union(*ancestors.values())
    links = [
        Path(entry)
        for directory in filter(Path.is_dir, directories)
        for entry in os.scandir(directory)
        if entry.is_symlink() and entry.is_dir()
    ]
    splits_by_target: dict[Path, str] = {}
    for directory in sorted([*directories, *links]):
        target = directory.resolve()
        for name in (directory.name.removesuffix(".tar"), target.name):
            if splits_by_target.get(target, "train") == "train" and (
                split := normalize_split(name)
            ):
                splits_by_target[target] = split
    splits = {
        parent: next(filter(None, (splits_by_target.get(d.resolve()) for d in chain)), "train")
        for parent, chain in ancestors.items()
    }
    has_several_splits = len(set(splits.values())) > 1
    return [splits[parent] if has_several_splits else "train" for parent in parents]


class AliasResolver:
    """Rewrites a name that reaches an image through a symlinked directory to the listed path."""

    def __init__(self, roots: Iterable[Path], image_paths: Iterable[Path]) -> None:
        self._roots = list(roots)
        self._listed = {os.path.dirname(os.path.abspath(path)) for path in image_paths}
        self._listed_by_target = {os.path.realpath(path): path for path in sorted(self._listed)}
        self._resolve_directory = functools.lru_cache(maxsize=1024)(self._find_listed_directory)

    def resolve_key(self, key: ImageKey, source: Path) -> ImageKey:
        """`key` comes from the file `source`."""
        directory, _, file_name = (key.name or "").rpartition("/")
        if directory and (listed := self._resolve_directory(directory, source)):
            return key._replace(name=ImageKey.from_references(f"{listed}/{file_name}").name)
        return key

    def _find_listed_directory(self, directory: str, source: Path) -> str | None:
        bases = (*self._roots, *(root.parent for root in self._roots), source.parent, source)
        candidates = [os.path.abspath(base / directory) for base in bases]
        if not self._listed.isdisjoint(candidates):
            return None
        targets = map(os.path.realpath, filter(os.path.isdir, candidates))
        return next(filter(None, map(self._listed_by_target.get, targets)), None)
