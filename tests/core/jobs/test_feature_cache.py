"""The feature cache: stored values, reuse, resumption, devices and XLA."""

import dataclasses

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from tests import tiny_encoders
from tests.tiny_jobs import get_two_device_strategy
from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.conversion.siglip import load_tokenizer
from wsuic_tf.core.encoders.loading import (
    EncoderSource,
    load_encoder,
    load_text_checkpoint,
    load_text_encoder,
)
from wsuic_tf.core.encoders.text_padding import CALIBRATION_SENTENCES, ReducedTextEncoder
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.jobs import feature_cache
from wsuic_tf.core.jobs.feature_cache import FeatureCache, View, embed_sentences
from wsuic_tf.core.pixels.normalization import compute_digest
from wsuic_tf.core.retrieval.matching import normalize_vectors
from wsuic_tf.core.settings import EncoderConfig

DISTRIBUTION = DistributionContext(tf.distribute.get_strategy())
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)


class FakeSplit:
    """A split that records which of its images were read."""

    name = "train"

    def __init__(self, indices):
        self.data = [tf.io.encode_png(PIXELS[index]).numpy() for index in indices]
        self.digests = [compute_digest(data) for data in self.data]
        self.annotations = [{"file_name": f"{index}.png"} for index in indices]
        self.images = self
        self.read_indices = []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.read_indices.append(index)
        return {"image": self.data[index]}


def read_column(table, name):
    return table.read_batch(range(len(table)))[name]


@pytest.fixture(scope="module")
def config(tiny_resnet):
    return EncoderConfig(name=str(tiny_resnet))


