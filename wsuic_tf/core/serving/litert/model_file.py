"""The layout of a LiteRT export: a flatbuffer, then a zip archive that holds its manifest.

Runtimes ignore what follows the flatbuffer, and zip readers what precedes the archive. LiteRT's
own metadata tools attach label files in the same way.
"""

import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any, cast

import google_crc32c
import pydantic

from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.serving.manifest import CORRUPTION_REMEDY
from wsuic_tf.core.serving.search_settings import SearchSettings
from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.tokenizer import TokenUnit
from wsuic_tf.core.text.vocabulary import PAD, SPECIALS, Vocabulary

SEARCH_SIGNATURE = "search"
MANIFEST_NAME = "wsuic.json"
LITERT_SUFFIX = ".tflite"

_CHUNK_BYTES = 1 << 18  # Stays in the CPU's cache between the read and the checksum.
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, OSError, ValueError)


class LiteRtManifest(pydantic.BaseModel, frozen=True):
    image_size: int | None
    """None if the file reads region features."""
    feature_dim: int
    beam_size: int
    precision: str
    model_fingerprint: str
    options: CaptionOptions
    words: list[str]
    """By token id, including the special tokens."""
    token_unit: TokenUnit
    text_style: TextStyle

    def create_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.words[len(SPECIALS) :], self.token_unit, self.text_style)


def write_model_file(file: IO[bytes], flatbuffer: bytes, manifest: LiteRtManifest) -> None:
    vocabulary = manifest.create_vocabulary()
    settings = SearchSettings.from_options(manifest.options, manifest.beam_size, vocabulary)
    if not settings.banned_sequences.size:  # JSON cannot state the shape of an empty array.
        settings = settings._replace(banned_sequences=[[PAD, PAD]])
    document = manifest.model_dump(mode="json") | {
        "flatbuffer_size": len(flatbuffer),
        "flatbuffer_crc32c": google_crc32c.value(flatbuffer),
        # Derived from the fields above, for applications that run the file without this package.
        "pieces": vocabulary.pieces,
        "search_inputs": {
            name: value.tolist() for name, value in settings.convert_to_arrays().items()
        },
    }
    file.write(flatbuffer)
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(file, "w") as archive:
        write_versioned_json(Path(directory, MANIFEST_NAME), document)
        # A ZipInfo has a fixed timestamp, so equal models give equal files.
        archive.writestr(
            zipfile.ZipInfo(MANIFEST_NAME), Path(directory, MANIFEST_NAME).read_bytes()
        )


def is_model_file(path: Path) -> bool:
    """Whether `path` has the layout of `write_model_file`. Verifies nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist() == [MANIFEST_NAME]
    except _ZIP_ERRORS:
        return False


def is_litert_path(path: Path) -> bool:
    """The suffix suffices, so that a missing or damaged file is reported as a LiteRT file."""
    if path.suffix.lower() == LITERT_SUFFIX:
        return not path.is_dir()
    return path.is_file() and is_model_file(path)


def read_verified_manifest(path: Path) -> LiteRtManifest:
    """Raises UserError unless the whole file is intact: LiteRT can crash on a corrupt one."""
    if not path.is_file():
        raise UserError(f"there is no file {path}; write it with `export --format=litert`")
    with path.open("rb") as file:
        document = _read_document(path)
        try:
            manifest = LiteRtManifest.model_validate(document)
            size, checksum = int(document["flatbuffer_size"]), document["flatbuffer_crc32c"]
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(path, "a field is invalid", CORRUPTION_REMEDY) from error
        if _compute_checksum(file, size) != checksum:
            raise CorruptFileError(path, "checksum mismatch", CORRUPTION_REMEDY)
    return manifest


def _read_document(path: Path) -> dict[str, Any]:
    if not is_model_file(path):
        raise UserError(
            f"{path} is truncated, or was not written by `export --format=litert`; "
            f"{CORRUPTION_REMEDY}"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            return read_versioned_json(cast(Path, zipfile.Path(archive, MANIFEST_NAME)), "export")
    except (CorruptFileError, *_ZIP_ERRORS) as error:
        raise CorruptFileError(path, "its manifest is unreadable", CORRUPTION_REMEDY) from error


def _compute_checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32C of the next `size` bytes."""
    checksum = 0
    while size > 0 and (chunk := file.read(min(size, _CHUNK_BYTES))):
        checksum, size = google_crc32c.extend(checksum, chunk), size - len(chunk)
    return checksum
