"""Object inference: from pixels to classes, activation maps, instances and graph nodes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from wsuic_tf.core.encoders.convolution import compute_spatial_mean
from wsuic_tf.core.io.examples import Row
from wsuic_tf.object_recognition.appearance import AppearanceProjection, build_nodes
from wsuic_tf.object_recognition.backbones import Backbone, load_backbone
from wsuic_tf.object_recognition.classifier import CamClassifier
from wsuic_tf.object_recognition.images import ImageRunner, Sample, Tensors
from wsuic_tf.object_recognition.instances import Instance, extract_instances, propagate_instances
from wsuic_tf.object_recognition.irnet import Irnet
from wsuic_tf.object_recognition.settings import ClassifierConfig, InstancesConfig

PROJECTION_FILE = "projection.safetensors"


class Segmentation(NamedTuple):
    pooled: np.ndarray
    """float32 [D]: the input of the classifier's head."""
    class_ids: np.ndarray
    """[P]."""
    cams: np.ndarray
    """float32 [P, h, w]."""
    instances: list[Instance]
    nodes: Row | None
    """From `build_nodes`, if the finder has a projection."""


def get_frozen_backbone(classifier: CamClassifier, config: ClassifierConfig) -> Backbone:
    """IRNet reads the pretrained network, which is the classifier's unless that was fine-tuned."""
    if not config.trainable_stages:
        return classifier.backbone
    return load_backbone(config, classifier.backbone.dtype_policy.name, frozen=True)


class InstanceFinder:
    """With a frozen backbone and one CAM scale, each image passes through it once."""

    def __init__(
        self,
        job_dir: Path,
        classifier: CamClassifier,
        classifier_config: ClassifierConfig,
        config: InstancesConfig,
        runner: ImageRunner,
        projection: AppearanceProjection | None = None,
        threshold: float | None = None,
    ) -> None:
        """With `threshold`, the classes whose probability exceeds it replace each sample's."""
        self._classifier, self._config, self._runner = classifier, config, runner
        self._projection, self._threshold = projection, threshold
        self._irnet = None
        if config.source == "irnet":
            self._irnet_backbone = get_frozen_backbone(classifier, classifier_config)
            self._irnet = Irnet.load(job_dir / "irnet", self._irnet_backbone.widths)
        self._run = runner.trace_network(self._run_networks, compilable=False)

    def _run_networks(self, pixels: tf.Tensor, class_ids: tf.Tensor) -> Tensors:
        """Selecting classes gives a data-dependent shape, so XLA compiles the parts around it."""
        compile_network, classifier = self._runner.compile_network, self._classifier
        features = compile_network(lambda images: classifier.backbone(images))(pixels)
        outputs = {"pooled": compute_spatial_mean(features[-1])}
        if self._threshold is not None:
            probabilities = tf.sigmoid(classifier.head(outputs["pooled"]))
            counts = tf.math.count_nonzero(probabilities > self._threshold, -1, dtype=tf.int32)
            padded_count = self._runner.pad_class_count(tf.reduce_max(counts))
            _, class_ids = tf.math.top_k(
                probabilities, tf.minimum(padded_count, classifier.class_count)
            )
            outputs |= {"class_ids": class_ids, "class_count": counts}
            outputs["probabilities"] = probabilities
        return outputs | compile_network(self._compute_maps)(pixels, class_ids, features)

    def _compute_maps(
        self, pixels: tf.Tensor, class_ids: tf.Tensor, features: list[tf.Tensor]
    ) -> Tensors:
        maps = {"cams": self._classifier.compute_cams(pixels, class_ids, features)}
        if self._projection is not None:
            maps["appearance"] = self._projection(features[1:])
        if self._irnet is not None:
            if self._irnet_backbone is not self._classifier.backbone:
                features = self._irnet_backbone(pixels)
            maps |= self._irnet(features)
            if self._classifier.cam_mirror:
                mirrored = self._irnet.boundary(self._irnet_backbone(tf.reverse(pixels, [2])))
                maps["boundary"] = (maps["boundary"] + tf.reverse(mirrored, [2])) / 2
            maps["boundary"] = tf.sigmoid(maps["boundary"])
        return maps

    def segment_images(self, samples: Iterable[Sample]) -> Iterator[Segmentation]:
        config = self._config
        for (pixels, class_ids, probabilities), outputs in self._run(samples):
            if self._threshold is not None:
                class_ids = outputs["class_ids"][: outputs["class_count"]]
                probabilities = outputs["probabilities"]
            cams, shape = outputs["cams"][: len(class_ids)], pixels.shape[:2]
            if self._irnet is None:
                instances = extract_instances(cams, class_ids, shape, config, probabilities)
            else:
                fields = outputs["boundary"], outputs["displacement"]
                instances = propagate_instances(
                    cams, class_ids, *fields, shape, config, probabilities
                )
            nodes = None
            if self._projection is not None:
                nodes = build_nodes(instances, outputs["appearance"], shape, config.node_size)
            yield Segmentation(outputs["pooled"], class_ids, cams, instances, nodes)
