"""Tests functions from one byte to another, which run as lookups or as int16 arithmetic with the same results."""

import numpy as np
import pytest
from neonlite.compiler.passes.linear_tables import fit_linear_form
from neonlite.graph.evaluate import evaluate
from neonlite.graph.expression import load_constant
from neonlite.graph.layers import Elementwise
from neonlite.graph.tensor import I8, U8, get_limits
from support.harness import assert_same_bits, iter_target_interpreters, run_inference
from support.inspection import convert_partitions, find_scheduled_layers
from support.net import Net

pytestmark = pytest.mark.kernels

BUILDERS = {
    "rescaling": lambda net, x: net.add_op("QUANTIZE", [x], output=net.make_encoding(I8, 0.031, 9)),
    "halving": lambda net, x: net.add_op("QUANTIZE", [x], output=net.make_encoding(U8, 0.1, 0)),
    "leaky": lambda net, x: net.add_op("LEAKY_RELU", [x], "LeakyRelu", net.make_encoding(None, 0.03, -99), alpha=0.1),
    "clamped": lambda net, x: net.add_op("RELU6", [x], output=net.make_encoding(None, 0.04, -50)),
    "subtraction": lambda net, x: net.add_op("SUB", [net.add_random_constant(1, scale=0.013), x], "Sub"),
    "curve": lambda net, x: net.add_op("HARD_SWISH", [x], output=net.make_encoding(None, 0.027, -110)),
}


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
@pytest.mark.parametrize("kind", BUILDERS)
def test_byte_function_keeps_every_result(kind, dtype):
    net = Net(dtype)
    values = np.arange(256 + 7).astype(dtype)
    net.add_outputs(BUILDERS[kind](net, net.add_random_input(len(values))))
    [scheduled] = find_scheduled_layers(net, Elementwise)
    assert ("lookup" if kind == "curve" else "multiply_high") in {node.op for node in scheduled.expression.nodes}
    [(graph, _interpreter)] = convert_partitions(net)
    [layer] = graph.layers
    expected = evaluate(layer.expression.substitute_loads({graph.inputs[0]: load_constant(values, dtype)}))
    for interpreter in iter_target_interpreters(net):
        assert_same_bits(run_inference(interpreter, [values]), [expected])


@pytest.mark.parametrize("product_shift", [15, 16])
@pytest.mark.parametrize("slope", [0.004, -0.3, 1, 2.7, 25])
@pytest.mark.parametrize(("negative_factor", "intercept"), [(1, 0), (0.2, 0), (-1, 0), (1, 0.37)])
def test_linear_form_equals_its_table(slope, negative_factor, intercept, product_shift):
    inputs = np.arange(256).astype(I8)
    distances = inputs.astype(int) + 101
    reals = distances * np.where(distances < 0, negative_factor, 1) * slope * (1 + 1e-6) + intercept
    entries = np.clip(np.rint(reals) + 30, *get_limits(U8)).astype(U8)
    form = fit_linear_form(inputs, entries, [-101], product_shift)
    np.testing.assert_array_equal(evaluate(form.build_expression(load_constant(inputs, I8), U8)), entries)
    entries[-100] += 3
    assert fit_linear_form(inputs, entries, [-101], product_shift) is None


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_sum_of_bytes_rounds_as_its_expression(dtype):
    """The kernel converts and scales each operand in one multiply-add, which must not change a bit."""
    net = Net(dtype)
    operands = [values.ravel().astype(dtype) for values in np.indices((256, 256))]
    inputs = [net.add_random_input(256**2, scale=scale, zero_point=point) for scale, point in ((0.03, 127), (0.07, -3))]
    net.add_outputs(net.add_op("ADD", inputs, "Add", net.make_encoding(scale=0.1)))
    [(graph, _interpreter)] = convert_partitions(net)
    constants = {tensor: load_constant(values, dtype) for tensor, values in zip(graph.inputs, operands)}
    expected = evaluate(graph.layers[0].expression.substitute_loads(constants))
    for interpreter in iter_target_interpreters(net):
        assert_same_bits(run_inference(interpreter, operands), [expected])
