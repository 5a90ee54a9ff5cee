"""Tests the requantization of 8-bit convolutions by one fused multiply-add."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.passes.fused_rounding import fuse_rounding
from neonlite.graph.evaluate import evaluate
from neonlite.graph.layers import Convolution
from neonlite.graph.tensor import F32, I8, I32, U8
from support.harness import (
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import convert_partitions, find_scheduled_layers
from support.net import Net, build_window_fields, generate_values

pytestmark = pytest.mark.kernels
CHANNEL_COUNT = 21
SCALE_RANGES = {
    "typical": (1e-3, 0.03),
    "beyond int16": (0.5, 7),
    "centered on the bias": (3e-7, 3e-5),
    "constant channels": (1e-12, 1e-10),
    "all": (1e-9, 4),
}


def build_convolution_net(scales, zero_point=-7, depth=8):
    """Return a pointwise convolution that requantizes by `scales`, with biases that keep its results in range."""
    net = Net(I8)
    x = net.add_random_input(1, 5, 7, depth, scale=1.0)
    values = generate_values((len(scales), 1, 1, depth), I8, net.random).clip(-127)
    bias = (net.random.uniform(-60, 60, len(scales)) / scales).clip(-(2**30), 2**30).astype(I32)
    inputs = [x, net.add_constant(values, scales, 0, 0), net.add_constant(bias, scales)]
    return net.finish(net.add_op("CONV_2D", inputs, "Conv2D", (I8, 1.0, zero_point), **build_window_fields()))


def generate_scales(range_name):
    return np.geomspace(*SCALE_RANGES[range_name], CHANNEL_COUNT + 2)[1:-1].astype(F32)


def list_operations(net):
    [layer] = find_scheduled_layers(net, Convolution)
    return [node.op for node in layer.expression.nodes]


def evaluate_epilogue(layer, products):
    [result] = [node for node in layer.expression.nodes if node.op == "result"]
    return evaluate(layer.expression, {result: products + layer.bias.values})


@pytest.mark.parametrize("zero_point", [-128, 5, 127])
@pytest.mark.parametrize("range_name", SCALE_RANGES)
def test_results_are_accurate_and_equal_without_a_multiply_add(range_name, zero_point):
    [(graph, _interpreter)] = convert_partitions(build_convolution_net(generate_scales(range_name), zero_point))
    products = np.arange(-20000, 20000, dtype=I32)[:, None]
    [original], [fused], [widened] = graph.layers, fuse_rounding(graph, True).layers, fuse_rounding(graph, False).layers
    assert fused is not original
    actual = evaluate_epilogue(fused, products)
    np.testing.assert_array_equal(actual, evaluate_epilogue(widened, products))
    errors = np.abs(actual.astype(int) - evaluate_epilogue(original, products))
    assert errors.max() <= 1
    assert errors.mean() < 5e-4


@pytest.mark.parametrize("range_name", SCALE_RANGES)
def test_generated_code_matches_the_reference_backend(range_name):
    net = build_convolution_net(generate_scales(range_name))
    assert "multiply_add" in list_operations(net)
    assert range_name == "all" or "cast" not in list_operations(net)
    assert_matches_reference(net)
    interpreters = [
        create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(backends=name)) for name in ("CpuAcc", "CpuRef")
    ]
    inputs = generate_random_inputs(interpreters[0])
    assert_same_bits(*(run_inference(interpreter, inputs) for interpreter in interpreters))


def test_sums_beyond_the_exact_range_are_converted():
    net = build_convolution_net(np.array([1.1e-6, 2.3e-6, 1.7e-3], F32), depth=1024)
    assert {"cast", "multiply_add"} <= set(list_operations(net))
    assert_matches_reference(net)


@pytest.mark.parametrize("scale", [0.5, 0.1, 1 / 6, 100])
def test_scale_with_frequent_ties_or_above_the_limit_is_not_rewritten(scale):
    [(graph, _interpreter)] = convert_partitions(build_convolution_net(np.array([0.0123, scale], F32)))
    assert fuse_rounding(graph, has_multiply_add=True).layers == graph.layers


def test_fused_activation_keeps_the_multiply_add():
    net = Net(I8)
    y = net.add_conv(net.add_random_input(1, 5, 7, 8), 8, CHANNEL_COUNT)
    gate = net.add_op("LOGISTIC", [y], output=(I8, 1 / 256, -128))
    operations = list_operations(net.finish(net.add_op("MUL", [y, gate], "Mul", net.make_encoding(scale=0.04))))
    assert operations[-4:] == ["literal", "subtract", "quantize", "lookup"]
    assert "multiply" not in operations


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_residual_addition_has_the_same_bits_fused_and_unfused(dtype):
    net = Net(dtype)
    x = net.add_random_input(1, 5, 7, CHANNEL_COUNT)
    y = net.add_conv(x, CHANNEL_COUNT, CHANNEL_COUNT)
    net.finish(net.add_op("ADD", [x, y], "Add", net.make_encoding(scale=0.083)))
    assert_matches_reference(net, steps=2)
    interpreters = [
        create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(backends=name)) for name in ("CpuAcc", "CpuRef")
    ]
    inputs = generate_random_inputs(interpreters[0])
    assert_same_bits(*(run_inference(interpreter, inputs) for interpreter in interpreters))
