"""Quantizes and dequantizes numpy arrays for a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..graph.tensor import Array, DType, get_limits


def round_to_dtype(values: Array, dtype: DType) -> Array:
    """Convert `values` to `dtype`. For an integer type, round to nearest and saturate."""
    if dtype.kind in "iu":
        values = np.rint(values).clip(*get_limits(dtype))
    return np.asarray(values, dtype)


def quantize_values(values: Array, details: Mapping[str, Any]) -> Array:
    """Convert the real `values` to the type and quantization of the tensor that `details` describes."""
    dtype = np.dtype(details["dtype"])
    if dtype.kind in "iu":
        scale, zero_point = details["quantization"]
        values = np.rint(values / (scale or 1)) + zero_point
    return round_to_dtype(values, dtype)


def real(values: Array, details: Mapping[str, Any]) -> Array:
    """Dequantize the `values` of the tensor that `details` describes to float64."""
    scale, zero_point = details["quantization"] if values.dtype.kind in "iu" else (0, 0)
    return np.asarray((values.astype(float) - zero_point) * (scale or 1))
