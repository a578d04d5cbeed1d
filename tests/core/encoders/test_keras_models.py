"""The encoders as Keras models: configs, saving, training, XLA and GPU kernels."""

import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.encoders.encoder_references import TINY_TOKENS, generate_pixels
from tests.core.encoders.helpers import load_by_name, load_text_by_name, run_traced, trace_model
from tests.gpu_kernels import find_ops_without_gpu_kernel
from wsuic_tf.core.encoders.loading import load_resnet
from wsuic_tf.core.encoders.resnet import ResNet

KINDS = ["inception", "resnet", "dinov2", "siglip", "text", "fine_tuned_resnet"]


@pytest.fixture(scope="module")
def load_model(checkpoints):
    """Returns a model of one of `KINDS`, shared among the tests, and a batch for it."""

    @functools.cache
    def load_kind(kind, precision="float32"):
        if kind == "text":
            return load_text_by_name(checkpoints["siglip"], precision), TINY_TOKENS.astype(np.int32)
        if kind == "fine_tuned_resnet":
            backbone = load_resnet(checkpoints["resnet"], precision, trainable_stages=2)
            return backbone, generate_pixels(32, 32)
        encoder = load_by_name(checkpoints[kind], precision, grid_size=1)
        return encoder, generate_pixels(encoder.image_size, encoder.image_size)

    return load_kind


def flatten_outputs(outputs):
    rows = [tf.reshape(tf.cast(values, tf.float32), [2, -1]) for values in tf.nest.flatten(outputs)]
    return tf.concat(rows, axis=1)


def list_weight_paths(layer, prefix=""):
    """Each weight's path of sublayer names."""
    sublayers = layer._flatten_layers(include_self=False, recursive=False)
    if not sublayers:
        return [f"{prefix}{weight.name}" for weight in layer.weights]
    return [path for sub in sublayers for path in list_weight_paths(sub, f"{prefix}{sub.name}/")]


@pytest.mark.parametrize(
    ("kind", "precision"), [*((kind, "float32") for kind in KINDS), ("dinov2", "bfloat16")]
)
def test_keras_file_restores_config_names_and_outputs(load_model, kind, precision, tmp_path):
    model, inputs = load_model(kind, precision)
    model.save(tmp_path / "model.keras")
    restored = keras.saving.load_model(tmp_path / "model.keras")
    assert type(restored) is type(model)
    assert json.dumps(restored.get_config()) == json.dumps(model.get_config())
    paths = list_weight_paths(model)
    assert list_weight_paths(restored) == paths and len(set(paths)) == len(model.weights)
    assert [w.trainable for w in restored.weights] == [w.trainable for w in model.weights]
    expected = flatten_outputs(model(inputs)).numpy()
    assert not np.array_equal(expected[0], expected[1])
    np.testing.assert_array_equal(flatten_outputs(restored(inputs)), expected)
    lines = []
    restored.summary(print_fn=lambda line, **_: lines.append(line))
    assert f"Total params: {sum(np.prod(w.shape) for w in model.weights):,} " in "".join(lines)


def test_default_resnet_is_resnet50_without_a_checkpoint():
    # torchvision's 25,557,032 parameters, less the classifier and one of each BatchNorm's two.
    assert ResNet({}).count_params() == 25_557_032 - 2_049_000 - 26_560


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_frozen_model_has_gradients_once_trainable(load_model, kind):
    model, inputs = load_model(kind)
    assert model.trainable_variables == []
    model.trainable = True
    try:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(flatten_outputs(model(inputs)) ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
    finally:
        model.trainable = False
    assert len(gradients) == len(model.weights)
    norms = np.array([tf.norm(tf.convert_to_tensor(gradient)) for gradient in gradients])
    assert np.isfinite(norms).all() and np.mean(norms > 0) > 0.9


def test_encoder_fits_inside_a_functional_model(checkpoints):
    encoder = load_by_name(checkpoints["dinov2"], image_size=32)
    encoder.trainable = True
    pixels = keras.Input((32, 32, 3), dtype="uint8")
    model = keras.Model(pixels, encoder(pixels)["pooled"])
    model.compile(keras.optimizers.SGD(1e-5), "mse")
    history = model.fit(generate_pixels(32, 32), np.zeros((2, 16)), epochs=3, verbose=0).history
    assert history["loss"][0] > history["loss"][1] > history["loss"][2]


@pytest.mark.parametrize("kind", KINDS)
def test_xla_matches_uncompiled_outputs(load_model, kind):
    model, inputs = load_model(kind)
    compiled = flatten_outputs(run_traced(model, inputs, jit_compile=True))
    np.testing.assert_allclose(compiled, flatten_outputs(model(inputs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_op_has_a_gpu_kernel(load_model, kind, precision):
    assert find_ops_without_gpu_kernel(trace_model(*load_model(kind, precision))) == set()