@pytest.fixture(scope="module")
def reference_features(config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    return FeatureCache(directory, config, DISTRIBUTION).get_features(FakeSplit(range(40)))


def test_cache_holds_encoder_outputs_in_float16(config, reference_features):
    for name, expected in load_encoder(config, "float32")(PIXELS).items():
        stored = read_column(getattr(reference_features, name), name)
        assert stored.dtype == np.float16
        np.testing.assert_allclose(stored, expected, rtol=1e-3, atol=1e-4)


def test_int8_cache_quantises_only_the_training_images(config, reference_features, tmp_path):
    cache = FeatureCache(tmp_path, config.model_copy(update={"int8_cache": True}), DISTRIBUTION)
    expected, errors = read_column(reference_features.grid, "grid")[:3].astype(np.float32), {}
    for name in ("train", "val"):
        split = FakeSplit(range(3))
        split.name = name
        actual = read_column(cache.get_features(split).grid, "grid")
        errors[name] = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert errors["val"] < 1e-3 < errors["train"] < 0.05


def test_only_unseen_images_are_encoded_across_splits(
    config, reference_features, tmp_path, monkeypatch
):
    cache = FeatureCache(tmp_path, config, DISTRIBUTION)
    first = FakeSplit([0, 1, 2, 3])
    assert len(cache.get_features(first, rows=np.array([], np.int64)).grid) == 0
    selected = cache.get_features(first, rows=np.array([3, 1]))
    assert first.read_indices == [3, 1]
    expected = read_column(reference_features.grid, "grid")
    np.testing.assert_array_equal(read_column(selected.grid, "grid"), expected[[3, 1]])

    second = FakeSplit([9, 1, 9, 3])
    cache.get_features(second)
    assert second.read_indices == [2]

    monkeypatch.setattr(safetensors, "safe_open", None)  # A full cache opens no weights.
    again = FeatureCache(tmp_path, config, DISTRIBUTION).get_features(second)
    assert second.read_indices == [2]
    np.testing.assert_array_equal(read_column(again.grid, "grid"), expected[[9, 1, 9, 3]])


def test_grid_size_and_precision_are_part_of_the_key(config, tmp_path):
    images = FakeSplit([0])
    FeatureCache(tmp_path, config, DISTRIBUTION).get_features(images)
    FeatureCache(tmp_path, config.model_copy(update={"grid_size": 1}), DISTRIBUTION).get_features(
        images
    )
    FeatureCache(
        tmp_path, config, DistributionContext(DISTRIBUTION.strategy, "bfloat16")
    ).get_features(images)
    assert images.read_indices == [0, 0, 0]


def test_view_seed_depends_on_image_and_view_name(config, tmp_path):
    def generate_noise(pixels, seed):
        return tf.cast(tf.random.stateless_uniform(pixels.shape, seed, 0, 256, tf.int32), tf.uint8)

    def read_pooled(cache, indices, name):
        return read_column(
            cache.get_features(FakeSplit(indices), View(name, generate_noise)).pooled, "pooled"
        )

    cache, other_cache = (FeatureCache(tmp_path / name, config, DISTRIBUTION) for name in "ab")
    first = read_pooled(cache, [0, 1], "noise 1")
    np.testing.assert_array_equal(read_pooled(other_cache, [1, 0], "noise 1"), first[::-1])
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(read_pooled(cache, [0, 1], "noise 2"), first)


def test_interrupted_encoding_resumes_with_identical_features(
    config, reference_features, tmp_path, monkeypatch
):
    monkeypatch.setattr(feature_cache, "_IMAGE_SHARD_ROWS", 7)
    cache, corrupt_split = FeatureCache(tmp_path, config, DISTRIBUTION), FakeSplit(range(40))
    corrupt_split.data[35] = corrupt_split.data[35][:200]
    with pytest.raises(UserError, match=r"cannot decode the image 35\.png"):
        cache.get_features(corrupt_split)
    [directory] = tmp_path.iterdir()
    partial_shard = directory / ".shard-0-killed.partial"
    partial_shard.mkdir()

    valid_split = FakeSplit(range(40))
    resumed = cache.get_features(valid_split)
    assert sorted(valid_split.read_indices) == list(range(14, 40))  # Several threads read.
    assert not partial_shard.exists()
    np.testing.assert_array_equal(
        read_column(resumed.grid, "grid"), read_column(reference_features.grid, "grid")
    )


def test_each_device_gets_its_own_weights_and_the_same_features(
    config, reference_features, tmp_path, monkeypatch
):
    devices, load_encoder = [], EncoderSource.load_encoder

    def load_recording_encoder(*arguments):
        encoder = load_encoder(*arguments)
        devices.append(encoder.network.weights[0].value.device[-5:])
        return encoder

    monkeypatch.setattr(EncoderSource, "load_encoder", load_recording_encoder)
    distribution = DistributionContext(get_two_device_strategy())
    features = FeatureCache(tmp_path, config, distribution).get_features(FakeSplit(range(40)))
    assert sorted(devices) == ["CPU:0", "CPU:1"]
    np.testing.assert_array_equal(
        read_column(features.grid, "grid"), read_column(reference_features.grid, "grid")
    )


def test_jit_compile_gives_the_uncompiled_features(
    config, reference_features, tmp_path, monkeypatch
):
    load_encoder, compiled = EncoderSource.load_encoder, []

    def load_recording_encoder(*arguments):
        encoder = load_encoder(*arguments)

        def encode(pixels):
            compiled.append(tf.__internal__.get_enclosing_xla_context() is not None)
            return encoder(pixels)

        return encode

    monkeypatch.setattr(EncoderSource, "load_encoder", load_recording_encoder)
    distribution = dataclasses.replace(DISTRIBUTION, jit_compile=True)
    features = FeatureCache(tmp_path, config, distribution).get_features(FakeSplit(range(40)))
    assert compiled == [True]
    np.testing.assert_allclose(
        read_column(features.grid, "grid"),
        read_column(reference_features.grid, "grid"),
        rtol=2e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("offset", [1e6, np.inf])
def test_overflow_is_clipped_and_infinity_raises_user_error(tmp_path, offset):
    directory = tiny_encoders.write_resnet(tmp_path / "encoder")
    weights = safetensors.numpy.load_file(directory / "model.safetensors")
    weights["layer4.0.bn2.bias"][:] = offset
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    cache = FeatureCache(tmp_path, EncoderConfig(name=str(directory)), DISTRIBUTION)
    if np.isinf(offset):
        with pytest.raises(UserError, match="non-finite"):
            cache.get_features(FakeSplit([0]))
    else:
        assert (cache.get_features(FakeSplit([0])).pooled[0]["pooled"] == 65504).all()


def test_sentences_are_embedded_once_by_their_canonical_text(tmp_path, monkeypatch):
    texts = ["a dog runs", "two cats sleep", "A dog runs!", "a cat " * 20]
    name = str(tiny_encoders.write_tokenizer(tiny_encoders.write_siglip(tmp_path / "tower"), texts))

    def embed_corpus(corpus):
        sentences = write_table(tmp_path / "corpus", ({"text": text} for text in corpus))
        table = embed_sentences(tmp_path / "cache", name, sentences, DISTRIBUTION)
        return read_column(table, "embedding")

    checkpoint = load_text_checkpoint(name)
    encoder, tokenizer = load_text_encoder(checkpoint, "float32"), load_tokenizer(checkpoint)
    expected = encoder(np.stack([tokenizer(text) for text in texts])).numpy()
    stored = embed_corpus(texts)
    np.testing.assert_allclose(stored, expected, rtol=1e-3, atol=1e-4)
    assert not np.array_equal(stored[0], stored[1])

    monkeypatch.setattr(safetensors, "safe_open", None)
    np.testing.assert_array_equal(embed_corpus(["Two  cats, sleep.", "a dog runs"]), stored[[1, 0]])


def test_siglip2_keys_keep_punctuation_and_merge_equivalent_spellings(tmp_path):
    texts = ["两只狗。", "两只猫。", "1,5 m", "15 m", "läuft da", "LA\u0308UFT\u3000 da"]
    name = str(tiny_encoders.write_siglip2(tmp_path / "tower", texts))
    sentences = write_table(tmp_path / "corpus", ({"text": text} for text in texts))
    table = embed_sentences(tmp_path / "cache", name, sentences, DISTRIBUTION)
    stored = read_column(table, "embedding")
    assert len(np.unique(stored, axis=0)) == 5
    np.testing.assert_array_equal(stored[4], stored[5])

    checkpoint = load_text_checkpoint(name)
    token_ids = np.stack(list(map(load_tokenizer(checkpoint), texts)))
    assert token_ids[0, 5:].tolist() == [1] + [0] * 6
    expected = load_text_encoder(checkpoint, "float32")(token_ids)
    np.testing.assert_allclose(stored, expected, rtol=1e-3, atol=1e-4)


def test_non_english_corpus_is_rejected_before_weights_are_read(tmp_path):
    directory = tiny_encoders.write_siglip(tmp_path / "tower")
    (directory / "model.safetensors").unlink()
    sentences = write_table(tmp_path / "corpus", [{"text": "Ein Hund läuft über die Wiese."}])
    with pytest.raises(UserError, match="1 of 1 sampled sentences are not English"):
        embed_sentences(tmp_path / "cache", str(directory), sentences, DISTRIBUTION)
    assert not (tmp_path / "cache").exists()


def test_predicted_padding_approaches_the_exact_embedding(tmp_path):
    texts = ["ab", "a cat", "ba", "cat a cat", "c", "a cat at a tab"]
    name = str(tiny_encoders.write_siglip2(tmp_path / "tower", texts))
    sentences = write_table(tmp_path / "corpus", ({"text": text} for text in texts))

    def embed_corpus(count):
        table = embed_sentences(tmp_path / "cache", name, sentences, DISTRIBUTION, None, count)
        return read_column(table, "embedding").astype(np.float32)

    exact, approximate = embed_corpus(None), embed_corpus(0)
    errors = np.linalg.norm(approximate - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert errors[-1] < 1e-3 < errors[0] < 0.5  # The last sentence has no padding.
    np.testing.assert_allclose(embed_corpus(11), exact, atol=3e-3)


@pytest.mark.hub
def test_predicted_padding_keeps_the_embeddings_of_siglip2():
    texts = ["A dog runs on the beach.", "two red buses", "两只狗在草地上", "A man cuts a cake."]
    checkpoint = load_text_checkpoint("google/siglip2-base-patch16-224")
    tokenizer = load_tokenizer(checkpoint)
    token_ids = np.stack([tokenizer(text) for text in (*texts, *CALIBRATION_SENTENCES)])
    used_ids, rows = np.unique(token_ids, return_inverse=True)
    tower = load_text_encoder(checkpoint, "float32", used_ids)
    exact = normalize_vectors(tower(rows[:4]).numpy())
    reduced = ReducedTextEncoder(tower, rows[4:], 0, 22)(tf.constant(rows[:4, :12]))
    assert (normalize_vectors(reduced.numpy()) * exact).sum(1).mean() > 0.97
