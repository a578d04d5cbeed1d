"""An export's manifest: the interface of its graph, and the checksums of its files."""

from pathlib import Path
from typing import Any

import pydantic

from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_file_checksum, compute_fingerprint
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json
from wsuic_tf.core.jobs.caption_options import NO_OPTIONS, CaptionOptions
from wsuic_tf.core.serving.layout import GRAPH_FILE, MANIFEST_FILE
from wsuic_tf.core.text.tokenizer import TokenUnit

CORRUPTION_REMEDY = "copy or export the model again"
# TensorFlow verifies the remaining file, the variables' data, by CRC as it restores each tensor.
_CHECKSUMMED_FILES = (GRAPH_FILE, "fingerprint.pb", "variables/variables.index")


class Manifest(pydantic.BaseModel, frozen=True):
    architecture: str
    image_size: int | None
    """None if the graph reads region features."""
    feature_dim: int
    beam_size: int
    precision: str
    function_name: str
    """The attribute of the loaded SavedModel that maps inputs and settings to captions."""
    model_fingerprint: str | None = None
    """None in an export whose function takes no setting but the beam size."""
    options: CaptionOptions = NO_OPTIONS
    token_unit: TokenUnit = "words"

    def to_json(self) -> dict[str, Any]:
        """Only the stored fields, so that a new field leaves existing checksums valid."""
        return self.model_dump(mode="json", exclude_unset=True)


def compute_export_fingerprint(version_directory: Path) -> str:
    """The variables' index holds a CRC of each tensor, so this covers the weights."""
    return compute_fingerprint(_compute_checksums(version_directory))


def _compute_checksums(version_directory: Path) -> dict[str, str | None]:
    return {name: compute_file_checksum(version_directory / name) for name in _CHECKSUMMED_FILES}


def write_manifest(version_directory: Path, manifest: Manifest) -> None:
    """Must follow `tf.saved_model.save`, whose files it hashes."""
    checksums = _compute_checksums(version_directory)
    checksums[MANIFEST_FILE] = compute_fingerprint([manifest.to_json(), checksums])
    document = manifest.to_json() | {"checksums": checksums}
    write_versioned_json(version_directory / MANIFEST_FILE, document)


def read_verified_manifest(version_directory: Path) -> Manifest:
    """Raises CorruptFileError for the first file that does not match its stored checksum."""
    path = version_directory / MANIFEST_FILE
    if not path.is_file():
        raise UserError(f"{version_directory} is not a complete export: {path} is missing")
    document = read_versioned_json(path, "export")
    try:
        manifest, checksums = Manifest(**document), dict(document["checksums"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path, "a field is missing or invalid", CORRUPTION_REMEDY) from error
    if not checksums:
        return manifest
    if checksums.pop(MANIFEST_FILE, "") != compute_fingerprint([manifest.to_json(), checksums]):
        raise CorruptFileError(path, "checksum mismatch", CORRUPTION_REMEDY)
    for name in _CHECKSUMMED_FILES:
        file = version_directory / name
        if not file.is_file():
            raise CorruptFileError(file, "it is missing", CORRUPTION_REMEDY)
        if compute_file_checksum(file) != checksums[name]:
            raise CorruptFileError(file, "checksum mismatch", CORRUPTION_REMEDY)
    return manifest
