"""The LLVM IR text of types and constants."""

from __future__ import annotations

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ...graph.tensor import BOOL, I32, DType

ADDRESS = np.dtype(np.uint64)
"""The type of an address that is stored in memory."""
U32 = np.dtype(np.uint32)
BFLOAT16 = np.dtype(np.uint16)
"""numpy has no bfloat16 type, and kernels have no other use for uint16."""
_FLOAT_TYPE_NAMES = {2: "half", 4: "float", 8: "double"}


def get_bit_width(dtype: DType) -> int:
    return 1 if dtype == BOOL else 8 * dtype.itemsize


@cache
def format_type(dtype: DType, lanes: int = 1) -> str:
    """Return the IR type of a scalar of type `dtype`, or of a vector of `lanes` of them."""
    if dtype.kind == "f":
        scalar = _FLOAT_TYPE_NAMES[dtype.itemsize]
    elif dtype == BFLOAT16:
        scalar = "bfloat"
    else:
        scalar = f"i{get_bit_width(dtype)}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@lru_cache(maxsize=4096)
def format_constant(numbers: tuple[Any, ...], dtype: DType, repeat_count: int = 1) -> str:
    """Return the IR constant that consists of `numbers`, repeated `repeat_count` times.

    Floats must be passed as strings, because the cache would treat -0.0 and 0.0 as equal.
    """
    scalars = [_format_float(float(number), dtype) if dtype.kind == "f" else str(int(number)) for number in numbers]
    if len(scalars) * repeat_count == 1:
        return scalars[0]
    if len(set(scalars)) == 1:  # LLVM takes longer to parse a long list than to compile some instructions.
        return f"splat ({format_type(dtype)} {scalars[0]})"
    elements = [f"{format_type(dtype)} {scalar}" for scalar in scalars]
    return f"<{', '.join(elements * repeat_count)}>"


@lru_cache(maxsize=1024)
def format_shuffle_mask(lane_indices: tuple[int, ...], source_lanes: int) -> str:
    """Return the mask operand of a `shufflevector`, with `lane_indices` clamped to below `source_lanes`."""
    clamped = tuple(min(lane, source_lanes - 1) for lane in lane_indices)
    return f"{format_type(I32, len(clamped))} {format_constant(clamped, I32)}"


def _format_float(number: float, dtype: DType) -> str:
    """Return `number` as the bits of a double. LLVM requires a value that `dtype` represents exactly."""
    return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
