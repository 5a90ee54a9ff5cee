"""Tests the float16 approximations on all 65,536 inputs, with numpy evaluating their primitive operations."""

import math

import numpy as np
import pytest
from neonlite.compiler.cpu.passes.float16.approximations import APPROXIMATIONS
from neonlite.graph.evaluate import evaluate, evaluate_node
from neonlite.graph.expression import load_constant
from neonlite.graph.tensor import F16

EPSILON = float(np.finfo(F16).eps)
MIN_SUBNORMAL = 2.0**-24
ALL_VALUES = np.arange(2**16, dtype=np.uint16).view(F16)
FINITE_VALUES = ALL_VALUES[np.isfinite(ALL_VALUES)]


def compute_logistic(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


GATES = {
    "silu": compute_logistic,
    "gelu": lambda x: np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_approximation": lambda x: compute_logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def evaluate_without_overflow(expression):
    """Return the values of `expression` in float64, and assert that none of its operations gives an infinity."""
    values = {}
    for node in expression.nodes:
        values[node] = np.asarray(evaluate_node(node, *(values[arg] for arg in node.args))).astype(node.dtype)
        assert np.isfinite(values[node]).all(), node.op
    return values[expression].astype(float)


def approximate(op, x):
    return evaluate_without_overflow(APPROXIMATIONS[op](load_constant(x, F16)))


@pytest.mark.parametrize(
    ("op", "reference_function", "max_argument", "ulps"),
    [
        ("exp", np.exp, 11.08, 1),
        ("expm1_of_nonpositive", lambda x: np.expm1(np.minimum(x, 0)), math.inf, 1),
        ("logistic", compute_logistic, math.inf, 1.5),
        ("tanh", np.tanh, math.inf, 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_function_has_a_small_relative_error(op, reference_function, max_argument, ulps):
    x = FINITE_VALUES[max_argument >= FINITE_VALUES]
    expected = reference_function(x.astype(float))
    np.testing.assert_allclose(approximate(op, x), expected, rtol=ulps * EPSILON, atol=MIN_SUBNORMAL)


@pytest.mark.parametrize(("op", "ulps"), [("silu", 1.5), ("gelu", 1), ("gelu_approximation", 1)])
def test_rectifier_error_is_relative_to_a_small_argument_and_absolute_in_the_tails(op, ulps):
    x = FINITE_VALUES.astype(float)
    expected = x * GATES[op](x)
    errors = abs(approximate(op, x) - expected) - abs(expected) * EPSILON / 2 - MIN_SUBNORMAL
    assert (errors <= ulps * EPSILON * np.minimum(abs(x), 2)).all()
    assert errors[abs(x) > 12].max() < 1e-4
    assert errors[abs(x) > 17].max() < 1e-6


@pytest.mark.parametrize("scale", [None, 2**-10, 0.125, 0.1767, 2**10])
def test_softmax_weight_has_a_small_absolute_error_and_reaches_zero(scale):
    x = FINITE_VALUES[FINITE_VALUES <= 0]
    logits = load_constant(x, F16) * scale if scale else load_constant(x, F16)
    actual = evaluate_without_overflow(APPROXIMATIONS["exp_of_nonpositive"](logits))
    exponents = x.astype(float) * (scale or 1)
    errors = abs(actual - np.exp(exponents)) - MIN_SUBNORMAL
    assert (errors <= EPSILON * (1.5 - exponents) * np.exp(exponents)).all()
    assert not actual[exponents < -18].any()
    assert (actual[x == 0] == 1).all()


@pytest.mark.parametrize(
    ("op", "limits"),
    [
        ("exp", (0, math.inf)),
        ("exp_of_nonpositive", (0,)),
        ("expm1_of_nonpositive", (-1,)),
        ("logistic", (0, 1)),
        ("tanh", (-1, 1)),
        *((op, (pytest.approx(0, abs=1e-6), math.inf)) for op in GATES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_function_has_its_limits_at_infinity_and_propagates_nan(op, limits):
    assert evaluate(APPROXIMATIONS[op](load_constant([-math.inf, math.inf][: len(limits)], F16))).tolist() == [*limits]
    assert np.isnan(evaluate(APPROXIMATIONS[op](load_constant(ALL_VALUES[np.isnan(ALL_VALUES)], F16)))).all()
