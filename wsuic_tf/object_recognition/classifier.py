"""The multi-label classifier on its backbone: class activation maps, and fine-tuning."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from wsuic_tf.core.data.input_pipeline import Stream
from wsuic_tf.core.distribution.rng import BatchRng
from wsuic_tf.core.encoders.convolution import compute_spatial_mean
from wsuic_tf.core.encoders.resnet import ResNet
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.layers.model import ConfiguredModel, register_model
from wsuic_tf.core.training.multilabel import (
    LabeledImages,
    MultiLabelHead,
    compute_multilabel_loss,
)
from wsuic_tf.core.training.task import OptimizerSpec, Task, Terms, TrainingStep
from wsuic_tf.object_recognition.augmentation import Crop, scale_to_range
from wsuic_tf.object_recognition.backbones import Backbone, load_backbone
from wsuic_tf.object_recognition.images import ImageRunner, Sample
from wsuic_tf.object_recognition.layers import (
    compute_grid_size,
    get_spatial_size,
    resize_pixels,
    upsample_features,
)
from wsuic_tf.object_recognition.settings import ClassifierConfig

type Embedder = Callable[[RecordTable, Iterable[int]], np.ndarray]
"""A table of images and row indices [N] to the head's input [N, D]."""

_LONGEST_SIDE_RANGE = (0.625, 1.25)
"""Of a training image, in units of `crop_size`: IRNet's 320 to 640 pixels for 512."""
_ADAPT_IMAGE_COUNT = 64


