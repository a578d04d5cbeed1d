"""Runs the concept networks of a finished job on new images: objects, masks and relations."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from wsuic_tf.core.distribution.context import DistributionContext
from wsuic_tf.core.encoders.loading import EncoderSource
from wsuic_tf.core.io.arrays import Batch
from wsuic_tf.core.io.batching import map_batches_isolating_errors
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.io.weights import load_weights
from wsuic_tf.core.jobs.encoder_revisions import apply_encoder_revisions, resolve_encoder_revisions
from wsuic_tf.core.jobs.stage_metadata import has_stage_metadata, read_stage_metadata
from wsuic_tf.core.pixels.decoding import decode_image, decode_upright_size, trace_decoder
from wsuic_tf.core.pixels.normalization import ImageSource, read_image
from wsuic_tf.core.settings import EncoderConfig
from wsuic_tf.core.training.multilabel import MultiLabelHead
from wsuic_tf.object_recognition.appearance import AppearanceProjection, build_grid_nodes
from wsuic_tf.object_recognition.backbones import can_localize
from wsuic_tf.object_recognition.classifier import CamClassifier
from wsuic_tf.object_recognition.images import ImageRunner, Sample
from wsuic_tf.object_recognition.instance_finder import (
    PROJECTION_FILE,
    InstanceFinder,
    Segmentation,
)
from wsuic_tf.object_recognition.settings import ClassifierConfig, InstancesConfig
from wsuic_tf.recognition.results import Recognition
from wsuic_tf.relation_recognition.inference import Relation, RelationPredictor

_BATCH_SIZE = 32
_BACKBONE = "backbone"
"""In place of an encoder's identity: the pooled features of the instance finder's ResNet."""

type _Resolution = int | None
"""The side of a square, or None for the classifier's `longest_side`."""


class _DecodedImage(NamedTuple):
    data: bytes
    size: tuple[int, int]
    pixels: dict[_Resolution, np.ndarray]


class _BatchEncoder:
    def __init__(self, source: EncoderSource, distribution: DistributionContext) -> None:
        encoder = source.load_encoder(distribution.precision)
        self._image_size, self._jit_compile = source.image_size, distribution.jit_compile
        self._encode = tf.function(
            lambda pixels: encoder(pixels),
            [tf.TensorSpec([None, self._image_size, self._image_size, 3], tf.uint8)],
            autograph=False,
            jit_compile=self._jit_compile,
        )

    def encode_images(self, images: list[_DecodedImage]) -> Batch:
        """`pooled` [B, D] and `grid` [B, N, D]."""
        pixels = [image.pixels[self._image_size] for image in images]
        if self._jit_compile:  # XLA compiles once per batch size.
            pixels += pixels[-1:] * (_BATCH_SIZE - len(pixels))
        outputs = self._encode(np.stack(pixels))
        return {name: values.numpy()[: len(images)] for name, values in outputs.items()}


