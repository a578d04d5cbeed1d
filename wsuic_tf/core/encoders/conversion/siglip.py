"""transformers' SigLIP and fixed-resolution SigLIP 2 checkpoints: both towers and the tokenizer."""

import math

import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.encoders.conversion.assignment import assign_weights
from wsuic_tf.core.encoders.conversion.transformer_layers import (
    assign_attention,
    assign_linear,
    assign_norm,
    assign_patches,
    read_activation,
    read_affine,
    read_transformer_config,
)
from wsuic_tf.core.encoders.preprocessing import Preprocessing
from wsuic_tf.core.encoders.text import (
    SIGLIP2_TEXT,
    SIGLIP_TEXT,
    TextEncoder,
    TextEncoderConfig,
    TextFormat,
    TokenEmbedding,
    Tokenizer,
)
from wsuic_tf.core.encoders.transformer import FeedForward, Transformer, TransformerConfig
from wsuic_tf.core.encoders.vit import AttentionPool, VisionTransformer, VisionTransformerConfig
from wsuic_tf.core.io.errors import UserError

_PATCHES = "vision_model.embeddings.patch_embedding"
_TEXT_TOKENS = "text_model.embeddings.token_embedding.weight"
_TEXT_POSITIONS = "text_model.embeddings.position_embedding.weight"
_GEMMA_VOCABULARY_SIZE, _MT5_VOCABULARY_SIZE = 256_000, 250_000


def convert_image_tower(
    checkpoint: Checkpoint, preprocessing: Preprocessing, precision: str, merge_tokens: bool = False
) -> VisionTransformer:
    positions = checkpoint["vision_model.embeddings.position_embedding.weight"]
    config = VisionTransformerConfig(
        preprocessing=preprocessing,
        transformer=_read_tower_config(checkpoint, "vision"),
        patch_size=checkpoint.get_shape(f"{_PATCHES}.weight")[-1],
        position_grid_size=math.isqrt(len(positions)),
        pooling="attention",
        merge_tokens=merge_tokens,
    )
    model = VisionTransformer(config, dtype=precision, trainable=False)
    assign_patches(model.patches, checkpoint, _PATCHES, positions)
    _assign_transformer(model.transformer, checkpoint, "vision_model", "post_layernorm")
    _assign_pool(model.pool, checkpoint, "vision_model.head")
    return model


def convert_text_tower(
    checkpoint: Checkpoint, precision: str, token_ids: np.ndarray | None = None
) -> TextEncoder:
    """See `load_text_encoder`."""
    if token_ids is None:
        token_ids = np.arange(checkpoint.get_shape(_TEXT_TOKENS)[0])
    config = TextEncoderConfig(
        transformer=_read_tower_config(checkpoint, "text"),
        vocabulary_size=len(token_ids),
        length=checkpoint.get_shape(_TEXT_POSITIONS)[0],
        feature_dim=checkpoint.get_shape("text_model.head.bias")[0],
    )
    model = TextEncoder(config, dtype=precision, trainable=False)
    _assign_embedding(model.embedding, checkpoint, token_ids)
    _assign_transformer(model.transformer, checkpoint, "text_model", "final_layer_norm")
    assign_linear(model.head, checkpoint, read_affine(checkpoint, "text_model.head"))
    return model


def read_text_format(checkpoint: Checkpoint) -> TextFormat:
    """Needs only config.json, where the two generations differ in nothing but `vocab_size`."""
    size = checkpoint.config.get("text_config", {}).get("vocab_size", 0)
    if size >= _GEMMA_VOCABULARY_SIZE:
        return SIGLIP2_TEXT
    return SIGLIP_TEXT._replace(is_multilingual=size >= _MT5_VOCABULARY_SIZE)


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    text_format = read_text_format(checkpoint)
    path = checkpoint.get_file(text_format.tokenizer_file)
    return Tokenizer(path, checkpoint.get_shape(_TEXT_POSITIONS)[0], text_format)


def _assign_embedding(layer: TokenEmbedding, checkpoint: Checkpoint, token_ids: np.ndarray) -> None:
    """Assigns in blocks, because one assignment would hold three copies of a 786 MB table."""
    row_count, width = checkpoint.get_shape(_TEXT_TOKENS)
    if token_ids[-1] >= row_count or width != layer.tokens.shape[1]:
        raise UserError(
            f"the encoder {checkpoint.name} gives {_TEXT_TOKENS} the shape {(row_count, width)}; "
            f"expected {layer.tokens.shape[1]} columns and a row for token {token_ids[-1]}. Use "
            "the files of one complete checkpoint"
        )
    for start, block in checkpoint.iterate_row_blocks(_TEXT_TOKENS):
        first, last = np.searchsorted(token_ids, [start, start + len(block)]).tolist()
        rows = block[token_ids[first:last] - start].astype(layer.tokens.dtype, copy=False)
        # Assigning to a slice of the variable would read, and so copy, all of it.
        layer.tokens.value.scatter_update(tf.IndexedSlices(rows, np.arange(first, last)))
    assign_weights(layer, checkpoint, positions=checkpoint[_TEXT_POSITIONS])


def _read_tower_config(checkpoint: Checkpoint, tower: str) -> TransformerConfig:
    tower_config = checkpoint.config.get(f"{tower}_config", {})
    activation = read_activation(tower_config, "gelu_pytorch_tanh")
    contraction_key = f"{tower}_model.encoder.layers.{{}}.mlp.fc2.weight"
    return read_transformer_config(checkpoint, tower_config, activation, contraction_key)


def _assign_transformer(
    transformer: Transformer, checkpoint: Checkpoint, tower: str, final_norm: str
) -> None:
    for index, block in enumerate(transformer.blocks):
        prefix = f"{tower}.encoder.layers.{index}"
        affines = [
            read_affine(checkpoint, f"{prefix}.self_attn.{name}_proj")
            for name in ("q", "k", "v", "out")
        ]
        assign_norm(block.norm, checkpoint, f"{prefix}.layer_norm1")
        assign_attention(block.attention, checkpoint, affines)
        _assign_feed_forward(block.feed_forward, checkpoint, prefix, "layer_norm2")
    assign_norm(transformer.norm, checkpoint, f"{tower}.{final_norm}")


def _assign_pool(pool: AttentionPool, checkpoint: Checkpoint, prefix: str) -> None:
    weights, biases = (
        np.split(checkpoint[f"{prefix}.attention.in_proj_{name}"], 3) for name in ("weight", "bias")
    )
    output = read_affine(checkpoint, f"{prefix}.attention.out_proj")
    assign_weights(pool.probe, checkpoint, embedding=checkpoint[f"{prefix}.probe"][0])
    assign_attention(pool.attention, checkpoint, [*zip(weights, biases, strict=True), output])
    _assign_feed_forward(pool.feed_forward, checkpoint, prefix, "layernorm")


def _assign_feed_forward(
    layer: FeedForward, checkpoint: Checkpoint, prefix: str, norm: str
) -> None:
    assign_norm(layer.norm, checkpoint, f"{prefix}.{norm}")
    assign_linear(layer.expansion, checkpoint, read_affine(checkpoint, f"{prefix}.mlp.fc1"))
    assign_linear(layer.contraction, checkpoint, read_affine(checkpoint, f"{prefix}.mlp.fc2"))
