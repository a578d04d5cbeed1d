"""The networks' outputs, against those of timm and transformers."""

import numpy as np
import pytest
import tensorflow as tf
from huggingface_hub import constants
from tensorflow.python.eager import context
from tensorflow.python.framework import test_util

from tests import tiny_encoders
from tests.core.encoders import encoder_references as references
from tests.core.encoders.encoder_references import HUB_SIZES, ODD_SIZE, generate_pixels
from tests.core.encoders.helpers import (
    EXPECTED,
    assert_matches_reference,
    load_by_name,
    load_text_by_name,
    run_traced,
)
from wsuic_tf.core.distribution.hardware import cpu_has_bfloat16
from wsuic_tf.core.encoders.conversion.siglip import load_tokenizer
from wsuic_tf.core.encoders.loading import load_resnet, load_text_checkpoint, load_text_encoder
from wsuic_tf.core.io.errors import UserError

FAMILIES = ["resnet", "dinov2", "siglip"]
skip_if_offline = pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="HF_HUB_OFFLINE is set")


@pytest.mark.hub
@skip_if_offline
@pytest.mark.parametrize("name", HUB_SIZES)
def test_pretrained_encoder_matches_reference(name):
    encoder = load_by_name(name, grid_size=16)
    assert encoder.image_size == HUB_SIZES[name]
    pixels = generate_pixels(encoder.image_size, encoder.image_size)
    for output_name, values in run_traced(encoder, pixels).items():
        assert values.shape[-1] == encoder.feature_dim
        assert_matches_reference(values, f"{name} {output_name}")


@pytest.mark.hub
@skip_if_offline
@pytest.mark.parametrize("name", references.SENTENCES)
def test_pretrained_text_encoder_and_tokenizer_match_reference(name):
    checkpoint = load_text_checkpoint(name)
    token_ids = np.stack(list(map(load_tokenizer(checkpoint), references.SENTENCES[name])))
    np.testing.assert_array_equal(token_ids, EXPECTED[f"{name} tokens"])
    used_ids, indices = np.unique(token_ids, return_inverse=True)
    embeddings = run_traced(load_text_encoder(checkpoint, "float32", used_ids), indices)
    assert_matches_reference(embeddings, f"{name} text")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "mixed_bfloat16"])
def test_token_subset_loads_only_its_rows_and_keeps_the_embeddings(tmp_path, precision):
    checkpoint = load_text_checkpoint(str(tiny_encoders.write_siglip(tmp_path, 25_000)))
    used_ids = np.array([0, 1, 8191, 8192, 24_576, 24_999])  # At the edges of blocks; one has none.
    indices = references.TINY_TOKENS % len(used_ids)
    subset, full = (load_text_encoder(checkpoint, precision, ids) for ids in (used_ids, None))
    table = checkpoint["text_model.embeddings.token_embedding.weight"]
    table = table.astype(full.embedding.tokens.dtype)
    np.testing.assert_array_equal(full.embedding.tokens.numpy(), table)
    np.testing.assert_array_equal(subset.embedding.tokens.numpy(), table[used_ids])
    np.testing.assert_array_equal(subset(indices), full(used_ids[indices]))
    with pytest.raises(UserError, match="a row for token 25000"):
        load_text_encoder(checkpoint, precision, used_ids + 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float32", 1e-4), ("bfloat16", 4e-2), ("float16", 1e-2), ("mixed_bfloat16", 4e-2)],
)
def test_tiny_encoder_matches_reference(checkpoints, family, precision, tolerance):
    encoder = load_by_name(checkpoints[family], precision, image_size=32)
    for output_name, values in run_traced(encoder, generate_pixels(32, 32)).items():
        assert values.dtype == tf.float32
        assert_matches_reference(values, f"{family} {output_name}", tolerance)


def test_tiny_text_encoder_matches_reference(checkpoints):
    embeddings = run_traced(load_text_by_name(checkpoints["siglip"]), references.TINY_TOKENS)
    assert_matches_reference(embeddings, "siglip text")


@pytest.mark.parametrize("family", ["dinov2", "siglip"])
def test_vit_accepts_any_image_size_eagerly_and_traced(checkpoints, family):
    network = load_by_name(checkpoints[family]).network
    any_size = [tf.TensorSpec([None, None, None, 3], tf.uint8)]
    for run_network in (network, tf.function(network, input_signature=any_size)):
        [feature_map] = run_network(tf.constant(generate_pixels(*ODD_SIZE)))
        assert feature_map.shape == (2, 6, 8, tiny_encoders.WIDTH)
        assert_matches_reference(feature_map, f"{family} odd grid")


