"""Resolves the image name or id of a caption, label or result to a known image."""

import filecmp
import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.text_files import translate_read_errors

IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif mpo png apng webp gif bmp dib tif tiff avif heic heif jxl jp2 j2k",
        "ppm pgm pbm pnm tga pcx qoi ico psd",
    )
    for suffix in suffixes.split()
)
_COCO_NAME = re.compile(r"(?:^|/)(?:COCO_[a-z]+\d{4}_)?(0\d{11})\.\w+$", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,18}")
_ID = re.compile(r"(?=\D*\d)[\w/-]+", re.ASCII)
_CAPTION_NUMBER = re.compile(r"(#[a-zA-Z]+)?#\d+$")


class ImageKey(NamedTuple):
    """A reference to an image: a name that may include directories, an id, or both."""

    name: str | None
    id: int | None = None
    coco_id: int | None = None
    """The COCO image that this one is a copy of, where a Visual Genome record says so."""

    @classmethod
    def from_references(cls, *references: Any) -> ImageKey:
        """Builds a key whose name is the first non-empty string and id the first integer."""
        names = (value.strip() for value in references if isinstance(value, str))
        name = next(filter(None, names), None)
        numbers = (parse_integer(value) for value in references if not isinstance(value, str))
        number = next((number for number in numbers if number is not None), None)
        return cls(name and "/".join(_split_path(name)), number)

    def __str__(self) -> str:
        return self.name or str(self.id)


def parse_integer(value: Any) -> int | None:
    """Returns 42 for 42, "42" or 42.0 (as data frames write it); None for a non-integer."""
    found = _NUMBER.fullmatch(str(value).removesuffix(".0"))
    return int(found[0]) if found else None


def infer_image_id(name: str) -> int | str:
    """Returns the COCO id in a file name, or the name if it has none."""
    found = _COCO_NAME.search(name)
    return int(found[1]) if found else name


def is_image_file_name(value: Any) -> bool:
    return isinstance(value, str) and strip_caption_number(value).lower().endswith(IMAGE_SUFFIXES)


def is_image_id(text: str) -> bool:
    """Whether `text` is one token with a digit, such as "139" or "1000268201_693b08cb0e#0"."""
    return _ID.fullmatch(strip_caption_number(text)) is not None


def strip_caption_number(name: str) -> str:
    """Removes the `#0` or `#enc#0` that token files append to an image name."""
    return _CAPTION_NUMBER.sub("", name.strip())


def _split_path(name: str) -> list[str]:
    # macOS stores accents decomposed, and Windows writes backslashes.
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")]


def _get_numeric_id(key: ImageKey) -> int | None:
    found = infer_image_id(key.name or "") if key.id is None else key.id
    return found if isinstance(found, int) else None


