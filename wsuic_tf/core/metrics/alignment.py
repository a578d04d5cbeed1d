"""Aligns results files with a references file by image."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher

_MAX_LISTED_NAMES = 3


@dataclasses.dataclass(frozen=True)
class Alignment:
    """`images`, `references` and each list in `results` are in the references' order."""

    images: list[ImageKey]
    references: list[list[str]]
    results: list[list[str]]  # A list for each results file.
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class _ReferenceFile:
    path: Path
    images: list[ImageKey]
    captions: list[list[str]]
    splits: list[str | None]


def align_results(
    results: Sequence[Path],
    references: Path,
    common_images: bool,
    result_columns: ColumnNames,
    reference_columns: ColumnNames,
) -> Alignment:
    """Each results file must cover the references, or one whole split, unless `common_images`."""
    result_files = [_read_results(path, result_columns) for path in results]
    reference_file = _read_references(references, reference_columns)
    matcher = ImageMatcher(reference_file.images)
    notes, captions_by_row = [], []
    for path, captions in zip(results, result_files, strict=True):
        # Match names and ids separately, to detect an image that appears under both.
        rows = matcher.match_keys((image for image in captions if image.name), path)
        rows |= matcher.match_keys((image for image in captions if not image.name), path)
        captions_by_row.append(_index_captions_by_row(path, captions, rows))
        if not rows:
            raise UserError(
                f"{path} and {references} have no image in common: the first has "
                f"{_format_image_list(captions)}, the second "
                f"{_format_image_list(reference_file.images)}; check both files"
            )
        unknown = [image for image in captions if image not in rows]
        if mismatch := _describe_mismatch(
            path, captions_by_row[-1].keys(), unknown, reference_file
        ):
            if not common_images:
                raise UserError(f"{mismatch}; pass --common_images to score only those in both")
            notes.append(f"left out: {mismatch}")
    common_rows = sorted(set(captions_by_row[0]).intersection(*captions_by_row[1:]))
    if not common_rows or (
        not common_images and any(len(rows) > len(common_rows) for rows in captions_by_row)
    ):
        raise UserError(
            f"{' and '.join(map(str, results))} cover different images; caption the same ones"
        )
    return Alignment(
        images=[reference_file.images[row] for row in common_rows],
        references=[reference_file.captions[row] for row in common_rows],
        results=[[captions[row] for row in common_rows] for captions in captions_by_row],
        notes=notes,
    )


def _read_results(path: Path, columns: ColumnNames) -> dict[ImageKey, str]:
    captions: dict[ImageKey, str] = {}
    for image, text, _ in read_captions(path, columns=columns, results=True):
        if image in captions:
            raise _build_duplicate_error(path, f"image {image}")
        captions[image] = text
    return captions


def _read_references(path: Path, columns: ColumnNames) -> _ReferenceFile:
    captions: dict[ImageKey, list[str]] = {}
    splits = {}
    for image, text, split in read_captions(path, columns=columns):
        if text:
            captions.setdefault(image, []).append(text)
            splits[image] = split
    if not captions:
        raise UserError(f"every caption in {path} is empty; check that it holds the references")
    return _ReferenceFile(path, list(captions), list(captions.values()), list(splits.values()))


def _index_captions_by_row(
    path: Path, captions: dict[ImageKey, str], rows: dict[ImageKey, int]
) -> dict[int, str]:
    images: dict[int, ImageKey] = {}
    for image, row in rows.items():
        if images.setdefault(row, image) != image:
            raise _build_duplicate_error(path, f"the image named {images[row]} and {image}")
    return {row: captions[image] for row, image in images.items()}


def _build_duplicate_error(path: Path, image: str) -> UserError:
    return UserError(
        f"{path} has more than one caption for {image}; results need exactly one for each image "
        "(are the results and references swapped?)"
    )


def _describe_mismatch(
    path: Path, rows: Collection[int], unknown: Sequence[ImageKey], reference_file: _ReferenceFile
) -> str:
    """Describes the missing and unknown images of a results file; empty if there are none."""
    splits = {reference_file.splits[row] for row in rows}
    split = splits.pop() if len(splits) == 1 else None
    expected = [row for row, name in enumerate(reference_file.splits) if split in (None, name)]
    missing = [reference_file.images[row] for row in expected if row not in rows]
    problems = []
    if missing:
        source = (
            f"the {split} split of {reference_file.path}" if split else str(reference_file.path)
        )
        problems.append(
            f"lacks {len(missing):,} of the {len(expected):,} images in {source} "
            f"({_format_image_list(missing)})"
        )
    if unknown:
        count = f"{len(unknown):,} image{'s' * (len(unknown) > 1)}"
        source = "there" if missing else f"in {reference_file.path}"
        problems.append(f"has {count} with no reference {source} ({_format_image_list(unknown)})")
    return f"{path} {' and '.join(problems)}" if problems else ""


def _format_image_list(images: Collection[ImageKey]) -> str:
    names = [str(image) for image in list(images)[:_MAX_LISTED_NAMES]]
    return ", ".join(names + ["..."] * (len(images) > _MAX_LISTED_NAMES))
