"""A pre-norm Transformer (Vaswani et al., 2017) that attends to an image's patches or regions.

The decoder's activations are rows [M, D], one for each token. Teacher forcing and stepping run the
same blocks, and differ in the `TokenLayout` of those rows and in the use of a key-value cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from wsuic_tf.core.captioners.base import (
    Captioner,
    EncoderOutput,
    Features,
    StepOutput,
    compute_padding_bias,
)
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.distribution.xla import is_compiling
from wsuic_tf.core.layers.attention import (
    MASKED_SCORE,
    apply_attention,
    split_heads,
    split_projections,
)
from wsuic_tf.core.layers.dense import MixedDense
from wsuic_tf.core.layers.model import register_model
from wsuic_tf.core.layers.normalization import LayerNorm
from wsuic_tf.core.settings import CaptionerConfig
from wsuic_tf.core.text.vocabulary import PAD

_FEED_FORWARD_FACTOR = 4
_MAX_WAVELENGTH = 10_000

type BlockCache = tuple[tf.Tensor, ...]
"""One block's self-attention keys and values, each [N, heads, max_length, D / heads]."""


class TokenLayout(NamedTuple):
    """Maps between rows [M, C] and captions [N, T, C], whose tokens are at `positions` [T]."""

    caption_count: int | tf.Tensor
    positions: tf.Tensor
    indices: tf.Tensor | None = None
    """[M, 2]: the caption and the column of each row. With None, all N x T tokens have a row."""

    def pack_rows(self, values: tf.Tensor) -> tf.Tensor:
        """`values` is [N, T, C], or any reshape of it that keeps C."""
        if self.indices is None:
            return tf.reshape(values, [-1, values.shape[-1]])
        return tf.gather_nd(tf.reshape(values, self._get_shape(values)), self.indices)

    def unpack_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """A token without a row gets zeros."""
        if self.indices is None:
            return tf.reshape(rows, self._get_shape(rows))
        return tf.scatter_nd(self.indices, rows, self._get_shape(rows))

    def _get_shape(self, values: tf.Tensor) -> list[int | tf.Tensor]:
        return [self.caption_count, ops.shape(self.positions)[0], values.shape[-1]]