def compute_prototype_similarity(weights: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    """[B, h, w, P]: each cell's similarity to the sum of `features` [B, h, w, D] under `weights`.

    A classifier responds to an object's most distinctive part. Within one image, the rest of the
    object resembles that part more than the background does.
    """
    features = tf.cast(features, tf.float32)
    directions = tf.math.l2_normalize(features - compute_spatial_mean(features)[:, None, None], -1)
    prototypes = tf.einsum("bhwp,bhwd->bpd", weights, directions)
    return tf.nn.relu(tf.einsum("bhwd,bpd->bhwp", directions, prototypes))


@register_model
class CamClassifier(ConfiguredModel):
    """A backbone and a linear head: pixels [B, H, W, 3] to logits [B, C]."""

    def __init__(
        self,
        backbone: Backbone,
        class_count: int,
        cam_scales: Sequence[float] = (1.0,),
        cam_mirror: bool = False,
        name: str = "cam_classifier",
        *,
        cam_prototypes: bool = False,
        multiple_instance: bool = False,
    ) -> None:
        arguments = {"class_count": class_count, "cam_scales": cam_scales, "cam_mirror": cam_mirror}
        arguments |= {"cam_prototypes": cam_prototypes, "multiple_instance": multiple_instance}
        super().__init__(arguments, name=name, autocast=False)
        self.class_count, self.cam_scales, self.cam_mirror = class_count, cam_scales, cam_mirror
        self.cam_prototypes, self.multiple_instance = cam_prototypes, multiple_instance
        self.backbone = backbone
        self.head = MultiLabelHead(backbone.widths[-1], class_count)

    @classmethod
    def create(
        cls,
        config: ClassifierConfig,
        class_count: int,
        precision: str,
        directory: Path | None = None,
    ) -> CamClassifier:
        """On the pretrained backbone; with `directory`, with the weights that it stores."""
        backbone = load_backbone(config, precision)
        options = {"cam_scales", "cam_mirror", "cam_prototypes", "multiple_instance"}
        classifier = cls(backbone, class_count, **config.model_dump(include=options))
        if directory:
            for name, model in classifier.get_trained_models().items():
                load_weights(model, directory / f"{name}.safetensors")
        return classifier

    def get_config(self) -> dict[str, Any]:
        backbone = keras.saving.serialize_keras_object(self.backbone)
        return super().get_config() | {"backbone": backbone}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        return super().from_config(config | {"backbone": backbone})

    def get_trained_models(self) -> dict[str, keras.Layer]:
        """What a stage stores. The frozen stages are the encoder's own, and are left out."""
        is_resnet = isinstance(self.backbone, ResNet)
        if not (stage_count := is_resnet and self.backbone.architecture.trainable_stages):
            return {"head": self.head}
        trained = keras.Layer(name="backbone")
        trained.stages = self.backbone.stages[-stage_count:]
        return {"head": self.head, "backbone": trained}

    def pool_features(self, pixels: tf.Tensor) -> tf.Tensor:
        return compute_spatial_mean(self.backbone(pixels)[-1])

    def call(self, pixels: tf.Tensor) -> tf.Tensor:
        if not self.multiple_instance:
            return self.head(self.pool_features(pixels))
        maps = self.backbone(pixels)[-1]
        return self.head(tf.reshape(maps, [tf.shape(maps)[0], -1, maps.shape[-1]]))

    def compute_cams(
        self, pixels: tf.Tensor, class_ids: tf.Tensor, features: list[tf.Tensor] | None = None
    ) -> tf.Tensor:
        """The maps [B, P, h, w] of `class_ids` [B, P], each with a maximum of 1 unless all zero.

        `features` are the backbone's maps of `pixels`, if the caller has already computed them.
        """
        kernel = self.head.logits.kernel * self.head.normalization.scale
        class_weights = tf.gather(tf.transpose(kernel), class_ids)
        size = get_spatial_size(pixels)

        def compute_activations(images: tf.Tensor) -> tf.Tensor:
            pyramid = features if images is pixels and features else self.backbone(images)
            cells = tf.cast(pyramid[-1], tf.float32)
            if self.multiple_instance:  # Unlike a ReLU's output, a patch has no natural zero.
                cells -= self.head.normalization.mean
            scores = tf.nn.relu(tf.einsum("bhwd,bpd->bhwp", cells, class_weights))
            if self.cam_prototypes:
                if self.multiple_instance:  # Proportional to each cell's share of the pooled logit.
                    scores = tf.exp(scores - tf.reduce_max(scores, axis=[1, 2], keepdims=True))
                weights = upsample_features(scores, get_spatial_size(pyramid[-2]))
                scores = compute_prototype_similarity(weights, pyramid[-2])
            return upsample_features(scores, compute_grid_size(pixels))

        maps = []
        for scale in self.cam_scales:
            sides = [tf.cast(tf.math.ceil(tf.cast(n, tf.float32) * scale), tf.int32) for n in size]
            scaled = pixels if scale == 1 else resize_pixels(pixels, sides)
            maps.append(compute_activations(scaled))
            if self.cam_mirror:
                maps.append(tf.reverse(compute_activations(tf.reverse(scaled, [2])), [2]))
        total = tf.transpose(tf.add_n(maps), [0, 3, 1, 2])
        return total / (tf.reduce_max(total, axis=[2, 3], keepdims=True) + 1e-5)


def trace_embedder(classifier: CamClassifier, runner: ImageRunner) -> Embedder:
    run = runner.trace_network(lambda pixels, _: {"pooled": classifier.pool_features(pixels)})

    def embed_images(images: RecordTable, indices: Iterable[int]) -> np.ndarray:
        samples = (Sample(runner.read_pixels(images[index]["image"])) for index in indices)
        return np.stack([outputs["pooled"] for _, outputs in run(samples)])

    return embed_images


def _create_crop_stream(labeled: LabeledImages, runner: ImageRunner, crop_size: int) -> Stream:
    def read_examples(indices: np.ndarray) -> Iterator[Row]:
        for index, targets in zip(indices, labeled.read_targets(indices), strict=True):
            yield {"image": labeled.split.images[index]["image"], "targets": targets}

    def crop_image(example: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        data, uniforms = example
        pixels = runner.decode_pixels(data)
        longest_side = crop_size * scale_to_range(uniforms[3], _LONGEST_SIDE_RANGE)
        zoom = longest_side / tf.cast(tf.reduce_max(tf.shape(pixels)[:2]), tf.float32)
        return Crop.sample(pixels, crop_size, zoom, uniforms).extract_pixels(pixels)

    def crop_batch(batch: Batch, rng: BatchRng) -> Batch:
        examples = batch["image"], rng.sample_uniform(4)
        pixels = tf.map_fn(crop_image, examples, fn_output_signature=tf.uint8)
        return {"pixels": pixels, "targets": batch["targets"]}

    return Stream(labeled.training_indices, read_examples, crop_batch)


def create_fine_tuning_task(
    classifier: CamClassifier,
    labeled: LabeledImages,
    runner: ImageRunner,
    embed_images: Embedder,
    config: ClassifierConfig,
) -> Task:
    """Trains the head and the backbone's last stages on random crops."""
    head, images = classifier.head, labeled.split.images
    head.logits.bias.assign(special.logit(labeled.frequencies))
    if config.standardise:
        head.adapt(embed_images(images, labeled.sample_indices(_ADAPT_IMAGE_COUNT)))

    def compute_losses(batch: Batch, step: TrainingStep) -> Terms:
        return {"labels": compute_multilabel_loss(classifier(batch["pixels"]), batch["targets"])}

    def predict(indices: np.ndarray) -> np.ndarray:
        return head.compute_probabilities(embed_images(images, indices))

    return Task(
        models=classifier.get_trained_models(),
        streams={"images": _create_crop_stream(labeled, runner, config.crop_size)},
        compute_losses=compute_losses,
        loss_weights={"labels": 1.0},
        optimizers=[
            OptimizerSpec(head.trainable_weights, config.lr),
            OptimizerSpec(classifier.backbone.trainable_weights, config.backbone_lr),
        ],
        validate=lambda: labeled.validate(predict),
    )
