"""IRNet's losses and training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from tests.core.training.regression import create_job
from tests.recognition.harness import (
    SGD_SETTINGS,
    assert_keras_round_trip,
    assert_xla_matches_uncompiled,
)
from wsuic_tf.core.training.loop import train_task
from wsuic_tf.object_recognition.irnet import Irnet
from wsuic_tf.object_recognition.irnet_training import (
    compute_pair_losses,
    create_irnet_stream,
    create_irnet_task,
)
from wsuic_tf.object_recognition.pixel_labels import BACKGROUND
from wsuic_tf.object_recognition.settings import IrnetConfig


class PatchBackbone(keras.Layer):
    """Gives each cell the brightness of its 5x5 neighbourhood, subsampled like a ResNet's maps."""

    widths = (25,) * 5

    def call(self, pixels):
        cells = tf.nn.avg_pool2d(tf.cast(pixels[..., :1], tf.float32) / 255, 4, 4, "VALID")
        identity = np.eye(25, dtype=np.float32).reshape(5, 5, 1, 25)
        return [tf.nn.conv2d(cells, identity, 1, "SAME")[:, ::n, ::n] for n in (1, 1, 2, 4, 8)]


def draw_square(top, left):
    """A white square of 4x4 cells on black: pixels [48, 48, 3] and labels [12, 12]."""
    mask = np.zeros((12, 12), np.uint8)
    mask[top : top + 4, left : left + 4] = 1
    return np.kron(mask[..., None], np.full((4, 4, 3), 255, np.uint8)), BACKGROUND + mask


def train_on_squares(job, **settings):
    config = IrnetConfig(crop_size=48, pair_radius=2, rescale=(1, 1), **settings)

    def read_example(index):
        pixels, labels = draw_square(*np.add(divmod(index, 4), 2))
        return {"image": tf.io.encode_png(pixels).numpy(), "labels": labels}

    stream = create_irnet_stream(16, read_example, lambda data: tf.io.decode_png(data, 3), config)
    task, _ = train_task(
        job, "irnet", lambda: create_irnet_task(PatchBackbone(), stream, config), config
    )
    return task.models["irnet"]


def test_pair_losses_match_worked_example():
    labels = tf.constant([[[2, 2, 2, 1, 1]] * 4])
    boundary = tf.fill([1, 4, 5], 0.25)
    config = IrnetConfig(pair_radius=2, displacement_softness=0)
    to_origin = -np.indices((4, 5), np.float32).transpose(1, 2, 0)[None]
    terms = compute_pair_losses(boundary, to_origin, labels, config)
    means = {name: float(mean.total / mean.size) for name, mean in terms.items()}
    assert means["same_object"] == pytest.approx(-np.log(0.75), abs=1e-4)
    assert means["different"] == pytest.approx(-np.log(0.25), abs=1e-4)
    assert means["object_displacement"] == 0
    assert means["background_displacement"] == pytest.approx(2 / 3)  # Right, down, and both.


def test_irnet_learns_boundaries_and_displacements_to_center(tmp_path):
    settings = {"batch_size": 4, "max_steps": 120, "lr": 0.05, "warmup_steps": 0}
    irnet = train_on_squares(create_job(tmp_path), **settings)
    pixels, labels = draw_square(6, 3)
    outputs = irnet(PatchBackbone()(pixels[None]))
    boundary, displacement = tf.sigmoid(outputs["boundary"][0]).numpy(), outputs["displacement"][0]

    mask, kernel = labels > BACKGROUND, np.ones((3, 3))
    is_near_edge = ndimage.binary_dilation(mask, kernel) & ~ndimage.binary_erosion(mask, kernel)
    assert boundary[~is_near_edge].mean() < 0.05
    assert boundary[7, 2:4].max() > 0.5 and boundary[5:7, 4].max() > 0.5
    actual = displacement.numpy()[mask]
    expected = np.array([7.5, 4.5]) - np.argwhere(mask)
    assert np.abs(actual - actual.mean(axis=0) - expected).mean() < 0.35  # 1 if untrained.


def test_irnet_step_compiles_with_xla(tmp_path, monkeypatch):
    def train(job):
        train_on_squares(job, lr=0.1, displacement_lr=0.1, paste_share=0.5, **SGD_SETTINGS)

    assert_xla_matches_uncompiled(train, "irnet", tmp_path, monkeypatch)


def test_irnet_round_trips_through_keras_file(tmp_path):
    irnet = Irnet(PatchBackbone.widths, 8, 32, mean_displacement=(0.5, -1.0))
    features = PatchBackbone()(draw_square(2, 3)[0][None])
    np.testing.assert_array_equal(irnet(features)["displacement"][0, 0, 0], [-0.5, 1])
    assert_keras_round_trip(irnet, features, tmp_path, "displacement")
