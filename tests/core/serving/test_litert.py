"""LiteRT exports against the Keras models that they were converted from, and their cache."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import wsuic_tf
from tests import tiny_encoders
from tests.core.serving.models import write_job
from wsuic_tf.core.encoders.litert.quantization import quantize_encoder
from wsuic_tf.core.encoders.loading import load_encoder
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs import model_location
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.pixels.pillow_decoding import decode_with_pillow
from wsuic_tf.core.retrieval.confidence import ConfidenceModel
from wsuic_tf.core.retrieval.memory import CorpusMemory
from wsuic_tf.core.serving.inference import KerasPredictor
from wsuic_tf.core.serving.litert import cache, conversion
from wsuic_tf.core.serving.litert.graph_rewrites import rewrite_saved_graph
from wsuic_tf.core.settings import RetrievalConfig
from wsuic_tf.core.text.vocabulary import END, SPECIALS

slow = pytest.mark.skipif(
    not os.environ.get("WSUIC_SLOW_TESTS"), reason="traces another model; set WSUIC_SLOW_TESTS=1"
)

ALL_OPTIONS = {
    "num_captions": 4,
    "max_length": 3,
    "banned_words": "dog,кот бежит",
    "raw_text": True,
}


def add_memory(job, photos, keeps_sentences=True):
    """Gives the job's model random sentences, a corrected image and a calibrated confidence."""
    model, random = CaptionModel.load(job / "model", "float32"), np.random.default_rng(0)
    encoder, word_count = load_encoder(model.encoder, "float32"), len(model.vocabulary)
    pixels = [decode_with_pillow(photo.read_bytes(), encoder.image_size) for photo in photos]
    pooled = encoder(np.stack(pixels))["pooled"].numpy()
    tokens = np.pad(random.integers(len(SPECIALS), word_count, (200, 6)), [(0, 0), (0, 2)])
    tokens[:, 6] = END
    embeddings = random.normal(size=(200, model.feature_dim)).astype(np.float32)
    memory = CorpusMemory.build(RetrievalConfig(), embeddings, tokens, pooled, word_count)
    memory = dataclasses.replace(
        memory,
        corrected_images=pooled[:1].astype(np.float16),
        correction_similarities=np.array([0.95], np.float32),
        correction_mean=memory.image_mean,
    )
    model.captioner.adapt({"pooled": memory.project_images(pooled).numpy()})
    confidence = ConfidenceModel.calibrate_on_images(
        random.normal(size=(40, 3)), np.tile(pooled, (3, 1))
    )
    memory = memory if keeps_sentences else memory.remove_sentences()
    dataclasses.replace(model, memory=memory, confidence=confidence).save(job / "model")
    return job


@pytest.fixture(scope="module")
def memory_job(tmp_path_factory, tiny_resnet, photos):
    return add_memory(write_job(tmp_path_factory.mktemp("memory"), "lstm", tiny_resnet), photos)


@pytest.fixture(scope="module")
def memory_model(memory_job):
    return wsuic_tf.load(memory_job, "float32")


@pytest.fixture(scope="module")
def memory_captions(memory_model, photos):
    predictions = list(memory_model.predict(photos))
    texts = [prediction.caption for prediction in predictions]
    assert len(set(texts)) >= 8 and np.ptp([each.confidence for each in predictions]) > 0.05
    return texts


@pytest.fixture(scope="module")
def litert_file(tmp_path_factory, memory_job):
    return wsuic_tf.export(
        memory_job, tmp_path_factory.mktemp("litert") / "m.tflite", format="litert"
    )


def assert_same_predictions(actual_model, expected_model, inputs, **options):
    pairs = zip(
        actual_model.predict(inputs, **options),
        expected_model.predict(inputs, **options),
        strict=True,
    )
    for actual, expected in pairs:
        assert (actual.caption, actual.captions) == (expected.caption, expected.captions)
        np.testing.assert_allclose(actual.embedding, expected.embedding, atol=0.01)
        assert actual.confidence == pytest.approx(expected.confidence, abs=0.002)
    resolved = CaptionOptions.create(**options)
    assert actual_model.describe_outputs(resolved) == expected_model.describe_outputs(resolved)


def test_runtimes_agree_as_the_options_change(litert_file, memory_model, photos):
    loaded = wsuic_tf.load(litert_file)
    for options in ({}, ALL_OPTIONS, {}):
        assert_same_predictions(loaded, memory_model, photos, **options)


@slow
def test_runtimes_agree_on_region_features_with_stored_options(
    region_job, region_model, regions, tmp_path
):
    path = wsuic_tf.export(region_job, tmp_path / "m.tflite", format="litert", **ALL_OPTIONS)
    assert wsuic_tf.load(path).caption(regions) == [
        captions[0] for captions in region_model.caption(regions, **ALL_OPTIONS)
    ]


