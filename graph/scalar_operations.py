"""Operations on 64-bit registers, which express symbolic sizes that are computed in floating point.

A register holds a signed integer, or the bits of a float64. Every operation is defined for all operands, and a unary
one ignores its second. `runtime/scalar_operations.py` has the native implementations.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .tensor import F32, F64, I32, I64, DType

MAX_TRUNCATED = 2.0**63
"""`to_integer` returns zero for NaN and for values of at least this magnitude."""

PORTABLE_OPERATIONS: dict[str, tuple[DType, Callable[[Any, Any], Any]]] = {
    "wrapping_add": (I64, operator.add),
    "wrapping_multiply": (I64, operator.mul),
    "bitwise_and": (I64, operator.and_),
    "bitwise_or": (I64, operator.or_),
    "bitwise_xor": (I64, operator.xor),
    "shift_left": (I64, lambda x, y: x << (y & 63)),
    "shift_right": (I64, lambda x, y: x >> (y & 63)),
    "less": (I64, operator.lt),
    "float_add": (F64, operator.add),
    "float_multiply": (F64, operator.mul),
    "float_divide": (F64, operator.truediv),
    "float_less": (F64, operator.lt),
    "float_less_equal": (F64, operator.le),
}
"""The operand type and the function of each operation whose code is the same in numpy and in the kernel language."""

SCALAR_OPERATIONS: dict[str, tuple[DType, Callable[[Any, Any], Any]]] = PORTABLE_OPERATIONS | {
    "float_sqrt": (F64, lambda x, _: np.sqrt(x)),
    "from_integer": (I64, lambda x, _: x.astype(F64)),
    "to_integer": (F64, lambda x, _: np.where(abs(x) < MAX_TRUNCATED, x, 0).astype(I64)),
    "from_float32_bits": (I64, lambda x, _: x.astype(I32).view(F32).astype(F64)),
    "to_float32_bits": (F64, lambda x, _: x.astype(F32).view(I32)),
}


def evaluate_operation(operation: str, first: int, second: int) -> int:
    """Return the register that results from `operation` on the registers `first` and `second`."""
    operand_type, function = SCALAR_OPERATIONS[operation]
    with np.errstate(all="ignore"):
        result = function(*(np.array([operand], I64).view(operand_type) for operand in (first, second)))
    return int((result.view(I64) if result.dtype == F64 else result)[0])


def encode_float(value: float) -> int:
    """Return the register that holds the float64 `value`."""
    return int(np.float64(value).view(I64))


def decode_float(bits: int) -> float:
    """Return the float64 that the register `bits` holds."""
    return float(np.int64(bits).view(F64))
