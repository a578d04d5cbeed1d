"""IRNet (Ahn, Cho and Kwak 2019): class boundaries, and displacements to instance centroids."""

from collections.abc import Sequence
from pathlib import Path

import keras
import tensorflow as tf

from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.stage_metadata import read_stage_metadata
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.object_recognition.layers import (
    Float32Layer,
    PointwiseConv,
    get_spatial_size,
    upsample_features,
)
from wsuic_tf.object_recognition.settings import IrnetConfig

_EPSILON = 1e-5


class ConvGroupNorm(Float32Layer):
    """A 1x1 convolution, GroupNorm, bilinear upsampling to the map `size_of` if given, ReLU."""

    def __init__(self, input_width: int, width: int, group_count: int, name: str) -> None:
        super().__init__(name)
        self.conv = PointwiseConv(input_width, width, "conv")
        self.gamma = self.add_weight((width,), "ones", name="gamma")
        self.beta = self.add_weight((width,), "zeros", name="beta")
        self._group_count, self._group_size = group_count, width // group_count

    def _compute_group_mean(self, maps: tf.Tensor) -> tf.Tensor:
        # Keras's GroupNormalization reduces a 5-D view over scattered axes, which is slow on CPUs.
        means = tf.reduce_mean(maps, axis=[1, 2])
        groups = tf.reshape(means, [-1, self._group_count, self._group_size])
        return tf.repeat(tf.reduce_mean(groups, axis=2), self._group_size, axis=1)[:, None, None]

    def call(self, maps: tf.Tensor, *, size_of: tf.Tensor | None = None) -> tf.Tensor:
        outputs = self.conv(maps)
        centered = outputs - self._compute_group_mean(outputs)
        variance = self._compute_group_mean(tf.square(centered))
        gain = self.gamma * tf.math.rsqrt(variance + _EPSILON)
        outputs = tf.nn.bias_add(centered * gain, self.beta)
        if size_of is not None:
            outputs = upsample_features(outputs, get_spatial_size(size_of))
        return tf.cast(tf.nn.relu(outputs), maps.dtype)


class BoundaryHead(Float32Layer):
    """The backbone's five maps to boundary logits [B, h, w]."""

    def __init__(self, input_widths: Sequence[int], width: int, name: str) -> None:
        super().__init__(name)
        self.branches = [
            ConvGroupNorm(input_width, width, group_count=4, name=f"c{level}")
            for level, input_width in enumerate(input_widths, 1)
        ]
        self.logit = PointwiseConv(len(input_widths) * width, 1, "logit")
        self.bias = self.add_weight((1,), keras.initializers.Constant(-2), name="bias")

    def call(self, features: list[tf.Tensor]) -> tf.Tensor:
        outputs = [
            branch(maps, size_of=features[0] if level > 2 else None)
            for level, (branch, maps) in enumerate(zip(self.branches, features, strict=True), 1)
        ]
        return self.logit(tf.concat(outputs, axis=-1))[..., 0] + self.bias


class DisplacementHead(Float32Layer):
    """The backbone's five maps to (dy, dx) in cells, [B, h, w, 2], up to a constant."""

    def __init__(self, input_widths: Sequence[int], width: int, name: str) -> None:
        super().__init__(name)
        group_count = min(16, width // 4)
        self.c1 = ConvGroupNorm(input_widths[0], width // 4, group_count // 2, "c1")
        self.c2 = ConvGroupNorm(input_widths[1], width // 2, group_count, "c2")
        self.c3 = ConvGroupNorm(input_widths[2], width, group_count, "c3")
        self.c4 = ConvGroupNorm(input_widths[3], width, group_count, "c4")
        self.c5 = ConvGroupNorm(input_widths[4], width, group_count, "c5")
        self.merge_deep = ConvGroupNorm(3 * width, width, group_count, "merge_deep")
        merged_width = width // 4 + width // 2 + width
        self.merge_all = ConvGroupNorm(merged_width, width, group_count, "merge_all")
        self.vector = PointwiseConv(width, 2, "vector", "zeros")

    def call(self, features: list[tf.Tensor]) -> tf.Tensor:
        c1, c2, c3, c4, c5 = features
        deep = tf.concat([self.c3(c3), self.c4(c4, size_of=c3), self.c5(c5, size_of=c3)], -1)
        merged = tf.concat([self.c1(c1), self.c2(c2), self.merge_deep(deep, size_of=c2)], -1)
        return self.vector(self.merge_all(merged))


@register_model
class Irnet(ConfiguredModel):
    """A ResNet's five maps to `boundary` logits [B, h, w] and `displacement` [B, h, w, 2].

    Both heads are class-agnostic. `mean_displacement` is subtracted from the displacements; the
    loss depends only on their differences, so it is measured after training.
    """

    def __init__(
        self,
        input_widths: Sequence[int],
        boundary_width: int,
        displacement_width: int,
        mean_displacement: Sequence[float] = (0.0, 0.0),
        name: str = "irnet",
    ) -> None:
        arguments = {
            "input_widths": input_widths,
            "boundary_width": boundary_width,
            "displacement_width": displacement_width,
            "mean_displacement": mean_displacement,
        }
        super().__init__(arguments, name=name, autocast=False)
        self.boundary = BoundaryHead(input_widths, boundary_width, "boundary")
        self.displacement = DisplacementHead(input_widths, displacement_width, "displacement")
        self._mean_displacement = tuple(mean_displacement)

    @classmethod
    def load(cls, directory: Path, input_widths: Sequence[int]) -> Irnet:
        config, attributes = read_stage_metadata(directory, IrnetConfig)
        head_widths = config.boundary_width, config.displacement_width
        irnet = cls(input_widths, *head_widths, attributes["drift"])
        load_weights(irnet, directory / "irnet.safetensors")
        return irnet

    def call(self, features: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        displacement = self.displacement(features) - tf.constant(self._mean_displacement)
        return {"boundary": self.boundary(features), "displacement": displacement}
