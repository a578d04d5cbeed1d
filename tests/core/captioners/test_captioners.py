"""Every captioner's fast paths against its one-step definition, and its Keras interface."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.captioners.examples import FEATURES, TARGETS, create_captioner, run_steps
from wsuic_tf.core.captioners.architectures import ARCHITECTURES
from wsuic_tf.core.captioners.decoding import Decoder, beam_search, sample_captions
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import CaptionerConfig, DecodingConfig
from wsuic_tf.core.text.vocabulary import PAD, START
from wsuic_tf.core.training.cross_entropy import run_teacher_forcing


@pytest.fixture(params=list(ARCHITECTURES))
def captioner(request):
    return create_captioner(request.param)


def test_teacher_forcing_matches_stepping_in_values_and_gradients(captioner):
    def run_forced(captioner):
        encoded = captioner.encode(FEATURES, StatelessRng())
        return run_teacher_forcing(captioner, encoded, TARGETS, StatelessRng())

    def compute_gradients(compute_hidden):
        variables = [variable.value for variable in captioner.trainable_weights]
        with tf.GradientTape() as tape:
            hidden = compute_hidden(captioner) * tf.cast(TARGETS != PAD, tf.float32)[..., None]
            loss = tf.reduce_sum(tf.sin(3 * hidden))
        gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
        return [hidden, *map(tf.convert_to_tensor, gradients)]

    results = tf.function(lambda: compute_gradients(run_forced), autograph=False)()
    for actual, expected in zip(results, compute_gradients(run_steps), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", list(ARCHITECTURES))
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_decoding_layouts_and_freezing_keep_the_logits(architecture, precision, tolerance):
    reference, captioner = create_captioner(architecture), create_captioner(architecture, precision)
    decoder = Decoder.create(captioner, captioner.encode(FEATURES, StatelessRng()))
    logits, _ = decoder.step(tf.fill([4], START), 0, decoder.create_state(4, 4), 0.0)
    expected = reference.compute_logits(run_steps(reference)[:, 0])
    np.testing.assert_allclose(logits, expected, atol=tolerance)
    model = CaptionModel(captioner, None, None, None, DecodingConfig(max_caption_length=3))
    frozen_scores = model.freeze_decoder()(FEATURES)[1]
    np.testing.assert_allclose(frozen_scores, model.decode(FEATURES)[1], atol=tolerance)


def test_compiled_decoding_matches_uncompiled(captioner):
    def decode_captions(features):
        decoder = Decoder.create(captioner, captioner.encode(features, StatelessRng()))
        rng = StatelessRng(tf.ones(2, tf.int64))
        return *beam_search(decoder, 3, 6, 0.7), sample_captions(decoder, 2, 6, rng, greedy=True)

    compiled, uncompiled = (
        tf.function(decode_captions, jit_compile=jit_compile, autograph=False)(FEATURES)
        for jit_compile in (True, False)
    )
    for actual, expected in zip(compiled, uncompiled, strict=True):
        length = expected.shape[-1]
        np.testing.assert_allclose(actual[..., :length], expected, atol=1e-4)
        assert not np.any(actual[..., length:])


def test_temperature_divides_the_logits_and_their_bias(captioner):
    hidden = run_steps(captioner)
    expected = captioner.compute_logits(hidden) / 0.4
    np.testing.assert_allclose(captioner.compute_logits(hidden, 0.4), expected, atol=1e-5)


def test_padded_regions_change_nothing(captioner):
    padded = FEATURES | {"grid": np.pad(FEATURES["grid"], [(0, 0), (0, 2), (0, 0)])}
    np.testing.assert_allclose(run_steps(captioner, padded), run_steps(captioner), atol=1e-6)


def test_each_caption_depends_on_its_own_image_only(captioner):
    changed = {kind: np.stack([values[0], -values[1]]) for kind, values in FEATURES.items()}
    differences = np.abs(run_steps(captioner, changed) - run_steps(captioner)).max((1, 2))
    assert (differences > 1e-4).tolist() == [False, False, True, True]


def test_aoanet_has_the_published_parameter_count():
    config = CaptionerConfig(architecture="aoanet", emb_dim=1024, mem_dim=1024)
    with tf.Graph().as_default():  # Its initializers are never run.
        weights = ARCHITECTURES["aoanet"](config, 10370, 2048).trainable_weights
    assert round(sum(np.prod(weight.shape) for weight in weights) / 1e6, 1) == 87.4


def test_keras_file_round_trips_and_summary_lists_the_layers(captioner, tmp_path, capsys):
    inputs = FEATURES | {"tokens": TARGETS}
    captioner.adapt(FEATURES)
    captioner.save(tmp_path / "captioner.keras")
    restored = keras.saving.load_model(tmp_path / "captioner.keras")
    expected = captioner.compute_logits(run_steps(captioner))
    is_token = TARGETS != PAD
    np.testing.assert_allclose(restored(inputs)[is_token], expected[is_token], atol=1e-5)
    restored.summary(line_length=120)
    assert "embedding (TokenMatrix)" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["lstm", "aoanet"])
def test_keras_fit_learns_the_captions(architecture):
    captioner, targets = create_captioner(architecture, keep_prob=0.95), TARGETS[::2]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    captioner.compile(keras.optimizers.Adam(0.03), loss)
    dataset = tf.data.Dataset.from_tensor_slices((FEATURES | {"tokens": targets}, targets))
    captioner.fit(dataset.repeat(120).batch(2), shuffle=False, verbose=0)
    decoder = Decoder.create(captioner, captioner.encode(FEATURES, StatelessRng()))
    np.testing.assert_array_equal(beam_search(decoder, 2, 4).tokens[:, 0], targets)
