"""Rewrites docs/settings.md and docs/api.md."""

from docs.generate import render_pages

for path, text in render_pages().items():
    path.write_text(text, encoding="utf-8", newline="\n")
