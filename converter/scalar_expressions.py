"""Evaluates float arithmetic on symbolic sizes, with the same rounding as constant folding has for static shapes.

A constant is a Python number. A symbolic integer is a `Size`, and a symbolic float is a `Size` that holds the bits of a
float64. A float32 operation is done in float64 and then rounded, which gives the correctly rounded float32 result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..graph.scalar_operations import decode_float, encode_float
from ..graph.sizes import apply_operation, is_symbolic
from ..graph.tensor import F32, F64, DType, get_limits

_ROUNDING_BIAS = 1.5 * 2**52
"""Adding it to a float64 and subtracting it again rounds to the nearest even integer."""
_SIGN_BIT = -(2**63)

_add, _multiply, _divide, _is_less, _is_less_equal = (
    partial(apply_operation, f"float_{name}") for name in ("add", "multiply", "divide", "less", "less_equal")
)
_and, _or, _xor = (partial(apply_operation, f"bitwise_{name}") for name in ("and", "or", "xor"))


def _select(condition: int, if_true: int, if_false: int) -> int:
    """Select by the 0 or 1 in `condition` with bitwise operations, which record no guard."""
    return _xor(if_false, _and(_xor(if_true, if_false), -condition))


def _negate(x: int) -> int:
    return _xor(x, _SIGN_BIT)


def _round_to_even(x: int) -> int:
    return _add(_add(x, encode_float(_ROUNDING_BIAS)), encode_float(-_ROUNDING_BIAS))


def _round_down(x: int) -> int:
    nearest = _round_to_even(x)
    return _add(nearest, apply_operation("from_integer", -_is_less(x, nearest)))


def _negate_integer(x: int) -> int:
    return apply_operation("wrapping_multiply", x, -1)


_FLOAT_FUNCTIONS: dict[str, Callable[..., int]] = {
    "add": _add,
    "subtract": lambda x, y: _add(x, _negate(y)),
    "multiply": _multiply,
    "multiply_add": lambda x, y, z: _add(_multiply(x, y), z),
    "divide": _divide,
    "reciprocal": partial(_divide, encode_float(1)),
    "sqrt": partial(apply_operation, "float_sqrt"),
    "inverse_root": lambda x: _divide(encode_float(1), apply_operation("float_sqrt", x)),
    "negative": _negate,
    "absolute": partial(_and, ~_SIGN_BIT),
    "minimum": lambda x, y: _select(_is_less(y, x), y, x),
    "maximum": lambda x, y: _select(_is_less(x, y), y, x),
    "rint": _round_to_even,
    "floor": _round_down,
    "ceil": lambda x: _negate(_round_down(_negate(x))),
    "less": _is_less,
    "less_equal": _is_less_equal,
    "equal": lambda x, y: _and(_is_less_equal(x, y), _is_less_equal(y, x)),
    "select": _select,
    "select_unlikely": _select,
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., int]] = {
    **{
        name: partial(apply_operation, name)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right", "less")
    },
    "add": partial(apply_operation, "wrapping_add"),
    "subtract": lambda x, y: apply_operation("wrapping_add", x, _negate_integer(y)),
    "select": _select,
}


def is_scalar_op(op: str, operand_types: Sequence[DType], dtype: DType) -> bool:
    """Return whether `evaluate_scalar` implements the `Expr` operation `op` for these types."""
    if not all(used.kind in "biu" or used in (F32, F64) for used in (*operand_types, dtype)):
        return False
    return op in ("cast", "bitcast", *(_FLOAT_FUNCTIONS if operand_types[-1].kind == "f" else _INTEGER_FUNCTIONS))


def evaluate_scalar(op: str, operand_types: Sequence[DType], dtype: DType, *operands: Any) -> Any:
    """Apply the `Expr` operation `op` to `operands` of `operand_types`, and return a `dtype` value. Integers wrap."""
    source_type = operand_types[-1]
    registers = [
        encode_float(operand) if operand_type.kind == "f" and not is_symbolic(operand) else operand
        for operand, operand_type in zip(operands, operand_types)
    ]
    if op == "bitcast":
        result = _bitcast(registers[0], source_type, dtype)
    elif op == "cast":
        result = _cast(registers[0], source_type, dtype)
    else:
        result = (_FLOAT_FUNCTIONS if source_type.kind == "f" else _INTEGER_FUNCTIONS)[op](*registers)
    if dtype == F32:
        result = apply_operation("from_float32_bits", apply_operation("to_float32_bits", result))
    elif dtype.kind == "i" and (unused_bits := 64 - 8 * dtype.itemsize):
        result = apply_operation("shift_right", apply_operation("shift_left", result, unused_bits), unused_bits)
    elif dtype.kind == "u":
        result = _and(result, int(get_limits(dtype)[1]))
    return decode_float(result) if dtype.kind == "f" and not is_symbolic(result) else result


def to_integer_if_exact(value: Any) -> int | None:
    """Return the integer that equals the float `value`, or None. If `value` is symbolic, a guard keeps it so."""
    if not is_symbolic(value):
        return int(value) if math.isfinite(value) and value == int(value) else None
    integer = apply_operation("to_integer", value)
    return integer if _FLOAT_FUNCTIONS["equal"](value, apply_operation("from_integer", integer)) else None


def _cast(x: int, source_type: DType, dtype: DType) -> int:
    if (source_type.kind == "f") == (dtype.kind == "f"):
        return x
    return apply_operation("from_integer" if dtype.kind == "f" else "to_integer", x)


def _bitcast(x: int, source_type: DType, dtype: DType) -> int:
    if source_type == F32:
        x = apply_operation("to_float32_bits", x)
    return apply_operation("from_float32_bits", x) if dtype == F32 else x
