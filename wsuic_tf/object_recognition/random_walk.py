"""The random walk that propagates class scores up to the boundaries, with a banded matrix."""

import numpy as np
from scipy import sparse, special

from wsuic_tf.object_recognition.affinities import compute_affinities, list_offsets

_TOLERANCE = 1e-4
_MIN_WEIGHT = 1e-8


def build_transition_matrix(boundary: np.ndarray, radius: int, power: float) -> sparse.dia_array:
    """The banded matrix [HW, HW] that replaces each cell by the weighted mean of its neighbours."""
    (height, width), size, margin = boundary.shape, boundary.size, radius - 1
    # Padding with probability 1 zeroes the affinity of every pair that leaves the grid.
    padded = np.pad(boundary, ((0, margin), (margin, margin)), constant_values=1)[None]
    affinities = compute_affinities(padded, radius, np.maximum.reduce)
    bands = {0: np.ones(size, np.float32)}
    for (dy, dx), affinity in zip(list_offsets(radius), affinities, strict=True):
        if dy < height and abs(dx) < width:
            weights = affinity.ravel() ** np.float32(power)
            weights[weights < _MIN_WEIGHT] = 0
            # On a narrow grid two offsets can share a band, though never an entry of it.
            distance = dy * width + dx
            bands[distance] = bands.get(distance, 0) + np.roll(weights, distance)
            bands[-distance] = bands.get(-distance, 0) + weights
    # A band is indexed by column, and the weights are symmetric: column sums are row sums.
    totals = sum(bands.values())
    rows = [band / np.roll(totals, distance) for distance, band in bands.items()]
    return sparse.dia_array((np.stack(rows), list(bands)), shape=(size, size))


def _compute_chebyshev_coefficients(power: int) -> np.ndarray:
    """x ** power as a series of Chebyshev polynomials, truncated at `_TOLERANCE`."""
    degrees = np.arange(power % 2, power + 1, 2)
    lower_index = (power - degrees) // 2
    log_binomial = -np.log(power + 1) - special.betaln(lower_index + 1, power - lower_index + 1)
    coefficients = np.zeros(power + 1)
    coefficients[degrees] = np.exp(log_binomial - power * np.log(2)) * np.where(degrees, 2, 1)
    truncated = coefficients[np.cumsum(coefficients[::-1])[::-1] > _TOLERANCE]
    return (truncated / truncated.sum()).astype(np.float32)


def run_random_walk(seeds: np.ndarray, transition: sparse.dia_array, step_count: int) -> np.ndarray:
    """`seeds` [M, H, W] after `step_count` applications of `transition`, to about 1e-4.

    The matrix has real eigenvalues in [-1, 1], where x ** n is close to a polynomial of degree
    4 sqrt(n). So 256 steps cost 62 products.
    """
    coefficients = _compute_chebyshev_coefficients(step_count)
    results = np.empty_like(seeds)
    for seed, result in zip(seeds, results, strict=True):
        # The walk preserves constants, and adding 1 avoids slow denormal values.
        previous = seed.ravel() + 1
        current = transition @ previous
        total = coefficients[0] * previous
        for coefficient in coefficients[1:]:
            total += coefficient * current
            previous, current = current, 2 * (transition @ current) - previous
        result[:] = total.reshape(seed.shape) - 1
    return results
