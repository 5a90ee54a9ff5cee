"""Mathematical functions of float32 expressions. A backend computes each within a few units in the last place."""

from __future__ import annotations

from collections.abc import Sequence

from ..expression import Expr, Operand, apply, cast, clamp, make_literal, multiply_add, select

ROUNDING_BIAS = 1.5 * 2**23
"""Adding this to a float32 below 2**22 in magnitude rounds it to an integer, which the sum's low bits then hold."""
ROUNDING_BIAS_BITS = 0x4B400000


def _apply_function(op: str, *args: Expr) -> Expr:
    """Apply `op`, which is one of the `FUNCTION_OPS`, with device-dependent rounding."""
    return Expr(op, args[0].dtype, args, params=(False,))


def evaluate_horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Return the polynomial in `x` whose `coefficients` are listed from the highest power to the lowest."""
    value = make_literal(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        value = multiply_add(value, x, coefficient)
    return value


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x)


def ceil(x: Expr) -> Expr:
    return apply("ceil", x)


def round_to_even(x: Expr) -> Expr:
    return apply("rint", x)


def sign(x: Expr) -> Expr:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def exp(x: Expr) -> Expr:
    return _apply_function("exp", x)


def exp_of_nonpositive(x: Expr) -> Expr:
    """Return exp(`x`) for `x` <= 0. It may be cheaper than `exp`, and may flush a subnormal result to zero."""
    return _apply_function("exp_of_nonpositive", x)


def expm1_of_nonpositive(x: Expr) -> Expr:
    """Return exp(`x`) - 1 for `x` <= 0."""
    return _apply_function("expm1_of_nonpositive", x)


def log(x: Expr) -> Expr:
    return _apply_function("log", x)


def reciprocal_sqrt(x: Expr) -> Expr:
    return _apply_function("reciprocal_sqrt", x)


def power(x: Expr, y: Expr) -> Expr:
    """Return `x` to the power `y`, with the special cases of C's powf."""
    return _apply_function("power", x, y)


def sin(x: Expr) -> Expr:
    return _apply_function("sin", x)


def cos(x: Expr) -> Expr:
    return _apply_function("cos", x)


def atan2(y: Expr, x: Expr) -> Expr:
    """Return the angle of the point (`x`, `y`), with C's results for zeros and infinities."""
    return _apply_function("atan2", y, x)


def remainder(x: Expr, y: Expr) -> Expr:
    """Return exactly C's fmodf(`x`, `y`)."""
    return _apply_function("remainder", x, y)


def logistic(x: Expr) -> Expr:
    return _apply_function("logistic", x)


def tanh(x: Expr) -> Expr:
    return _apply_function("tanh", x)


def softplus(x: Expr) -> Expr:
    """Return ln(1 + exp(`x`))."""
    return _apply_function("softplus", x)


def silu(x: Expr) -> Expr:
    """Return `x * logistic(x)`."""
    return _apply_function("silu", x)


def gelu(x: Expr) -> Expr:
    """Return `x` times the standard normal distribution function of `x`."""
    return _apply_function("gelu", x)


def gelu_approximation(x: Expr) -> Expr:
    """Return the tanh approximation of GELU."""
    return _apply_function("gelu_approximation", x)


def elu(x: Expr) -> Expr:
    return select(x < 0, expm1_of_nonpositive(x), x)


def hard_swish(x: Expr) -> Expr:
    return x * clamp(multiply_add(x, 1 / 6, 0.5), 0, 1)


def prelu(x: Expr, slope: Operand) -> Expr:
    return select(x < 0, x * slope, x)
