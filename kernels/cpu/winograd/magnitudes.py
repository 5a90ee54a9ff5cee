"""Run-time test of whether the outputs of a tile are accurate enough with Winograd's method.

An output's rounding error is proportional to the largest input of its tile, including those outside its 3x3 window.
A magnitude here is the bit pattern of an absolute value, as a signed integer: these order as the floats do, with
infinity and NaN last.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ....graph.tensor import DType
from ...language import Value
from ..reduction import reduce_lanes

MAX_EXPONENT_GAP = 4
"""A tile's magnitude may be up to 2**MAX_EXPONENT_GAP times that of a window in it."""


class TileMagnitudes(NamedTuple):
    """The magnitudes of one tile."""

    windows: list[Value]
    """For each column of outputs, the magnitudes of its windows, with a lane for each row."""
    largest: Value
    threshold: Value
    """A window below this magnitude is too small for the tile, unless it is zero."""

    def has_small_window(self) -> Value:
        """Emit whether any window is below `threshold`, including a window of zeros."""
        return _reduce_vector(reduce(_compute_minimum, self.windows), "smin") < self.threshold

    def has_small_nonzero_window(self) -> Value:
        return reduce(Value.__or__, ((window > 0) & (window < self.threshold) for window in self.windows)).reduce_or()


def get_magnitude_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def update_magnitude(magnitude: Value, values: Value) -> Value:
    """Return the larger of `magnitude` and that of `values`, in each lane."""
    return _compute_maximum(magnitude, abs(values).bitcast(magnitude.dtype))


def reduce_column(rows: Sequence[Value]) -> Value:
    """Return a lane for each three consecutive `rows` of a column, with the largest of all their lanes."""
    return reduce_lanes(_compute_windows(rows), rows[0].lanes, _compute_maximum)


def measure_tile(columns: Sequence[Value], dtype: DType) -> TileMagnitudes:
    """Return the magnitudes of a tile of `dtype`, from the result of `reduce_column` for each of its input columns."""
    windows = _compute_windows(columns)
    largest = _reduce_vector(_compute_maximum(windows[0], windows[-1]), "smax")
    # A threshold of at least 1 also finds the windows of zeros in a tile of subnormal values.
    lowest_threshold = _compute_minimum(largest, largest.constant_like(1))
    threshold = _compute_maximum(largest - (MAX_EXPONENT_GAP << np.finfo(dtype).nmant), lowest_threshold)
    return TileMagnitudes(windows, largest, threshold)


def _compute_windows(values: Sequence[Value]) -> list[Value]:
    """Return the maximum of each three consecutive `values`, of which there is an even number."""
    windows = []
    for first in range(0, len(values) - 2, 2):
        shared = _compute_maximum(values[first + 1], values[first + 2])
        windows += [_compute_maximum(values[first], shared), _compute_maximum(shared, values[first + 3])]
    return windows


def _reduce_vector(vector: Value, operation: str) -> Value:
    return vector.function.call_intrinsic(f"vector.reduce.{operation}.{vector.type_name}", [vector], vector.dtype)


def _compute_minimum(first: Value, second: Value) -> Value:
    return first.call_intrinsic("smin", second)


def _compute_maximum(first: Value, second: Value) -> Value:
    return first.call_intrinsic("smax", second)