def _strip_extension(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _normalize_extension(file_name: str) -> str:
    extension = file_name.rpartition(".")[2].lower()
    return {"jpeg": "jpg", "tiff": "tif"}.get(extension, extension)


class _MatchScore(NamedTuple):
    """How closely a key matches an image; greater is closer."""

    by_name: bool = False
    directories_agree: bool = False
    shared_part_count: int = 0
    is_whole_name: bool = False
    is_same_spelling: bool = False


class _Candidates(NamedTuple):
    score: _MatchScore
    best_rows: list[int]
    """The rows that have `score`, which is the highest."""
    rows: list[int]


class ImageMatcher:
    """Resolves keys to the rows of known images.

    Names match when one is a path suffix of the other, in any letter case and with or without the
    extension. Otherwise ids match, including those in COCO's file names.
    """

    def __init__(self, known: Sequence[ImageKey], paths: Sequence[Path] | None = None) -> None:
        """With `paths`, the directories above the known names take part in matching."""
        self._known, self._paths = known, paths
        self._rows_by_id: dict[int | None, list[int]] = defaultdict(list)
        self._rows_by_numeric_stem: dict[int | None, list[int]] = defaultdict(list)
        # Rows with the same name and path form a group, which is scored once.
        groups: dict[tuple[str, Path | None], list[int]] = defaultdict(list)
        for row, key in enumerate(known):
            groups[key.name or "", paths[row] if paths else None].append(row)
            if (number := _get_numeric_id(key)) is not None:
                self._rows_by_id[number].append(row)
            stem = _strip_extension(key.name or "").rpartition("/")[2]
            if key.id is None and _NUMBER.fullmatch(stem):
                self._rows_by_numeric_stem[int(stem)].append(row)
        self._groups_by_name: dict[str, list[list[int]]] = defaultdict(list)
        self._groups_by_suffix: dict[str, list[list[int]]] = defaultdict(list)
        for (name, _), rows in groups.items():
            parts = _split_path(_strip_extension(name).casefold())
            self._groups_by_name["/".join(parts)].append(rows)
            for start in range(1, len(parts)):
                self._groups_by_suffix["/".join(parts[start:])].append(rows)
        self._find_by_name = functools.lru_cache(maxsize=1024)(self._search_names)

    def find_rows(self, key: ImageKey) -> list[int]:
        """Returns every row that `key` could mean, regardless of the other keys of its file."""
        return self._find_candidates(key).rows

    def count_shared_parts(self, key: ImageKey) -> int:
        """Returns the number of path components that `key` shares with its best match."""
        return self._find_candidates(key).score.shared_part_count

    def match_keys(self, keys: Iterable[ImageKey], source: Path | str) -> dict[ImageKey, int]:
        """Returns the row of each key that matches. `keys` are all those of the file `source`."""
        matches = {key: found for key in keys if (found := self._find_candidates(key)).rows}
        # Directories may disagree only if the whole collection has moved.
        has_valid_paths = any(
            score.shared_part_count > 1
            if score.directories_agree
            else score.by_name and self._names_other_file(key, rows[0], Path(source))
            for key, (score, rows, _) in matches.items()
        )
        claims: dict[int, list[tuple[_MatchScore, ImageKey]]] = defaultdict(list)
        for key, (score, rows, _) in matches.items():
            if not (has_valid_paths and score.by_name and not score.directories_agree):
                claims[self._select_row(key, rows, source)].append((score, key))
        return {key: row for row in claims for key in self._select_keys(row, claims[row], source)}

    def _names_other_file(self, key: ImageKey, row: int, source: Path) -> bool:
        """Whether `key` is the path of an existing file that is not a copy of image `row`."""
        if not self._paths or not os.path.isfile(image := self._paths[row].absolute()):
            return False
        name = str(key) if is_image_file_name(key.name) else f"{key}{image.suffix}"
        bases = (*image.parents, *source.absolute().parents, source, Path())
        files = list(filter(os.path.isfile, (os.path.join(base, name) for base in bases)))
        with translate_read_errors(image):
            return bool(files) and not any(filecmp.cmp(file, image, False) for file in files)

    def _select_row(self, key: ImageKey, rows: list[int], source: Path | str) -> int:
        if len(rows) == 1:
            return rows[0]
        # Among images with identical names, the id decides.
        name = self._known[rows[0]].name
        same_id = [row for row in self._rows_by_id.get(key.id, ()) if self._known[row].name == name]
        if len(same_id) == 1 and not self._paths and self._known[rows[-1]].name == name:
            return same_id[0]
        raise UserError(
            f"{source}: '{key}' could be {self._describe_row(rows[0])} or "
            f"{self._describe_row(rows[1])}; write its directory and extension too."
        )

    def _select_keys(
        self, row: int, claims: list[tuple[_MatchScore, ImageKey]], source: Path | str
    ) -> list[ImageKey]:
        """Returns those of the keys that match `row` that can all be spellings of its path."""
        if certain := [key for score, key in claims if score.directories_agree]:
            return certain
        best = max(score for score, _ in claims)
        keys = [key for score, key in claims if score == best]
        if best.by_name and len({key.name for key in keys}) > 1:
            raise UserError(
                f"{source}: both '{keys[0]}' and '{keys[1]}' could be {self._describe_row(row)}; "
                "name the images with the same directories on both sides."
            )
        return keys

    def _describe_row(self, row: int) -> str:
        return str(self._paths[row] if self._paths else self._known[row])

    def _find_candidates(self, key: ImageKey) -> _Candidates:
        name, number = key.name or "", _get_numeric_id(key)
        is_numeric = not name or parse_integer(name) is not None
        if number is None:
            number = parse_integer(_strip_extension(name).rpartition("/")[2])
        prefers_name = name and not (is_numeric and number in self._rows_by_id)
        if prefers_name and (found := self._find_by_name(name)).rows:
            return found
        # Custom ids start at 1 in every file, so equal ids do not outweigh different names.
        rows = [
            row
            for row in self._rows_by_id.get(number) or self._rows_by_numeric_stem.get(number) or []
            if is_numeric
            or (known_name := self._known[row].name) is None
            or parse_integer(known_name) is not None
            or infer_image_id(known_name) == infer_image_id(name)
        ]
        return _Candidates(_MatchScore(), rows, rows)

    def _search_names(self, name: str) -> _Candidates:
        parts = _split_path(_strip_extension(name).casefold())
        groups = list(self._groups_by_suffix.get("/".join(parts), ()))
        for start in range(len(parts)):
            groups += self._groups_by_name.get("/".join(parts[start:]), ())
        scored = [(score, rows) for rows in groups if (score := self._score_name(name, rows[0]))]
        if len(scored) == 1:  # Shares the group's list, which may be long.
            return _Candidates(*scored[0], scored[0][1])
        best = max((score for score, _ in scored), default=_MatchScore())
        best_rows = [row for score, rows in scored if score == best for row in rows]
        return _Candidates(best, best_rows, [row for _, rows in scored for row in rows])

    def _score_name(self, name: str, row: int) -> _MatchScore | None:
        known, given = _split_path(self._known[row].name or ""), _split_path(name)
        files = given[-1], known[-1]
        have_extensions = all(_strip_extension(file) != file for file in files)
        if have_extensions and _normalize_extension(files[0]) != _normalize_extension(files[1]):
            return None
        absolute = _split_path(os.path.abspath(self._paths[row])) if self._paths else known
        shared = 1
        for known_part, given_part in zip(absolute[-2::-1], given[-2::-1], strict=False):
            if known_part.casefold() != given_part.casefold():
                break
            shared += 1
        same_spelling = files[0] in (files[1], _strip_extension(files[1]))
        agree = shared == len(given)
        return _MatchScore(True, agree, shared, len(given) == len(known), same_spelling)
