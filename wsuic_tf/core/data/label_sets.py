"""The classes of one label file, and which of them each image shows."""

import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher
from wsuic_tf.core.readers.labels import LabelEntry

MAX_CLASSES = 5000


@dataclass(frozen=True)
class LabelSet:
    names: list[str]
    """In descending order of frequency."""
    classes: dict[int, np.ndarray]
    """Class ids by image row. An image that is absent is unlabelled."""
    keys: dict[ImageKey, int]
    """The row of each of the file's image keys."""
    unmatched_count: int
    """The class_id of entries for unknown images."""

    @classmethod
    def build(
        cls,
        path: Path,
        entries: Iterable[LabelEntry],
        matcher: ImageMatcher,
        aliases: Sequence[Sequence[str]] = (),
        max_classes: int | None = None,
    ) -> LabelSet:
        """Keeps the entries of known images. Classes that are aliases become one."""
        class_ids: dict[str, int] = {}
        by_key: dict[ImageKey, array.array] = defaultdict(lambda: array.array("i"))
        entry_counts: Counter[ImageKey | None] = Counter()
        first_key, previous_key, is_known = None, None, False
        for key, labels in entries:
            if key != previous_key:
                first_key, previous_key = first_key or key, key
                is_known = key in by_key or bool(matcher.find_rows(key))
            entry_counts[key if is_known else None] += 1
            if is_known:
                by_key[key].extend({class_ids.setdefault(name, len(class_ids)) for name in labels})
        keys = matcher.match_keys(by_key, path)
        if not keys:
            example = f" (its first is '{first_key}')" if first_key else ""
            raise UserError(f"{path} labels none of the images{example}; check the names.")
        by_row: dict[int, array.array] = defaultdict(lambda: array.array("i"))
        for key, row in keys.items():
            by_row[row] += by_key.pop(key)
        names = _merge_aliases(list(class_ids), by_row.values(), aliases)
        counts = Counter(name for row in by_row.values() for name in {names[n] for n in row})
        class_names = sorted(counts, key=lambda name: (-counts[name], name))[:max_classes]
        if not class_names:
            raise UserError(f"{path} gives these images no label; name what each one shows.")
        if len(class_names) > MAX_CLASSES:
            raise UserError(
                f"{path} has {len(class_names):,} classes and the limit is {MAX_CLASSES:,}; "
                "keep the most frequent with --max_objects or --max_relations."
            )
        indices = {name: index for index, name in enumerate(class_names)}
        classes = {
            row: np.array(
                [indices[names[n]] for n in set(row_ids) if names[n] in indices], np.int16
            )
            for row, row_ids in by_row.items()
        }
        return cls(
            class_names,
            classes,
            keys,
            entry_counts.total() - sum(map(entry_counts.__getitem__, keys)),
        )

    def encode_multi_hot(self, row: int | None) -> np.ndarray:
        """uint8 [C]; all zeros for an unlabelled image."""
        multi_hot = np.zeros(len(self.names), np.uint8)
        if row in self.classes:
            multi_hot[self.classes[row]] = 1
        return multi_hot


def _merge_aliases(
    names: Sequence[str], rows: Iterable[Iterable[int]], aliases: Sequence[Sequence[str]]
) -> list[str]:
    """Maps each class to its most frequent alias.

    Aliases are not transitive across lines: Visual Genome's would chain "in" to "near".
    """
    counts = Counter(names[class_id] for row in rows for class_id in set(row))
    canonical = {name: name for name in names}
    for entry in aliases:
        most_frequent = max(entry, key=counts.__getitem__)
        for name in entry:
            if name in canonical and (
                canonical[name] == name or counts[most_frequent] > counts[canonical[name]]
            ):
                canonical[name] = most_frequent
    return [canonical[name] for name in names]
