"""Tests values at the limits of their types: infinities, NaN, denormals, extreme scales and the largest sums."""

import ctypes
import platform

import neonlite
import numpy as np
import pytest
from neonlite.converter.writer import OMITTED_INPUT, SAME, VALID
from neonlite.graph.tensor import F32, I8, I32, I64, U8
from support.emulation import WITH_ARMV7
from support.fallback_audit import assert_fully_delegated
from support.harness import (
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    is_flushed,
    iter_target_interpreters,
    run_inference,
)
from support.models import build_large_model
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels

EXTREME_VALUES = np.array(
    [-np.inf, -3e38, -1e4, -104, -88, -1e-40, -0.0, 0, 1e-45, 1e-40, 88, 89, 1e4, 3e38, np.inf, np.nan], F32
)


def run_on_each_target(net, *inputs):
    """Return the first output of `net` for each target and emulated core."""
    return [run_inference(interpreter, list(inputs))[0] for interpreter in iter_target_interpreters(net)]


@pytest.mark.parametrize(
    ("name", "reference_function"),
    [
        ("EXP", np.exp),
        ("LOG", np.log),
        ("TANH", np.tanh),
        ("SIN", np.sin),
        ("COS", np.cos),
        ("SQRT", np.sqrt),
        ("RSQRT", lambda x: 1 / np.sqrt(x)),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x))),
        ("RELU", lambda x: np.maximum(x, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unary_function_of_extreme_values(name, reference_function):
    with np.errstate(all="ignore"):
        expected = reference_function(EXTREME_VALUES.astype(float)).astype(F32)
    is_comparable = ~is_flushed([EXTREME_VALUES, expected]).any(0)
    x, expected = EXTREME_VALUES[is_comparable], expected[is_comparable]
    net = Net()
    net.add_outputs(net.add_op(name, [net.add_random_input(len(x))]))
    absolute_tolerance = np.finfo(F32).tiny if name == "LOGISTIC" else 0
    for actual in run_on_each_target(net, x):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=absolute_tolerance)


def test_softmax_of_extreme_values():
    net = Net()
    x = np.array([[3e38, -3e38, 3e38], [-np.inf, 0, -1e4], [-3e38] * 3, [1, np.nan, 2], [np.inf, 0, 0]], F32)
    for actual in run_on_each_target(
        net.finish(net.add_op("SOFTMAX", [net.add_random_input(5, 3)], "Softmax", beta=1.0)), x
    ):
        np.testing.assert_allclose(
            actual, [[0.5, 0, 0.5], [0, 1, 0], [1 / 3] * 3, [np.nan] * 3, [np.nan] * 3], rtol=1e-6
        )


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["pointwise", "narrow", "winograd", "depthwise", "average"])
def test_non_finite_input_affects_exactly_the_windows_that_contain_it(kind, non_finite_value):
    x = generate_values((1, 14, 13, 33), F32, np.random.default_rng(0))
    x[0, 5, 6, 32] = non_finite_value
    net = Net()
    source = net.add_random_input(*x.shape)
    add_layer = {
        "pointwise": lambda: net.add_conv(source, 33, 20),
        "narrow": lambda: net.add_conv(source, 33, 2, size=3),
        "winograd": lambda: net.add_conv(source, 33, 40, size=3),
        "depthwise": lambda: net.add_depthwise(source, 33),
        "average": lambda: net.add_pool("AVERAGE_POOL_2D", source, 3),
    }[kind]
    radius = 0 if kind == "pointwise" else 1
    is_affected = np.zeros((1, 14, 13, 1), bool)
    is_affected[0, 5 - radius : 6 + radius, 6 - radius : 7 + radius] = True
    if kind in ("depthwise", "average"):
        is_affected = is_affected & (np.arange(33) == 32)
    for actual in run_on_each_target(net.finish(add_layer()), x):
        assert (~np.isfinite(actual) == is_affected).all()
        assert np.isnan(actual).any() == np.isnan(non_finite_value)


