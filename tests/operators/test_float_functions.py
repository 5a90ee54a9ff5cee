"""Tests float functions over the whole float32 range, against float64 references."""

import math

import numpy as np
import pytest
from neonlite.graph.tensor import F32, I8, I32, I64, U8
from support.harness import EPSILON, assert_matches_reference, is_flushed, iter_target_interpreters, run_inference
from support.net import Net

pytestmark = pytest.mark.kernels

RANDOM = np.random.default_rng(0)
SPECIAL_VALUES = np.array(
    [0, -0.0, 1, -1, 0.5, -0.5, 2, -3, 2.5, 88.7, -103, 1e-42, 3e38, -3e38, np.inf, -np.inf, np.nan], F32
)
RANDOM_BIT_PATTERNS = RANDOM.integers(0, 2**32, 2000).astype(np.uint32).view(F32)
VALUES = np.concatenate(
    [SPECIAL_VALUES, RANDOM_BIT_PATTERNS[np.isfinite(RANDOM_BIT_PATTERNS)], RANDOM.uniform(-12, 12, 2000).astype(F32)]
)
MIN_NORMAL = np.finfo(F32).tiny


def assert_within_ulps(name, reference_function, *inputs, ulps=4, atol=0.0, **fields):
    """Assert that the operator `name` matches `reference_function` in float64, within `ulps` epsilons plus `atol`."""
    with np.errstate(all="ignore"):
        expected = reference_function(*(values.astype(float) for values in inputs)).astype(F32)
    is_comparable = ~is_flushed([*inputs, expected]).any(0)
    inputs = [values[is_comparable] for values in inputs]
    net = Net()
    net.add_outputs(net.add_op(name, [net.add_random_input(len(values)) for values in inputs], **fields))
    for interpreter in iter_target_interpreters(net):
        [actual] = run_inference(interpreter, inputs)
        np.testing.assert_allclose(actual, expected[is_comparable], rtol=ulps * EPSILON, atol=atol)


@pytest.mark.parametrize(
    ("name", "reference_function", "atol"),
    [
        ("EXP", np.exp, 2e-45),
        ("LOG", np.log, 0),
        ("SIN", np.sin, 1e-15),
        ("COS", np.cos, 1e-15),
        ("TANH", np.tanh, 2e-45),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), 1.1 * MIN_NORMAL),
        ("ELU", lambda x: np.where(x < 0, np.expm1(x), x), 0),
        ("RSQRT", lambda x: 1 / np.sqrt(x), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unary_function_is_within_four_ulps(name, reference_function, atol):
    assert_within_ulps(name, reference_function, VALUES, atol=atol)


@pytest.mark.parametrize(
    ("name", "reference_function"), [("FLOOR", np.floor), ("CEIL", np.ceil), ("ROUND", np.rint), ("SQRT", np.sqrt)]
)
def test_unary_function_is_exact(name, reference_function):
    assert_within_ulps(name, reference_function, VALUES, ulps=0)


def test_gelu():
    def compute_gelu(x):
        return np.where(x == -np.inf, 0, x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2)

    assert_within_ulps("GELU", compute_gelu, VALUES, atol=EPSILON, options="Gelu")


def generate_operand_pairs():
    """Return two operands with every pair of `SPECIAL_VALUES`, followed by random pairs of `VALUES`."""
    grids = np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)
    return [np.concatenate([grid.ravel(), RANDOM.permutation(VALUES)]) for grid in grids]


def test_power():
    assert_within_ulps("POW", np.float_power, *generate_operand_pairs(), atol=2e-45)


@pytest.mark.parametrize("name", ["FLOOR_MOD", "FLOOR_DIV"])
def test_floored_division_is_exact(name):
    x, y = generate_operand_pairs()
    with np.errstate(all="ignore"):
        y = np.where(y == 0, np.float32(1), y)
        is_comparable = ~is_flushed([x, y, x / y, np.fmod(x, y), x % y]).any(0)
    net = Net()
    inputs = [net.add_fixed_input(x[is_comparable]), net.add_fixed_input(y[is_comparable])]
    assert_matches_reference(net.finish(net.add_op(name, inputs)), steps=0)


@pytest.mark.parametrize("dtype", [I8, U8, I32, I64], ids=str)
def test_cast_to_integer_saturates(dtype):
    net = Net()
    net.add_outputs(net.add_op("CAST", [net.add_random_input(len(VALUES))], output=(dtype,)))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [0 if math.isnan(x) else int(min(max(x, low), high)) for x in VALUES.tolist()]
    for interpreter in iter_target_interpreters(net):
        assert run_inference(interpreter, [VALUES])[0].tolist() == expected


@pytest.mark.parametrize(("name", "expected"), [("ARG_MAX", [2, 2, 0, 0, 0, 0]), ("ARG_MIN", [1, 0, 1, 0, 0, 0])])
def test_argmax_and_argmin_ignore_nan(name, expected):
    """This matches LiteRT 2. Older hosts return the index of a NaN that is the first element."""
    net = Net()
    rows = np.array([[np.nan, 1, 2], [1, np.nan, 2], [3, 2, np.nan], [np.nan] * 3, [-np.inf] * 3, [np.inf] * 3], F32)
    operands = [net.add_random_input(6, 3), net.add_ints([1])]
    options_name = name.title().replace("_", "")
    net.add_outputs(net.add_op(name, operands, options_name, (I32,), outputType=2))
    for interpreter in iter_target_interpreters(net):
        assert run_inference(interpreter, [rows])[0].tolist() == expected


def test_atan2():
    special_pairs = np.stack(np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)).reshape(2, -1)
    y, x = np.hstack([special_pairs, [VALUES, RANDOM.permutation(VALUES)]])
    assert_within_ulps("ATAN2", np.arctan2, y, x, atol=2e-45)


@pytest.mark.parametrize("count", [1, 3, 17])
def test_top_k_sorts_nan_last_and_treats_signed_zeros_as_equal(count):
    net = Net()
    rows = np.stack([SPECIAL_VALUES, SPECIAL_VALUES[::-1], np.where(-np.inf < SPECIAL_VALUES, np.nan, SPECIAL_VALUES)])
    outputs = [net.add_tensor((), F32), net.add_tensor((), I32)]
    net.add_operator("TOPK_V2", [net.add_fixed_input(rows), net.add_ints(count)], outputs)
    for interpreter in iter_target_interpreters(net.finish(*outputs)):
        np.testing.assert_array_equal(
            run_inference(interpreter, [rows])[1], np.argsort(-rows, kind="stable")[:, :count]
        )
