"""Lookup tables that emulate the reference kernels where those are more than one quantization step from exact.

The reference's fixed-point methods run in numpy at compile time, on every possible input value. The generated code
looks the result up.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..evaluate import evaluate
from ..expression import Expr, bitcast, cast, load_constant, make_literal, minimum, take
from ..tensor import F32, F64, I16, I32, I64, Array, DType, get_limits, make_constant
from .functions import evaluate_horner, round_to_even
from .integer_math import Rescaling, quantize_multiplier


def enumerate_values(dtype: DType) -> Array:
    """Return every value of the integer type `dtype`, in ascending order."""
    low, high = get_limits(dtype)
    return np.arange(int(low), int(high) + 1)


def lookup_table(table: Array, value: Expr) -> Expr:
    """Return the entry of `table` for `value`. `table` has one entry for each of `enumerate_values(value.dtype)`."""
    return take(make_constant(table), {0: cast(value, I32) - get_limits(value.dtype)[0]})


def compute_short_multiplier(factor: float) -> tuple[int, int]:
    """Return `(multiplier, shift)` with `factor = multiplier * 2**(shift - 15)`, as the reference has for int64."""
    multiplier, shift = quantize_multiplier(factor)
    return min((multiplier + 2**15) >> 16, 2**15 - 1), shift


def build_root_multiplier(scale: float, base: float, degree: int) -> tuple[Expr, Expr]:
    """Return `compute_short_multiplier(scale / base ** (1 / degree))` as int64 expressions, for a symbolic `degree`."""
    exponent = -math.log2(base) / make_literal(degree, F64)
    integer_exponent = round_to_even(exponent)
    taylor_series = [1 / math.factorial(power) for power in reversed(range(15))]
    bits = bitcast(evaluate_horner((exponent - integer_exponent) * math.log(2), taylor_series) * scale, I64)
    rounded = bits + 2**21  # This rounds to a 31-bit fraction. A carry moves into the exponent field.
    fraction = ((rounded & (2**52 - 1)) | 2**52) >> 22
    multiplier = minimum((fraction + 2**15) >> 16, 2**15 - 1)
    return multiplier, (rounded >> 52) - 1022 + cast(cast(integer_exponent, I32), I64)


def rescale_values(values: Array, factor: float) -> Array:
    """Multiply the integer `values` by `factor`, with the double rounding of `Rescaling`."""
    return evaluate(Rescaling.from_factors(factor)(load_constant(values, I64)))


def build_interpolated_table(
    function: Callable[[Array], Array], input_scale: float, output_scale: float, input_zero_point: int = 0
) -> Array:
    """Return `function` of every int16, interpolated linearly between 513 samples as the reference does.

    Each sample is biased by half the interpolation error at the midpoint between it and the next.
    """
    low, high = (np.float32(input_scale) * np.float32(limit - input_zero_point) for limit in get_limits(I16))
    step = (high - low) / np.float32(512)
    inverse_output_scale = np.float32(65536) / (np.float32(output_scale) * np.float32(65535))
    knots = low + np.arange(513, dtype=F32) * step
    with np.errstate(all="ignore"):
        arguments = (knots, knots[:-1] + step / np.float32(2), np.array([high]))
        at_knots, at_midpoints, at_end = (function(x).astype(F32) * inverse_output_scale for x in arguments)
        rounded = _round_half_away(at_knots[:-1])
        midpoint_errors = _round_half_away((at_knots[1:] + rounded) / 2) - _round_half_away(at_midpoints)
        biased = np.append(rounded - _round_half_away(midpoint_errors / 2), _round_half_away(at_end))
        samples = np.nan_to_num(biased, nan=32767).clip(*get_limits(I16)).astype(int)
    intervals, offsets = np.divmod(np.arange(2**16), 128)
    slopes = np.diff(samples).astype(I16)
    table: Array = (samples[intervals] + ((slopes[intervals] * offsets + 64) >> 7)).astype(I16)
    return table


def dequantize_sigmoid_inputs(scale: float) -> Array:
    """Return the real value of every int16 as the reference's LOGISTIC and TANH see it: with 15 bits of `scale`."""
    fraction, exponent = math.frexp(scale * 4096 * 3)
    shift = max(15 - exponent, 0)
    multiplier = int(math.ldexp(fraction, exponent + shift))
    rounding_bias = (1 << shift) >> 1
    values: Array = ((enumerate_values(I16) * multiplier + rounding_bias) >> shift) / (4096 * 3)
    return values


def interpolate_sigmoid(x: Array) -> Array:
    """Return the reference's logistic function of `x`: linear between multiples of 1/24, biased to halve its error."""
    knots = np.arange(256) / 24
    exact = 1 / (1 + np.exp(-knots))
    midpoint_errors = exact * (1 - exact) * (2 * exact - 1) / (8 * 24**2)
    upper_half = np.where(np.abs(x) < knots[-1], np.interp(np.abs(x), knots, exact + midpoint_errors / 2), 1)
    return np.where(x < 0, 1 - upper_half, upper_half)


def _round_half_away(values: Array) -> Array:
    rounded: Array = np.sign(values) * np.floor(np.abs(values).astype(float) + 0.5)
    return rounded
