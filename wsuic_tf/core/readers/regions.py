"""Precomputed region features: one .npz file per image, holding `feat` [regions, D]."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.image_files import ImageFile, walk_files
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher
from wsuic_tf.core.readers.text_files import translate_read_errors

MAX_REGION_BYTES = 64_000_000


def read_regions(path: Path | str) -> np.ndarray:
    """Returns float16 [regions, D]. An error message starts with `path`."""
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            if archive.getinfo("feat.npy").file_size > MAX_REGION_BYTES:
                raise UserError(f"{path}: `feat` is past the limit of {MAX_REGION_BYTES:,} bytes")
            with archive.open("feat.npy") as file:
                features = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except KeyError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error:
        raise UserError(f"{path}: not an .npz file with an array of numbers `feat`") from None
    if features.ndim < 2 or not features.size or features.dtype.kind not in "fiu":
        raise UserError(
            f"{path}: `feat` is {features.dtype} {list(features.shape)}, not numbers [regions, D]"
        )
    if not np.abs(features).max() <= np.finfo(np.float16).max:
        raise UserError(f"{path}: `feat` has values that are not finite in float16")
    return features.reshape(-1, features.shape[-1]).astype(np.float16)


def find_region_files(
    directory: Path, images: Sequence[ImageFile], ids: Sequence[int | str]
) -> dict[int, Path]:
    """Returns the file of each row of `images` that has one. All are named by stem or all by id."""
    with translate_read_errors(directory):
        files = {
            ImageKey.from_references(path.relative_to(directory).as_posix()[: -len(".npz")]): path
            for path in walk_files(directory, (".npz",))
        }
    matcher = ImageMatcher([ImageKey(image.name) for image in images], [i.path for i in images])
    by_name = {row: files[key] for key, row in matcher.match_keys(files, directory).items()}
    files_by_id = {int(path.stem): path for path in files.values() if path.stem.isdecimal()}
    by_id = {
        row: files_by_id[n] for row, n in enumerate(ids) if isinstance(n, int) and n in files_by_id
    }
    if not by_name and not by_id:
        raise UserError(
            f"{directory} has no features for these images; name each file after its image's id "
            f"or stem, as in {Path(images[0].name).stem}.npz."
        )
    if len(by_name) == len(by_id) and by_name != by_id:
        raise UserError(
            f"The numbers in {directory} match the images' ids and their names differently; "
            f"name each file after its whole image, as in {images[0].name}.npz."
        )
    return max(by_name, by_id, key=len)
