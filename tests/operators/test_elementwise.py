"""Tests elementwise arithmetic, activations, quantization and dequantization."""

import numpy as np
import pytest
from neonlite.converter.writer import RELU6
from neonlite.graph.tensor import F32, I8, U8
from support.harness import TYPES, assert_matches_reference
from support.net import Net

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


def create_sweep_inputs(dtype):
    """Return one input of 256 elements: every value of an 8-bit `dtype`, or evenly spaced floats."""
    if dtype == F32:
        return [np.linspace(-9, 9, 256, dtype=F32)]
    return [np.arange(256).astype(dtype)]


@parametrize_dtype
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
@pytest.mark.parametrize(
    ("left_shape", "right_shape", "activation"),
    [((3, 401), (3, 401), 0), ((2, 5, 1, 19), (4, 1), RELU6), ((), (1, 3, 7), 0)],
    ids=str,
)
def test_arithmetic(dtype, name, left_shape, right_shape, activation):
    net = Net(dtype)
    inputs = [net.add_random_input(*left_shape), net.add_random_input(*right_shape, scale=0.021, zero_point=30)]
    output = net.make_encoding(scale=0.07, zero_point=-3)
    assert_matches_reference(
        net.finish(net.add_op(name, inputs, name.title(), output, fusedActivationFunction=activation))
    )


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_quantized_add_rounds_ties_without_bias(dtype):
    net = Net(dtype)
    inputs = [net.add_random_input(2000, scale=0.1, zero_point=-128) for _ in range(2)]
    assert_matches_reference(
        net.finish(net.add_op("ADD", inputs, "Add", net.make_encoding(scale=0.2, zero_point=-128)))
    )


@parametrize_dtype
@pytest.mark.parametrize("name", ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"])
@pytest.mark.parametrize("output_scale", [0.05, 0.031])
def test_activation(dtype, name, output_scale):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_op(name, [net.add_random_input(256)], output=net.make_encoding(scale=output_scale))),
        create_sweep_inputs(dtype),
    )


@parametrize_dtype
def test_leaky_relu(dtype):
    net = Net(dtype)
    # The scale avoids multipliers near 1/4, where double rounding biases the reference kernel itself.
    y = net.add_op("LEAKY_RELU", [net.add_random_input(256)], "LeakyRelu", net.make_encoding(scale=0.043), alpha=0.05)
    assert_matches_reference(net.finish(y), create_sweep_inputs(dtype))


@parametrize_dtype
def test_logistic(dtype):
    net = Net(dtype)
    y = net.add_op("LOGISTIC", [net.add_random_input(256)], output=net.make_encoding(scale=1 / 256, zero_point=-128))
    assert_matches_reference(net.finish(y), create_sweep_inputs(dtype))


def test_logistic_of_extreme_values():
    net = Net(F32)
    values = np.array([5e29, -5e29, np.inf, -np.inf, np.nan, 0, -0.0, 88, -88, -104], F32)
    assert_matches_reference(net.finish(net.add_op("LOGISTIC", [net.add_random_input(10)])), [values])


@parametrize_dtype
@pytest.mark.parametrize("slope_shape", [(1, 1, 21), (1, 1, 1, 1), (3, 5, 21)], ids=str)
def test_prelu(dtype, slope_shape):
    net = Net(dtype)
    inputs = [net.add_random_input(2, 3, 5, 21), net.add_random_constant(*slope_shape, scale=0.004)]
    assert_matches_reference(net.finish(net.add_op("PRELU", inputs, output=net.make_encoding(scale=0.04))))


@pytest.mark.parametrize("input_dtype", TYPES, ids=str)
@pytest.mark.parametrize("output_dtype", [I8, U8], ids=str)
@pytest.mark.parametrize("scale", [0.05, 0.083])
def test_quantize(input_dtype, output_dtype, scale):
    net = Net(input_dtype)
    assert_matches_reference(
        net.finish(net.add_op("QUANTIZE", [net.add_random_input(256)], output=net.make_encoding(output_dtype, scale))),
        create_sweep_inputs(input_dtype),
    )


def test_quantize_saturates():
    net = Net(F32)
    y = net.add_op("QUANTIZE", [net.add_random_input(6)], output=(I8, 1.0, 3))
    assert_matches_reference(net.finish(y), [np.array([1e3, -1e3, 7e4, -7e4, 1e9, -1e9], F32)], steps=0)


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_dequantize(dtype):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_op("DEQUANTIZE", [net.add_random_input(256)], output=(F32,))), create_sweep_inputs(dtype)
    )


def test_per_channel_dequantize():
    net = Net(I8)
    x = net.add_tensor((2, 3, 4), I8, [0.5, 0.25, 3], 0, 1)
    net.subgraph.inputs.append(x)
    assert_matches_reference(net.finish(net.add_op("DEQUANTIZE", [x], output=(F32,))))
