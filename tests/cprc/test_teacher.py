"""The references that undescribed images borrow from their neighbours."""

import numpy as np

from cprc_tf.settings import NeighborTeacherConfig
from cprc_tf.teacher import NeighborCaptions
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.features import FeatureSource
from wsuic_tf.core.training.pairs import Pairs, build_pair_row


def test_neighbors_lend_their_captions_by_ridge_weights_on_centred_square_roots(tmp_path):
    pooled = np.random.default_rng(0).random((9, 6)).astype(np.float16)
    features = FeatureSource(np.arange(9), lambda rows: {"pooled": pooled[rows]})
    described, undescribed = np.array([0, 2, 3, 5, 8]), np.array([1, 4, 6, 7])
    # Image i has two captions, both the single token 10 + i.
    rows = (build_pair_row([np.array([10 + i])] * 2 * (i in described)) for i in range(9))
    write_table(tmp_path / "pairs", rows)
    config = NeighborTeacherConfig(neighbors=2)
    neighbors = NeighborCaptions(features, Pairs.open(tmp_path / "pairs", 5), undescribed, config)
    batch = neighbors.read_references(np.array([6]))

    vectors = np.sqrt(pooled.astype(float))
    vectors -= vectors.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = described[np.argsort(-vectors[described] @ vectors[6])[:4]]
    # Ridge regression as least squares, with the identity's rows as the penalty.
    design, target = np.vstack([vectors[nearest].T, np.eye(4)]), np.pad(vectors[6], (0, 4))
    coefficients = np.linalg.lstsq(design, target)[0]
    best = np.argsort(-coefficients)[:2]
    assert batch["references"][0].tolist() == [[10 + i, END] for i in nearest[best].repeat(2)]
    expected_weights = coefficients[best].clip(0).repeat(2) / 2
    np.testing.assert_allclose(batch["reference_weights"][0], expected_weights, atol=1e-5)
