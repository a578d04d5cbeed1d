"""Saving, loading and initialising a model directory."""

import numpy as np
import pytest

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import CaptionerConfig, DecodingConfig
from wsuic_tf.core.text.vocabulary import Vocabulary


def create_model(words):
    config = CaptionerConfig(emb_dim=4, mem_dim=4)
    return CaptionModel.create(
        config, Vocabulary(words), 3, None, None, DecodingConfig(), "float32"
    )


@pytest.mark.parametrize(
    ("name", "original", "altered"),
    [
        ("model.json", '"beam_size": 3', '"beam_size": 2'),
        ("vocabulary.txt", "dog", "dof"),
        ("text_style.json", "false", "true"),
    ],
)
def test_altered_file_is_named(tmp_path, name, original, altered):
    create_model(["dog"]).save(tmp_path / "model")
    assert CaptionModel.load(tmp_path / "model", "float32").vocabulary.words[-1] == "dog"
    path = tmp_path / "model" / name
    path.write_text(path.read_text().replace(original, altered))
    with pytest.raises(CorruptFileError, match=name):
        CaptionModel.load(tmp_path / "model", "float32")


def test_copied_weights_follow_their_words():
    source, model = create_model(["dog", "cat"]), create_model(["bus", "cat", "dog"])
    initial = model.captioner.embedding.kernel.numpy()
    model.copy_weights_from(source)
    for weight, source_weight in zip(
        model.captioner.per_token_weights, source.captioner.per_token_weights, strict=True
    ):
        np.testing.assert_array_equal(weight.numpy()[[6, 5]], source_weight.numpy()[4:])
    np.testing.assert_array_equal(model.captioner.embedding.kernel.numpy()[4], initial[4])
    np.testing.assert_array_equal(model.captioner.lstm.kernel, source.captioner.lstm.kernel)
