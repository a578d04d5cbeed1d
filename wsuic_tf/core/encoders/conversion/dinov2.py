"""transformers' DINOv2 checkpoints (Oquab et al. 2023)."""

import math

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.encoders.conversion.assignment import assign_weights
from wsuic_tf.core.encoders.conversion.transformer_layers import (
    assign_attention,
    assign_linear,
    assign_norm,
    assign_patches,
    fold_output_scale,
    read_activation,
    read_affine,
    read_transformer_config,
)
from wsuic_tf.core.encoders.preprocessing import Preprocessing
from wsuic_tf.core.encoders.transformer import TransformerBlock
from wsuic_tf.core.encoders.vit import VisionTransformer, VisionTransformerConfig

_PATCHES = "embeddings.patch_embeddings.projection"


def convert_dinov2(
    checkpoint: Checkpoint, preprocessing: Preprocessing, precision: str
) -> VisionTransformer:
    activation = read_activation(checkpoint.config, "gelu")
    mlp_names = ("weights_in", "weights_out") if activation == "swiglu" else ("fc1", "fc2")
    contraction_key = f"encoder.layer.{{}}.mlp.{mlp_names[1]}.weight"
    positions = checkpoint["embeddings.position_embeddings"][0]
    config = VisionTransformerConfig(
        preprocessing=preprocessing,
        transformer=read_transformer_config(
            checkpoint, checkpoint.config, activation, contraction_key
        ),
        patch_size=checkpoint.get_shape(f"{_PATCHES}.weight")[-1],
        position_grid_size=math.isqrt(len(positions) - 1),
    )
    model = VisionTransformer(config, dtype=precision, trainable=False)
    assign_patches(model.patches, checkpoint, _PATCHES, positions[1:])
    class_token = checkpoint["embeddings.cls_token"][0] + positions[0]
    assign_weights(model.class_token, checkpoint, embedding=class_token)
    for index, block in enumerate(model.transformer.blocks):
        _assign_block(block, checkpoint, f"encoder.layer.{index}", mlp_names)
    assign_norm(model.transformer.norm, checkpoint, "layernorm")
    return model


def _assign_block(
    block: TransformerBlock, checkpoint: Checkpoint, prefix: str, mlp_names: tuple[str, str]
) -> None:
    """Each LayerScale is folded into the linear layer before it."""
    query, key, value, output = (
        read_affine(checkpoint, f"{prefix}.attention.{name}")
        for name in ("attention.query", "attention.key", "attention.value", "output.dense")
    )
    expansion, contraction = (read_affine(checkpoint, f"{prefix}.mlp.{name}") for name in mlp_names)
    output = fold_output_scale(output, checkpoint[f"{prefix}.layer_scale1.lambda1"])
    contraction = fold_output_scale(contraction, checkpoint[f"{prefix}.layer_scale2.lambda1"])
    assign_norm(block.norm, checkpoint, f"{prefix}.norm1")
    assign_attention(block.attention, checkpoint, [query, key, value, output])
    assign_norm(block.feed_forward.norm, checkpoint, f"{prefix}.norm2")
    assign_linear(block.feed_forward.expansion, checkpoint, expansion)
    assign_linear(block.feed_forward.contraction, checkpoint, contraction)
