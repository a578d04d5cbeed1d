"""Version 1 of an export's manifest."""

from pathlib import Path
from typing import Any


def upgrade_manifest(document: dict[str, Any], path: Path) -> dict[str, Any]:
    """Version 1 has no checksums, and another name for the captioning function."""
    return document | {"function_name": "describe", "checksums": {}}
