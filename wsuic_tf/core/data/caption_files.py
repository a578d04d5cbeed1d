"""Indexes a file of captions or sentences by image, with the texts in a `TextStore`."""

import array
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from wsuic_tf.core.data.temporary_records import TextStore, create_offset_array
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.captions import Caption
from wsuic_tf.core.readers.image_names import ImageKey

HELD_OUT_SPLITS = ("val", "test")


@dataclass(frozen=True, eq=False)
class CaptionIndex:
    path: Path
    offsets: dict[ImageKey, array.array[int]]
    splits: dict[ImageKey, str]
    """Empty unless the file has more than one split."""
    held_out_offsets: array.array[int]
    """The sentences that are in a held-out split and name no image. They are not in `offsets`."""

    @classmethod
    def build(cls, path: Path, captions: Iterable[Caption], store: TextStore) -> CaptionIndex:
        offsets = defaultdict[ImageKey, array.array[int]](create_offset_array)
        splits, held_out_offsets = dict[ImageKey, str](), create_offset_array()
        for image, text, split in captions:
            has_image = image.name is not None or image.id is not None
            if (offset := store.add_text(text)) is not None:
                is_held_out = not has_image and split in HELD_OUT_SPLITS
                (held_out_offsets if is_held_out else offsets[image]).append(offset)
            if split and has_image and splits.get(image) not in HELD_OUT_SPLITS:
                splits[image] = split
        if not offsets and not held_out_offsets:
            raise UserError(f"{path} holds no words; give it one sentence or caption a line.")
        # A file with a single split was extracted on purpose, and its flag states its role.
        if not offsets:
            offsets[ImageKey(None)], held_out_offsets = held_out_offsets, create_offset_array()
        if len({splits.get(key, "train") for key in itertools.chain(offsets, splits)}) == 1:
            splits = {}
        return cls(path, dict(offsets), splits, held_out_offsets)

    def iterate_offsets(self) -> Iterator[int]:
        return itertools.chain(*self.offsets.values(), self.held_out_offsets)
