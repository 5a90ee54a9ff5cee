"""The fixed-point arithmetic of the reference kernels, bit for bit, as integer expressions.

A number in format Qm.n is an integer that represents its value divided by 2**n, and has m integer bits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from ..evaluate import evaluate
from ..expression import Expr, Operand, bitcast, cast, clamp, load_constant, maximum, minimum, select, take
from ..tensor import F64, I16, I32, I64, DType, Tensor, get_limits, make_constant, require

Q15_ONE = 2**15 - 1
"""The Q0.15 value that is nearest to 1."""
_MAX_TABLE_INDEX = 12 << 12
"""12 in Q3.12. From there on, exp(-x) is zero in Q0.15."""


def quantize_multiplier(factor: float) -> tuple[int, int]:
    """Return `(multiplier, shift)` with `factor = multiplier * 2**(shift - 31)`."""
    fraction, shift = math.frexp(factor)
    multiplier = int(fraction * 2**31 + 0.5)
    if shift < -31:
        return 0, 0
    return (multiplier // 2, shift + 1) if multiplier == 2**31 else (multiplier, shift)


def saturate(x: Expr, dtype: DType) -> Expr:
    """Clamp `x` to the range of `dtype`, without changing its type."""
    return clamp(x, *get_limits(dtype))


def shift_right_rounded(x: Expr, bits: Operand) -> Expr:
    """Return `x / 2**bits`, with ties rounded away from zero."""
    mask = (x.to_operand(1) << bits) - 1
    sign = x >> (8 * x.dtype.itemsize - 1)
    return (x >> bits) + cast((x & mask) > (mask >> 1) - sign, x.dtype)


def _multiply_fixed(x: Expr, y: Operand, bits: int) -> Expr:
    """Return `x * y / 2**bits`, with ties rounded up. The type of `x` must hold the whole product."""
    return (x * y + (1 << (bits - 1))) >> bits


@dataclass(frozen=True)
class Rescaling:
    """A multiplication by `multiplier * 2**(left_shift - right_shift - 31)`.

    It rounds twice: after the multiplication, and after the right shift.
    """

    multiplier: Expr
    left_shift: Expr
    right_shift: Expr

    @staticmethod
    def from_factors(factors: ArrayLike) -> Rescaling:
        """Return the rescaling by `factors`: a scalar, or one factor for each index along the last axis."""
        ratios = np.asarray(factors, float)
        require(np.isfinite(ratios).all(), "the ratio of the quantization scales overflows")
        distinct_ratios, indices = np.unique(ratios, return_inverse=True)
        pairs = np.array([quantize_multiplier(ratio) for ratio in distinct_ratios.tolist()])
        multipliers, shifts = (column[indices].reshape(ratios.shape) for column in pairs.T)
        return Rescaling(*(load_constant(field, I32) for field in (multipliers, shifts.clip(0, 31), (-shifts).clip(0))))

    def __call__(self, x: Expr) -> Expr:
        product = _multiply_fixed(cast(x << cast(self.left_shift, x.dtype), I64), cast(self.multiplier, I64), 31)
        return shift_right_rounded(cast(product, x.dtype), cast(self.right_shift, x.dtype))


def compute_rsqrt_multiplier(x: Expr) -> tuple[Expr, Expr]:
    """Return the multiplier and the right shift of a `Rescaling` by `1 / sqrt(x)`, for a positive int32 `x`."""
    wide = cast(x, I64)
    # An even shift brings x between 2**27 and 2**29.
    top_bit = (bitcast(cast(x, F64), I64) >> 52) - 1023
    half_shift = (-top_bit + 28) >> 1
    normalized = (wide << (half_shift + 1) * 2) >> 2
    # Newton's method from 1, in Q3.28.
    half_input = shift_right_rounded(normalized >> 1, 1)
    estimate = wide.to_operand(2**28)
    for _ in range(5):
        cube = saturate(_multiply_fixed(_multiply_fixed(estimate, estimate, 31), estimate, 31) << 6, I32)
        difference = _multiply_fixed(estimate, 3 * 2**27, 31) - _multiply_fixed(half_input, cube, 31)
        estimate = saturate(difference << 3, I32)
    estimate = _multiply_fixed(estimate, round(2**30.5), 31)
    right_shift = -half_shift + 11
    multiplier = select(x > 1, cast(estimate << -minimum(right_shift, 0), I32), x.to_operand(2**31 - 1))
    return multiplier, cast(maximum(right_shift, 0), I32)


def compute_logistic(x: Expr) -> Expr:
    """Return the logistic function of the Q3.12 value `x`, in Q0.15. Both are held in int32."""
    upper_half = minimum(_lookup_doubled_logistic(abs(x), 12) << 1, Q15_ONE)
    return select(x.equals(0), x.to_operand(2**14), select(x > 0, upper_half, -upper_half + Q15_ONE))


def compute_tanh(x: Expr, fraction_bits: int) -> Expr:
    """Return `tanh(x) = 2 * logistic(2 * x) - 1` in Q0.15, for a 16-bit `x`. Both are held in int32."""
    magnitude = minimum((_lookup_doubled_logistic(abs(x), fraction_bits - 1) - 2**13) << 2, Q15_ONE)
    return select(x.equals(0), x, select(x > 0, magnitude, -magnitude))


def _lookup_doubled_logistic(x: Expr, fraction_bits: int) -> Expr:
    """Return `2 * logistic(x)` in Q2.13, for `x` from 0 to 2**15.

    Formats with fewer than 12 `fraction_bits` share the table of Q3.12, so that a model reads fewer tables.
    """
    table_bits = max(fraction_bits, 12)
    index = minimum(x << (table_bits - fraction_bits), _MAX_TABLE_INDEX)
    return cast(take(_build_logistic_table(table_bits), {0: index}), I32)


@cache
def _build_logistic_table(fraction_bits: int) -> Tensor:
    exponential = _compute_negative_exp(load_constant(-np.arange(_MAX_TABLE_INDEX + 1), I32), fraction_bits)
    return make_constant(evaluate(cast(_compute_two_over_one_plus(exponential), I16)))


def _compute_negative_exp(x: Expr, fraction_bits: int) -> Expr:
    """Return `exp(x)` in Q0.15, for `x` from -16 to 0.

    A Taylor series covers the remainder of `x` modulo 1/4, and each higher bit contributes a constant factor.
    """
    quarter = 1 << (fraction_bits - 2)
    remainder = (x & (quarter - 1)) - quarter
    offset = (remainder << (15 - fraction_bits)) + 2**12  # The series is centered on -1/8.
    square = _multiply_fixed(offset, offset, 15)
    higher_terms = shift_right_rounded(_multiply_fixed(square, square, 15), 2) + _multiply_fixed(square, offset, 15)
    series = offset + shift_right_rounded(_multiply_fixed(higher_terms, round(2**15 / 3), 15) + square, 1)
    centre_value = round(math.exp(-1 / 8) * 2**15)
    value = saturate(_multiply_fixed(series, centre_value, 15) + centre_value, I16)
    for bit in range(6):
        factor = round(math.exp(-(2**bit) / 4) * 2**15)
        value = select(((remainder - x) & (quarter << bit)).equals(0), value, _multiply_fixed(value, factor, 15))
    return value


def _compute_two_over_one_plus(x: Expr) -> Expr:
    """Return `2 / (1 + x)` in Q2.13 for the Q0.15 value `x`, by Newton's method from the best linear estimate."""
    divisor = (x + Q15_ONE + 1) >> 1
    estimate = _multiply_fixed(divisor, round(-32 / 17 * 2**13), 15) + round(48 / 17 * 2**13)
    for _ in range(3):
        estimate += _multiply_fixed(estimate, -_multiply_fixed(divisor, estimate, 15) + 2**13, 15) << 2
    return estimate
