"""Expands TensorFlow Lite's sparse tensors to dense arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.tensor import Array, Shape, UnsupportedError


@dataclass(frozen=True)
class SparseLevel:
    """One dimension of the storage format. It is dense, or CSR if it has `segments` and `indices`."""

    dense_size: int
    segments: Array | None = None
    indices: Array | None = None


def densify(
    values: Array, shape: Shape, order: Sequence[int], blocked_axes: Sequence[int], levels: Sequence[SparseLevel]
) -> Array:
    """Return the dense array of `shape` that has the stored `values` at the coordinates that `levels` encode.

    `levels[i]` traverses axis `order[i]`. The axes from `len(shape)` on are those within the blocks of `blocked_axes`.
    """
    try:
        paths = np.zeros((1, 0), int)
        for level in levels:
            if level.segments is None or level.indices is None:
                child_counts = np.array(level.dense_size)
                child_indices = np.tile(np.arange(level.dense_size), len(paths))
            else:
                child_counts = np.diff(level.segments)
                child_indices = level.indices
            paths = np.column_stack([np.repeat(paths, child_counts, axis=0), child_indices])
        coordinates = paths.T[np.argsort(order)]
        for block_axis, axis in enumerate(blocked_axes, len(shape)):
            block_size = levels[order.index(block_axis)].dense_size
            coordinates[axis] = coordinates[axis] * block_size + coordinates[block_axis]
        dense = np.zeros(shape, values.dtype)
        dense[tuple(coordinates[: len(shape)])] = values[: len(paths)]
    except (IndexError, ValueError) as error:
        raise UnsupportedError(f"the sparsity parameters are inconsistent: {error}") from None
    return dense