class Recogniser:
    """Runs whichever of the concept stages a job has finished; it needs the classifier.

    Without the `instances` stage, masks come directly from the activation maps. Each image is
    decoded once per resolution, and passes once through each distinct network.
    """

    def __init__(
        self,
        job_dir: str | Path,
        precision: str = "auto",
        *,
        distribution: DistributionContext | None = None,
    ) -> None:
        """`distribution` is that of a running job, and replaces `precision`."""
        self._job_dir = job_dir = expand_path(job_dir)
        if not has_stage_metadata(job_dir / "classifier"):
            raise UserError(
                f"{job_dir} holds no trained classifier; give the job directory of `wsuic train` "
                "with a recipe that learns from object labels (an export has none)"
            )
        self._distribution = distribution or DistributionContext.create_local(precision)
        config, attributes = read_stage_metadata(job_dir / "classifier", ClassifierConfig)
        config = config.model_copy(update={"encoder": self._pin_revision(config.encoder)})
        self.names: list[str] = attributes["names"]
        self._threshold = attributes["threshold"]
        self._head = MultiLabelHead.load(
            job_dir / "classifier", attributes["feature_dim"], len(self.names)
        )
        self._read_size = trace_decoder(decode_upright_size)
        self._decoders: dict[_Resolution, Callable[[bytes], np.ndarray]] = {}
        self._encoders: dict[str, _BatchEncoder] = {}
        self._backbone_identity: str | None = None
        self._finder = self._relations = self._relation_features = None
        source = EncoderSource(config.encoder)
        self._head_input, self._uses_grid_nodes = config.head_input, False
        if can_localize(config):
            self._finder = self._load_finder(config, source)
        self._object_features = _BACKBONE if config.trainable_stages else self._add_encoder(source)
        if has_stage_metadata(job_dir / "relations"):
            self._relations = RelationPredictor(job_dir, self._distribution)
            if self._relations.head is not None:
                encoder = self._pin_revision(self._relations.config.encoder)
                self._relation_features = self._add_encoder(EncoderSource(encoder))

    def _pin_revision(self, encoder: EncoderConfig) -> EncoderConfig:
        """A stage that stored no revision gets the one that the job was trained with."""
        if encoder.revision:
            return encoder
        return apply_encoder_revisions(encoder, resolve_encoder_revisions(encoder, [self._job_dir]))

    def _load_finder(self, config: ClassifierConfig, source: EncoderSource) -> InstanceFinder:
        job_dir, precision = self._job_dir, self._distribution.precision
        classifier = CamClassifier.create(
            config, len(self.names), precision, job_dir / "classifier"
        )
        runner = ImageRunner(config, self._distribution)
        self._finder_resolution = runner.image_size
        self._decoders[runner.image_size] = runner.read_pixels
        instances, projection = InstancesConfig(source="cams"), None
        if has_stage_metadata(job_dir / "instances"):
            instances, attributes = read_stage_metadata(job_dir / "instances", InstancesConfig)
            nodes = attributes.get("nodes", "crops")
            self._uses_grid_nodes = nodes == "grid"
            if nodes == "crops":
                widths = classifier.backbone.widths[1:]
                projection = AppearanceProjection(widths, instances.node_channels)
                load_weights(projection, job_dir / "instances" / PROJECTION_FILE)
        is_encoder = runner.image_size == source.image_size and config.last_stride == 2
        needs_grid = config.multiple_instance or self._uses_grid_nodes
        if is_encoder and not needs_grid and not config.trainable_stages:
            self._backbone_identity = source.identity
        # The finder selects the classes itself if the head was trained on its backbone's features.
        selects_classes = config.trainable_stages or self._backbone_identity
        threshold = self._threshold if selects_classes else None
        return InstanceFinder(job_dir, classifier, config, instances, runner, projection, threshold)

    def _add_encoder(self, source: EncoderSource) -> str:
        """Returns the key of these features, and loads the encoder unless they are available."""
        if source.identity == self._backbone_identity:
            return _BACKBONE
        if source.identity not in self._encoders:
            self._encoders[source.identity] = _BatchEncoder(source, self._distribution)
        if (size := source.image_size) not in self._decoders:
            self._decoders[size] = trace_decoder(functools.partial(decode_image, size=size))
        return source.identity

    def recognise(self, image: ImageSource) -> Recognition:
        """Takes a path, encoded bytes, a PIL image or an array."""
        (outcome,) = self.outcomes([image])
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def outcomes(self, images: Iterable[ImageSource]) -> Iterator[Recognition | UserError]:
        """Yields each image's recognition, or the error that reading it raised. It batches."""
        return map_batches_isolating_errors(
            self._decode_image, self._recognise_batch, images, _BATCH_SIZE
        )

    def _decode_image(self, image: ImageSource) -> _DecodedImage:
        data = read_image(image)
        try:
            height, width = self._read_size(data).tolist()
            pixels = {resolution: decode(data) for resolution, decode in self._decoders.items()}
        except tf.errors.InvalidArgumentError:
            name = image if isinstance(image, str | os.PathLike) else "the image"
            raise UserError(f"{name} is damaged and cannot be decoded") from None
        return _DecodedImage(data, (height, width), pixels)

    def _select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return np.argsort(-probabilities)[: np.sum(probabilities > self._threshold)]

    def _compute_probabilities(self, features: dict[str, Batch]) -> np.ndarray:
        return self._head.compute_probabilities(features[self._object_features][self._head_input])

    def _segment_images(
        self, images: list[_DecodedImage], scores: np.ndarray | None
    ) -> list[Segmentation]:
        """`scores` [B, C] are the head's probabilities, unless the finder computes them."""
        no_classes = [np.zeros(0, np.int32)] * len(images)
        class_ids = no_classes if scores is None else list(map(self._select_classes, scores))
        if self._finder is None:
            no_cams = np.zeros((0, 1, 1), np.float32)
            return [Segmentation(np.zeros(0), ids, no_cams, [], None) for ids in class_ids]
        pixels = (image.pixels[self._finder_resolution] for image in images)
        rows = [None] * len(images) if scores is None else list(scores)
        return list(self._finder.segment_images(map(Sample, pixels, class_ids, rows, strict=True)))

    def _predict_relations(
        self, result: Segmentation, features: dict[str, Batch], index: int
    ) -> list[Relation]:
        if self._relations is None:
            return []
        nodes, key = result.nodes, self._relation_features
        if self._uses_grid_nodes:
            grid = features[self._object_features]["grid"][index]
            nodes = build_grid_nodes(result.instances, grid)
        pooled = features[key]["pooled"][index] if key else None
        return self._relations.predict_relations(nodes, pooled)

    def _recognise_batch(self, images: list[_DecodedImage]) -> Iterator[Recognition]:
        features = {key: encoder.encode_images(images) for key, encoder in self._encoders.items()}
        is_encoded = self._object_features in features
        scores = self._compute_probabilities(features) if is_encoded else None
        segmentations = self._segment_images(images, scores)
        features[_BACKBONE] = {"pooled": np.stack([result.pooled for result in segmentations])}
        if scores is None:
            scores = self._compute_probabilities(features)
        for index, (image, result) in enumerate(zip(images, segmentations, strict=True)):
            relations = self._predict_relations(result, features, index)
            objects = {self.names[i]: float(scores[index, i]) for i in result.class_ids}
            instances = [(self.names[instance.label], instance) for instance in result.instances]
            yield Recognition(image.data, image.size, objects, result.cams, instances, relations)
