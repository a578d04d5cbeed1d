"""The linear head and its calibration."""

import numpy as np
import pytest

from tests.core.training.regression import create_job
from tests.recognition.harness import (
    SGD_SETTINGS,
    assert_keras_round_trip,
    assert_xla_matches_uncompiled,
    create_labeled_images,
)
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.settings import TrainingConfig
from wsuic_tf.core.training import calibration
from wsuic_tf.core.training.multilabel import MultiLabelHead, train_head

FEATURES = np.random.default_rng(0).normal(5, 2, (120, 4)).astype(np.float16)
LABELED = create_labeled_images(FEATURES[:, :2] > [5, 6])


@pytest.fixture
def features(tmp_path):
    return write_table(tmp_path / "features", ({"pooled": row} for row in FEATURES))


def test_metrics_match_worked_example():
    scores, targets = np.array([[0.9, 0.4], [0.3, 0.1]]), np.array([[1, 0], [1, 0]])
    assert calibration.compute_classification_metrics(scores, targets, None) == pytest.approx(
        {
            "held_out_images": 2,
            "mAP": 1,
            "micro_ap": (1 + 2 / 3) / 2,
            "threshold": 0.2,
            "precision": 2 / 3,
            "recall": 1,
        }
    )


@pytest.mark.parametrize(("value", "threshold", "precision"), [(0, 0.5, 0), (1, 0.1, 1)])
def test_metrics_accept_constant_targets(value, threshold, precision):
    scores, targets = np.array([[0.8, 0.2]]), np.full((1, 2), value, np.uint8)
    metrics = calibration.compute_classification_metrics(scores, targets, None)
    assert (metrics["threshold"], metrics["micro_ap"]) == pytest.approx((threshold, precision))


def test_adapt_centers_features_at_unit_mean_squared_norm():
    head = MultiLabelHead(4, 2)
    head.adapt(FEATURES)
    normalized = head.normalization(FEATURES).numpy()
    np.testing.assert_allclose(normalized.mean(axis=0), 0, atol=1e-5)
    assert np.square(normalized).sum(axis=1).mean() == pytest.approx(1, abs=1e-5)


def test_head_learns_separable_classes(tmp_path, features):
    config = TrainingConfig(batch_size=32, max_steps=60)
    head = train_head(create_job(tmp_path), "stage", features, LABELED, config, 0.3, 30)
    assert LABELED.evaluate(head.create_predictor(features), 0.5)["mAP"] > 0.98
    assert head.logits.kernel.numpy().argmax(axis=0).tolist() == [0, 1]


def test_grid_logit_is_log_mean_exponential_of_cell_logits():
    head = MultiLabelHead(1, 2)
    head.logits.kernel.assign([[1, -1]])
    logits = head(np.log(np.float32([[[1], [2], [4]]])))
    np.testing.assert_allclose(logits, np.log([[7 / 3, 1.75 / 3]]), atol=1e-6)


def test_head_step_compiles_with_xla(tmp_path, features, monkeypatch):
    def train(job):
        train_head(job, "stage", features, LABELED, TrainingConfig(**SGD_SETTINGS), 0.5, 3)

    assert_xla_matches_uncompiled(train, "stage", tmp_path, monkeypatch)


def test_head_round_trips_through_keras_file(tmp_path):
    head = MultiLabelHead(4, 2)
    head.adapt(FEATURES)
    assert_keras_round_trip(head, FEATURES, tmp_path, "normalization")
