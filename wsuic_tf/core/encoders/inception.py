"""Inception-v4 (Szegedy et al. 2017), defined by a table of steps under timm's layer names."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from wsuic_tf.core.encoders.base import ConfiguredModel, get_sublayer_options
from wsuic_tf.core.encoders.convolution import ConvNorm, compute_spatial_mean
from wsuic_tf.core.encoders.preprocessing import INCEPTION, Preprocessing
from wsuic_tf.core.encoders.single_image import apply_to_padded_batch
from wsuic_tf.core.settings import Settings

_POINT, _SQUARE, _ROW, _COLUMN = (1, 1), (3, 3), (1, 7), (7, 1)
_STEM_WIDTH = 32


class InceptionConfig(Settings):
    preprocessing: Preprocessing = INCEPTION
    stem_width: int = _STEM_WIDTH
    """Channels of the first convolution; every other width scales in proportion."""


@dataclasses.dataclass(frozen=True)
class _Conv:
    """Convolution, BatchNorm and ReLU; `averaged` adds a 3x3 average pool in front."""

    name: str
    width: int
    kernel_size: tuple[int, int] = _POINT
    stride: int = 1
    padded: bool = True
    averaged: bool = False


@dataclasses.dataclass(frozen=True)
class _MaxPool:
    """3x3, stride 2, unpadded."""


@dataclasses.dataclass(frozen=True)
class _Concat:
    """Branches that read one input; their outputs are concatenated."""

    branches: list[list[_Step]]


type _Step = _Conv | _MaxPool | _Concat


def _build_chain(name: str, width: int, *rest: tuple[int, tuple[int, int]]) -> list[_Step]:
    """A 1x1 convolution to `width`, then one for each (width, kernel size) in `rest`."""
    specs = [(width, _POINT), *rest]
    return [_Conv(f"{name}.{index}", *spec) for index, spec in enumerate(specs)]


def _build_unpadded(name: str, width: int, stride: int) -> _Conv:
    return _Conv(name, width, _SQUARE, stride, padded=False)


def _build_fork(name: str) -> _Concat:
    return _Concat([[_Conv(f"{name}a", 256, (1, 3))], [_Conv(f"{name}b", 256, (3, 1))]])


def _build_block(
    index: int, point_width: int, branch1: list[_Step], branch2: list[_Step], pool_width: int
) -> _Concat:
    """The structure that blocks A, B and C share."""
    branch3 = _Conv(f"{index}.branch3.1", pool_width, averaged=True)
    return _Concat([[_Conv(f"{index}.branch0", point_width)], branch1, branch2, [branch3]])


def _list_stem_steps() -> Iterator[_Step]:
    yield from (_build_unpadded("0", 32, 2), _build_unpadded("1", 32, 1), _Conv("2", 64, _SQUARE))
    yield _Concat([[_MaxPool()], [_build_unpadded("3.conv", 96, 2)]])
    branch0 = [*_build_chain("4.branch0", 64), _build_unpadded("4.branch0.1", 96, 1)]
    branch1 = _build_chain("4.branch1", 64, (64, _ROW), (64, _COLUMN))
    yield _Concat([branch0, [*branch1, _build_unpadded("4.branch1.3", 96, 1)]])
    yield _Concat([[_build_unpadded("5.conv", 192, 2)], [_MaxPool()]])


def _list_block_steps() -> Iterator[_Step]:
    for index in range(6, 10):  # Inception-A
        branch1 = _build_chain(f"{index}.branch1", 64, (96, _SQUARE))
        branch2 = _build_chain(f"{index}.branch2", 64, (96, _SQUARE), (96, _SQUARE))
        yield _build_block(index, 96, branch1, branch2, 96)
    branch1 = _build_chain("10.branch1", 192, (224, _SQUARE))  # Reduction-A
    branch1.append(_build_unpadded("10.branch1.2", 256, 2))
    yield _Concat([[_build_unpadded("10.branch0", 384, 2)], branch1, [_MaxPool()]])
    for index in range(11, 18):  # Inception-B
        branch1 = _build_chain(f"{index}.branch1", 192, (224, _ROW), (256, _COLUMN))
        branch2 = _build_chain(
            f"{index}.branch2", 192, (192, _COLUMN), (224, _ROW), (224, _COLUMN), (256, _ROW)
        )
        yield _build_block(index, 384, branch1, branch2, 128)
    branch0 = [*_build_chain("18.branch0", 192), _build_unpadded("18.branch0.1", 192, 2)]
    branch1 = _build_chain("18.branch1", 256, (256, _ROW), (320, _COLUMN))  # Reduction-B
    yield _Concat([branch0, [*branch1, _build_unpadded("18.branch1.3", 320, 2)], [_MaxPool()]])
    for index in range(19, 22):  # Inception-C
        branch1 = [_Conv(f"{index}.branch1_0", 384), _build_fork(f"{index}.branch1_1")]
        branch2 = [
            _Conv(f"{index}.branch2_0", 384),
            _Conv(f"{index}.branch2_1", 448, (3, 1)),
            _Conv(f"{index}.branch2_2", 512, (1, 3)),
            _build_fork(f"{index}.branch2_3"),
        ]
        yield _build_block(index, 256, branch1, branch2, 256)


_STEPS = [*_list_stem_steps(), *_list_block_steps()]


@keras.saving.register_keras_serializable(package="wsuic_tf")
class InceptionV4(ConfiguredModel[InceptionConfig]):
    """Pixels [B, H, W, 3] in 0..255 -> a list of one map, [B, 8, 8, 1536] at 299 pixels."""

    min_image_size = 75

    def __init__(
        self,
        architecture: InceptionConfig | dict[str, Any],
        name: str = "inception_v4",
        **kwargs: Any,
    ) -> None:
        super().__init__(InceptionConfig.model_validate(architecture), name=name, **kwargs)
        convs: dict[str, ConvNorm] = {}
        self.widths = (self._create_convs(_STEPS, 3, convs),)
        self.convs = convs
        """By timm's name, without its `features.` prefix."""

    def call(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        inputs = self.architecture.preprocessing.normalize_pixels(pixels, self.compute_dtype)
        return apply_to_padded_batch(lambda batch: [self._apply_steps(_STEPS, batch)], inputs)

    def embed_images(self, pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The last map's mean [B, D], and that map."""
        [feature_map] = self(pixels)
        return compute_spatial_mean(feature_map), feature_map

    def _create_convs(self, steps: list[_Step], width: int, convs: dict[str, ConvNorm]) -> int:
        """Adds the layers of `steps` to `convs`. Maps their input `width` to their output's."""
        for step in steps:
            if isinstance(step, _Concat):
                width = sum(self._create_convs(branch, width, convs) for branch in step.branches)
            elif isinstance(step, _Conv):
                output_width = step.width * self.architecture.stem_width // _STEM_WIDTH
                convs[step.name] = ConvNorm(
                    (*step.kernel_size, width, output_width),
                    stride=step.stride,
                    padded=step.padded,
                    **get_sublayer_options(self, f"block{step.name.replace('.', '_')}"),
                )
                width = output_width
        return width

    def _apply_steps(self, steps: list[_Step], feature_map: tf.Tensor) -> tf.Tensor:
        for step in steps:
            if isinstance(step, _Concat):
                outputs = [self._apply_steps(branch, feature_map) for branch in step.branches]
                feature_map = tf.concat(outputs, axis=-1)
            elif isinstance(step, _MaxPool):
                feature_map = tf.nn.max_pool2d(feature_map, 3, 2, "VALID")
            else:
                feature_map = self.convs[step.name](feature_map)
                if step.averaged:  # The pool commutes with a 1x1 kernel, whose output is narrower.
                    feature_map = tf.nn.avg_pool2d(feature_map, 3, 1, "SAME")
                feature_map = tf.nn.relu(feature_map)
        return feature_map
