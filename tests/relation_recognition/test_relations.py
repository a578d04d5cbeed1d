"""Relation recognition's graphs, network and training."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.regression import create_job
from tests.recognition.harness import (
    SGD_SETTINGS,
    assert_keras_round_trip,
    assert_xla_matches_uncompiled,
    create_labeled_images,
)
from tests.tiny_jobs import get_two_device_strategy
from wsuic_tf.core.io.arrays import collate_rows
from wsuic_tf.relation_recognition.graphs import build_graph, compute_edge_geometry
from wsuic_tf.relation_recognition.inference import trace_edge_scorer
from wsuic_tf.relation_recognition.network import MaskedBatchNorm, RelationNetwork
from wsuic_tf.relation_recognition.semantic_roles import order_subject_first
from wsuic_tf.relation_recognition.settings import RelationsConfig
from wsuic_tf.relation_recognition.stages import train_edge_scorer


def create_nodes(node_count, seed=0):
    """The scene node, then one instance of each class from 0, in random positions."""
    random = np.random.default_rng(seed)
    corners = random.random((node_count, 2), np.float32) / 2
    return {
        "labels": np.arange(-1, node_count - 1, dtype=np.int32),
        "scores": np.ones(node_count, np.float32),
        "crops": random.normal(size=(node_count, 2, 2, 2)).astype(np.float16),
        "boxes": np.hstack([corners, corners + 0.3]),
    }


def build_test_graph(node_counts, scene_node=True, bucketed=False):
    nodes = collate_rows(list(map(create_nodes, node_counts)))
    return build_graph(tf.nest.map_structure(tf.constant, nodes), scene_node, bucketed)


def train_on_positions(job, image_count, **settings):
    """Relation 0: the instance of class 0 is above that of class 1. Relation 1: it is below."""
    images = [create_nodes(3 + seed % 2, seed) for seed in range(image_count)]
    is_above = np.array([image["boxes"][1, 0] < image["boxes"][2, 0] for image in images])
    labeled = create_labeled_images(np.stack([is_above, ~is_above], axis=1))
    config = RelationsConfig(scene_node=False, **settings)
    return train_edge_scorer(job, images, labeled, 3, config)


def test_edge_geometry_matches_worked_example():
    boxes = tf.constant([[0, 0, 0.4, 0.4]]), tf.constant([[0.2, 0, 1.0, 0.4]])
    expected = [[0.4, 1, 0, 0, 1, 0, 0, 0.2, np.log(0.5), np.log(2)]]
    np.testing.assert_allclose(compute_edge_geometry(*boxes), expected, atol=1e-6)


def test_each_direction_has_its_own_sector():
    boxes = tf.constant([[0, 0, 1, 1.0]] * 4)
    shifted = boxes + np.tile([[0, 2], [2, 0], [0, -2], [-2, 0]], 2)
    np.testing.assert_array_equal(compute_edge_geometry(boxes, shifted)[:, 3:7], np.eye(4))


@pytest.mark.parametrize(
    ("scene_node", "image_indices", "labels", "senders", "receivers"),
    [
        (False, [2, 2], [0, 1], [0, 1], [1, 0]),
        (
            True,
            [0, 0, 1, *[2] * 6],
            [-1, 0, -1, -1, 0, 1],
            [0, 1, 2, 3, 3, 4, 4, 5, 5],
            [1, 0, 2, 4, 5, 3, 5, 3, 4],
        ),
    ],
)
def test_graph_connects_nodes_within_images(scene_node, image_indices, labels, senders, receivers):
    graph = build_test_graph([2, 1, 3], scene_node)
    actual = [graph[name] for name in ("image_indices", "labels", "senders", "receivers")]
    assert [x.numpy().tolist() for x in actual] == [image_indices, labels, senders, receivers]


def test_bucketed_graph_marks_its_padding():
    graph = build_test_graph([5, 2], bucketed=True)
    assert graph["node_mask"].numpy().tolist() == [1] * 7 + [0] * 9
    assert graph["image_indices"].numpy().tolist() == [0] * 20 + [1] * 2 + [-1] * 10


def test_batch_norm_ignores_padding_and_spans_replicas():
    maps = np.random.default_rng(0).normal(2, 3, (2, 3, 2, 2, 4)).astype(np.float32)
    masks = np.float32([[1, 0, 0], [1, 1, 0]])
    reference = keras.layers.BatchNormalization(momentum=0.9)
    expected = reference(maps[masks > 0], training=True)
    strategy = get_two_device_strategy()
    with strategy.scope():
        layer = MaskedBatchNorm(4, "norm")

    def normalize_replica():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return layer(tf.gather(maps, replica), tf.gather(masks, replica), training=True)

    outputs = tf.function(lambda: strategy.run(normalize_replica), autograph=False)()
    np.testing.assert_allclose(np.stack(outputs.values)[masks > 0], expected, atol=1e-5)
    for actual_weight, expected_weight in zip(layer.weights, reference.weights, strict=True):
        np.testing.assert_allclose(actual_weight.numpy(), expected_weight.numpy(), atol=1e-5)


@pytest.mark.parametrize(("kind", "jit_compile"), [("gnn_br", True), ("gnn", False)])
def test_edge_scores_are_independent_of_batch(kind, jit_compile):
    network = RelationNetwork(RelationsConfig(network=kind, graph_width=8), (2, 2, 2), 3, 2)
    score_edges = trace_edge_scorer(network, False, jit_compile)
    scores = score_edges([create_nodes(4), create_nodes(1), create_nodes(3)])
    assert [len(edges.endpoints) for edges in scores] == [6, 0, 2]
    expected = tf.sigmoid(network(build_test_graph([3], scene_node=False)))
    np.testing.assert_allclose(scores[2].probabilities, expected, atol=1e-6)
    assert score_edges([create_nodes(2)])[0].pool_probabilities().tolist() == [0, 0]
    assert any("moving_mean" in weight.name for weight in network.weights) == (kind == "gnn_br")


def test_network_learns_relations_and_their_edges_from_image_labels(tmp_path):
    settings = {"batch_size": 32, "max_steps": 150, "save_checkpoint_steps": 150, "lr": 0.02}
    score_edges = train_on_positions(create_job(tmp_path), 400, graph_width=16, **settings)
    images = [create_nodes(4, seed) for seed in range(1000, 1100)]
    expected = np.array([image["boxes"][1, 0] > image["boxes"][2, 0] for image in images], int)
    scores = score_edges(images)
    assert np.mean([edges.pool_probabilities().argmax() for edges in scores] == expected) > 0.9
    # Of each image's three pairs of instances, only nodes 1 and 2 explain the labels.
    pairs = [set(edges.endpoints[edges.probabilities.max(axis=1).argmax()]) for edges in scores]
    assert pairs.count({1, 2}) > 90


def test_graph_step_compiles_with_xla_despite_padding(tmp_path, monkeypatch):
    def train(job):
        train_on_positions(job, 16, graph_width=8, graph_keep_prob=1, lr=0.2, **SGD_SETTINGS)

    assert_xla_matches_uncompiled(train, "relations", tmp_path, monkeypatch)


def test_network_round_trips_through_keras_file(tmp_path):
    network = RelationNetwork(RelationsConfig(graph_width=8), (2, 2, 2), 3, 2)
    graph = build_test_graph([3, 2])
    network(graph, training=True)  # Changes the moving statistics.
    assert_keras_round_trip(network, graph, tmp_path, "message")


def test_vector_nodes_are_dropped_out_in_training_only():
    config = RelationsConfig(network="gnn", graph_keep_prob=1, appearance_keep_prob=0.5)
    network, graph = RelationNetwork(config, (8,), 3, 2), build_test_graph([3])
    graph["crops"] = tf.reshape(graph["crops"], [3, 8])
    assert network.conv_1.conv.kernel.shape == (1, 1, 8, 64)
    np.testing.assert_array_equal(network(graph), network(graph))
    assert not np.allclose(network(graph, training=True), network(graph))


def test_subject_follows_word_order_then_height():
    labels, boxes = np.array([-1, 0, 1]), np.array([[0, 0, 1, 1], [0, 0, 0.4, 1], [0.5, 0, 1, 1]])
    assert order_subject_first(np.array([2, 1]), labels, boxes, np.zeros(2)) == (1, 2)
    assert order_subject_first(np.array([1, 2]), labels, boxes, np.array([0.0, 3.0])) == (2, 1)
