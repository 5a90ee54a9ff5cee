"""The functions that the CPU computes in float16, as primitive operations.

They use no division and no reciprocal estimate, which take as long as ten and four multiply-adds on a Cortex-A76. Each
clamps its argument first, so that no operation overflows unless the result does: the range check would see it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .....graph.decompositions import Gate, apply_gate
from .....graph.expression import (
    Expr,
    bitcast,
    clamp,
    get_literal_value,
    make_literal,
    maximum,
    minimum,
    multiply_add,
    select,
)
from .....graph.ops.functions import evaluate_horner
from .....graph.tensor import F16, I16

_ROUNDING_BIAS = 1.5 * 2**10
_FRACTION_BITS, _EXPONENT_BIAS = 10, 15
_MIN_EXPONENT = -_FRACTION_BITS - _EXPONENT_BIAS
"""Two to this power rounds to zero."""
_SIGN_BIT = -(2**15)
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# The exponentials of these are near 2**-25 and 2**16, which round to zero and to infinity.
_EXP_UNDERFLOW, _EXP_OVERFLOW = -17.4, 11.2
_EXPM1_SATURATION = -9
"""Below this, exp(x) - 1 rounds to -1."""

# Coefficients are listed from the highest power to the lowest.
# exp(r) and (exp(r) - 1) / r for |r| <= ln(2) / 2, with relative errors of 2e-4 and 2e-5.
_EXP_COEFFICIENTS = (0.1666, 0.5039, 1, 1)
_EXPM1_COEFFICIENTS = (0.04184, 0.1675, 0.5, 1)
# 2**f for |f| <= 1/2, with a relative error of 2e-4.
_EXP2_COEFFICIENTS = (0.0555, 0.2422, 0.6934, 1)
# 1 / (1 + e) for 0 <= e <= 1, with a relative error of 1%.
_RECIPROCAL_COEFFICIENTS = (0.3232, -0.808, 0.99)
# The roots of the tails for `apply_gate`. Their coefficients are float16 values, fitted one after another.
# Each tail ends below 1e-6, since a folded batch normalization can give a nearly constant channel a weight of hundreds.
_SILU_LIMIT = 11.5
_GELU = Gate((-0.00605, 0.0486, -0.073, -0.2783, 0.707), squaring_count=1, limit=3.824)
_GELU_APPROXIMATION = Gate((-0.005947, 0.04782, -0.0716, -0.2788, 0.707), squaring_count=1, limit=3.758)


def _compute_logistic_tail_root(magnitude: Expr) -> Expr:
    """Return the fourth root of logistic(-`magnitude`), by a quintic.

    A quartic is off by 1e-3, which is more than rounding and adds up over the channels of the next layer. The
    leading coefficient would be subnormal, so the first two steps of Horner's rule are a completed square.
    """
    linear = multiply_add(magnitude, 0.0054, -0.07623)
    root = multiply_add(linear, linear, 0.002157)
    for coefficient in (-0.02432, -0.10364, 0.841):
        root = multiply_add(root, magnitude, coefficient)
    return root


def _approximate_silu(x: Expr) -> Expr:
    return apply_gate(x, _SILU_LIMIT, _compute_logistic_tail_root, squaring_count=2)


def _reduce_exp_argument(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Split `x` as n * ln(2) + r. Return an int16 with n + `bias` in its low bits, and r."""
    biased = multiply_add(x, math.log2(math.e), _ROUNDING_BIAS + bias)
    exponent = biased - (_ROUNDING_BIAS + bias)
    return bitcast(biased, I16), multiply_add(exponent, -_LN2_LOW, multiply_add(exponent, -_LN2_HIGH, x))


def _make_power_of_two(biased_exponent: Expr) -> Expr:
    return bitcast(biased_exponent << _FRACTION_BITS, F16)