def test_denormals_are_flushed_only_on_32_bit_arm():
    net = Net()
    inputs = [
        net.add_random_input(1, 2, 2, 3),
        net.add_constant(np.full((5, 1, 1, 3), 0.5, F32)),
        net.add_constant(np.zeros(5, F32)),
    ]
    y = net.add_op("CONV_2D", inputs, "Conv2D", padding=VALID, strideH=1, strideW=1)
    results = run_on_each_target(net.finish(y), np.full((1, 2, 2, 3), 2.0**-140, F32))
    if WITH_ARMV7:
        assert not results.pop().any()
    assert (np.array(results) == np.float32(1.5 * 2.0**-140)).all()


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
@pytest.mark.parametrize("depth", [2, 120, 135, 270, 32_000])
def test_accumulators_at_their_limits(dtype, depth):
    """The sums lie on both sides of 2**22 and 2**23, the limits of the fast requantization paths, and near 2**31."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    net = Net(dtype)
    rows = np.array([[low], [high], [low + 1], [(low + high + 1) // 2]], dtype).repeat(depth, 1)
    max_sum = 255 * (128 if dtype == I8 else 255) * depth
    cases = [(low, low, 200), (high, low, 200), (high, low + 130, 100), (low, high, 1e6)]
    outputs = []
    for input_zero_point, output_zero_point, max_output_steps in cases:
        weights = net.add_constant(rows, 1.0, 0 if dtype == I8 else int(input_zero_point))
        inputs = [net.add_fixed_input(rows, 1.0, input_zero_point), weights, net.add_constant(np.zeros(4, I32), 1.0)]
        encoding = (dtype, max_sum / max_output_steps, output_zero_point)
        outputs.append(net.add_op("FULLY_CONNECTED", inputs, "FullyConnected", encoding))
    assert_matches_reference(net.finish(*outputs), unbiased=False)


@pytest.mark.parametrize("weight", [-128, -127])
def test_depthwise_products_at_their_limits(weight):
    net = Net(I8)
    x = net.add_fixed_input(np.full((1, 6, 6, 19), -128, I8), 1.0, 127)
    inputs = [x, net.add_constant(np.full((1, 5, 5, 19), weight, I8), 1.0), net.add_constant(np.zeros(19, I32), 1.0)]
    fields = {"padding": SAME, "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    [expected] = assert_matches_reference(
        net.finish(net.add_op("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", (I8, 4000.0, -128), **fields))
    )
    assert 70 < expected.max() < 80


@pytest.mark.parametrize("zero_point", [-128, 127])
@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1.0, 1e7, 1e30, 1e33])
def test_extreme_scales_and_zero_points(scale, zero_point):
    """The reference is the exact result, because the reference kernels reject most of these scales."""
    values = np.arange(-128, 128, dtype=I8).reshape(-1, 1)
    weights = np.array([[1], [-127]], I8)
    output_zero_point = -1 - zero_point
    net = Net(I8)
    operands = [net.add_input(values.shape, I8, scale, zero_point), net.add_constant(weights, 1.0), OMITTED_INPUT]
    y = net.add_op("FULLY_CONNECTED", operands, "FullyConnected", (I8, 1.0, output_zero_point))
    exact = (values.astype(float) - zero_point) * weights.T * scale + output_zero_point
    for actual in run_on_each_target(net.finish(y), values):
        assert np.abs(actual - exact.clip(-128, 127)).max() <= 0.5


def test_floating_point_mode_of_the_caller_is_preserved():
    libm = ctypes.CDLL("libm.so.6")
    fe_upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]

    def get_mode():
        libm.feclearexcept(0xFF)
        state = ctypes.create_string_buffer(8)
        libm.fegetmode(state)
        return int.from_bytes(state.raw, "little") & ~(0x3F << 32)  # On x86 the mode includes sticky exception flags.

    original_mode = get_mode()
    delegate = neonlite.Delegate(cache_dir="")
    interpreter = create_delegated_interpreter(build_large_model(F32), delegate, num_threads=2)
    run_inference(interpreter, generate_random_inputs(interpreter))
    assert_fully_delegated(delegate)
    assert get_mode() == original_mode
    libm.fesetround(fe_upward)
    try:
        upward_mode = get_mode()
        interpreter.invoke()
        assert get_mode() == upward_mode != original_mode
    finally:
        libm.fesetround(0)


def test_int64_modulo_and_casts_are_exact_at_every_magnitude():
    """A 32-bit CPU has no instructions for these operations."""
    net = Net(I64)
    x, y = (net.random.integers(-(2**63), 2**63, 600) >> net.random.integers(0, 64, 600) for _ in range(2))
    x[:4] = [2**60 + 2**36 + 1, 2**60 + 2**36, -(2**60) - 2**36 - 1, -(2**63)]  # These are near float32 rounding ties.
    y[y == 0] = 7
    sources = [net.add_random_input(600), net.add_random_input(600)]
    floats = net.add_op("CAST", sources[:1], output=(F32,))
    net.add_outputs(net.add_op("FLOOR_MOD", sources), floats, net.add_op("CAST", [floats], output=(I64,)))
    for interpreter in iter_target_interpreters(net):
        assert_same_bits(run_inference(interpreter, [x, y]), [x % y, x.astype(F32), x.astype(F32).astype(I64)])
