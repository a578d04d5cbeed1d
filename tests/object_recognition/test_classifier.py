"""The CAM classifier, its fine-tuning, and the appearance projection."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.recognition.harness import (
    SGD_SETTINGS,
    assert_keras_round_trip,
    assert_xla_matches_uncompiled,
    create_labeled_images,
)
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.object_recognition import backbones
from wsuic_tf.object_recognition.appearance import AppearanceProjection
from wsuic_tf.object_recognition.classifier import (
    CamClassifier,
    compute_prototype_similarity,
    create_fine_tuning_task,
    trace_embedder,
)
from wsuic_tf.object_recognition.images import ImageRunner
from wsuic_tf.object_recognition.settings import ClassifierConfig

PIXELS = np.random.default_rng(0).integers(256, size=(6, 40, 48, 3), dtype=np.uint8)


class SubsamplingBackbone(keras.Layer):
    """Its one feature map is every eighth pixel."""

    widths = (3,)

    def call(self, pixels):
        return [tf.cast(pixels, tf.float32)[:, ::8, ::8]]


@pytest.mark.parametrize(
    ("mirror", "expected"),
    [
        # Class 0 scores 2 * red - green = [8, -2], and class 1 green = [0, 4]. ReLU precedes the
        # upsampling, which puts the two cells at columns 0 and 2.
        (False, [[0, 0.5, 1, 1], [1, 0.5, 0, 0]]),
        # Mirrored, the pixels at columns 15 and 7 score [0, 2] and [0, 0], which adds [2, 2, 1, 0].
        (True, [[0, 0.5, 1, 1], [1, 0.6, 0.1, 0]]),
    ],
)
def test_cam_values_match_worked_example(mirror, expected):
    pixels = np.zeros((1, 1, 16, 3), np.uint8)
    pixels[0, 0, [0, 7, 8]] = (4, 0, 0), (1, 0, 0), (1, 4, 0)
    classifier = CamClassifier(SubsamplingBackbone(), 2, cam_mirror=mirror)
    classifier.head.logits.kernel.assign([[2, 0], [-1, 1], [0, 0]])
    classifier.head.logits.bias.assign([9, -9])  # A CAM has no bias.
    cams = classifier.compute_cams(tf.constant(pixels), tf.constant([[1, 0]]))
    np.testing.assert_allclose(cams[0, :, 0], expected, atol=1e-5)


def test_prototype_extends_peak_to_cells_with_similar_features():
    # After centring, the cells point along (1, 0), (0.6, 0.8), (-1, 0) and (-0.6, -0.8).
    features = tf.constant([[[[5, 0], [3, 4], [-5, 0], [-3, -4]]]], tf.float32) + 7
    weights = tf.constant([[[[2.0], [0], [0], [0]]]])
    similarity = compute_prototype_similarity(weights, features)
    np.testing.assert_allclose(similarity[0, 0, :, 0], [2, 1.2, 0, 0], atol=1e-6)


def test_contrast_is_relative_gradient_magnitude():
    maps = tf.constant([[[[0, 0], [0, 0], [3, 4], [3, 4]]]], tf.float32)
    np.testing.assert_allclose(backbones.compute_contrast(maps)[0, 0, :, 0], [0, 2, 2, 0], 1e-5)


def test_backbone_is_loaded_at_configured_revision(monkeypatch):
    monkeypatch.setattr(backbones, "load_resnet", lambda *_, revision: revision)
    config = ClassifierConfig(encoder={"name": "timm/resnet18.a1_in1k", "revision": "abc"})
    assert backbones.load_backbone(config, "float32") == "abc"


def test_classifier_round_trips_through_keras_file(tmp_path, tiny_resnet):
    config = ClassifierConfig(encoder={"name": str(tiny_resnet)}, trainable_stages=1)
    classifier = CamClassifier.create(config, 3, "float32")
    assert_keras_round_trip(classifier, PIXELS[:1], tmp_path, "resnet")


def test_fine_tuning_step_compiles_with_xla(tmp_path, tiny_resnet, monkeypatch):
    settings = {"trainable_stages": 1, "crop_size": 32, "lr": 0.5, "backbone_lr": 0.5}
    config = ClassifierConfig(encoder={"name": str(tiny_resnet)}, **settings, **SGD_SETTINGS)
    images = [tf.io.encode_png(pixels).numpy() for pixels in PIXELS]
    labeled = create_labeled_images(np.eye(6, 2) + np.eye(6, 2, -3), images)

    def train(job):
        runner = ImageRunner(config, job.distribution)
        classifier = CamClassifier.create(config, 2, "float32")
        kernel = classifier.backbone.trainable_weights[0]
        initial_kernel, embed_images = kernel.numpy(), trace_embedder(classifier, runner)
        task = create_fine_tuning_task(classifier, labeled, runner, embed_images, config)
        train_task(job, "stage", lambda: task, config)
        assert np.abs(kernel.numpy() - initial_kernel).max() > 1e-3

    assert_xla_matches_uncompiled(train, "stage", tmp_path, monkeypatch)


def test_projection_whitens_features_and_round_trips(tmp_path):
    random = np.random.default_rng(0)
    features = [random.normal(3, [1, 5, 9], (20, n, n, 3)).astype(np.float32) for n in (4, 2)]
    projection = AppearanceProjection((3, 3), 2)
    projection.adapt([maps.reshape(-1, 3) for maps in features])
    outputs = projection(features).numpy()
    assert outputs.shape == (20, 4, 4, 4)
    for cells in (outputs[..., :2].reshape(-1, 2), outputs[:, ::2, ::2, 2:].reshape(-1, 2)):
        np.testing.assert_allclose(cells.T @ cells / len(cells), np.eye(2), atol=0.01)
    assert_keras_round_trip(projection, features, tmp_path, "c3_conv")
