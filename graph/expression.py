"""Elementwise expressions, which define what a layer computes for each element of its output.

Every operation rounds as written, and none is reordered or contracted. An expression therefore gives the same bits
in its own layer, fused into another layer, or evaluated by numpy. The exceptions are `multiply_add`, `reciprocal`,
`inverse_root` and the `FUNCTION_OPS`, whose rounding depends on the device unless `make_reproducible` has been applied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .sizes import Size
from .tensor import BOOL, BYTES, F32, I64, DType, Tensor, get_limits, make_constant

MAX_SMALL_MAGNITUDE = 2**15 - 512
"""A value below this magnitude still fits in int16 after an 8-bit zero point is added."""

FUNCTION_OPS = frozenset(
    {
        *("exp", "exp_of_nonpositive", "expm1_of_nonpositive", "log", "power", "reciprocal_sqrt", "remainder"),
        *("sin", "cos", "atan2", "logistic", "tanh", "softplus", "silu", "gelu", "gelu_approximation"),
    }
)
"""The mathematical functions of float32 that are single operations. Their one parameter is `is_reproducible`."""


@dataclass(frozen=True, eq=False)
class Expr:
    """A node of an expression DAG, compared by identity. Python's operators build new nodes."""

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    params: tuple[Any, ...] = ()
    """The compile-time parameters of `op`."""
    tensor: Tensor | None = None
    """The tensor that a "load", "take" or "lookup" reads."""

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("subtract", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return make_literal(other, self.dtype) / self

    def __lshift__(self, bits: Operand) -> Expr:
        return apply("shift_left", self, bits)

    def __rshift__(self, bits: Operand) -> Expr:
        return apply("shift_right", self, bits)

    def __or__(self, other: Operand) -> Expr:
        return apply("bitwise_or", self, other)

    def __and__(self, other: Operand) -> Expr:
        return apply("bitwise_and", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply("bitwise_xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ True

    def __neg__(self) -> Expr:
        return apply("negative", self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __lt__(self, other: Operand) -> Expr:
        return replace(apply("less", self, other), dtype=BOOL)

    def __le__(self, other: Operand) -> Expr:
        return replace(apply("less_equal", self, other), dtype=BOOL)

    def __gt__(self, other: Operand) -> Expr:
        return self.to_operand(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.to_operand(other) <= self

    def equals(self, other: Operand) -> Expr:
        return replace(apply("equal", self, other), dtype=BOOL)

    def to_operand(self, other: Operand) -> Expr:
        """Return `other` as an expression. A number becomes a literal with this node's dtype."""
        return other if isinstance(other, Expr) else make_literal(other, self.dtype)

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        """The distinct nodes of the expression in post-order, which ends with this node."""
        visited: dict[Expr, None] = {}

        def visit(node: Expr) -> None:
            if node not in visited:
                for arg in node.args:
                    visit(arg)
                visited[node] = None

        visit(self)
        return tuple(visited)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The distinct tensors that the expression reads."""
        return tuple(dict.fromkeys(node.tensor for node in self.nodes if node.tensor))

    def rewrite(self, rule: Callable[[Expr], Expr | None]) -> Expr:
        """Replace each node by `rule(node)` unless that is None, bottom-up. Unchanged nodes keep their identity."""
        replacements: dict[Expr, Expr] = {}
        for node in self.nodes:
            args = tuple(replacements[arg] for arg in node.args)
            rebuilt = node if args == node.args else _simplify(replace(node, args=args))
            replacements[node] = rule(rebuilt) or rebuilt
        return replacements[self]

    def substitute_loads(self, values: Mapping[Tensor, Expr]) -> Expr:
        """Replace each load of a tensor in `values` by the corresponding expression."""
        return self.rewrite(lambda node: values.get(node.tensors[0]) if node.op == "load" else None)

    def substitute_result(self, value: Expr) -> Expr:
        """Replace the "result" leaf by `value`."""
        return self.rewrite(lambda node: value if node.op == "result" else None)

    def add_to_result(self, term: Expr) -> Expr:
        """Replace the "result" leaf by its sum with `term`."""
        return self.rewrite(lambda node: node + term if node.op == "result" else None)


Operand = Expr | float


def make_literal(value: float, dtype: DType) -> Expr:
    """Return a scalar that is part of the generated code. `value` may be a symbolic size."""
    if isinstance(value, Size):
        return cast(Expr("size", I64, params=(value,)), dtype)
    # The value is stored as text, so that -0.0 differs from 0.0 and NaN equals itself when kernels are compared.
    number = float(dtype.type(value)) if dtype.kind == "f" else int(value)
    return Expr("literal", dtype, params=(repr(number),))


def get_literal_value(node: Expr) -> float:
    return float(node.params[0]) if node.dtype.kind == "f" else int(node.params[0])


def load_constant(values: ArrayLike, dtype: DType) -> Expr:
    """Load `values` from a new constant tensor. Layers that differ only in such values can share one kernel."""
    return load(make_constant(np.asarray(values).astype(dtype)))


def load(tensor: Tensor) -> Expr:
    """Load the element of `tensor` at the current position, with numpy's broadcasting."""
    return Expr("load", tensor.dtype, tensor=tensor)


def take(tensor: Tensor, indices: Mapping[int, Expr]) -> Expr:
    """Load from `tensor`, using the int32 `indices` along the axes that are its keys. They must be in range.

    For broadcasting, those axes count as having length 1. They may be leading axes that the output does not have.
    """
    if not indices:
        return load(tensor)
    return Expr("take", tensor.dtype, tuple(indices.values()), tuple(indices), tensor)


def lookup(table: Tensor, byte: Expr) -> Expr:
    """Load the entry of the 256-byte `table` whose index is `byte`, read as unsigned."""
    return Expr("lookup", table.dtype, (byte,), tensor=table)


def load_result(dtype: DType) -> Expr:
    """Return the leaf that stands for the layer's own accumulated value at the current position."""
    return Expr("result", dtype)


def apply(op: str, first: Expr, *others: Operand) -> Expr:
    """Apply the primitive `op`, which is named as in numpy, to operands that have the dtype of `first`."""
    return Expr(op, first.dtype, (first, *map(first.to_operand, others)))


def minimum(value: Expr, bound: Operand) -> Expr:
    """Return the smaller of `value` and `bound`. A NaN in `value` is propagated."""
    return apply("minimum", value, bound)


def maximum(value: Expr, bound: Operand) -> Expr:
    """Return the larger of `value` and `bound`. A NaN in `value` is propagated."""
    return apply("maximum", value, bound)


def clamp(value: Expr, low: float, high: float) -> Expr:
    """Limit `value` to the range from `low` to `high`. A bound that its dtype already implies is omitted."""
    lowest, highest = get_limits(value.dtype)
    if low > lowest:
        value = maximum(value, low)
    if high < highest:
        value = minimum(value, high)
    return value


def multiply_add(value: Expr, factor: Operand, term: Operand) -> Expr:
    """Return `value * factor + term`. The device may round once or twice."""
    return apply("multiply_add", value, factor, term)


def multiply_high(value: Expr, factor: Expr, shift: int) -> Expr:
    """Return the exact product of two int16 values, shifted right by `shift` bits. The result must fit in int16."""
    return Expr("multiply_high", value.dtype, (value, factor), (shift,))


def reciprocal(value: Expr) -> Expr:
    """Return `1 / value` within two units in the last place. `value` must be at least 1."""
    return apply("reciprocal", value)


def inverse_root(value: Expr) -> Expr:
    """Return `1 / sqrt(value)` within four units in the last place."""
    return apply("inverse_root", value)


def make_reproducible(expression: Expr) -> Expr:
    """Return a form of `expression` that gives the same bits on every device."""

    def fix_rounding(node: Expr) -> Expr | None:
        if node.op == "multiply_add":
            return node.args[0] * node.args[1] + node.args[2]
        if node.op == "reciprocal":
            return 1 / node.args[0]
        if node.op == "inverse_root":
            return 1 / apply("sqrt", node.args[0])
        if node.op in FUNCTION_OPS and not node.params[0]:
            return replace(node, params=(True,))
        return None

    return expression.rewrite(fix_rounding)


def select_unlikely(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """Return the same as `select`, with the hint that `if_true` is rarely needed and should be evaluated lazily."""
    return Expr("select_unlikely", if_true.dtype, (condition, if_true, if_false))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return Expr("select", if_true.dtype, (condition, if_true, if_false))


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert `value` to `dtype`. Integers wrap. A float is truncated, and must be in the range of `dtype`."""
    if value.dtype == dtype:
        return value
    return ~value.equals(0) if dtype == BOOL else Expr("cast", dtype, (value,))


def bitcast(value: Expr, dtype: DType) -> Expr:
    return Expr("bitcast", dtype, (value,))


def quantize(value: Expr, dtype: DType, zero_point: int, is_small: bool = False) -> Expr:
    """Round the float `value` to the nearest even integer, add `zero_point` and saturate to `dtype`.

    This is the only requantization rule. `is_small` promises that the magnitude of `value` is below
    `MAX_SMALL_MAGNITUDE`, which saves one saturation.
    """
    return Expr("quantize", dtype, (value,), (zero_point, is_small or _compute_bound(value) < MAX_SMALL_MAGNITUDE))


def _compute_bound(expression: Expr) -> float:
    """Return a bound on the magnitude of `expression`: finite only for sums and products of quantized values."""
    bounds: dict[Expr, float] = {}
    for node in expression.nodes:
        if node.op == "subtract_zero_point":
            bounds[node] = max(abs(limit - node.params[0]) for limit in get_limits(node.args[0].dtype))
        elif node.op == "literal":
            bounds[node] = abs(get_literal_value(node))
        elif node.op in ("add", "subtract", "multiply") and node.dtype == F32:
            first, second = (bounds[arg] for arg in node.args)
            bounds[node] = first * second if node.op == "multiply" else first + second
        else:
            bounds[node] = math.inf
    return bounds[expression]


def subtract_zero_point(value: Expr, zero_point: int) -> Expr:
    """Return the quantized `value` minus `zero_point`, as a float32."""
    return _simplify(Expr("subtract_zero_point", F32, (value,), (zero_point,)))


def convert_signedness(value: Expr, dtype: DType) -> Expr:
    """Convert `value` between int8 and uint8 and preserve the order: int8's -128 becomes uint8's 0."""
    return value if value.dtype == dtype else _simplify(Expr("convert_signedness", dtype, (value,)))


def get_signedness_offset(source: DType, target: DType) -> int:
    """Return what `convert_signedness` adds to a value of type `source`, or 0 unless both types have 8 bits."""
    if source in BYTES and target in BYTES:
        return int(get_limits(target)[0] - get_limits(source)[0])
    return 0


def _simplify(node: Expr) -> Expr:
    """Fold the change of representation `node` into its operand, where possible."""
    if node.op not in ("convert_signedness", "subtract_zero_point"):
        return node
    [inner] = node.args
    offset = get_signedness_offset(inner.dtype, node.dtype)
    match node.op, inner.op:
        case "convert_signedness", "convert_signedness":
            return inner.args[0]
        case "convert_signedness", "quantize":
            return replace(inner, dtype=node.dtype, params=(inner.params[0] + offset, *inner.params[1:]))
        case "convert_signedness", "literal":
            return make_literal(get_literal_value(inner) + offset, node.dtype)
        case "convert_signedness", "minimum" | "maximum" if inner.args[1].op == "literal":
            return apply(inner.op, *(convert_signedness(arg, node.dtype) for arg in inner.args))
        case "subtract_zero_point", "convert_signedness":
            zero_point = node.params[0] - get_signedness_offset(inner.args[0].dtype, inner.dtype)
            return subtract_zero_point(inner.args[0], zero_point)
        case "subtract_zero_point", "cast" if inner.args[0].dtype in BYTES and inner.dtype.itemsize > 1:
            return subtract_zero_point(inner.args[0], node.params[0])
    return node
