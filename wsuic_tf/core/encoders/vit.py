"""The vision transformer (Dosovitskiy et al. 2021), at any image size."""

from typing import Any, Literal

import keras
import tensorflow as tf

from wsuic_tf.core.encoders.base import (
    ConfiguredModel,
    EagerlyBuiltLayer,
    get_sublayer_options,
    read_weight,
)
from wsuic_tf.core.encoders.preprocessing import IMAGENET, Preprocessing
from wsuic_tf.core.encoders.transformer import (
    Attention,
    FeedForward,
    Transformer,
    TransformerConfig,
)
from wsuic_tf.core.settings import Settings


class VisionTransformerConfig(Settings):
    preprocessing: Preprocessing = IMAGENET
    transformer: TransformerConfig = TransformerConfig()
    patch_size: int = 16
    position_grid_size: int = 14
    """The side, in patches, of the stored position embeddings."""
    pooling: Literal["class_token", "attention"] = "class_token"
    merge_tokens: bool = False
    """Only with attention pooling, and only where the image size is known while tracing."""


class PatchEmbedding(EagerlyBuiltLayer):
    """Normalised pixels [B, H, W, 3] -> [B, H // patch, W // patch, D], with positions added."""

    def __init__(self, config: VisionTransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        width, side = config.transformer.width, config.position_grid_size
        self._patch_size = config.patch_size
        self.kernel = self.add_zeros("kernel", (config.patch_size, config.patch_size, 3, width))
        self.bias = self.add_zeros("bias", (width,))
        self.positions = self.add_zeros(
            "positions", (side, side, width), dtype="float32", autocast=False
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        # As a product, which has none of a convolution's slow cases: see `single_image`.
        size, width = self._patch_size, self.bias.shape[0]
        batch_size, *sides, _ = keras.ops.shape(inputs)
        row_count, column_count = (side // size for side in sides)
        blocks = tf.nn.space_to_depth(inputs[:, : row_count * size, : column_count * size], size)
        kernel = tf.reshape(read_weight(self.kernel), [-1, width])
        rows = tf.matmul(tf.reshape(blocks, [-1, kernel.shape[0]]), kernel)
        patches = tf.reshape(rows, [batch_size, row_count, column_count, width])
        patches = tf.nn.bias_add(patches, read_weight(self.bias))
        positions = _resize_positions(read_weight(self.positions), row_count, column_count)
        return tf.ensure_shape(patches + tf.cast(positions, patches.dtype), patches.shape)


class LearnedToken(EagerlyBuiltLayer):
    """One learned vector, repeated for each sequence of the input: [B, T, D] -> [B, D]."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = self.add_zeros("embedding", (1, width))

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return tf.tile(read_weight(self.embedding), [tf.shape(tokens)[0], 1])


class AttentionPool(EagerlyBuiltLayer):
    """A learned query attends to the tokens: [B, T, D] -> [B, D]."""

    def __init__(self, config: TransformerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.probe = LearnedToken(config.width, **get_sublayer_options(self, "probe"))
        self.attention = Attention(config, **get_sublayer_options(self, "attention"))
        self.feed_forward = FeedForward(config, **get_sublayer_options(self, "feed_forward"))

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        batch_size, rows = tf.shape(tokens)[0], tf.reshape(tokens, [-1, tokens.shape[-1]])
        return self.feed_forward(self.attention(self.probe(tokens), rows, batch_size)[0])


@keras.saving.register_keras_serializable(package="wsuic_tf")
class VisionTransformer(ConfiguredModel[VisionTransformerConfig]):
    """Pixels [B, H, W, 3] in 0..255 -> a list of one map [B, H // patch, W // patch, D]."""

    def __init__(
        self,
        architecture: VisionTransformerConfig | dict[str, Any],
        name: str = "vision_transformer",
        **kwargs: Any,
    ) -> None:
        config = VisionTransformerConfig.model_validate(architecture)
        super().__init__(config, name=name, **kwargs)
        self.widths = (config.transformer.width,)
        self.min_image_size = config.patch_size
        self.patches = PatchEmbedding(config, **get_sublayer_options(self, "patches"))
        self.transformer = Transformer(
            config.transformer, **get_sublayer_options(self, "transformer")
        )
        if config.pooling == "attention":
            self.pool = AttentionPool(config.transformer, **get_sublayer_options(self, "pool"))
        else:
            options = get_sublayer_options(self, "class_token")
            self.class_token = LearnedToken(config.transformer.width, **options)

    def call(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        return [self.embed_images(pixels)[1]]

    def embed_images(self, pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The pooled vector [B, D] and the map, both from the final LayerNorm's output."""
        inputs = self.architecture.preprocessing.normalize_pixels(pixels, self.compute_dtype)
        patches = self.patches(inputs)
        batch_size, row_count, column_count, _ = keras.ops.shape(patches)
        tokens = tf.reshape(patches, [batch_size, row_count * column_count, *self.widths])
        if self.architecture.pooling == "attention":
            merges_tokens = self.architecture.merge_tokens and tokens.shape[1] is not None
            tokens = self.transformer(tokens, merges_tokens=merges_tokens)
            pooled = self.pool(tokens)
        else:
            class_tokens = self.class_token(tokens)[:, None]
            tokens = self.transformer(tf.concat([class_tokens, tokens], axis=1))
            pooled, tokens = tokens[:, 0], tokens[:, 1:]
        return pooled, tf.ensure_shape(tf.reshape(tokens, tf.shape(patches)), patches.shape)


def _resize_positions(
    positions: tf.Tensor, row_count: tf.Tensor, column_count: tf.Tensor
) -> tf.Tensor:
    """[side, side, D] -> [row_count, column_count, D]; exact where the size is unchanged."""
    side = positions.shape[0]
    resized_rows = tf.tensordot(_compute_bicubic_weights(side, row_count), positions, axes=1)
    return tf.matmul(_compute_bicubic_weights(side, column_count), resized_rows)


def _compute_bicubic_weights(input_size: int, output_size: tf.Tensor) -> tf.Tensor:
    """[output_size, input_size]: Keys's kernel with PyTorch's slope; TensorFlow's is -0.5."""
    slope = -0.75
    count = tf.cast(output_size, tf.float32)
    centres = (tf.range(count)[:, None] + 0.5) * (input_size / count) - 0.5
    taps = tf.floor(centres) + [-1.0, 0.0, 1.0, 2.0]  # noqa: RUF005 (a tensor sum)
    distance = tf.abs(centres - taps)
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    sources = tf.one_hot(tf.cast(tf.clip_by_value(taps, 0, input_size - 1), tf.int32), input_size)
    return tf.reduce_sum(tf.where(distance <= 1, near, far)[..., None] * sources, axis=1)
