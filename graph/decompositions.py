"""The reference decompositions of the `FUNCTION_OPS` into primitive operations.

A graph holds each function as one operation. These decompositions define its bits where they are needed before a
backend is chosen: in constant folding and in arithmetic on symbolic sizes. A backend that has no native form of a
function applies them when it compiles. Each is accurate to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from .expression import (
    FUNCTION_OPS,
    Expr,
    bitcast,
    cast,
    clamp,
    inverse_root,
    load_result,
    make_literal,
    make_reproducible,
    maximum,
    minimum,
    multiply_add,
    reciprocal,
    select,
    select_unlikely,
)
from .ops.functions import ROUNDING_BIAS, evaluate_horner, floor, round_to_even
from .tensor import F32, F64, I32, I64

_LN2_HIGH = 0.693359375  # It has nine bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
# The exponentials of these are near 2**-127 and 2**128, whose float32 exponent fields encode zero and infinity.
_EXP_UNDERFLOW, _EXP_OVERFLOW = -88, 89

# Coefficients are listed from the highest power to the lowest.
# (exp(r) - 1) / r for |r| <= ln(2) / 2, interpolated at the Chebyshev nodes. The relative error is 5e-9.
_EXPM1_COEFFICIENTS = (0.0013933642, 0.008369149, 0.041666467, 0.16666505, 0.5, 1.0)
_EXP_COEFFICIENTS = (*_EXPM1_COEFFICIENTS, 1)
# exp(-r) on the same range, fitted for the minimum relative error, which is 1e-7.
_NEGATIVE_EXP_COEFFICIENTS = (-0.008290315, 0.04189793, -0.16667636, 0.4999915, -0.9999997, 1.0)
# sin(2 pi t) / t in t**2 for |t| <= 1/4, fitted for the minimum relative error, which is 7e-9.
_SINE_COEFFICIENTS = (39.759827, -76.58117, 81.60248, -41.341682, 6.2831855)
# tanh(x) / x up to the limit, as a ratio of polynomials in x**2, fitted for the minimum relative error, which is 6e-9.
_TANH_LIMIT = 7.9
_TANH_NUMERATOR = (1.5489553e-08, 2.2066894e-05, 0.0035816405, 0.13452856, 1)
_TANH_DENOMINATOR = (8.6236884e-07, 0.00034279795, 0.026202329, 0.46786186, 1)
# (atan(t) / t - 1) / t**2 in t**2 for 0 <= t <= 1, fitted by least squares. The relative error is 3e-8.
_ATAN_COEFFICIENTS = (
    *(0.0030752998, -0.017007409, 0.04429216, -0.07647862),
    *(0.10713275, -0.14223836, 0.1999547, -0.33333233),
)

_MAX_SMALL_ANGLE = 2000
_PI_TERMS = (3.1416015625, -8.940696716308594e-06, 3.1781382858753204e-08, 5.126688303189038e-12)
"""Short floats that sum to pi. Their products with the half-turn count of a small angle are exact."""
_INVERSE_TAU = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107
"""2**196 / (2 pi)"""
_SIGN_BIT = -(2**31)


def decompose_functions(expression: Expr) -> Expr:
    """Replace every function in `expression` by primitive operations."""
    return expression.rewrite(lambda node: decompose_function(node) if node.op in FUNCTION_OPS else None)


def decompose_function(node: Expr) -> Expr:
    """Return the function `node` as primitive operations on `node.args`."""
    decompose = _DECOMPOSITIONS[node.op]
    [is_reproducible] = node.params
    if not is_reproducible:
        return decompose(*node.args)
    # The arguments may be a fused producer's epilogue, whose rounding and identity must not change.
    arguments = {load_result(arg.dtype): arg for arg in node.args}
    return make_reproducible(decompose(*arguments)).rewrite(arguments.get)


def count_primitive_nodes(expression: Expr) -> int:
    """Return the number of nodes that `expression` has once its functions are decomposed."""
    nodes = expression.nodes
    return sum(
        _count_function_nodes(node.op, len(node.args), *node.params) if node.op in FUNCTION_OPS else 1 for node in nodes
    )


@cache
def _count_function_nodes(op: str, arg_count: int, is_reproducible: bool) -> int:
    args = tuple(load_result(F32) for _ in range(arg_count))
    return len(decompose_function(Expr(op, F32, args, (is_reproducible,))).nodes) - arg_count


def _copy_sign(sign_source: Expr, magnitude: Expr) -> Expr:
    """Return the non-negative `magnitude` with the sign bit of `sign_source`."""
    return bitcast(bitcast(magnitude, I32) | (bitcast(sign_source, I32) & _SIGN_BIT), F32)


def _reduce_exp_argument(x: Expr, bias: int = 127, sign: int = 1, is_fused: bool = False) -> tuple[Expr, Expr]:
    """Split `x` as `sign` * n * ln(2) + r. Return an int32 with n + `bias` in its low bits, and r."""
    biased = multiply_add(x, sign * math.log2(math.e), ROUNDING_BIAS + bias)
    exponent = biased - (ROUNDING_BIAS + bias)
    if is_fused:  # Only the rounding of ln(2) remains, which is a relative error of 2e-9 * n in the exponential.
        return bitcast(biased, I32), multiply_add(exponent, -sign * math.log(2), x)
    return bitcast(biased, I32), multiply_add(exponent, -sign * _LN2_LOW, multiply_add(exponent, -sign * _LN2_HIGH, x))


def _scale_by_power_of_two(value: Expr, bits: Expr) -> Expr:
    """Return `value` * 2**n, where the low `bits` hold n + 254. Two multiplications allow a subnormal result."""
    half = bits >> 1 << 23
    return value * bitcast(half, F32) * bitcast((bits << 23) - half, F32)


def _decompose_exp_of_nonpositive(x: Expr) -> Expr:
    bits, reduced = _reduce_exp_argument(maximum(x, _EXP_UNDERFLOW))
    return evaluate_horner(reduced, _EXP_COEFFICIENTS) * bitcast(bits << 23, F32)


def _decompose_expm1_of_nonpositive(x: Expr) -> Expr:
    bits, reduced = _reduce_exp_argument(maximum(x, -20))
    power = bitcast(bits << 23, F32)
    return multiply_add(evaluate_horner(reduced, _EXPM1_COEFFICIENTS) * reduced, power, power - 1)


def _decompose_exp(x: Expr) -> Expr:
    bits, reduced = _reduce_exp_argument(clamp(x, -110, 100), bias=254)
    return _scale_by_power_of_two(evaluate_horner(reduced, _EXP_COEFFICIENTS), bits)


def _sum_atanh_series(ratio: Expr, term_count: int) -> Expr:
    """Return 2 atanh(`ratio`), from the first `term_count` terms of its power series."""
    return ratio * evaluate_horner(ratio * ratio, [2 / (2 * index + 1) for index in reversed(range(term_count))])


def _split_logarithm(x: Expr, term_count: int) -> tuple[Expr, Expr]:
    """Split the positive normal number `x` as 2**n * m with m near 1. Return n and ln(m)."""
    integer, fraction_bits, sqrt_half_bits = (I32, 23, 0x3F3504F3) if x.dtype == F32 else (I64, 52, 0x3FE6A09E << 32)
    exponent = (bitcast(x, integer) - sqrt_half_bits) >> fraction_bits
    mantissa = bitcast(bitcast(x, integer) - (exponent << fraction_bits), x.dtype)
    return cast(cast(exponent, I32), x.dtype), _sum_atanh_series((mantissa - 1) / (mantissa + 1), term_count)


def _is_special(x: Expr) -> Expr:
    """Return whether `x` is anything other than a positive normal number."""
    return bitcast(x, I32) + 0x800000 < 0x1000000


def _decompose_log(x: Expr) -> Expr:
    def compute_normal_log(value: Expr) -> Expr:
        exponent, mantissa_log = _split_logarithm(value, term_count=5)
        return multiply_add(exponent, math.log(2), mantissa_log)

    non_finite = select(x.equals(0), make_literal(-math.inf, F32), select(x < 0, make_literal(math.nan, F32), x))
    subnormal = compute_normal_log(x * 2**24) - 24 * math.log(2)
    special = select((x > 0) & (x < math.inf), subnormal, non_finite)
    return select_unlikely(_is_special(x), special, compute_normal_log(x))


def _decompose_power(x: Expr, y: Expr) -> Expr:
    """Compute 2**(`y` * log2(`x`)). The logarithm is in float64, because its error is multiplied by up to 150."""
    exponent, mantissa_log = _split_logarithm(cast(abs(x), F64), term_count=7)
    log2 = multiply_add(mantissa_log, math.log2(math.e), exponent)
    log2 = select(x.equals(0), make_literal(-math.inf, F64), select(abs(x) < math.inf, log2, cast(abs(x), F64)))
    product = clamp(log2 * cast(y, F64), -160, 160)
    integer_part = round_to_even(product)
    fraction_power = evaluate_horner(cast((product - integer_part) * math.log(2), F32), _EXP_COEFFICIENTS)
    magnitude = _scale_by_power_of_two(fraction_power, cast(integer_part, I32) + 254)
    is_integer = floor(y).equals(y)
    signed = select(is_integer & (floor(y * 0.5) < y * 0.5), _copy_sign(x, magnitude), magnitude)
    value = select((x < 0) & (x > -math.inf) & ~is_integer, make_literal(math.nan, F32), signed)
    return select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), make_literal(1, F32), value)


def _reduce_to_turns(x: Expr) -> Expr:
    """Return `x` / (2 pi) minus the nearest integer, in float64. Each product takes 28 constant bits, and is exact."""
    wide = cast(x, F64)

    def remove_integer_part(value: Expr) -> Expr:
        return value - round_to_even(value)

    factors = [math.ldexp(_INVERSE_TAU >> shift & 2**28 - 1, shift - 196) for shift in range(0, 196, 28)]
    *low_terms, high_term = (remove_integer_part(wide * factor) for factor in factors)
    return remove_integer_part(sum(low_terms, high_term))


def _compute_sine_of_turns(turns: Expr) -> Expr:
    narrow = cast(turns, F32)
    return narrow * evaluate_horner(narrow * narrow, _SINE_COEFFICIENTS)


def _compute_small_angle_sine(x: Expr, is_cosine: bool) -> Expr:
    """Return the sine or cosine of `x`, up to `_MAX_SMALL_ANGLE`, by subtracting half turns in float32."""
    if is_cosine:
        biased = multiply_add(x, 1 / math.pi, 0.5) + ROUNDING_BIAS
        half_turns = (biased - ROUNDING_BIAS) - 0.5
    else:
        biased = x * (1 / math.pi) + ROUNDING_BIAS
        half_turns = biased - ROUNDING_BIAS
    reduced = x
    for term in _PI_TERMS:
        reduced = multiply_add(half_turns, -term, reduced)
    coefficients = [term / math.tau ** (2 * power + 1) for term, power in zip(_SINE_COEFFICIENTS, range(4, -1, -1))]
    sine = reduced * evaluate_horner(reduced * reduced, coefficients)
    return bitcast(bitcast(sine, I32) ^ (bitcast(biased, I32) << 31), F32)


def _decompose_sin(x: Expr) -> Expr:
    turns = _reduce_to_turns(x)
    general = _compute_sine_of_turns(maximum(minimum(turns, -turns + 0.5), -turns - 0.5))
    return select_unlikely(abs(x) > _MAX_SMALL_ANGLE, general, _compute_small_angle_sine(x, is_cosine=False))


def _decompose_cos(x: Expr) -> Expr:
    general = _compute_sine_of_turns(-abs(_reduce_to_turns(x)) + 0.25)
    return select_unlikely(abs(x) > _MAX_SMALL_ANGLE, general, _compute_small_angle_sine(x, is_cosine=True))


def _decompose_atan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    shorter = select(is_steep, abs(x), abs(y))
    longer = select(is_steep, abs(y), abs(x))
    ratio = select(shorter.equals(longer), cast(longer > 0, F32), shorter / longer)
    square = ratio * ratio
    angle = multiply_add(ratio * square, evaluate_horner(square, _ATAN_COEFFICIENTS), ratio)
    angle = select(is_steep, -angle + math.pi / 2, angle)
    return _copy_sign(y, select(bitcast(x, I32) < 0, -angle + math.pi, angle))


def _decompose_remainder(x: Expr, y: Expr) -> Expr:
    """Compute the remainder by long division in float64. Each step takes 28 bits of the quotient, and is exact."""
    dividend = cast(abs(x), F64)
    divisor = cast(abs(y), F64)

    def divide_from(first_shift: int) -> Expr:
        remainder = dividend
        for shift in range(first_shift, -1, -28):
            step = divisor * 2.0**shift
            remainder = remainder - floor(remainder / step) * step
        return cast(remainder, F32)

    magnitude = select_unlikely(dividend > divisor * 2.0**28, divide_from(9 * 28), divide_from(0))
    return select(abs(x) < abs(y), x, _copy_sign(x, magnitude))


def compute_logistic_denominator(x: Expr, is_fused: bool = False) -> Expr:
    """Return 1 + exp(-`x`). `is_fused` promises that a multiply-add rounds once."""
    bits, reduced = _reduce_exp_argument(clamp(x, -_EXP_OVERFLOW, -_EXP_UNDERFLOW), sign=-1, is_fused=is_fused)
    return multiply_add(evaluate_horner(reduced, _NEGATIVE_EXP_COEFFICIENTS), bitcast(bits << 23, F32), 1)


def _decompose_logistic(x: Expr) -> Expr:
    return reciprocal(compute_logistic_denominator(x))


def _decompose_silu(x: Expr) -> Expr:
    return x / compute_logistic_denominator(x)


def compute_gelu_logit(x: Expr) -> Expr:
    """Return the z for which the tanh approximation of GELU is `x` * logistic(z)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * multiply_add(x * x, 0.044715 * slope, slope)