def _scale_polynomial(x: Expr, coefficients: Sequence[float], bits: Expr, bias: int) -> Expr:
    """Return 2**n times a polynomial in `x`, for n from -`bias` to 0. The low `bits` hold n + `bias`.

    The power of two is too large and the polynomial as much too small, so that the result can be subnormal.
    """
    scaled = [math.ldexp(coefficient, _EXPONENT_BIAS - bias) for coefficient in coefficients]
    return evaluate_horner(x, scaled) * _make_power_of_two(bits)


def _approximate_exp(x: Expr) -> Expr:
    """Scale by two powers of two, since one cannot span both the subnormal and the largest results."""
    bits, reduced = _reduce_exp_argument(clamp(x, _EXP_UNDERFLOW, _EXP_OVERFLOW), 2 * _EXPONENT_BIAS)
    first_bits = bits >> 1
    scaled = evaluate_horner(reduced, _EXP_COEFFICIENTS) * _make_power_of_two(first_bits)
    return scaled * _make_power_of_two(bits - first_bits)


def _approximate_exp_of_nonpositive(x: Expr) -> Expr:
    """Return a softmax weight. Its relative error grows as the weight decays, which saves a step of the reduction."""
    factor = math.log2(math.e)
    if x.op == "multiply" and x.args[1].op == "literal" and 2**-10 <= get_literal_value(x.args[1]) <= 2**10:
        x, factor = x.args[0], factor * get_literal_value(x.args[1])
    x = maximum(x, _MIN_EXPONENT / factor)
    biased = multiply_add(x, factor, _ROUNDING_BIAS - _MIN_EXPONENT)
    fraction = multiply_add(x, factor, make_literal(_ROUNDING_BIAS - _MIN_EXPONENT, F16) - biased)
    return _scale_polynomial(fraction, _EXP2_COEFFICIENTS, bitcast(biased, I16), -_MIN_EXPONENT)


def _approximate_expm1_of_nonpositive(x: Expr) -> Expr:
    # ELU also evaluates this for positive arguments, and discards the result.
    bits, reduced = _reduce_exp_argument(clamp(x, _EXPM1_SATURATION, 0), _EXPONENT_BIAS)
    power = _make_power_of_two(bits)
    return multiply_add(evaluate_horner(reduced, _EXPM1_COEFFICIENTS) * reduced, power, power - 1)


def _invert_one_plus(fraction: Expr) -> Expr:
    """Return 1 / (1 + `fraction`) for a `fraction` from 0 to 1, by a quadratic and one Newton step."""
    estimate = evaluate_horner(fraction, _RECIPROCAL_COEFFICIENTS)
    residual = multiply_add(-fraction, estimate, make_literal(1, F16) - estimate)
    return multiply_add(estimate, residual, estimate)


def _approximate_logistic(x: Expr) -> Expr:
    bias = 1 - _MIN_EXPONENT  # The power of two is never zero, so the range check sees a result that underflows.
    bits, reduced = _reduce_exp_argument(-minimum(abs(x), -_EXP_UNDERFLOW), bias)
    exponential = _scale_polynomial(reduced, _EXP_COEFFICIENTS, bits, bias)
    upper = _invert_one_plus(exponential)
    return select(x < 0, upper * exponential, upper)


def _approximate_tanh(x: Expr) -> Expr:
    expm1 = _approximate_expm1_of_nonpositive(minimum(abs(x), _EXPM1_SATURATION / -2) * -2)
    magnitude = abs(expm1 * _invert_one_plus(expm1 + 1))
    return bitcast(bitcast(magnitude, I16) | (bitcast(x, I16) & _SIGN_BIT), F16)


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _approximate_exp,
    "exp_of_nonpositive": _approximate_exp_of_nonpositive,
    "expm1_of_nonpositive": _approximate_expm1_of_nonpositive,
    "logistic": _approximate_logistic,
    "tanh": _approximate_tanh,
    "silu": _approximate_silu,
    "gelu": _GELU.apply,
    "gelu_approximation": _GELU_APPROXIMATION.apply,
}
"""The float16 form of each of the `FUNCTION_OPS` that has one."""
