"""Pairs of nearby cells, and their affinity given the boundaries between them."""

import functools
from collections.abc import Callable
from typing import Any

type Offset = tuple[int, int]
"""(dy, dx) in cells."""


@functools.cache
def list_offsets(radius: int) -> tuple[Offset, ...]:
    """The offsets shorter than `radius`; of two opposites, the one that points down or right."""
    square = ((dy, dx) for dy in range(radius) for dx in range(1 - radius, radius))
    return tuple((dy, dx) for dy, dx in square if (dy, dx) > (0, 0) and dy**2 + dx**2 < radius**2)


@functools.cache
def list_path_cells(offset: Offset) -> tuple[Offset, ...]:
    """The cells less than one cell away from the line from (0, 0) to `offset`, ends included."""
    dy, dx = offset
    box = ((y, x) for y in range(dy + 1) for x in range(min(dx, 0), max(dx, 0) + 1))
    return tuple((y, x) for y, x in box if (dy * x - dx * y) ** 2 < dy**2 + dx**2)


def slice_at_offset(grids: Any, offset: Offset, radius: int) -> Any:
    """For each source cell of `grids` [B, H, W, ...], the cell at `offset` from it.

    Sources are the cells whose every offset stays on the grid: [B, H - R + 1, W - 2R + 2, ...].
    """
    (dy, dx), margin = offset, radius - 1
    return grids[:, dy : dy - margin or None, margin + dx : dx - margin or None]


def compute_affinities(
    boundaries: Any, radius: int, reduce_max: Callable[[list[Any]], Any]
) -> list[Any]:
    """For each offset, 1 - the maximum boundary probability on the path from each source cell.

    `boundaries` [B, H, W] is an array or a tensor; `reduce_max` is a list's elementwise maximum.
    """
    paths = list(map(list_path_cells, list_offsets(radius)))
    cells = sorted({cell for path in paths for cell in path})
    slices = {cell: slice_at_offset(boundaries, cell, radius) for cell in cells}
    return [1 - reduce_max([slices[cell] for cell in path]) for path in paths]