def _decompose_gelu_approximation(x: Expr) -> Expr:
    return x / compute_logistic_denominator(compute_gelu_logit(x))


def _decompose_tanh(x: Expr) -> Expr:
    """Multiply `x` by a rational function. That is constant beyond its limit, where the product soon reaches 1."""
    square = minimum(x * x, _TANH_LIMIT**2)
    return clamp(x * evaluate_horner(square, _TANH_NUMERATOR) / evaluate_horner(square, _TANH_DENOMINATOR), -1, 1)


def _decompose_softplus(x: Expr) -> Expr:
    """Compute max(`x`, 0) + ln(1 + exp(-|`x`|)) by a series, because adding 1 would lose a small exponential."""
    exponential = _decompose_exp_of_nonpositive(bitcast(bitcast(x, I32) | _SIGN_BIT, F32))
    return maximum(x, 0) + _sum_atanh_series(exponential / (exponential + 2), term_count=7)


def apply_gate(x: Expr, limit: float, compute_tail_root: Callable[[Expr], Expr], squaring_count: int) -> Expr:
    """Return `x` * g(`x`) as max(`x`, 0) - |`x`| * g(-|`x`|), for a distribution function with g(x) + g(-x) = 1.

    The tail g(-a) is `compute_tail_root(a)` squared `squaring_count` times, and is negligible from `limit` on. Its
    root decays slowly enough for a short polynomial.
    """
    magnitude = minimum(abs(x), limit)
    tail = compute_tail_root(magnitude)
    for _ in range(squaring_count):
        tail *= tail
    return multiply_add(-magnitude, tail, maximum(x, 0))


