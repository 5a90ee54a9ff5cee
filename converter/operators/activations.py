"""Activations and other unary math functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...graph.evaluate import evaluate
from ...graph.expression import load, select
from ...graph.ops import fixed_point, functions
from ...graph.ops.quantized import UNBOUNDED, ClampBounds
from ...graph.tensor import BYTES, F32, I8, I16, Array, DType, Tensor, get_limits, make_constant, require
from ..registry import REAL_TYPES, NodeContext, lowers, require_per_tensor_scale
from .elementwise import UnaryFunction, apply_to_real


def _register_unary(
    name: str,
    function: UnaryFunction = lambda x: x,
    types: Sequence[DType] = REAL_TYPES,
    bounds: ClampBounds = UNBOUNDED,
) -> None:
    """Register the operator `name` as `function` of its real input, clamped to `bounds`."""
    lowers(name, types=types)(lambda node, x: apply_to_real(node, function, x, bounds=bounds))


_register_unary("RELU", bounds=(0, math.inf))
_register_unary("RELU6", bounds=(0, 6))
_register_unary("RELU_N1_TO_1", types=(F32, *BYTES), bounds=(-1, 1))
_register_unary("RELU_0_TO_1", types=(F32, *BYTES), bounds=(0, 1))
_register_unary("HARD_SWISH", functions.hard_swish, (F32, *BYTES))
_register_unary("ELU", functions.elu, (F32, I8))
_register_unary("CEIL", functions.ceil, [F32])
_register_unary("FLOOR", functions.floor, [F32])
_register_unary("ROUND", functions.round_to_even, [F32])
_register_unary("SIN", functions.sin, [F32])
_register_unary("COS", functions.cos, [F32])
_register_unary("SQUARE", lambda x: x * x, [F32])


def _apply_table(node: NodeContext, x: Tensor, table: Array) -> Tensor:
    return node.builder.add_elementwise(fixed_point.lookup_table(table, load(x)), node.output, x.shape)


def _require_symmetric(node: NodeContext, x: Tensor) -> None:
    """Require that `x` and the output of `node` each have one scale, and a zero point of 0."""
    require_per_tensor_scale(node, x)
    require(
        x.encoding.zero_point == node.output.zero_point == 0,
        f"int16 '{x.name}' and the output must have zero point 0, "
        f"got {x.encoding.zero_point} and {node.output.zero_point}",
    )


def _apply_or_interpolate(node: NodeContext, function: UnaryFunction, x: Tensor) -> Tensor:
    """Apply `function` to `x`. For int16, reproduce the reference's table, which is inexact at high curvature."""
    if x.dtype != I16:
        return apply_to_real(node, function, x)
    _require_symmetric(node, x)
    table = fixed_point.build_interpolated_table(
        lambda samples: evaluate(function(load(make_constant(samples)))), x.encoding.scale, node.output.scale
    )
    return _apply_table(node, x, table)


def _check_non_negative(node: NodeContext, x: Tensor) -> None:
    """Add a run-time check that the quantized tensor `x` has no negative value."""
    node.builder.add_check(load(x) < x.encoding.zero_point, f"'{x.name}' holds a negative value")


@lowers("EXP", types=(F32, I8, I16))
def exp(node: NodeContext, x: Tensor) -> Tensor:
    return _apply_or_interpolate(node, functions.exp, x)


@lowers("GELU", "approximate:?")
def gelu(node: NodeContext, x: Tensor) -> Tensor:
    return _apply_or_interpolate(node, functions.gelu_approximation if node.options.approximate else functions.gelu, x)


@lowers("LOG", types=(F32, I8, I16))
def log(node: NodeContext, x: Tensor) -> Tensor:
    if x.dtype == F32:
        return apply_to_real(node, functions.log, x)
    lowest = (get_limits(x.dtype)[0] - node.output.zero_point) * node.output.scale
    return _apply_or_interpolate(node, lambda x: select(x > 0, functions.log(x), x.to_operand(lowest)), x)


@lowers("RSQRT", types=(F32, I8, I16))
def rsqrt(node: NodeContext, x: Tensor) -> Tensor:
    if x.dtype == F32:
        return apply_to_real(node, functions.reciprocal_sqrt, x)
    _check_non_negative(node, x)
    highest = (get_limits(x.dtype)[1] - node.output.zero_point) * node.output.scale
    return _apply_or_interpolate(node, lambda x: select(x > 0, 1 / functions.sqrt(x), x.to_operand(highest)), x)


@lowers("SQRT", types=(F32, I8, I16))
def sqrt(node: NodeContext, x: Tensor) -> Tensor:
    if x.dtype == F32:
        return apply_to_real(node, functions.sqrt, x)
    _check_non_negative(node, x)
    scale = node.output.scale  # The reference rounds down to a multiple of it.
    return apply_to_real(node, lambda x: functions.floor(functions.sqrt(abs(x)) / scale) * scale, x)


def _register_sigmoid(name: str, function: UnaryFunction, factor: int) -> None:
    """Register the operator `name`, whose `function(x)` equals `factor * logistic(factor * x) - (factor - 1)`."""

    @lowers(name)
    def lower(node: NodeContext, x: Tensor) -> Tensor:
        if x.dtype != I16:
            return apply_to_real(node, function, x)
        _require_symmetric(node, x)
        require(node.output.scale == 2**-15, f"the int16 output must have scale 1/32768, got {node.output.scale:g}")
        inputs = fixed_point.dequantize_sigmoid_inputs(x.encoding.scale)
        values = factor * fixed_point.interpolate_sigmoid(factor * inputs) - factor + 1
        return _apply_table(node, x, np.rint(values * 2**15).clip(-(2**15) + 1, 2**15 - 1).astype(I16))


_register_sigmoid("LOGISTIC", functions.logistic, 1)
_register_sigmoid("TANH", functions.tanh, 2)


@lowers("LEAKY_RELU", "slope:f")
def leaky_relu(node: NodeContext, x: Tensor) -> Tensor:
    return apply_to_real(node, lambda x: functions.prelu(x, node.options.slope), x)


@lowers("PRELU", limits="int16 takes int8 slopes")
def prelu(node: NodeContext, x: Tensor, slope: Tensor) -> Tensor:
    if x.dtype == I16:
        require(slope.dtype == I8, f"the slopes '{slope.name}' are {slope.dtype}, but the host reads them as int8")
        slope = node.builder.convert(slope, slope.encoding.shift_zero_point(I16, 0))
    return apply_to_real(node, functions.prelu, x, slope)
