"""The reference pages that are generated from the source."""

import json
import re
import subprocess
import sys

import pytest

import cprc_tf
import wsuic_tf
from cprc_tf.settings import CprcRecipe
from docs.generate import COMMAND, ROOT
from wsuic_tf.core.settings.recipes import flatten_settings
from wsuic_tf.settings import WsuicRecipe

RENDER_WITHOUT_TENSORFLOW = """
import json, sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
from docs.generate import render_pages
print(json.dumps({path.name: text for path, text in render_pages().items()}))
"""


@pytest.fixture(scope="module")
def pages():
    command = [sys.executable, "-c", RENDER_WITHOUT_TENSORFLOW]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", ["settings.md", "api.md"])
def test_committed_page_is_current(pages, name):
    is_current = (ROOT / "docs" / name).read_text(encoding="utf-8") == pages[name]
    assert is_current, f"docs/{name} is stale; run `{COMMAND}`"


@pytest.mark.parametrize("recipe_class", [WsuicRecipe, CprcRecipe])
def test_every_setting_has_a_row(pages, recipe_class):
    keys = {path.rpartition(".")[2] for path in flatten_settings(recipe_class().model_dump())}
    assert keys <= set(re.findall(r"^\| `(\w+)` \|", pages["settings.md"], re.MULTILINE))


def test_setting_row_has_type_default_and_description(pages):
    row = r"\| `beam_size` \| integer ≥ 1, ≤ 64 \| `3` \|[^|]*\| The number of beams"
    assert re.search(row, pages["settings.md"])


@pytest.mark.parametrize("package", [wsuic_tf, cprc_tf], ids=lambda package: package.__name__)
def test_every_exported_name_has_an_entry(pages, package):
    for name in package.__all__:
        assert f"### `{package.__name__}.{name}`" in pages["api.md"]
