"""The pre-norm transformer inside DINOv2 and both towers of SigLIP.

Tokens are rows of a matrix [B * T, D], and ops are in the order that TensorFlow's graph optimiser
matches: on a CPU each LayerNorm is one op, and so is each bfloat16 matmul with its bias and GELU
or residual.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from wsuic_tf.core.encoders.base import EagerlyBuiltLayer, get_sublayer_options, read_weight
from wsuic_tf.core.encoders.token_merging import TokenMerger
from wsuic_tf.core.layers.attention import apply_attention, split_heads
from wsuic_tf.core.settings import Settings


def _apply_swiglu(hidden: tf.Tensor) -> tf.Tensor:
    gate, values = tf.split(hidden, 2, axis=-1)
    return gate * tf.sigmoid(gate) * values


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": tf.nn.gelu,
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "swiglu": _apply_swiglu,
}


type ProjectionHook = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
"""Projected queries, keys and values, each [B, *, D], to the keys and values to attend to."""


class TransformerConfig(Settings):
    """The defaults are ViT-Base's."""

    width: int = 768
    hidden_width: int = 3072
    """Of the feed-forward layer, after its activation."""
    block_count: int = 12
    head_count: int = 12
    epsilon: float = 1e-6
    activation: str = "gelu"
    """A key of `ACTIVATIONS`."""


class Linear(EagerlyBuiltLayer):
    """[N, input_width] -> [N, width]. The kernel is [width, input_width], as in checkpoints."""

    def __init__(
        self, input_width: int, width: int, activation: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kernel = self.add_zeros("kernel", (width, input_width))
        self.bias = self.add_zeros("bias", (width,))
        self._activation = activation

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        rows = tf.matmul(rows, read_weight(self.kernel), transpose_b=True)
        if rows.dtype == tf.float32:  # The reshapes prevent a fusion that is slower in float32.
            width = rows.shape[-1]
            biased = tf.nn.bias_add(tf.reshape(rows, [1, -1, width]), read_weight(self.bias))
            rows = tf.reshape(biased, [-1, width])
        else:
            rows = tf.nn.bias_add(rows, read_weight(self.bias))
        # The optimiser orders operands by name, and fuses GELU only from the bias's name scope.
        return ACTIVATIONS[self._activation](rows) if self._activation else rows


class LayerNorm(EagerlyBuiltLayer):
    """Implemented as a batch norm with one channel for each row of [N, D].

    This form fuses when N is unknown, and has float32 statistics when it does not fuse. The
    mean-and-variance form either does not fuse or loses its epsilon: see docs/encoders.md.
    """

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = self.add_weight((config.width,), "ones", name="scale")
        self.offset = self.add_zeros("offset", (config.width,))
        self._epsilon = config.epsilon

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        row_count, width = tf.shape(rows)[0], rows.shape[1]
        normalized, _, _ = tf.compat.v1.nn.fused_batch_norm(
            tf.reshape(rows, [1, row_count, width, 1]),
            scale=tf.fill([row_count], 1.0),
            offset=tf.fill([row_count], 0.0),
            epsilon=self._epsilon,
            data_format="NCHW",
        )
        normalized = tf.reshape(normalized, [row_count, width])
        return normalized * read_weight(self.scale) + read_weight(self.offset)


class Attention(EagerlyBuiltLayer):
    """Unmasked multi-head attention. The factor 1 / sqrt(head_width) is folded into `query`."""

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._head_count = config.head_count
        self.head_width = config.width // config.head_count
        self.query, self.key, self.value, self.projection = (
            Linear(config.width, config.width, **get_sublayer_options(self, name))
            for name in ("query", "key", "value", "projection")
        )

    def call(
        self,
        queries: tf.Tensor,
        tokens: tf.Tensor,
        batch_size: tf.Tensor,
        hook: ProjectionHook | None = None,
        key_bias: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`queries` [B * Q, D] attend to `tokens` [B * T, D]. Also returns the weights."""

        def project_rows(layer: Linear, rows: tf.Tensor) -> tf.Tensor:
            return tf.reshape(layer(rows), [batch_size, -1, rows.shape[-1]])

        projected = project_rows(self.query, queries)
        keys, values = project_rows(self.key, tokens), project_rows(self.value, tokens)
        if hook:
            keys, values = hook(projected, keys, values)
        projected, keys, values = (
            split_heads(each, self._head_count) for each in (projected, keys, values)
        )
        attended, weights = apply_attention(projected, keys, values, key_bias, prescaled=True)
        return self.projection(tf.reshape(attended, tf.shape(queries))), weights


class FeedForward(EagerlyBuiltLayer):
    """LayerNorm, expansion, activation and contraction, added to the input [N, D]."""

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        expanded_width = config.hidden_width * (2 if config.activation == "swiglu" else 1)
        self.norm = LayerNorm(config, **get_sublayer_options(self, "norm"))
        self.expansion = Linear(
            config.width,
            expanded_width,
            config.activation,
            **get_sublayer_options(self, "expansion"),
        )
        self.contraction = Linear(
            config.hidden_width, config.width, **get_sublayer_options(self, "contraction")
        )

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return self.contraction(self.expansion(self.norm(rows))) + rows


class TransformerBlock(EagerlyBuiltLayer):
    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = LayerNorm(config, **get_sublayer_options(self, "norm"))
        self.attention = Attention(config, **get_sublayer_options(self, "attention"))
        self.feed_forward = FeedForward(config, **get_sublayer_options(self, "feed_forward"))

    def call(
        self,
        rows: tf.Tensor,
        batch_size: tf.Tensor,
        last_only: bool = False,
        hook: ProjectionHook | None = None,
        merger: TokenMerger | None = None,
    ) -> tf.Tensor:
        """[B * T, D] -> the rows that `merger` keeps or, with `last_only`, the last [B, D]."""
        queries = tokens = self.norm(rows)
        if last_only:
            rows, queries = (
                tf.reshape(matrix, [batch_size, -1, matrix.shape[-1]])[:, -1]
                for matrix in (rows, tokens)
            )
        key_bias = merger.compute_key_bias(rows.dtype) if merger else None
        update, weights = self.attention(queries, tokens, batch_size, hook=hook, key_bias=key_bias)
        rows = update + rows
        return self.feed_forward(merger.merge_rows(rows, weights) if merger else rows)


class Transformer(EagerlyBuiltLayer):
    """Blocks and a final LayerNorm."""

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks = [
            TransformerBlock(config, **get_sublayer_options(self, f"block{index}"))
            for index in range(config.block_count)
        ]
        self.norm = LayerNorm(config, **get_sublayer_options(self, "norm"))

    def call(
        self,
        tokens: tf.Tensor,
        last_only: bool = False,
        hooks: Sequence[ProjectionHook] = (),
        merges_tokens: bool = False,
    ) -> tf.Tensor:
        """[B, T, D] -> the same shape or, with `last_only`, [B, 1, D] for the last token.

        `hooks` is empty or has one for each block. `merges_tokens` needs a static T.
        """
        batch_size, width = tf.shape(tokens)[0], tokens.shape[-1]
        merger = TokenMerger(len(self.blocks), tokens.shape[1]) if merges_tokens else None
        rows = tf.reshape(tokens, [-1, width])
        for block, hook in itertools.zip_longest(self.blocks, hooks):
            is_pooled = last_only and block is self.blocks[-1]
            rows = block(rows, batch_size, last_only=is_pooled, hook=hook, merger=merger)
        tokens = tf.reshape(self.norm(rows), [batch_size, -1, width])
        return merger.restore_patches(tokens) if merger else tokens
