"""IRNet's training task: augmented crops with pixel labels, and losses over pairs of cells."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.training.task import Mean, OptimizerSpec, Task, Terms, TrainingStep
from wsuic_tf.object_recognition.affinities import compute_affinities, list_offsets, slice_at_offset
from wsuic_tf.object_recognition.augmentation import (
    Crop,
    label_components,
    paste_object_copy,
    scale_to_range,
)
from wsuic_tf.object_recognition.backbones import Backbone
from wsuic_tf.object_recognition.irnet import Irnet
from wsuic_tf.object_recognition.pixel_labels import BACKGROUND, IGNORED
from wsuic_tf.object_recognition.settings import IrnetConfig

_LOSS_WEIGHTS = {
    "same_object": 0.25,
    "same_background": 0.25,
    "different": 0.5,
    "object_displacement": 0.5,
    "background_displacement": 0.5,
}
_EPSILON = 1e-5


def compute_pair_losses(
    boundary: tf.Tensor, displacement: tf.Tensor, labels: tf.Tensor, config: IrnetConfig
) -> Terms:
    """IRNet's five means over pairs of cells.

    `boundary` [B, h, w] holds probabilities, `displacement` is [B, h, w, 2], `labels` [B, h, w].
    """
    radius, softness = config.pair_radius, config.displacement_softness
    offsets = list_offsets(radius)

    def compute_error_sizes(errors: tf.Tensor) -> tf.Tensor:
        sizes = tf.sqrt(tf.square(errors) + softness**2) - softness if softness else tf.abs(errors)
        return tf.reduce_mean(sizes, axis=-1)

    def slice_pairs(grids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        targets = tf.stack([slice_at_offset(grids, offset, radius) for offset in offsets])
        return slice_at_offset(grids, (0, 0), radius), targets

    source, target = slice_pairs(tf.cast(labels, tf.float32))  # GPUs keep int32 on the host.
    is_same = source == target
    is_object, is_background = is_same & (source > BACKGROUND), is_same & (source == BACKGROUND)
    is_different = ~is_same & (source != IGNORED) & (target != IGNORED)

    affinity = tf.stack(compute_affinities(boundary, radius, lambda cells: tf.reduce_max(cells, 0)))
    same_losses = -tf.math.log(affinity + _EPSILON)
    differences = tf.subtract(*slice_pairs(displacement))
    object_errors = differences - tf.constant(offsets, tf.float32)[:, None, None, None]
    return {
        "same_object": Mean.from_values(same_losses, is_object),
        "same_background": Mean.from_values(same_losses, is_background),
        "different": Mean.from_values(-tf.math.log(1 + _EPSILON - affinity), is_different),
        "object_displacement": Mean.from_values(compute_error_sizes(object_errors), is_object),
        "background_displacement": Mean.from_values(
            compute_error_sizes(differences), is_background
        ),
    }


def create_irnet_stream(
    example_count: int,
    read_example: Callable[[int], Row],
    decode_pixels: Callable[[tf.Tensor], tf.Tensor],
    config: IrnetConfig,
) -> Stream:
    """Batches of `pixels` and `labels`, from examples with an encoded `image` and its `labels`."""

    def read_examples(indices: np.ndarray) -> Iterator[Row]:
        for example in map(read_example, indices):
            if config.paste_share:
                example = {**example, "components": label_components(example["labels"])}
            yield example

    def augment_example(example: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        image, uniforms = decode_pixels(example["image"]), example["uniforms"]
        zoom = scale_to_range(uniforms[3], config.rescale)
        crop = Crop.sample(image, config.crop_size, zoom, uniforms)
        pixels, labels = crop.extract_pixels(image), crop.extract_cells(example["labels"])
        if not config.paste_share:
            return pixels, labels
        components = crop.extract_cells(tf.cast(example["components"], tf.int32))
        return tf.cond(
            (uniforms[4] < config.paste_share) & tf.reduce_any(components > 0),
            lambda: paste_object_copy(pixels, labels, components, uniforms[5:]),
            lambda: (pixels, labels),
        )

    def augment_batch(batch: Batch, rng: BatchRng) -> Batch:
        examples = batch | {"uniforms": rng.sample_uniform(8)}
        pixels, labels = tf.map_fn(augment_example, examples, fn_output_signature=(tf.uint8,) * 2)
        return {"pixels": pixels, "labels": labels}

    return Stream(np.arange(example_count), read_examples, augment_batch)


def create_irnet_task(backbone: Backbone, stream: Stream, config: IrnetConfig) -> Task:
    """Trains both heads on a frozen `backbone`."""
    irnet = Irnet(backbone.widths, config.boundary_width, config.displacement_width)

    def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
        outputs = irnet(backbone(batch["pixels"]))
        boundary = tf.sigmoid(outputs["boundary"])
        return compute_pair_losses(boundary, outputs["displacement"], batch["labels"], config)

    optimizers = [
        OptimizerSpec(irnet.boundary.trainable_weights, config.lr),
        OptimizerSpec(irnet.displacement.trainable_weights, config.displacement_lr),
    ]
    return Task({"irnet": irnet}, {"images": stream}, compute_losses, _LOSS_WEIGHTS, optimizers)
