"""Elementwise arithmetic and Boolean logic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from ...graph.expression import Expr, cast, clamp, maximum, minimum, select
from ...graph.ops import functions
from ...graph.ops.reductions import divide_truncating
from ...graph.ops.split_products import join_added_products
from ...graph.tensor import BOOL, F32, F64, I8, I16, I32, I64, DType, Tensor, require_shape
from ..registry import NUMERIC_TYPES, REAL_TYPES, NodeContext, lowers
from .elementwise import BinaryFunction, UnaryFunction, apply_to_real, apply_to_stored


def _register_stored_unary(name: str, function: UnaryFunction, types: Sequence[DType]) -> None:
    lowers(name, types=types)(lambda node, x: apply_to_stored(node, function, x))


def _register_stored_binary(name: str, function: BinaryFunction, types: Sequence[DType]) -> None:
    lowers(name, types=types)(lambda node, x, y: apply_to_stored(node, function, x, y))


_register_stored_unary("NEG", operator.neg, (F32, I8, I16, I32, I64))
_register_stored_unary("SIGN", functions.sign, (F32, I32))
_register_stored_unary("LOGICAL_NOT", operator.invert, [BOOL])
_register_stored_binary("MAXIMUM", maximum, NUMERIC_TYPES)
_register_stored_binary("MINIMUM", minimum, NUMERIC_TYPES)
_register_stored_binary("LOGICAL_AND", operator.and_, [BOOL])
_register_stored_binary("LOGICAL_OR", operator.or_, [BOOL])


@lowers("ADD", "activation", NUMERIC_TYPES)
def add(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == I16 and not node.output.quantization:
        return apply_to_stored(node, lambda x, y: clamp(x + y, *node.activation_bounds), x, y)
    if not node.options.activation and (product := join_added_products(node.builder, (x, y))):
        return product
    return apply_to_real(node, operator.add, x, y, bounds=node.activation_bounds)


@lowers("SUB", "activation", NUMERIC_TYPES)
def sub(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    return apply_to_real(node, operator.sub, x, y, bounds=node.activation_bounds)


@lowers("MUL", "activation", NUMERIC_TYPES)
def mul(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    return apply_to_real(node, operator.mul, x, y, bounds=node.activation_bounds)


@lowers("ABS", types=(F32, I8, I16, I32))
def abs_(node: NodeContext, x: Tensor) -> Tensor:
    return apply_to_real(node, abs, x) if x.encoding.quantization else apply_to_stored(node, abs, x)


@lowers("ADD_N", types=(F32, I32))
def add_n(node: NodeContext, *terms: Tensor) -> Tensor:
    return reduce(lambda total, term: apply_to_stored(node, operator.add, total, term), terms)


@lowers("SQUARED_DIFFERENCE", types=(F32, I8, I32))
def squared_difference(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    def square_difference(left: Expr, right: Expr) -> Expr:
        difference = left - right
        return difference * difference

    return apply_to_real(node, square_difference, x, y)


def _check_divisor(node: NodeContext, source: Tensor, divisor: Expr) -> Expr:
    """Unless `source` is float, fail the run if its value `divisor` is 0, and substitute 1 so that nothing traps."""
    if source.dtype == F32:
        return divisor
    node.builder.add_check(divisor.equals(0), f"division by zero: '{source.name}' holds a zero")
    return select(divisor.equals(0), divisor.to_operand(1), divisor)


@lowers("DIV", "activation", (*REAL_TYPES, I32))
def div(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    def divide(dividend: Expr, divisor: Expr) -> Expr:
        divisor = _check_divisor(node, y, divisor)
        return divide_truncating(dividend, divisor) if x.dtype == I32 else dividend / divisor

    return apply_to_real(node, divide, x, y, bounds=node.activation_bounds)


def _has_wrong_sign(remainder: Expr, divisor: Expr) -> Expr:
    """Return whether the `remainder` of a truncating division differs from that of a flooring one."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _divide_flooring(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Return `divmod(x, y)` for integers. A divisor of -1 is a negation, since dividing the lowest int64 would trap."""
    quotient = select(y.equals(-1), -x, divide_truncating(x, select(y.equals(-1), y.to_operand(1), y)))
    remainder = x - quotient * y
    needs_correction = _has_wrong_sign(remainder, y)
    return quotient - cast(needs_correction, x.dtype), select(needs_correction, remainder + y, remainder)


@lowers("FLOOR_DIV", types=(F32, I8, I16, I32))
def floor_div(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    def divide(dividend: Expr, divisor: Expr) -> Expr:
        if x.dtype == F32:  # In float32, a quotient just below an integer could round up to it.
            return cast(functions.floor(cast(dividend, F64) / cast(divisor, F64)), F32)
        return _divide_flooring(dividend, _check_divisor(node, y, divisor))[0]

    return apply_to_stored(node, divide, x, y)


@lowers("FLOOR_MOD", types=(F32, I8, I16, I32, I64))
def floor_mod(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    def compute_modulo(dividend: Expr, divisor: Expr) -> Expr:
        if x.dtype == F32:
            remainder = functions.remainder(dividend, divisor)
            return select(_has_wrong_sign(remainder, divisor), remainder + divisor, remainder)
        return _divide_flooring(dividend, _check_divisor(node, y, divisor))[1]

    return apply_to_stored(node, compute_modulo, x, y)


@lowers("POW", types=(F32, I32))
def pow_(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    def compute_by_squaring(base: Expr, exponent: Expr) -> Expr:
        node.builder.add_check(exponent < 0, f"'{y.name}' holds a negative exponent")
        bit_count = 31 if y.data is None else max(int(y.data.max(initial=0)).bit_length(), 1)
        power = base.to_operand(1)
        for bit in range(bit_count):
            power = select((exponent & (1 << bit)).equals(0), power, power * base)
            base = base * base
        return power

    if x.dtype == F32 and y.data is not None and y.size == 1 and y.rank <= x.rank and y.data.item() in (2, 3):
        return apply_to_stored(node, lambda x: x * x if y.values.item() == 2 else x * x * x, x)
    return apply_to_stored(node, functions.power if x.dtype == F32 else compute_by_squaring, x, y)


@lowers("ATAN2", types=[F32])
def atan2(node: NodeContext, y: Tensor, x: Tensor) -> Tensor:
    require_shape(x.shape == y.shape, f"the input shapes must be equal, got {list(y.shape)} and {list(x.shape)}")
    return apply_to_stored(node, functions.atan2, y, x)
