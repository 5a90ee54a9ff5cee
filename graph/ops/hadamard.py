"""The fast Walsh-Hadamard transform, with which a quantizer spreads the outliers of activations over all channels."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ..builder import Builder
from ..expression import load, load_constant
from ..tensor import F32, Array, Encoding, Tensor, make_constant
from .filters import EpilogueSpec, build_dense

MAX_DENSE_SIZE = 16
"""Adjacent elements share a vector, so the first stage is a dense layer of up to this size and not a butterfly."""
MAX_RADIX = 8
"""A stage costs as many multiply-adds for each element as its radix, and one pass over the data."""


def build_hadamard_transform(builder: Builder, x: Tensor, size: int, scale: float) -> Tensor:
    """Multiply each run of `size` elements of the float32 `x` by `scale` times Sylvester's Hadamard matrix.

    That matrix is the Kronecker product of smaller ones, each of which is a stage along one digit of the index.
    """
    stride = min(size, MAX_DENSE_SIZE)
    weights = make_constant(_make_hadamard_matrix(stride) * np.float32(scale))
    *row_shape, length = x.shape
    runs = builder.reshape(x, (*row_shape, length // stride, stride))
    result = build_dense(builder, runs, weights, EpilogueSpec(None, Encoding(F32)))
    while stride < size:
        radix = min(size // stride, MAX_RADIX)
        signs = load_constant(_make_hadamard_matrix(radix)[..., None], F32)
        groups = builder.reshape(result, (*row_shape, length // (radix * stride), 1, radix, stride))
        result = builder.reduce("add", load(groups) * signs, [-2], keep_axes=False)
        stride *= radix
    return builder.reshape(result, x.shape)


def find_hadamard_scale(matrix: Array) -> float | None:
    """Return the nonzero factor by which the float `matrix` is a multiple of Sylvester's Hadamard matrix, or None."""
    size = len(matrix)
    if matrix.shape != (size, size) or size.bit_count() != 1:
        return None
    while size > 1:
        size //= 2
        # Row 0 decides for nearly all other matrices, without reading them.
        for rows in (matrix[:1], matrix[:size]):
            if not np.array_equal(rows[:, :size], rows[:, size:]):
                return None
        corner = matrix[:size, :size]
        if not (np.array_equal(matrix[size:, :size], corner) and np.array_equal(matrix[size:, size:], -corner)):
            return None
        matrix = corner
    return float(matrix[0, 0]) or None


def _make_hadamard_matrix(size: int) -> Array:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], F32)] * (size.bit_length() - 1), np.ones((1, 1), F32))
