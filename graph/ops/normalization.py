"""Softmax and the normalizations, which scale the last axis by one of its statistics."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder
from ..expression import (
    Expr,
    bitcast,
    cast,
    clamp,
    load,
    load_constant,
    load_result,
    make_reproducible,
    maximum,
    subtract_zero_point,
    take,
)
from ..layers import SoftmaxTotal
from ..sizes import symbolic_min
from ..tensor import F32, F64, I16, I32, I64, Encoding, Tensor, get_limits, make_constant, require
from . import fixed_point
from .functions import exp_of_nonpositive, log, power, sqrt
from .quantized import encode_real


def build_softmax(builder: Builder, x: Tensor, beta: float, output: Encoding) -> Tensor:
    """Return the softmax of `beta * x` along the last axis, in the encoding `output`."""
    require(
        math.isfinite(beta) and (beta >= 0 or x.dtype == F32),
        f"beta must be finite, and non-negative for a quantized input, got {beta}",
    )
    if transposition := builder.get_transposition(x):
        source, order = transposition
        if order[-1] == x.rank - 1:
            return builder.transpose(build_softmax(builder, source, beta, output), order)
    if x.dtype == I16:
        return _build_int16_softmax(builder, x, beta, output)
    weight = compute_softmax_weight(_subtract_maximum(builder, x, beta), beta * x.encoding.scale, x.dtype != F32)
    weights = builder.add_elementwise(weight)
    inverse_sum = builder.reduce("add", load(weights), [-1], 1 / load_result(F32))
    if (reduction := builder.get_producer(inverse_sum)) and beta > 0:
        builder.add(SoftmaxTotal(**vars(reduction), logits=x, beta=beta))
    return builder.add_elementwise(encode_real(load(weights) * load(inverse_sum), output), output)


def compute_softmax_weight(shifted_logit: Expr, factor: float, is_quantized: bool) -> Expr:
    """Return `exp(shifted_logit * factor)`, for a logit from which the row's maximum has been subtracted."""
    weight = exp_of_nonpositive(shifted_logit if factor == 1 else shifted_logit * factor)
    return make_reproducible(weight) if is_quantized else weight


def build_log_softmax(builder: Builder, x: Tensor, output: Encoding) -> Tensor:
    """Return the logarithm of the softmax of `x` along the last axis, in the encoding `output`."""
    shifted = _subtract_maximum(builder, x, 1)
    if x.encoding.scale != 1:
        shifted *= x.encoding.scale
    weight = exp_of_nonpositive(shifted)
    logarithm = log(load_result(F32))
    if x.dtype != F32:
        weight, logarithm = make_reproducible(weight), make_reproducible(logarithm)
    log_sum = builder.reduce("add", weight, [-1], logarithm)
    return builder.add_elementwise(encode_real(shifted - load(log_sum), output), output)


def build_l2_normalization(builder: Builder, x: Tensor, output: Encoding) -> Tensor:
    """Return `x` divided by its L2 norm along the last axis, in the encoding `output`."""
    value = load(x) if x.dtype == F32 else subtract_zero_point(load(x), x.encoding.zero_point)
    inverse_norm = builder.reduce("add", value * value, [-1], 1 / maximum(sqrt(load_result(F32)), 1e-6))
    return builder.add_elementwise(encode_real(value * load(inverse_norm), output), output)


def normalize_layer(builder: Builder, x: Tensor, epsilon: float) -> Expr:
    """Return `x` normalized to mean 0 and variance 1 along the last axis. `epsilon` is added to the variance."""
    average = load_result(F32) / x.shape[-1]
    centered = load(x) - load(builder.reduce("add", load(x), [-1], average))
    return centered * load(builder.reduce("add", centered * centered, [-1], 1 / sqrt(average + epsilon)))


def build_local_response_normalization(
    builder: Builder, x: Tensor, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    """Return `x` times `compute_lrn_factor` of the sum of squares of the channels within `radius`."""
    require(radius >= 0, f"radius must be non-negative, got {radius}")
    radius = symbolic_min(radius, x.shape[-1])
    padded = builder.pad(x, [*[(0, 0)] * (x.rank - 1), (radius, radius)])
    axis_steps = [(axis, 1) for axis in (*range(x.rank), x.rank - 1)]
    neighbor = load(builder.add_strided(padded, (*x.shape[:-1], 2 * radius + 1, x.shape[-1]), axis_steps))
    normalized = load(x) * compute_lrn_factor(load_result(F32), bias, alpha, beta)
    return builder.reduce("add", neighbor * neighbor, [-2], normalized, keep_axes=False)


def compute_lrn_factor(sum_of_squares: Expr, bias: float, alpha: float, beta: float) -> Expr:
    """Return `(sum_of_squares * alpha + bias) ** -beta`."""
    base = sum_of_squares * alpha + bias
    return 1 / sqrt(base) if beta == 0.5 else power(base, load_constant(-beta, F32))


def _subtract_maximum(builder: Builder, x: Tensor, beta: float) -> Expr:
    """Return the stored values of `x` as floats, minus the one in their row that maximizes `beta * x`."""
    extremum = builder.reduce("maximum" if beta >= 0 else "minimum", load(x), [-1])
    if x.dtype == F32:
        return load(x) - load(extremum)
    return subtract_zero_point(load(x), 0) - subtract_zero_point(load(extremum), 0)


def _build_int16_softmax(builder: Builder, x: Tensor, beta: float, output: Encoding) -> Tensor:
    """Use the reference's lookup tables, which stop at exp(-10) and are many quantization steps from exact."""
    require(x.shape[-1] <= 2**16, f"the sum over {x.shape[-1]} elements could overflow int32")
    exp_table = fixed_point.build_interpolated_table(np.exp, 10 / 65535, 2 / 65535, input_zero_point=32767)
    reciprocal_table = fixed_point.build_interpolated_table(
        lambda fraction: 1 / (1 + fraction), 1 / 65535, 2 / 65535, input_zero_point=-32768
    )
    exponents = fixed_point.rescale_values(-np.arange(2**16), x.encoding.scale * beta / (10 / 65535))
    weight_table = make_constant(exp_table[(exponents + 65535).clip(0)])
    distance = cast(load(builder.reduce("maximum", load(x), [-1])), I32) - cast(load(x), I32)
    weights = builder.add_elementwise(take(weight_table, {0: distance}), shape=x.shape)
    # The sum is (1 + fraction) * 2**top_bit.
    total = load(builder.reduce("add", cast(load(weights), I32), [-1]))
    top_bit = cast(bitcast(cast(total, F64), I64) >> 52, I32) - 1023
    fraction = (((cast(total, I64) << cast(-top_bit + 30, I64)) + 2**13) >> 14) - 2**16
    index = cast(clamp(fraction, 0, 2**16 - 1), I32)
    inverse_sum = builder.add_elementwise(take(make_constant(reciprocal_table), {0: index}))
    product = cast(load(weights), I32) * cast(load(inverse_sum), I32)
    rounded = ((product >> (top_bit - 1)) + 1) >> 1
    return builder.add_elementwise(cast(clamp(rounded, 0, get_limits(I16)[1]), I16), output)
