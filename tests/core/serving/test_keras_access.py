"""`.encoder`, `.captioner`, `.vocabulary` and `.save` of a loaded model, and its XLA path."""

import dataclasses
import shutil

import keras
import numpy as np
import pytest

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.pixels.decoding import decode_image
from wsuic_tf.core.serving.export import export
from wsuic_tf.core.serving.inference import load, pad_to_buckets
from wsuic_tf.core.text.vocabulary import END


def test_fine_tuned_weights_are_captioned_saved_and_exported(job, photos, captions, tmp_path):
    model = load(job, "float32")
    assert model.caption(photos[0]) == captions[0] != "кот бежит"
    assert isinstance(model.encoder, keras.Model)
    features = model.encoder(decode_image(photos[0].read_bytes(), 64)[None])
    tokens = np.array([[*model.vocabulary.encode("кот бежит"), END]])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    captioner = model.captioner
    assert model.caption(photos[0]) == captions[0]
    captioner.compile(keras.optimizers.Adam(0.01), loss)
    for _ in range(60):
        captioner.train_on_batch({**features, "tokens": tokens}, tokens)
    assert model.caption(photos[0]) == "кот бежит"
    saved = model.save(tmp_path / "saved")
    assert load(export(saved, tmp_path / "export")).caption(photos[0]) == "кот бежит"


def test_collapsed_model_is_not_exported_until_it_is_retrained(region_job, tmp_path):
    stored_model = CaptionModel.load(region_job / "model", "float32")
    dataclasses.replace(stored_model, mode_collapse=True).save(tmp_path / "collapsed")
    model = load(tmp_path / "collapsed", "float32")
    with pytest.raises(UserError, match="every image the same caption"):
        export(model.save(tmp_path / "saved"), tmp_path / "export")
    assert not (tmp_path / "export").exists()
    weight = model.captioner.trainable_weights[0]
    weight.assign(weight + 1)
    assert not CaptionModel.load(model.save(tmp_path / "saved"), "float32").mode_collapse


def test_xla_captions_match_uncompiled_captions(
    job, photos, captions, region_job, region_model, regions, monkeypatch
):
    controls = {"num_captions": 4, "max_length": 3, "banned_words": "dog,кот бежит"}
    expected = region_model.caption(regions[:3], **controls)
    context = DistributionContext.create("float32", xla=True)
    monkeypatch.setattr(DistributionContext, "create_local", lambda _: context)
    assert load(job).caption(photos) == captions
    compiled_model = load(region_job)
    assert compiled_model.caption(regions[:3], **controls) == expected
    function = compiled_model._get_function(CaptionOptions.create(**controls))
    assert function.function_def.attr["_XlaMustCompile"].b


def test_save_replaces_only_an_earlier_saved_model(region_job, tmp_path):
    job = shutil.copytree(region_job, tmp_path / "job")
    other_job = shutil.copytree(region_job, tmp_path / "other_job")
    (other_job / "job.json").write_text("{}")
    model = load(job, "float32")
    saved = model.save(tmp_path / "saved")
    assert model.save(saved) == saved
    (saved / "notes.txt").write_text("user data")
    (tmp_path / "words").mkdir()
    (tmp_path / "words/vocabulary.txt").write_text("user data")

    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    original_files = read_files()
    for name in ("job", "job/model", "other_job/model", "saved", "saved/notes.txt", "words"):
        with pytest.raises(UserError, match="to a new directory"):
            model.save(tmp_path / name)
    assert read_files() == original_files


def test_changed_encoder_is_used_but_not_saved(job, photos, captions, tmp_path):
    model = load(job, "float32")
    assert model.caption(photos) == captions
    kernel = next(weight for weight in model.encoder.weights if len(weight.shape) == 4)
    kernel.assign(-kernel.numpy())
    assert model.caption(photos) != captions
    with pytest.raises(UserError, match="encoder's weights have changed"):
        model.save(tmp_path / "saved")


@pytest.mark.parametrize("name", ["encoder", "captioner", "vocabulary"])
def test_export_has_no_keras_attributes(loaded_export, name):
    with pytest.raises(UserError, match=rf"has no \.{name}"):
        getattr(loaded_export, name)


def test_padding_leaves_few_distinct_shapes():
    shapes = {
        pad_to_buckets(np.ones([batch_size, region_count, 2])).shape[:2]
        for batch_size in range(1, 17)
        for region_count in range(1, 65)
    }
    assert shapes == {(rows, regions) for rows in (1, 4, 16) for regions in (16, 32, 64)}
