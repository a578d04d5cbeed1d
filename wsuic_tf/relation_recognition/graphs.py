"""From the padded nodes of a batch of images to one disjoint union of complete graphs."""

import numpy as np
import tensorflow as tf

from wsuic_tf.core.io.arrays import Batch

NODE_GEOMETRY_DIM, EDGE_GEOMETRY_DIM = 3, 10
_MIN_BUCKET_SIZE = 16


def _compute_areas(boxes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.nn.relu(boxes[:, 2:] - boxes[:, :2]), axis=1)


def compute_node_geometry(boxes: tf.Tensor) -> tf.Tensor:
    """[N, 3] for boxes [N, 4] (top, left, bottom, right): both log aspect ratios, and the area."""
    heights, widths = tf.unstack(boxes[:, 2:] - boxes[:, :2], axis=1)
    aspect = tf.math.log(heights / widths)
    return tf.stack([aspect, -aspect, heights * widths], axis=1)


def compute_edge_geometry(senders: tf.Tensor, receivers: tf.Tensor) -> tf.Tensor:
    """[E, 10] for pairs of boxes [E, 4].

    The distance of the centres; the sine and cosine of the direction; whether it points right,
    down, left or up; the intersection over union; both log ratios of the areas.
    """
    shifts = receivers - senders
    dy, dx = tf.unstack((shifts[:, :2] + shifts[:, 2:]) / 2, axis=1)
    angle = tf.atan2(dy, dx)
    sectors = tf.one_hot(tf.cast(tf.round(angle / (np.pi / 2)), tf.int32) % 4, 4)
    corners = tf.maximum(senders, receivers)[:, :2], tf.minimum(senders, receivers)[:, 2:]
    first, second, shared = map(_compute_areas, (senders, receivers, tf.concat(corners, 1)))
    ratio = tf.math.log(first / second)
    direction = tf.stack([tf.sqrt(dy**2 + dx**2), tf.sin(angle), tf.cos(angle)], axis=1)
    overlap = tf.stack([shared / (first + second - shared), ratio, -ratio], axis=1)
    return tf.concat([direction, sectors, overlap], axis=1)


def has_edges(node_count: int, scene_node: bool) -> bool:
    """`node_count` includes the scene node."""
    return scene_node or node_count > 2


def _compute_adjacency(is_node: tf.Tensor, scene_node: bool) -> tf.Tensor:
    """bool [B, n] to bool [B, n, n]. A scene node without instances gets a self-loop."""
    indices = tf.range(tf.shape(is_node)[1])
    if not scene_node:
        is_node &= indices > 0
    is_alone = (tf.math.count_nonzero(is_node, 1) == 1) & scene_node
    is_allowed = (indices[:, None] != indices) | is_alone[:, None, None]
    return is_node[:, :, None] & is_node[:, None] & is_allowed


def _pad_to_bucket(values: tf.Tensor, fill: int = 0) -> tf.Tensor:
    """Pads the first axis to a power of two."""
    size = tf.shape(values)[0]
    buckets = tf.constant(_MIN_BUCKET_SIZE << np.arange(24), tf.int32)
    padding = tf.reduce_min(tf.where(buckets >= size, buckets, buckets[-1])) - size
    paddings = [[0, padding], *[[0, 0]] * (values.shape.rank - 1)]
    padded = tf.pad(values, paddings, constant_values=fill)
    return tf.ensure_shape(padded, [None, *values.shape[1:]])


def build_graph(nodes: Batch, scene_node: bool, bucketed: bool = False) -> Batch:
    """Joins zero-padded rows [B, n, ...] of the `instances` stage, where node 0 is the scene.

    Returns, for the N nodes that have an edge: `crops`, `labels`, `scores`, `node_geometry` and
    `node_mask`. For the E edges: `senders`, `receivers`, `edge_geometry`, `image_indices`, and
    `endpoints` [E, 2], the indices of both nodes within their image.

    With `bucketed`, N and E are padded to powers of two, so that XLA compiles only a few shapes.
    Padding has a `node_mask` of 0, or an image index of -1.
    """
    adjacency = _compute_adjacency(nodes["boxes"][..., 2] > 0, scene_node)
    has_edge = tf.reduce_any(adjacency, axis=2)
    selected = {
        name: tf.boolean_mask(nodes[name], has_edge)
        for name in ("crops", "labels", "scores", "boxes")
    }
    ranks = tf.cumsum(tf.cast(tf.reshape(has_edge, [-1]), tf.int32), exclusive=True)
    edges = tf.cast(tf.where(adjacency), tf.int32)
    image_indices, endpoints = edges[:, 0], edges[:, 1:]
    pairs = tf.gather(ranks, image_indices[:, None] * tf.shape(has_edge)[1] + endpoints)
    boxes = selected.pop("boxes")
    graph = selected | {
        "node_geometry": compute_node_geometry(boxes),
        "node_mask": tf.ones_like(selected["scores"]),
        "senders": pairs[:, 0],
        "receivers": pairs[:, 1],
        "edge_geometry": compute_edge_geometry(*tf.unstack(tf.gather(boxes, pairs), axis=1)),
        "image_indices": image_indices,
        "endpoints": endpoints,
    }
    if not bucketed:
        return graph
    return {name: _pad_to_bucket(x, -(name == "image_indices")) for name, x in graph.items()}
