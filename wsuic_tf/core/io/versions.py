"""JSON documents that carry the format version of a stored directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wsuic_tf.core.io import migration
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import read_json, write_json

FORMAT_VERSION = 2


def write_versioned_json(path: Path, document: Mapping[str, Any]) -> None:
    write_json(path, {**document, "format_version": FORMAT_VERSION})


def read_versioned_json(path: Path, kind: migration.DocumentKind) -> dict[str, Any]:
    """Returns the document in the current format. An older one is migrated in memory only."""
    document = read_json(path)
    version = migration.get_format_version(document) if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise CorruptFileError(path, "it has no format_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, from a newer release; upgrade wsuic-tf"
        )
    if version == FORMAT_VERSION:
        return document
    try:
        upgraded = migration.upgrade_document(kind, document, path)
    except (KeyError, TypeError) as error:
        raise CorruptFileError(path, f"missing or invalid field {error}") from error
    return upgraded | {"format_version": FORMAT_VERSION}
