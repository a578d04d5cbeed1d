"""Generates the reference pages from the source, which it parses instead of importing TensorFlow.

Usage: python -m docs.generate
"""

from pathlib import Path

import griffe

from docs.generate.api_page import render_api
from docs.generate.settings_page import render_settings

ROOT = Path(__file__).parents[2]
COMMAND = "python -m docs.generate"
_MARKER = f"<!-- The rest is generated from the source by `{COMMAND}`. -->"


def render_pages() -> dict[Path, str]:
    """Returns each page's current text. The introduction above `_MARKER` is kept as it is."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    for package in ("wsuic_tf", "cprc_tf"):
        loader.load(package)
    pages = {}
    for name, render in {"settings.md": render_settings, "api.md": render_api}.items():
        path = ROOT / "docs" / name
        introduction = path.read_text(encoding="utf-8").partition(_MARKER)[0].rstrip()
        blocks = [introduction, _MARKER, *render(loader.modules_collection)]
        pages[path] = "\n\n".join(filter(None, blocks)) + "\n"
    return pages