class Gate(NamedTuple):
    """The arguments of `apply_gate` for a root that is a polynomial with these `coefficients`."""

    coefficients: Sequence[float]
    squaring_count: int
    limit: float

    def apply(self, x: Expr) -> Expr:
        return apply_gate(x, self.limit, partial(evaluate_horner, coefficients=self.coefficients), self.squaring_count)


# The eighth root of erfc(a / sqrt 2) / 2, fitted for the minimum absolute error of GELU, which is 3e-8.
_NORMAL_TAIL_ROOT_COEFFICIENTS = (
    *(-2.594835e-07, 6.9777743e-06, -5.749904e-05, 2.6527603e-05, 0.0015163322),
    *(-0.0006819537, -0.03192387, -0.09145817, 0.91700405),
)
_GELU = Gate(_NORMAL_TAIL_ROOT_COEFFICIENTS, squaring_count=3, limit=6)


_DECOMPOSITIONS: dict[str, Callable[..., Expr]] = {
    "exp": _decompose_exp,
    "exp_of_nonpositive": _decompose_exp_of_nonpositive,
    "expm1_of_nonpositive": _decompose_expm1_of_nonpositive,
    "log": _decompose_log,
    "power": _decompose_power,
    "reciprocal_sqrt": inverse_root,
    "remainder": _decompose_remainder,
    "sin": _decompose_sin,
    "cos": _decompose_cos,
    "atan2": _decompose_atan2,
    "logistic": _decompose_logistic,
    "tanh": _decompose_tanh,
    "softplus": _decompose_softplus,
    "silu": _decompose_silu,
    "gelu": _GELU.apply,
    "gelu_approximation": _decompose_gelu_approximation,
}
