"""GNN-BR: a graph network with BatchNorm and residual blocks that scores every edge."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.layers.model import ConfiguredModel, create_keras_rng, register_model
from wsuic_tf.relation_recognition.graphs import EDGE_GEOMETRY_DIM, NODE_GEOMETRY_DIM
from wsuic_tf.relation_recognition.settings import RelationsConfig

_MOMENTUM, _EPSILON = 0.9, 1e-3
_NETWORK_SETTINGS = {"network", "graph_width", "graph_keep_prob", "appearance_keep_prob"}


def _create_dense(input_width: int, width: int, policy: str, name: str) -> keras.Layer:
    layer = keras.layers.Dense(width, dtype=policy, name=name)
    layer.build((None, input_width))
    return layer


class MaskedBatchNorm(keras.Layer):
    """BatchNorm over the unmasked rows of all replicas, in float32.

    Keras's `BatchNormalization` does not synchronise its statistics when it is given a mask.
    """

    def __init__(self, width: int, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.gamma = self.add_weight((width,), "ones", name="gamma")
        self.beta = self.add_weight((width,), "zeros", name="beta")
        self.moving_mean = self.add_weight((width,), "zeros", trainable=False, name="moving_mean")
        self.moving_variance = self.add_weight(
            (width,), "ones", trainable=False, name="moving_variance"
        )
        self.built = True

    def call(self, maps: tf.Tensor, row_mask: tf.Tensor, training: bool = False) -> tf.Tensor:
        """`maps` is [N, h, w, C]; `row_mask` [N] is 1 for a row that counts and 0 for padding."""
        mean, variance = self.moving_mean.value, self.moving_variance.value
        if training and self.trainable:
            mean, variance = _compute_masked_moments(maps, row_mask)
            for average, value in (self.moving_mean, mean), (self.moving_variance, variance):
                average.assign(_MOMENTUM * average + (1 - _MOMENTUM) * value)
        return tf.nn.batch_normalization(maps, mean, variance, self.beta, self.gamma, _EPSILON)


def _compute_masked_moments(maps: tf.Tensor, row_mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    first, second = (tf.reduce_mean(values, axis=[1, 2]) for values in (maps, tf.square(maps)))
    sums = tf.reduce_sum(tf.stack([tf.ones_like(first), first, second]) * row_mask[:, None], 1)
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        sums = tf.distribute.get_replica_context().all_reduce("SUM", sums)
    mean, mean_square = tf.unstack(sums[1:] / sums[0])
    return mean, tf.maximum(mean_square - tf.square(mean), 0)


class DenseBlock(keras.Layer):
    """h + GELU(Dense(h)) with h = GELU(Dense(x)); if `plain`, two dense layers with ReLU."""

    def __init__(self, input_width: int, width: int, plain: bool, policy: str, name: str) -> None:
        super().__init__(dtype=policy, name=name)
        self.first = _create_dense(input_width, width, policy, "first")
        self.second = _create_dense(width, width, policy, "second")
        self._plain = plain
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if self._plain:
            return tf.nn.relu(self.second(tf.nn.relu(self.first(inputs))))
        hidden = tf.nn.gelu(self.first(inputs))
        return hidden + tf.nn.gelu(self.second(hidden))


class ConvBlock(keras.Layer):
    """A convolution with BatchNorm and GELU; if `plain`, with a bias and ReLU."""

    def __init__(
        self, kernel_size: int, input_width: int, width: int, plain: bool, policy: str, name: str
    ) -> None:
        super().__init__(dtype=policy, autocast=False, name=name)
        self.conv = keras.layers.Conv2D(
            width, kernel_size, padding="same", use_bias=plain, dtype=policy, name="conv"
        )
        self.conv.build((None, None, None, input_width))
        self.norm = None if plain else MaskedBatchNorm(width, "norm")
        self.built = True

    def call(self, maps: tf.Tensor, row_mask: tf.Tensor, training: bool = False) -> tf.Tensor:
        maps = self.conv(maps)
        if self.norm is None:
            return tf.nn.relu(maps)
        return tf.nn.gelu(tf.cast(self.norm(maps, row_mask, training=training), maps.dtype))


@register_model
class RelationNetwork(ConfiguredModel):
    """The output of `build_graph` to float32 logits [E, K], by one round of message passing."""

    def __init__(
        self,
        config: RelationsConfig | dict[str, Any],
        crop_shape: Sequence[int],
        object_count: int,
        relation_count: int,
        precision: str = "float32",
        name: str = "relation_network",
    ) -> None:
        config = RelationsConfig.model_validate(config)
        arguments = {
            "config": config.model_dump(include=_NETWORK_SETTINGS),
            "crop_shape": crop_shape,
            "object_count": object_count,
            "relation_count": relation_count,
            "precision": precision,
        }
        super().__init__(arguments, name=name, autocast=False)
        is_vector = len(crop_shape) == 1
        self._map_shape = (1, 1, *crop_shape) if is_vector else tuple(crop_shape)
        (rows, columns, channels), width = self._map_shape, config.graph_width
        kernel_size, self._input_keep_prob = 1 if is_vector else 3, config.appearance_keep_prob
        self.object_count, self.relation_count = object_count, relation_count
        self._keep_prob, self._appearance_dim = config.graph_keep_prob, rows * columns * width
        policy = precision if precision == "float32" else f"mixed_{precision}"
        options = width, config.network == "gnn", policy
        self.conv_1 = ConvBlock(kernel_size, channels, *options, "conv_1")
        self.conv_2 = ConvBlock(kernel_size, width, *options, "conv_2")
        self.attributes = DenseBlock(NODE_GEOMETRY_DIM + object_count, *options, "attributes")
        self.node = DenseBlock(self._appearance_dim + width, *options, "node")
        self.edge = DenseBlock(EDGE_GEOMETRY_DIM, *options, "edge")
        self.message = DenseBlock(3 * width, *options, "message")
        self.readout = DenseBlock(width, *options, "readout")
        self.logits = _create_dense(width, relation_count, "float32", "logits")
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, graph: Batch, training: bool = False) -> tf.Tensor:
        return self.compute_edge_logits(graph, create_keras_rng(self.seed_generator, training))

    def compute_edge_logits(self, graph: Batch, rng: StatelessRng) -> tf.Tensor:
        maps = tf.reshape(graph["crops"], [-1, *self._map_shape])
        maps = rng.apply_dropout(maps, self._input_keep_prob)
        for block in (self.conv_1, self.conv_2):
            maps = block(maps, graph["node_mask"], training=rng.training)
        # The scene node's label is -1, whose one-hot vector is all zero.
        classes = tf.one_hot(graph["labels"], self.object_count) * graph["scores"][:, None]
        attributes = self.attributes(tf.concat([graph["node_geometry"], classes], axis=1))
        appearance = tf.reshape(maps, [-1, self._appearance_dim])
        appearance = rng.apply_dropout(appearance, self._keep_prob)
        nodes = self.node(tf.concat([appearance, attributes], axis=1))
        nodes = rng.apply_dropout(nodes, self._keep_prob)
        senders, receivers = (tf.gather(nodes, graph[end]) for end in ("senders", "receivers"))
        edges = self.edge(graph["edge_geometry"])
        return self.logits(self.readout(self.message(tf.concat([senders, edges, receivers], 1))))