@slow
@pytest.mark.parametrize(
    ("architecture", "family", "keeps_sentences"),
    [("transformer", "siglip", False), ("att2in", "inception", None), ("updown", "dinov2", True)],
)
def test_runtimes_agree_on_other_networks(architecture, family, keeps_sentences, photos, tmp_path):
    encoder = getattr(tiny_encoders, f"write_{family}")(tmp_path / "encoder")
    job = write_job(tmp_path / "job", architecture, encoder)
    if keeps_sentences is not None:
        add_memory(job, photos, keeps_sentences)
    path = wsuic_tf.export(job, tmp_path / "m.tflite", format="litert")
    loaded, expected = wsuic_tf.load(path), wsuic_tf.load(job, "float32")
    for options in ({}, ALL_OPTIONS):
        assert_same_predictions(loaded, expected, photos[:3], **options)


def test_int8_convolutions_stay_close_to_float(litert_file, photos):
    pixels = decode_with_pillow(photos[0].read_bytes(), 64)[None]
    expected, actual = (
        Interpreter(model_content=content).get_signature_runner("encode")(inputs=pixels)["pooled"]
        for content in (litert_file.read_bytes(), quantize_encoder(litert_file.read_bytes()))
    )
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


@slow
def test_int8_keeps_the_first_layers_in_float(photos, tmp_path):
    job = write_job(tmp_path / "job", "transformer", tiny_encoders.write_siglip(tmp_path / "vit"))
    path = wsuic_tf.export(job, tmp_path / "m.tflite", format="litert", precision="int8")
    tensors = Interpreter(path).get_tensor_details()
    # Six kernels in the second block, and five in the pooling head, whose query is a constant.
    assert sum(tensor["dtype"] == np.int8 for tensor in tensors) == 11
    pixels = np.stack([decode_with_pillow(photo.read_bytes(), 32) for photo in photos])
    expected = wsuic_tf.load(job, "float32").encoder(pixels)["pooled"].numpy()
    actual = [prediction.embedding for prediction in wsuic_tf.load(path, "int8").predict(photos)]
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03


def test_manifest_suffices_to_caption_without_this_package(litert_file, memory_model, photos):
    manifest = json.loads(zipfile.Path(litert_file, "wsuic.json").read_bytes())
    interpreter = Interpreter(litert_file)
    pixels = decode_with_pillow(photos[0].read_bytes(), manifest["image_size"])
    features = interpreter.get_signature_runner("encode")(inputs=pixels[None])
    settings = {name: np.array(v, np.int32) for name, v in manifest["search_inputs"].items()}
    tokens = interpreter.get_signature_runner("search")(**features, **settings)["tokens"]
    text = "".join(manifest["pieces"][token] for token in tokens[0, 0]).strip()
    assert text == memory_model.caption(photos[0], raw_text=True)


def test_rows_include_unreadable_photos(
    litert_file, photos, memory_captions, truncated_jpeg, tmp_path
):
    output = tmp_path / "rows.jsonl"
    with pytest.raises(UserError, match="skipped 1 of 2"):
        wsuic_tf.caption(
            [photos[0], truncated_jpeg], model=litert_file, output=output, embeddings=True
        )
    first, second = map(json.loads, output.read_text("utf-8").splitlines())
    assert (first["caption"], len(first["embedding"])) == (memory_captions[0], 32)
    assert 0 <= first["confidence"] <= 1 and "damaged" in second["error"]


