"""From class activation maps, boundaries and displacements to instance masks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from wsuic_tf.object_recognition.random_walk import build_transition_matrix, run_random_walk
from wsuic_tf.object_recognition.settings import InstancesConfig

STRIDE = 4
"""Pixels per side of a cell. Every map [h, w] has one value per cell."""
_DOUBLING_COUNT = 8
_MIN_RELATIVE_SEED_MASS = 1e-3


class Instance(NamedTuple):
    label: int
    """The class id."""
    score: float
    mask: np.ndarray
    """bool [H, W], at the resolution of the networks' input."""


def compute_centroids(displacement: np.ndarray) -> np.ndarray:
    """The cell (y, x) that each cell reaches by following `displacement` [h, w, 2]: int [2, h, w].

    Composing the map of destinations with itself doubles the number of steps, so 8 iterations
    equal 256 steps.
    """
    shape = displacement.shape[:2]
    max_index = np.reshape(shape, (2, 1, 1)) - 1
    targets = np.clip(np.indices(shape) + displacement.transpose(2, 0, 1), 0, max_index)
    for _ in range(_DOUBLING_COUNT):
        axes = [ndimage.map_coordinates(axis, targets, order=1, mode="nearest") for axis in targets]
        targets = np.stack(axes)
    return np.rint(targets).astype(np.intp)


def group_cells(displacement: np.ndarray, basin_radius: float) -> np.ndarray:
    """For each cell, the id of the basin that holds its centroid, or 0 for none: [h, w]."""
    basins, _ = ndimage.label(np.linalg.norm(displacement, axis=-1) < basin_radius)
    return basins[tuple(compute_centroids(displacement))]


def _select_seeds(
    cams: np.ndarray, groups: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The maps of the `max_count` (class, group) pairs with most mass, and their CAM indices."""
    mass = np.stack([np.bincount(groups.ravel(), cam.ravel()) for cam in cams])
    selected = np.argsort(-mass, axis=None, kind="stable")[:max_count]
    selected = selected[mass.ravel()[selected] > _MIN_RELATIVE_SEED_MASS * mass.max()]
    cam_indices, group_ids = np.unravel_index(selected, mass.shape)
    return cams[cam_indices] * (groups == group_ids[:, None, None]), cam_indices


def _find_components(
    score_maps: np.ndarray, shape: tuple[int, int], config: InstancesConfig
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The connected components of the argmax: the map's index, the mask, and the scores in it."""
    max_scores = np.full(shape, config.background, np.float32)
    argmax = np.full(shape, -1, np.int16)
    candidates = np.flatnonzero(score_maps.max(axis=(1, 2)) > config.background)
    for index in candidates:
        resized = Image.fromarray(score_maps[index]).resize(shape[::-1], Image.Resampling.BILINEAR)
        scores = np.asarray(resized)
        argmax[scores > max_scores] = index
        np.maximum(max_scores, scores, out=max_scores)
    for index in candidates:
        components, _ = ndimage.label(argmax == index)
        areas = np.bincount(components.ravel())
        for component_id in np.flatnonzero(areas[1:] >= config.min_area * max_scores.size) + 1:
            mask = components == component_id
            yield int(index), mask, max_scores[mask]


def _extract_class_instances(
    score_maps: np.ndarray,
    class_id: int,
    probability: float,
    shape: tuple[int, int],
    config: InstancesConfig,
) -> Iterator[Instance]:
    """Scores each by the class's probability, its mean activation, and its share of the total.

    Every map peaks at 1, whether or not its class is present, so the peak alone ranks nothing.
    """
    components = list(_find_components(score_maps / score_maps.max(initial=1e-6), shape, config))
    total = sum(scores.sum() for _, _, scores in components)
    for _, mask, scores in components:
        yield Instance(class_id, float(probability * scores.mean() * scores.sum() / total), mask)


def extract_instances(
    score_maps: np.ndarray,
    class_ids: np.ndarray,
    shape: tuple[int, int],
    config: InstancesConfig,
    probabilities: np.ndarray | None = None,
) -> list[Instance]:
    """The connected components of the argmax over `score_maps` [M, h, w], by descending score.

    `class_ids` [M] are the maps' classes, and `shape` (H, W) is that of the masks. With
    `config.per_class`, the argmax is taken within each class, and `probabilities` [C] scale the
    scores.
    """
    instances: list[Instance] = []
    if config.per_class:
        for class_id in np.unique(class_ids).tolist():
            probability = 1.0 if probabilities is None else probabilities[class_id]
            maps = score_maps[class_ids == class_id]
            instances += _extract_class_instances(maps, class_id, probability, shape, config)
    else:
        for index, mask, scores in _find_components(score_maps, shape, config):
            instances.append(Instance(int(class_ids[index]), float(scores.max()), mask))
    return sorted(instances, key=lambda instance: -instance.score)[: config.max_instances]


def propagate_instances(
    cams: np.ndarray,
    class_ids: np.ndarray,
    boundary: np.ndarray,
    displacement: np.ndarray,
    shape: tuple[int, int],
    config: InstancesConfig,
    probabilities: np.ndarray | None = None,
) -> list[Instance]:
    """Splits `cams` by `displacement` [h, w, 2], propagates them up to `boundary` [h, w], and
    extracts the instances."""
    interior_scores = cams * (1 - boundary)
    if not interior_scores.any():
        return []
    groups = group_cells(displacement, config.basin_radius)
    seeds, cam_indices = _select_seeds(interior_scores, groups, config.max_seeds)
    transition = build_transition_matrix(boundary, config.walk_radius, config.affinity_power)
    scores = run_random_walk(seeds, transition, config.walk_steps)
    scores /= scores.max(initial=1e-6)
    return extract_instances(scores, class_ids[cam_indices], shape, config, probabilities)
