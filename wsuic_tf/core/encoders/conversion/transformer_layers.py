"""What the conversions of DINOv2 and SigLIP share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.encoders.conversion.assignment import assign_weights
from wsuic_tf.core.encoders.transformer import (
    ACTIVATIONS,
    Attention,
    LayerNorm,
    Linear,
    TransformerConfig,
)
from wsuic_tf.core.encoders.vit import PatchEmbedding
from wsuic_tf.core.io.errors import UserError

type Affine = tuple[np.ndarray, np.ndarray]
"""A weight, whose first axis is the output's, and a bias."""


def read_activation(tower_config: dict[str, Any], default: str) -> str:
    """transformers omits default values from config.json; `default` is the family's."""
    if tower_config.get("use_swiglu_ffn"):
        return "swiglu"
    activation = tower_config.get("hidden_act", default)
    if activation not in ACTIVATIONS:
        raise UserError(
            f"the encoder's hidden_act {activation!r} is unsupported; use one with GELU"
        )
    return activation


def read_transformer_config(
    checkpoint: Checkpoint, tower_config: dict[str, Any], activation: str, contraction_key: str
) -> TransformerConfig:
    """`contraction_key` names a block's last feed-forward weight, with `{}` for the block index."""
    width, hidden_width = checkpoint.get_shape(contraction_key.format(0))
    return TransformerConfig(
        width=width,
        hidden_width=hidden_width,
        block_count=checkpoint.count_layers(contraction_key),
        head_count=tower_config.get("num_attention_heads", 12),
        epsilon=tower_config.get("layer_norm_eps", 1e-6),
        activation=activation,
    )


def read_affine(checkpoint: Checkpoint, key: str) -> Affine:
    return checkpoint[f"{key}.weight"], checkpoint[f"{key}.bias"]


def fold_output_scale(affine: Affine, scale: np.ndarray | float) -> Affine:
    """The affine map whose outputs are those of `affine` times `scale`."""
    weight, bias = affine
    return (weight.T * scale).T, bias * scale


def assign_linear(layer: Linear, checkpoint: Checkpoint, affine: Affine) -> None:
    assign_weights(layer, checkpoint, kernel=affine[0], bias=affine[1])


def assign_norm(layer: LayerNorm, checkpoint: Checkpoint, key: str) -> None:
    scale, offset = read_affine(checkpoint, key)
    assign_weights(layer, checkpoint, scale=scale, offset=offset)


def assign_attention(layer: Attention, checkpoint: Checkpoint, affines: Sequence[Affine]) -> None:
    """`affines` are the query, key, value and output projections."""
    query, key, value, output = affines
    assign_linear(layer.query, checkpoint, fold_output_scale(query, layer.head_width**-0.5))
    assign_linear(layer.key, checkpoint, key)
    assign_linear(layer.value, checkpoint, value)
    assign_linear(layer.projection, checkpoint, output)


def assign_patches(
    layer: PatchEmbedding, checkpoint: Checkpoint, key: str, positions: np.ndarray
) -> None:
    """`positions` is [patches, D], in row-major order."""
    kernel, bias = read_affine(checkpoint, key)
    side = layer.positions.shape[0]
    assign_weights(
        layer,
        checkpoint,
        kernel=kernel.transpose(2, 3, 1, 0),
        bias=bias,
        positions=positions.reshape(side, side, -1),
    )
