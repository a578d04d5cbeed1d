"""Every image that `prepare` was given, with its split, id and captions."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

from wsuic_tf.core.data.caption_files import HELD_OUT_SPLITS, CaptionIndex
from wsuic_tf.core.data.directory_layout import AliasResolver, infer_directory_splits
from wsuic_tf.core.data.settings import PrepareConfig
from wsuic_tf.core.data.summary import Summary
from wsuic_tf.core.data.temporary_records import TextStore
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.captions import Caption, read_captions
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.corrections import TrainingCaptionFile
from wsuic_tf.core.readers.image_files import ImageFile, list_images
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher, infer_image_id
from wsuic_tf.core.readers.sentences import read_sentences

_UNUSED = "unused"
"""The pseudo-split of images that must not train and are not evaluated either."""


class ImageIndex:
    """Rows number the image files of all splits together."""

    def __init__(self, config: PrepareConfig, store: TextStore, summary: Summary) -> None:
        self.files: list[ImageFile] = []
        self._rows_by_path: dict[str, int] = {}
        self._reference_keys: set[ImageKey] = set()
        self._config, self._store, self._summary = config, store, summary
        self.splits = {
            "val": self._add_images(config.val_images),
            "test": [],
            "train": self._add_images(config.images),
            "concept": self._add_images(config.concept_images),
        }
        self.unused_rows: list[int] = []
        """Images of a held-out split that the validation and test sets do not include."""
        self.ids = [infer_image_id(file.name) for file in self.files]
        self.coco_ids: dict[int, int] = {}
        """The COCO image that a row is a copy of, where a record states it."""
        self.captions: dict[int, list[int]] = {}
        """Offsets in the text store, by row."""
        roots = filter(None, [config.images, config.val_images, config.concept_images])
        self.aliases = AliasResolver(roots, (file.path for file in self.files))
        self.caption_files: dict[Path, CaptionIndex] = {}
        self.has_corrections = False
        """Whether --captions is an edited output of `caption`."""
        captions = self._read_file(config.captions, self._read_training_captions)
        references = self._read_file(config.val_captions, read_captions)
        self.corpus = self._read_file(config.sentences, read_sentences)
        self._assign_splits(captions, references)

    def get_held_out_rows(self) -> list[int]:
        return [row for name in HELD_OUT_SPLITS for row in self.splits[name]]

    def build_matcher(self, rows: Sequence[int]) -> ImageMatcher:
        """The matcher returns indices into `rows`."""
        keys = [ImageKey.from_references(self.files[row].name, self.ids[row]) for row in rows]
        return ImageMatcher(keys, [self.files[row].path for row in rows])

    def match_keys(
        self, keys: Iterable[ImageKey], rows: Sequence[int], source: Path
    ) -> dict[ImageKey, int]:
        """Returns the row, among `rows`, of each key of the file `source` that has one."""
        indices = self.build_matcher(rows).match_keys(keys, source)
        return {key: rows[index] for key, index in indices.items()}

    def record_ids(self, key: ImageKey, row: int) -> None:
        if key.id is not None:
            self.ids[row] = key.id
        if key.coco_id is not None:
            self.coco_ids[row] = key.coco_id

    def exclude_rows(self, excluded_rows: set[int], description: str) -> None:
        """Removes rows from the train and concept splits, and counts them in the summary."""
        for split in ("train", "concept"):
            names = [self.files[row].name for row in self.splits[split] if row in excluded_rows]
            self._summary.add_note(len(names), f"{description} left out of the {split} set", names)
            self.splits[split] = [row for row in self.splits[split] if row not in excluded_rows]

    def _add_images(self, path: Path | None) -> list[int]:
        rows = []
        for file in list_images([path]) if path else ():
            rows.append(self._rows_by_path.setdefault(os.path.abspath(file.path), len(self.files)))
            if rows[-1] == len(self.files):
                self.files.append(file)
        return rows

    def _read_file(
        self, path: Path | None, read: Callable[..., Iterable[Caption]]
    ) -> CaptionIndex | None:
        """Reads each file once, however many flags name it."""
        if path is None:
            return None
        if path not in self.caption_files:
            captions = (
                Caption(self.aliases.resolve_key(image, path), text, split)
                for image, text, split in read(path, columns=self._config.columns)
            )
            self.caption_files[path] = CaptionIndex.build(path, captions, self._store)
        return self.caption_files[path]

    def _read_training_captions(self, path: Path, columns: ColumnNames) -> Iterator[Caption]:
        file = TrainingCaptionFile(path, columns)
        yield from file
        if file.correction_count:
            self.has_corrections = True
            self._summary.counts["rows with a correction"] = file.correction_count
            self._summary.counts["rows without a correction"] = file.skipped_count

    def _assign_splits(
        self, captions: CaptionIndex | None, references: CaptionIndex | None
    ) -> None:
        is_val_fixed = references is not None and not references.splits
        if references and is_val_fixed:
            train, val = self.splits["train"], self.splits["val"]
            captioned = self._attach_captions(references, "val", val or train, train if val else [])
            self.splits["val"] = val or sorted(captioned)
        given_val = dict.fromkeys(self.splits["val"], "val")
        current = dict.fromkeys(self.splits["train"], "train") | given_val
        files = [f for f in dict.fromkeys([references, captions, self.corpus]) if f and f.splits]
        stated = self._read_stated_splits(files, list(current), given_val, is_val_fixed)
        implied = self._infer_splits(stated.keys() | given_val.keys(), has_split_file=bool(files))
        if captions and implied:
            self._attach_references(captions, list(current), implied)
        current |= implied | stated
        for name in ("train", *HELD_OUT_SPLITS):
            self.splits[name] = [row for row, split in current.items() if split == name]
        self.unused_rows = [row for row, split in current.items() if split == _UNUSED]
        unused_names = [self.files[row].name for row in self.unused_rows]
        self._summary.add_note(
            len(unused_names), "Images of an unused validation or test split left out", unused_names
        )
        moved_count = sum(current[row] != "val" for row in given_val)
        self._summary.add_note(moved_count, "--val_images that a split field puts in another split")
        if references and not self.splits["val"]:
            raise UserError(f"{references.path} has none of the images in its 'val' split.")
        held_out = self.get_held_out_rows() + self.unused_rows
        if captions:
            self._attach_captions(captions, "train", self.splits["train"], held_out)
        self.exclude_rows(set(held_out), "Held-out images")

    def _read_stated_splits(
        self,
        files: Sequence[CaptionIndex],
        rows: list[int],
        given_val: Container[int],
        is_val_fixed: bool,
    ) -> dict[int, str]:
        """Returns the split that the files state for each row. A held-out split takes precedence.

        With `is_val_fixed`, the validation set stays as given and the files' own is unused.
        """
        stated: dict[int, str] = {}
        for file in files:
            held_out_earlier = {row for row, split in stated.items() if split != "train"}
            for key, row in self.match_keys(file.splits, rows, file.path).items():
                if row in held_out_earlier or (is_val_fixed and row in given_val):
                    continue
                split = file.splits[key]
                self.record_ids(key, row)
                if split == "train":
                    stated.setdefault(row, split)
                else:
                    stated[row] = _UNUSED if is_val_fixed and split == "val" else split
                    self.captions.setdefault(row, []).extend(file.offsets.get(key, ()))
        return stated

    def _infer_splits(self, assigned_rows: set[int], has_split_file: bool) -> dict[int, str]:
        """Returns the split of each other row that is in a directory such as `test/`.

        Such rows are unused if a flag or a split field already defines that split.
        """
        root, rows = self._config.images, self.splits["train"]
        # A path list selects explicitly.
        if root is None or (root.is_file() and root.suffix.lower() != ".tar"):
            return {}
        splits = infer_directory_splits(root, [self.files[row].path for row in rows])
        inferred = {
            row: _UNUSED if has_split_file or self.splits[split] else split
            for row, split in zip(rows, splits, strict=True)
            if split != "train" and row not in assigned_rows
        }
        names = [self.files[row].name for row, split in inferred.items() if split != _UNUSED]
        self._summary.add_note(len(names), "Images held out by their directory's name", names)
        return inferred

    def _attach_references(
        self, file: CaptionIndex, rows: Sequence[int], held_out: dict[int, str]
    ) -> None:
        for key, row in self.match_keys(file.offsets, rows, file.path).items():
            if row in held_out:
                self._reference_keys.add(key)
                self.captions.setdefault(row, []).extend(file.offsets[key])
                self.record_ids(key, row)

    def _attach_captions(
        self, file: CaptionIndex, split: str, rows: Sequence[int], other_rows: Sequence[int]
    ) -> set[int]:
        """Gives `rows` their captions, and returns those that have any.

        A key that matches one of `other_rows` more closely is skipped.
        """
        matcher, other_matcher = self.build_matcher(rows), self.build_matcher(other_rows)
        keys = [key for key in file.offsets if file.splits.get(key, split) == split]
        keys = [key for key in keys if key not in self._reference_keys]
        own_keys = (
            key
            for key in keys
            if not other_matcher.find_rows(key)
            or matcher.count_shared_parts(key) >= other_matcher.count_shared_parts(key)
        )
        matched = {
            key: rows[index] for key, index in matcher.match_keys(own_keys, file.path).items()
        }
        if not matched:
            example = f", such as '{self.files[rows[0]].name}'" if rows else ""
            raise UserError(
                f"{file.path} describes none of the {split} images{example}; "
                f"it names others, such as '{next(iter(file.offsets))}'."
            )
        unmatched = [key for key in keys if key not in matched]
        self._summary.add_note(
            sum(len(file.offsets[key]) for key in unmatched),
            f"Captions skipped for images not in the {split} set",
            unmatched,
        )
        # A validation image that is also listed under --images keeps only its references.
        already_captioned = set(self.captions)
        for key in keys:
            if key in matched and matched[key] not in already_captioned:
                self.captions.setdefault(matched[key], []).extend(file.offsets[key])
                self.record_ids(key, matched[key])
        return set(matched.values())
