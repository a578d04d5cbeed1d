"""Version 1 of `model.json` and `network.json`."""

from pathlib import Path
from typing import Any

from wsuic_tf.core.io.migration.job_directory import has_collapsed_captioner


def upgrade_model(document: dict[str, Any], path: Path) -> dict[str, Any]:
    mode_collapse = has_collapsed_captioner(path.parent.parent)
    return document | {
        "mode_collapse": mode_collapse,
        "vocabulary_checksum": None,
        "checksum": None,
    }


def upgrade_stage_metadata(document: dict[str, Any], path: Path) -> dict[str, Any]:
    return document
