"""ResNet v1.5 (He et al. 2016), with basic or bottleneck blocks."""

from collections.abc import Sequence
from typing import Annotated, Any

import keras
import tensorflow as tf
from pydantic import Field

from wsuic_tf.core.encoders.base import ConfiguredModel, EagerlyBuiltLayer, get_sublayer_options
from wsuic_tf.core.encoders.convolution import ConvNorm, compute_spatial_mean
from wsuic_tf.core.encoders.preprocessing import IMAGENET, Preprocessing
from wsuic_tf.core.encoders.single_image import apply_to_padded_batch
from wsuic_tf.core.settings import Settings

STAGE_COUNT = 4
type _PerStage = Annotated[Sequence[int], Field(min_length=STAGE_COUNT, max_length=STAGE_COUNT)]


class ResNetConfig(Settings):
    """The defaults are ResNet-50's."""

    preprocessing: Preprocessing = IMAGENET
    stem_width: int = 64
    block_counts: _PerStage = (3, 4, 6, 3)
    stage_widths: _PerStage = (256, 512, 1024, 2048)
    bottleneck_widths: _PerStage | None = (64, 128, 256, 512)
    """None selects basic blocks."""
    last_stride: int = 2
    trainable_stages: int = 0
    """Above 0, only this many last stages are trainable, and their BatchNorm is not folded."""


class ResidualBlock(EagerlyBuiltLayer):
    """A basic block (3x3, 3x3) or a bottleneck (1x1, 3x3, 1x1); its first 3x3 takes the stride."""

    def __init__(
        self,
        input_width: int,
        width: int,
        bottleneck_width: int | None,
        *,
        stride: int,
        projected: bool,
        folded: bool,
        **kwargs: Any,
    ) -> None:
        """With `projected`, the shortcut is a 1x1 convolution instead of the identity."""
        super().__init__(**kwargs)

        def create_conv(name: str, size: int, inputs: int, outputs: int, stride: int) -> ConvNorm:
            options = get_sublayer_options(self, name)
            return ConvNorm((size, size, inputs, outputs), stride=stride, folded=folded, **options)

        if bottleneck_width is None:
            specs = [(3, input_width, width, stride), (3, width, width, 1)]
        else:
            specs = [
                (1, input_width, bottleneck_width, 1),
                (3, bottleneck_width, bottleneck_width, stride),
                (1, bottleneck_width, width, 1),
            ]
        self.convs = [create_conv(f"conv{index}", *spec) for index, spec in enumerate(specs, 1)]
        self.shortcut = (
            create_conv("shortcut", 1, input_width, width, stride) if projected else None
        )

    def call(self, feature_map: tf.Tensor) -> tf.Tensor:
        shortcut = feature_map if self.shortcut is None else self.shortcut(feature_map)
        for conv in self.convs[:-1]:
            feature_map = tf.nn.relu(conv(feature_map))
        return tf.nn.relu(self.convs[-1](feature_map) + shortcut)


@keras.saving.register_keras_serializable(package="wsuic_tf")
class ResNet(ConfiguredModel[ResNetConfig]):
    """Pixels [B, H, W, 3] in 0..255 -> [stem, c2, c3, c4, c5], in the compute dtype.

    Their strides are 4, 4, 8, 16 and 16 * `last_stride`, with sizes rounded up; `widths` holds
    their channel counts.
    """

    min_image_size = 1

    def __init__(
        self, architecture: ResNetConfig | dict[str, Any], name: str = "resnet", **kwargs: Any
    ) -> None:
        config = ResNetConfig.model_validate(architecture)
        super().__init__(config, name=name, **kwargs)
        self.widths = (config.stem_width, *config.stage_widths)
        options = get_sublayer_options(self, "stem")
        self.stem = ConvNorm((7, 7, 3, config.stem_width), stride=2, **options)
        self.stages = [self._create_stage(index) for index in range(STAGE_COUNT)]
        if config.trainable_stages:
            self.stem.trainable = False
            for stage in self.stages[: -config.trainable_stages]:
                for block in stage:
                    block.trainable = False

    def call(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        inputs = self.architecture.preprocessing.normalize_pixels(pixels, self.compute_dtype)
        return apply_to_padded_batch(self._compute_maps, inputs)

    def _compute_maps(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        # After a ReLU, padding with zeros cannot change a maximum.
        padded = tf.pad(tf.nn.relu(self.stem(inputs)), [[0, 0], [1, 1], [1, 1], [0, 0]])
        feature_map = tf.nn.max_pool2d(padded, 3, 2, "VALID")
        outputs = [feature_map]
        for stage in self.stages:
            for block in stage:
                feature_map = block(feature_map)
            outputs.append(feature_map)
        return outputs

    def embed_images(self, pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The last map's mean [B, D], and that map."""
        feature_map = self(pixels)[-1]
        return compute_spatial_mean(feature_map), feature_map

    def _create_stage(self, index: int) -> list[ResidualBlock]:
        config = self.architecture
        input_width, width = self.widths[index : index + 2]
        stride = (1, 2, 2, config.last_stride)[index]
        return [
            ResidualBlock(
                width if block else input_width,
                width,
                config.bottleneck_widths[index] if config.bottleneck_widths else None,
                stride=1 if block else stride,
                projected=not block and (index > 0 or input_width != width),
                folded=index < STAGE_COUNT - config.trainable_stages,
                **get_sublayer_options(self, f"stage{index + 1}_block{block}"),
            )
            for block in range(config.block_counts[index])
        ]
