"""Reads format version 1. No code outside this package knows that version.

Migration happens in memory as a file is read, so stored data needs no write access.
"""

from pathlib import Path
from typing import Any, Literal

from wsuic_tf.core.io.migration import data_directory, export, job_directory, model

type DocumentKind = Literal["data", "job", "stage", "stage_metadata", "model", "export"]

_UPGRADES = {
    "data": data_directory.upgrade_manifest,
    "job": job_directory.upgrade_job,
    "stage": job_directory.upgrade_stage,
    "stage_metadata": model.upgrade_stage_metadata,
    "model": model.upgrade_model,
    "export": export.upgrade_manifest,
}


def get_format_version(document: dict[str, Any]) -> object:
    """In version 1, a data manifest calls it `version`, and `stage.json` has none."""
    implied = 1 if "inputs" in document else None
    return document.get("format_version", document.get("version", implied))


def upgrade_document(kind: DocumentKind, document: dict[str, Any], path: Path) -> dict[str, Any]:
    return _UPGRADES[kind](document, path)
