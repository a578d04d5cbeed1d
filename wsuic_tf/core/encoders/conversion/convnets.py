"""timm's Inception-v4 and ResNet checkpoints."""

import numpy as np

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.encoders.conversion.assignment import assign_weights
from wsuic_tf.core.encoders.convolution import ConvNorm, fold_batch_norm
from wsuic_tf.core.encoders.inception import InceptionConfig, InceptionV4
from wsuic_tf.core.encoders.preprocessing import Preprocessing
from wsuic_tf.core.encoders.resnet import STAGE_COUNT, ResNet, ResNetConfig

_INCEPTION_EPSILON, _RESNET_EPSILON = 1e-3, 1e-5


def convert_inception(
    checkpoint: Checkpoint, preprocessing: Preprocessing, precision: str
) -> InceptionV4:
    stem_width = checkpoint.get_shape("features.0.conv.weight")[0]
    config = InceptionConfig(preprocessing=preprocessing, stem_width=stem_width)
    model = InceptionV4(config, dtype=precision, trainable=False)
    for name, layer in model.convs.items():
        keys = f"features.{name}.conv", f"features.{name}.bn"
        _assign_conv_norm(layer, checkpoint, *keys, _INCEPTION_EPSILON)
    return model


def convert_resnet(
    checkpoint: Checkpoint,
    preprocessing: Preprocessing,
    precision: str,
    last_stride: int = 2,
    trainable_stages: int = 0,
) -> ResNet:
    """The depth and the widths are read from the shapes of the weights."""
    stages = [f"layer{index + 1}" for index in range(STAGE_COUNT)]

    def get_widths(conv: str) -> list[int]:
        return [checkpoint.get_shape(f"{stage}.0.{conv}.weight")[0] for stage in stages]

    has_bottlenecks = "layer1.0.conv3.weight" in checkpoint
    config = ResNetConfig(
        preprocessing=preprocessing,
        stem_width=checkpoint.get_shape("conv1.weight")[0],
        block_counts=[checkpoint.count_layers(f"{stage}.{{}}.conv1.weight") for stage in stages],
        stage_widths=get_widths("conv3" if has_bottlenecks else "conv2"),
        bottleneck_widths=get_widths("conv2") if has_bottlenecks else None,
        last_stride=last_stride,
        trainable_stages=trainable_stages,
    )
    model = ResNet(config, dtype=precision, trainable=trainable_stages > 0)
    layers = [(model.stem, "conv1", "bn1")]
    for stage, blocks in zip(stages, model.stages, strict=True):
        for block_index, block in enumerate(blocks):
            prefix = f"{stage}.{block_index}"
            for index, layer in enumerate(block.convs, 1):
                layers.append((layer, f"{prefix}.conv{index}", f"{prefix}.bn{index}"))
            if block.shortcut is not None:
                layers.append((block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1"))
    for layer, conv_key, norm_key in layers:
        _assign_conv_norm(layer, checkpoint, conv_key, norm_key, _RESNET_EPSILON)
    return model


def _assign_conv_norm(
    layer: ConvNorm, checkpoint: Checkpoint, conv_key: str, norm_key: str, epsilon: float
) -> None:
    arrays = {
        "kernel": checkpoint[f"{conv_key}.weight"].transpose(2, 3, 1, 0),
        "scale": checkpoint[f"{norm_key}.weight"],
        "offset": checkpoint[f"{norm_key}.bias"],
        "mean": checkpoint[f"{norm_key}.running_mean"],
        "deviation": np.sqrt(checkpoint[f"{norm_key}.running_var"] + epsilon),
    }
    if layer.folded:
        kernel, bias = fold_batch_norm(**arrays)
        arrays = {"kernel": kernel, "bias": bias}
    assign_weights(layer, checkpoint, **arrays)
