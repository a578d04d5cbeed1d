"""The model that comes with the package."""

import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.subcommands import run_subcommand
from wsuic_tf.core.jobs.model_location import BUILTIN_MODEL, find_model_directory
from wsuic_tf.core.jobs.stored_model import CaptionModel

ROOT = Path(__file__).parents[1]


def test_it_is_small_and_holds_no_sentence():
    directory = find_model_directory(BUILTIN_MODEL)
    assert sum(path.stat().st_size for path in directory.iterdir()) < 20e6
    model = CaptionModel.load(directory, "float32")
    assert model.memory.tokens.size == model.memory.embeddings.size == 0
    assert re.fullmatch("[0-9a-f]{40}", model.encoder.revision)


@pytest.mark.hub
def test_it_gives_the_captions_that_the_readme_shows(tmp_path):
    readme = (ROOT / "README.md").read_text()
    expected = dict(re.findall(r"!\[(.+?)\]\(docs/photos/(.+?)\)", readme))
    (command,) = re.findall(r"^wsuic caption docs/photos\b", readme, re.MULTILINE)
    environment = {"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    command = [*command.split(), "--precision=float32"]
    status, output = run_subcommand(command, ROOT, environment=environment)
    assert status == 0, output
    actual = {caption: name for name, caption in re.findall(r"(\w+\.jpg)\t(.+)", output)}
    # Another CPU may break one near-tie between beams differently.
    assert len(actual) == 4 and len(actual.items() & expected.items()) >= 3
