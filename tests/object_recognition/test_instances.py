"""Pixel labels, the random walk and instance extraction, against their definitions."""

import itertools

import numpy as np
import pytest

from wsuic_tf.object_recognition.affinities import list_offsets, list_path_cells
from wsuic_tf.object_recognition.appearance import build_grid_nodes
from wsuic_tf.object_recognition.instances import (
    Instance,
    compute_centroids,
    extract_instances,
    propagate_instances,
)
from wsuic_tf.object_recognition.pixel_labels import BACKGROUND, IGNORED, compute_pixel_labels
from wsuic_tf.object_recognition.random_walk import build_transition_matrix, run_random_walk
from wsuic_tf.object_recognition.settings import InstancesConfig, IrnetConfig


@pytest.mark.parametrize(("radius", "offset_count", "cell_count"), [(5, 34, 242), (10, 152, 2134)])
def test_offset_and_path_counts_match_irnet(radius, offset_count, cell_count):
    assert len(list_offsets(radius)) == offset_count
    assert sum(len(list_path_cells(offset)) for offset in list_offsets(radius)) == cell_count


@pytest.mark.parametrize("shape", [(10, 12), (7, 3), (1, 1)])
def test_random_walk_matches_dense_matrix_power(shape):
    random = np.random.default_rng(0)
    boundary = random.random(shape, np.float32) ** 6
    seeds = random.random((2, *shape), np.float32)
    weights = np.eye(boundary.size)
    for (y, x), (dy, dx) in itertools.product(np.ndindex(shape), list_offsets(5)):
        if y + dy < shape[0] and 0 <= x + dx < shape[1]:
            maximum = max(boundary[y + v, x + u] for v, u in list_path_cells((dy, dx)))
            i, j = y * shape[1] + x, (y + dy) * shape[1] + x + dx
            weights[i, j] = weights[j, i] = (1 - maximum) ** 10
    expected = seeds.reshape(2, -1) @ np.linalg.matrix_power(weights / weights.sum(0), 256)
    actual = run_random_walk(seeds, build_transition_matrix(boundary, 5, 10), 256)
    np.testing.assert_allclose(actual.reshape(2, -1), expected, atol=1e-3)


def create_adjacent_squares():
    """The CAM, boundary and displacement of two adjacent 8x8 squares of one class."""
    cam, boundary = np.zeros((2, 16, 24), np.float32)
    cam[4:12, 4:20] = 1
    boundary[3:13, [3, 12, 20]] = boundary[[3, 12], 3:21] = 1
    cells = np.indices(cam.shape).transpose(1, 2, 0)
    centers = np.where(cells[..., 1:] < 12, (8, 8), (8, 16))
    return cam[None], boundary, 0.5 * (centers - cells)


def test_displacements_converge_to_centroids():
    centroids = compute_centroids(create_adjacent_squares()[2])
    assert centroids[:, 0, 0].tolist() == [8, 8] and centroids[:, 15, 23].tolist() == [8, 16]


def test_propagation_separates_objects_that_cams_merge():
    cams, boundary, displacement = create_adjacent_squares()
    class_ids, shape, config = np.array([304]), (64, 96), InstancesConfig()
    assert len(extract_instances(cams, class_ids, shape, config)) == 1
    instances = propagate_instances(cams, class_ids, boundary, displacement, shape, config)
    assert [instance.label for instance in instances] == [304, 304]
    columns = sorted(np.argwhere(instance.mask)[:, 1].mean() for instance in instances)
    np.testing.assert_allclose(columns, [31.5, 65.5], atol=1)


def test_per_class_instances_overlap_and_are_ranked_by_probability():
    cams = np.float32([[[1, 1, 1, 0, 0.5, 0]], [[0, 0.1, 0.1, 0, 0, 0]]])
    inputs, probabilities = (cams, np.array([2, 0]), (1, 6)), np.array([0.9, 0, 0.7])
    instances = extract_instances(*inputs, InstancesConfig(per_class=True), probabilities)
    actual = [(each.label, np.flatnonzero(each.mask).tolist()) for each in instances]
    assert actual == [(0, [1, 2]), (2, [0, 1, 2]), (2, [4])]
    expected_scores = [0.9, 0.7 * 3 / 3.5, 0.7 * 0.5 * 0.5 / 3.5]
    assert [each.score for each in instances] == pytest.approx(expected_scores)
    assert [each.label for each in extract_instances(*inputs, InstancesConfig())] == [2, 2]


def test_grid_nodes_average_cells_under_each_mask():
    mask = np.zeros((4, 4), bool)
    mask[:2, :3] = True
    nodes = build_grid_nodes([Instance(5, 0.5, mask)], np.float16([[0], [3], [6], [11]]))
    assert nodes["crops"].tolist() == [[5], [1]] and nodes["labels"].tolist() == [-1, 5]
    assert nodes["boxes"].tolist() == [[0, 0, 1, 1], [0, 0, 0.5, 0.75]]
    assert build_grid_nodes([], np.ones((4, 1)))["boxes"].tolist() == [[0, 0, 1, 1]]


def test_image_without_classes_has_no_instances():
    cams, boundary, displacement = create_adjacent_squares()
    empty, config = (cams[:0], np.zeros(0, int)), InstancesConfig()
    assert propagate_instances(*empty, boundary, displacement, (64, 96), config) == []
    assert extract_instances(*empty, (64, 96), config) == []


def test_pixel_labels_ignore_activations_between_thresholds():
    cams = np.float32([[[0.9, 0.2, 0.0, 0.3]], [[0.1, 0.0, 0.05, 0.8]]])
    labels = compute_pixel_labels(cams, np.zeros((4, 16, 3), np.uint8), IrnetConfig(refine=False))
    assert labels.tolist() == [[2, IGNORED, BACKGROUND, 3]]


def test_crf_aligns_labels_with_image_edges():
    pixels = np.full((64, 64, 3), 230, np.uint8)
    pixels[16:48, 16:48] = (200, 30, 30)
    cam = np.zeros((1, 16, 16), np.float32)
    cam[:, 5:14, 5:14] = 1
    expected = pixels[::4, ::4, 1] == 30
    np.testing.assert_array_equal(compute_pixel_labels(cam, pixels, IrnetConfig()) == 2, expected)
