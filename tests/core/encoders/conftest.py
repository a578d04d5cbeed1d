"""Tiny checkpoints of every encoder family."""

import pytest

from tests import tiny_encoders


@pytest.fixture(scope="package")
def checkpoints(tmp_path_factory, tiny_resnet):
    """Each family's directory, as a string."""
    siglip = tiny_encoders.write_siglip(tmp_path_factory.mktemp("siglip"))
    return {
        "resnet": str(tiny_resnet),
        "inception": str(tiny_encoders.write_inception(tmp_path_factory.mktemp("inception"))),
        "dinov2": str(tiny_encoders.write_dinov2(tmp_path_factory.mktemp("dinov2"))),
        "siglip": str(tiny_encoders.write_tokenizer(siglip, ["a dog runs"])),
    }