def test_damaged_file_raises_user_error(litert_file, tmp_path):
    data, path = litert_file.read_bytes(), tmp_path / "damaged.tflite"
    manifest_offset = data.rindex(b"model_fingerprint")
    for content, message in [
        (b"", "truncated"),
        (data[: len(data) // 2], "truncated"),
        (data[1:], "corrupt"),
        (data[:100] + bytes([data[100] ^ 1]) + data[101:], "checksum mismatch"),
        (data[:manifest_offset] + b"M" + data[manifest_offset + 1 :], "manifest is unreadable"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            wsuic_tf.load(path)
    with pytest.raises(UserError, match="there is no file"):
        wsuic_tf.load(tmp_path / "missing.tflite")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("wsuic.json", '{"format_version": 999}')
    with pytest.raises(UserError, match="newer release"):
        wsuic_tf.load(path)


def test_invalid_export_arguments_raise_user_error(memory_job, region_job, litert_file, tmp_path):
    (notes := tmp_path / "notes.tflite").write_text("user data")
    new_path = tmp_path / "new.tflite"
    for model, output, options, message in [
        (memory_job, notes, {}, "not an earlier output"),
        (memory_job, tmp_path, {}, "is a directory"),
        (memory_job, memory_job / "model/model.json", {"overwrite": True}, "input directory"),
        (memory_job, new_path, {"precision": "bfloat16"}, "use float32 or int8"),
        (memory_job, new_path, {"precision": "int8", "format": "saved_model"}, "does not apply"),
        (region_job, new_path, {"precision": "int8"}, "region features"),
        (litert_file, new_path, {}, "already an export"),
    ]:
        with pytest.raises(UserError, match=message):
            wsuic_tf.export(model, output, **{"format": "litert"} | options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_rewritten_slices_keep_their_values(tmp_path):
    def slice_tensor(x):
        slices = x[None, 1:, None], x[..., None, ::-1, None], x[0, None, ..., None, 1], x[:, 1]
        return {str(index): value for index, value in enumerate(slices)}

    module, values = tf.Module(), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    module.run = tf.function(slice_tensor, [tf.TensorSpec([None] * 3)], autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    rewrite_saved_graph(tmp_path / "saved_model.pb")
    for name, actual in tf.saved_model.load(str(tmp_path)).run(values).items():
        np.testing.assert_array_equal(actual, slice_tensor(values)[name], strict=True)


@pytest.fixture
def conversions(monkeypatch, tmp_path, memory_job, litert_file):
    """Treats `memory_job` as built in. Lists the cache's conversions, which copy `litert_file`."""
    paths = []

    def write_litert_file(model, path, precision):
        assert (model.feature_dim, precision) == (32, "float32")
        paths.append(shutil.copy(litert_file, path))

    monkeypatch.setattr(conversion, "write_litert_file", write_litert_file)
    monkeypatch.setattr(model_location, "_BUILTIN_DIRECTORY", memory_job / "model")
    for name in ("HOME", "XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    return paths


def test_concurrent_first_uses_convert_once(conversions, photos, memory_captions):
    with ThreadPoolExecutor(2) as pool:
        assert (
            list(pool.map(lambda p: wsuic_tf.load().caption(p), photos[:2])) == memory_captions[:2]
        )
    (path,) = conversions
    path.write_bytes(b"corrupt")
    assert wsuic_tf.load().caption(photos[0]) == memory_captions[0]
    assert conversions == [path, path]


def test_cached_model_and_file_run_without_tensorflow(
    conversions, memory_job, litert_file, photos, memory_captions
):
    wsuic_tf.load()
    program = f"""if True:
        import pathlib, sys, wsuic_tf
        from wsuic_tf.core.jobs import model_location
        from wsuic_tf.scripts.main import run_wsuic
        model_location._BUILTIN_DIRECTORY = pathlib.Path({str(memory_job)!r}, "model")
        print(wsuic_tf.load().caption(sys.argv[-1]))
        run_wsuic()
        assert not {{"tensorflow", "keras"}} & sys.modules.keys()
    """
    command = [sys.executable, "-c", program, "caption", f"--model={litert_file}", photos[0]]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (process.stderr, process.returncode) == ("", 0)
    assert process.stdout == f"{memory_captions[0]}\n{photos[0]}\t{memory_captions[0]}\n"


def test_cache_key_covers_files_and_release(conversions, memory_job, tmp_path, monkeypatch):
    directory = shutil.copytree(memory_job / "model", tmp_path / "copy")
    assert cache.compute_cache_path(directory) == cache.compute_cache_path(memory_job / "model")
    (directory / "vocabulary.txt").write_text("changed")
    assert cache.compute_cache_path(directory) != cache.compute_cache_path(memory_job / "model")
    for version in range(3):
        monkeypatch.setattr(cache.metadata, "version", lambda _, version=version: version)
        wsuic_tf.load()
        os.utime(conversions[-1], (version, version))
    assert [path.exists() for path in conversions] == [False, True, True]


@pytest.mark.parametrize("cause", ["gpu", "no wheel", "unwritable cache"])
def test_cache_falls_back_to_keras(cause, conversions, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "may_have_gpu", lambda: cause == "gpu")
    monkeypatch.setattr(cache, "is_litert_installed", lambda: cause != "no wheel")
    if cause == "unwritable cache":
        (tmp_path / "home").touch()
    assert isinstance(wsuic_tf.load(), KerasPredictor) and not conversions


@slow
def test_cached_model_captions_with_changed_keras_weights(conversions, photos):
    loaded = wsuic_tf.load(precision="float32")
    version = loaded.describe_outputs(CaptionOptions()).model_version
    bias = loaded.captioner.output_bias
    bias.assign(20.0 * (np.arange(bias.shape[0]) == loaded.vocabulary.ids["dog"]))
    assert loaded.caption(photos[0]).startswith("dog")
    assert loaded.describe_outputs(CaptionOptions()).model_version != version


def test_large_run_uses_tensorflow_on_bfloat16_cpu(conversions, monkeypatch):
    loaded = wsuic_tf.load()
    for has_bfloat16, image_count, expected in [(0, 100, False), (1, 99, False), (1, 100, True)]:
        monkeypatch.setattr(cache, "cpu_has_bfloat16", lambda value=has_bfloat16: value)
        loaded.prepare_run(image_count)
        assert (loaded._keras_predictor is not None) == expected