@pytest.mark.skipif(not test_util.IsMklEnabled(), reason="TensorFlow runs without oneDNN")
@pytest.mark.parametrize(
    ("family", "unfused_ops"),
    [("resnet", {"Relu", "BiasAdd", "AddV2"}), ("siglip", {"Tanh", "BiasAdd", "Fill"})],
)
def test_graph_optimiser_fuses_ops(checkpoints, family, unfused_ops):
    precision = "bfloat16" if cpu_has_bfloat16() else "float32"
    if (family, precision) == ("siglip", "float32"):
        unfused_ops = {"Fill", "_MklNativeFusedMatMul"}  # Only the LayerNorms fuse.
    encoder = load_by_name(checkpoints[family], precision, image_size=32)
    context.enable_run_metadata()
    run_traced(encoder, generate_pixels(32, 32))
    graphs = context.export_run_metadata().function_graphs[-1].partition_graphs
    context.disable_run_metadata()
    ops = {node.op for graph in graphs for node in graph.node}
    assert any("Fused" in op or op == "_MklLayerNorm" for op in ops)
    assert not ops & unfused_ops


@pytest.mark.parametrize("trainable_stages", [0, 2])
def test_resnet_accepts_any_image_size_and_last_stride_one(checkpoints, trainable_stages):
    backbone = load_resnet(checkpoints["resnet"], "float32", trainable_stages=trainable_stages)
    feature_maps = run_traced(backbone, generate_pixels(*ODD_SIZE))
    sizes = [(13, 17), (13, 17), (7, 9), (4, 5), (4, 5)]
    assert [stage.shape[1:3] for stage in feature_maps] == sizes
    widths = tuple(stage.shape[-1] for stage in feature_maps)
    assert widths == backbone.widths == (8, 8, 16, 24, 32)
    assert_matches_reference(feature_maps[-1], "resnet odd grid")


def test_fine_tuning_changes_only_the_trainable_stages(checkpoints):
    backbone = load_resnet(checkpoints["resnet"], "bfloat16", trainable_stages=2)
    pixels = tf.constant(generate_pixels(32, 32))
    with tf.GradientTape() as tape:
        before = backbone(pixels)
        loss = tf.reduce_sum(tf.cast(before[-1], tf.float32))
    weights = backbone.trainable_variables
    assert [weight.name for weight in weights] == ["kernel", "scale", "offset"] * 6
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        assert gradient.dtype == tf.float32
        weight.assign_sub(1e-3 * gradient)
    after = backbone(pixels)
    unchanged = [np.array_equal(old, new) for old, new in zip(before, after, strict=True)]
    assert unchanged == [True, True, True, False, False]
    assert tf.reduce_sum(tf.cast(after[-1], tf.float32)) < loss


@pytest.mark.parametrize(("image_size", "grid_size"), [(96, 2), (224, 4), (128, 1), (64, 4)])
def test_grid_cells_are_area_averages_in_row_major_order(checkpoints, image_size, grid_size):
    encoder = load_by_name(checkpoints["resnet"], image_size=image_size, grid_size=grid_size)
    pixels = generate_pixels(image_size, image_size)
    side = min(grid_size, image_size // 32)
    expected = tf.image.resize(encoder.network(pixels)[-1], [side, side], method="area")
    np.testing.assert_allclose(
        encoder(pixels)["grid"], tf.reshape(expected, [2, side * side, -1]), atol=1e-5
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_model_stores_each_variable_once(checkpoints, family, tmp_path):
    encoder, module = load_by_name(checkpoints[family], image_size=32), tf.Module()
    module.weights = [weight.value for weight in encoder.weights]
    spec = tf.TensorSpec([None, 32, 32, 3], tf.uint8)
    module.encode = tf.function(lambda pixels: encoder(pixels), [spec], autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    stored = [name for name, _ in tf.train.list_variables(str(tmp_path / "variables/variables"))]
    assert sum("VARIABLE_VALUE" in name for name in stored) == len(module.weights)
    restored = tf.saved_model.load(str(tmp_path))
    outputs = restored.encode(generate_pixels(32, 32))
    assert_matches_reference(outputs["pooled"], f"{family} pooled")
