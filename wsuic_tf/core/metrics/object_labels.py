"""Reads the ground truth of CHAIR from `--objects` and `--groups`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.metrics.chair import ObjectLabels
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher
from wsuic_tf.core.readers.labels import normalize_class_name, read_labels, read_name_lists
from wsuic_tf.core.readers.text_files import read_lines

MAX_CLASS_COUNT = 5000

_SINGLE_NAME = re.compile(r"([^#,;|:\t]+)[,;|:\s]*")


def read_object_labels(
    path: Path, groups_path: Path | None, images: Sequence[ImageKey], columns: ColumnNames
) -> ObjectLabels:
    """Returns the labels of `images`. The classes are those of the whole file and the groups."""
    labels_by_key: dict[ImageKey, set[str]] = defaultdict(set)
    for key, names in read_labels(path, "objects", columns=columns):
        labels_by_key[key].update(names)
    class_names = set().union(*labels_by_key.values())
    if not 0 < len(class_names) <= MAX_CLASS_COUNT:
        raise UserError(
            f"--objects={path} has {len(class_names):,} classes; give a file with 1 to "
            f"{MAX_CLASS_COUNT:,}"
        )
    rows = ImageMatcher(images).match_keys(labels_by_key, path)
    if not rows:
        raise UserError(
            f"--objects={path} labels none of the scored images: it has "
            f"{next(iter(labels_by_key))}, the references have {images[0]}; check the names"
        )
    labels: list[set[str]] = [set() for _ in images]
    for key, row in rows.items():
        labels[row] |= labels_by_key[key]
    if missing_count := len(images) - len(set(rows.values())):
        log.warning(
            f"{path} has no entry for {missing_count:,} of the {len(images):,} images; "
            "only their references count as ground truth for CHAIR"
        )
    return ObjectLabels(labels, _read_groups(groups_path) if groups_path else (), class_names)


def _read_groups(path: Path) -> list[list[str]]:
    """Also keeps the lines that have a class without synonyms, such as "toaster"."""
    matches = filter(None, map(_SINGLE_NAME.fullmatch, read_lines(path)))
    single_names = filter(None, (normalize_class_name(match[1]) for match in matches))
    return [*read_name_lists(path), *([name] for name in single_names)]