class Sublayer(keras.layers.Layer):
    """The weights around an attention or a ReLU: a norm and a projection before it, one after."""

    def __init__(
        self,
        config: CaptionerConfig,
        precision: str,
        name: str,
        input_factor: int = 1,
        output_factor: int = 1,
    ) -> None:
        """That operation maps `input_factor` x D channels to `output_factor` x D."""
        super().__init__(dtype="float32", name=name)
        self._keep_prob, width = config.keep_prob, config.mem_dim
        self.norm = LayerNorm(width, "norm")
        self.input_projection = MixedDense(
            width, input_factor * width, precision, "input_projection"
        )
        self.output_projection = MixedDense(
            output_factor * width, width, precision, "output_projection"
        )
        self.built = True

    def project_inputs(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.input_projection(self.norm(inputs))

    def add_residual(self, inputs: tf.Tensor, results: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        return inputs + rng.apply_dropout(self.output_projection(results), self._keep_prob)


class _Block(keras.layers.Layer):
    def __init__(self, config: CaptionerConfig, precision: str, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self._head_count = config.heads
        self.self_attention = Sublayer(config, precision, "self_attention", input_factor=3)
        self.feed_forward = Sublayer(
            config, precision, "feed_forward", _FEED_FORWARD_FACTOR, _FEED_FORWARD_FACTOR
        )

    def _apply_feed_forward(self, inputs: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        hidden = tf.nn.relu(self.feed_forward.project_inputs(inputs))
        return self.feed_forward.add_residual(inputs, hidden, rng)


class EncoderBlock(_Block):
    """Self-attention over the regions [B, R, D], then the feed-forward layer."""

    def call(self, regions: tf.Tensor, padding_bias: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        projections = self.self_attention.project_inputs(regions)
        queries, keys, values = split_projections(projections, 3, self._head_count)
        attended, _ = apply_attention(queries, keys, values, padding_bias[:, None])
        regions = self.self_attention.add_residual(regions, attended, rng)
        return self._apply_feed_forward(regions, rng)


class DecoderBlock(_Block):
    """Causal self-attention, attention to the regions, then the feed-forward layer."""

    def __init__(self, config: CaptionerConfig, precision: str, name: str) -> None:
        super().__init__(config, precision, name)
        self.cross_attention = Sublayer(config, precision, "cross_attention")
        self.key_value = MixedDense(config.mem_dim, 2 * config.mem_dim, precision, "key_value")
        self.built = True

    def project_regions(self, regions: tf.Tensor) -> list[tf.Tensor]:
        """[B, R, D] to the cross-attention's keys and values."""
        return split_projections(self.key_value(regions), 2, self._head_count)

    def attend_to_prefix(
        self, rows: tf.Tensor, layout: TokenLayout, cache: BlockCache, rng: StatelessRng
    ) -> tuple[tf.Tensor, BlockCache]:
        """`cache` is empty, or holds the positions before the single one of `layout`."""
        projections = layout.unpack_rows(self.self_attention.project_inputs(rows))
        queries, keys, values = split_projections(projections, 3, self._head_count)
        if cache:
            keys, values = cache = tuple(
                _write_cache(stored, update, layout.positions[0])
                for stored, update in zip(cache, (keys, values), strict=True)
            )
        is_future = tf.range(ops.shape(keys)[2]) > layout.positions[None, :, None]
        attended, _ = apply_attention(queries, keys, values, tf.where(is_future, MASKED_SCORE, 0.0))
        return self.self_attention.add_residual(rows, layout.pack_rows(attended), rng), cache

    def attend_to_regions(
        self,
        rows: tf.Tensor,
        layout: TokenLayout,
        keys: tf.Tensor,
        values: tf.Tensor,
        padding_bias: tf.Tensor,
        rng: StatelessRng,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Includes the feed-forward layer. Also returns the weights [B, heads, copies x T, R]."""
        queries = layout.unpack_rows(self.cross_attention.project_inputs(rows))
        # All captions of an image form one sequence of queries, so the keys need no tiling.
        queries = tf.reshape(queries, [ops.shape(keys)[0], -1, queries.shape[-1]])
        attended, weights = apply_attention(
            split_heads(queries, self._head_count), keys, values, padding_bias[:, None]
        )
        rows = self.cross_attention.add_residual(rows, layout.pack_rows(attended), rng)
        return self._apply_feed_forward(rows, rng), weights


@register_model
class TransformerCaptioner(Captioner):
    """The state is a `BlockCache` for each block; `EncoderOutput` has each one's keys and values.

    The projected `pooled` vector is added to every token's embedding, because the regions of an
    image-text encoder lack what its pooling head computes.
    """

    def _add_layers(self, embedding_dim: int, width: int) -> None:
        config, precision = self.config, self.precision
        # A tied matrix must start at an output projection's scale; `_embed_rows` undoes the scale.
        self._add_token_layers(embedding_dim**-0.5, config.tie_embedding)
        self.token_projection: MixedDense | None = None
        if embedding_dim != width:
            self.token_projection = self._create_dense("token_projection", embedding_dim, width)
        self.pooled_projection = self._create_feature_projection("pooled", width)
        self.grid_projection = self._create_feature_projection("grid", width)
        self.encoder_blocks = [
            EncoderBlock(config, precision, f"encoder_block_{index}")
            for index in range(config.refiner_layers)
        ]
        self.region_norm = LayerNorm(width, "region_norm")
        self.decoder_blocks = [
            DecoderBlock(config, precision, f"decoder_block_{index}")
            for index in range(config.decoder_layers)
        ]
        self.output_norm = LayerNorm(width, "output_norm")

    def encode(self, features: Features, rng: StatelessRng) -> EncoderOutput:
        regions = self._project_features(features, "grid", rng)
        padding_bias = compute_padding_bias(features)
        for block in self.encoder_blocks:
            regions = block(regions, padding_bias, rng=rng)
        regions = self.region_norm(regions)
        projections = (block.project_regions(regions) for block in self.decoder_blocks)
        keys, values = zip(*projections, strict=True)
        image = self._project_features(features, "pooled", rng)
        return EncoderOutput(image, keys, values, padding_bias)

    def create_state(
        self, encoded: EncoderOutput, caption_count: int | tf.Tensor, max_length: int | tf.Tensor
    ) -> tuple[BlockCache, ...]:
        head_count = self.config.heads
        zeros = tf.zeros([caption_count, head_count, max_length, self.config.mem_dim // head_count])
        return ((zeros, zeros),) * len(self.decoder_blocks)

    def step(
        self,
        tokens: tf.Tensor,
        position: tf.Tensor,
        state: tuple[BlockCache, ...],
        encoded: EncoderOutput,
    ) -> StepOutput:
        layout = TokenLayout(ops.shape(tokens)[0], tf.reshape(position, [1]))
        return self._run_decoder(tokens[:, None], layout, state, encoded, StatelessRng())

    def teacher_force(
        self, input_tokens: tf.Tensor, encoded: EncoderOutput, rng: StatelessRng
    ) -> tf.Tensor:
        caption_count, length = ops.shape(input_tokens)
        # Padding gets no rows, which needs a data-dependent shape.
        indices = None if is_compiling() else tf.cast(tf.where(input_tokens != PAD), tf.int32)
        layout = TokenLayout(caption_count, tf.range(length), indices)
        no_caches = [()] * len(self.decoder_blocks)
        output = self._run_decoder(input_tokens, layout, no_caches, encoded, rng)
        return layout.unpack_rows(output.hidden)

    def _embed_rows(
        self, tokens: tf.Tensor, layout: TokenLayout, encoded: EncoderOutput
    ) -> tf.Tensor:
        """`tokens` [N, T] to the rows [M, D] that sum their token, position and image vectors."""
        embeddings = self.embedding(tokens) * self.config.emb_dim**0.5
        if self.token_projection is not None:
            embeddings = self.token_projection(embeddings)
        image = encoded.repeat_per_caption(encoded.image, layout.caption_count)[:, None]
        positions = _encode_positions(layout.positions, self.config.mem_dim)
        return layout.pack_rows(embeddings + positions + image)

    def _run_decoder(
        self,
        tokens: tf.Tensor,
        layout: TokenLayout,
        caches: Sequence[BlockCache],
        encoded: EncoderOutput,
        rng: StatelessRng,
    ) -> StepOutput:
        """`attention` is the last block's, averaged over its heads."""
        rows = rng.apply_dropout(self._embed_rows(tokens, layout, encoded), self.config.keep_prob)
        updated_caches = []
        for block, cache, keys, values in zip(
            self.decoder_blocks, caches, encoded.keys, encoded.values, strict=True
        ):
            rows, cache = block.attend_to_prefix(rows, layout, cache, rng)
            rows, weights = block.attend_to_regions(
                rows, layout, keys, values, encoded.padding_bias, rng
            )
            updated_caches.append(cache)
        return StepOutput(self.output_norm(rows), tuple(updated_caches), tf.reduce_mean(weights, 1))


def _encode_positions(positions: tf.Tensor, width: int) -> tf.Tensor:
    """[T] to [T, width]: sines in the even channels, and cosines in the odd ones."""
    pairs, is_odd = np.divmod(np.arange(width), 2)
    frequencies = (_MAX_WAVELENGTH ** (-2 * pairs / width)).astype(np.float32)
    phases = (is_odd * np.pi / 2).astype(np.float32)
    return tf.sin(tf.cast(positions, tf.float32)[:, None] * frequencies + phases)


def _write_cache(cache: tf.Tensor, update: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """`cache` [N, heads, max_length, C] with `update` [N, heads, 1, C] at `position`.

    Unlike `tf.where` or `tf.concat`, a scatter may reuse its input's buffer instead of copying it.
    """
    caption_count, head_count, max_length, head_width = shape = ops.shape(cache)
    indices = tf.range(caption_count * head_count)[:, None] * max_length + position
    cache_rows, update_rows = (tf.reshape(part, [-1, head_width]) for part in (cache, update))
    return tf.reshape(tf.tensor_scatter_nd_update(cache_rows, indices, update_rows), shape)
