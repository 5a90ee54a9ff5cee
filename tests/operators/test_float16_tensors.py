"""Tests models whose tensors are float16, against the reference kernels on a float32 copy of the model."""

from types import SimpleNamespace

import numpy as np
import pytest
from neonlite.cli.float32_copy import convert_model_to_float32
from neonlite.converter.operators import OPERATORS
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.layers import Computation
from neonlite.graph.tensor import F16, F32, I32
from support.control_flow import build_if, build_keras_rnn, build_running_total
from support.float16_models import narrow_values, serialize_as_float16, widen_values
from support.harness import (
    IS_THOROUGH,
    assert_same_bits,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_net_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.markers import requires_litert
from support.net import Net
from support.operator_generators import GENERATORS, SeededCase, generate_model
from support.recurrent import build_lstm

pytestmark = requires_litert

FLOAT_OPERATORS = [name for name in GENERATORS if F32 in OPERATORS[name].types]
FLOAT16_EPSILON = float(np.finfo(F16).eps)


def assert_matches_float32_copy(net, iter_interpreters, oracle=create_reference_interpreter):
    """Assert that the float16 form of `net` is delegated, and has the error of float16 arithmetic at most."""
    model = serialize_as_float16(net)
    reference_interpreter = oracle(convert_model_to_float32(model))
    inputs = [*map(narrow_values, generate_net_inputs(net, reference_interpreter))]
    expected_outputs = run_inference(reference_interpreter, [*map(widen_values, inputs)])
    for interpreter in iter_interpreters(model):
        for actual, expected in zip(run_inference(interpreter, inputs), expected_outputs, strict=True):
            expected = narrow_values(expected)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            tolerance = 0
            if expected.dtype.kind in "fc":
                magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=net.magnitude))
                tolerance = FLOAT16_EPSILON * magnitude * net.depth**0.5
            np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol=0, atol=tolerance)


def iter_all_targets(model):
    return iter_target_interpreters(SimpleNamespace(to_bytes=lambda: model))


@pytest.mark.parametrize("name", FLOAT_OPERATORS if IS_THOROUGH else FLOAT_OPERATORS[::4])
def test_operator_takes_float16(name):
    case = generate_model(SeededCase(name, F32, seed=0))
    oracle = case.checks.get("oracle", create_reference_interpreter)
    assert_matches_float32_copy(case, lambda model: [create_delegated_interpreter(model)], oracle)


def build_residual_block():
    net = Net()
    x = net.add_op("TRANSPOSE", [net.add_random_input(1, 8, 5, 7), net.add_ints([0, 2, 3, 1])])
    y = net.add_conv(net.add_depthwise(net.add_conv(x, 8, 17, activation=1), 17), 17, 8)
    return net.finish(net.add_dense(net.add_op("ADD", [x, y], "Add"), 8, 3))


@pytest.mark.kernels
def test_a_float16_network_matches_its_float32_copy():
    assert_matches_float32_copy(build_residual_block(), iter_all_targets)


def test_only_the_inputs_and_outputs_of_a_partition_are_converted():
    interpreter = create_delegated_interpreter(serialize_as_float16(build_residual_block()))
    interpreter.allocate_tensors()
    [(_, graph)] = get_live_partitions()[-1].iter_graphs()
    nodes = [node for layer in graph.layers if isinstance(layer, Computation) for node in layer.expression.nodes]
    assert [node.dtype for node in nodes if node.op == "cast"] == [F32, F16]


@pytest.mark.kernels
def test_a_cast_to_float16_rounds():
    net = Net()
    values = np.array([1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, -1e9, 1e-7, 1e-9, np.inf], F32)
    x = net.add_op("CAST", [net.add_fixed_input(values)], output=(F16,))
    net.finish(net.add_op("CAST", [x], output=(F32,)), x)
    expected = narrow_values(values)
    for interpreter in iter_target_interpreters(net):
        assert_same_bits(run_inference(interpreter, [values]), [expected.astype(F32), expected])


def test_a_float16_cache_is_updated_without_conversions():
    net = Net(F16)
    operands = [net.add_random_input(9, 4), net.add_random_input(1, 4), net.add_random_input(2, dtype=I32)]
    interpreter = create_delegated_interpreter(net.finish(net.add_op("DYNAMIC_UPDATE_SLICE", operands)).to_bytes())
    cache, row = np.arange(36, dtype=F16).reshape(9, 4), np.full((1, 4), -1, F16)
    [actual] = run_inference(interpreter, [cache, row, np.array([3, 0], I32)])
    cache[3] = row
    assert_same_bits([actual], [cache])
    assert get_live_partitions()[-1].plans.current.executable.compiled.program.aliased_inputs == [0]


def test_where_counts_float16_elements():
    net = Net(F16)
    net.finish(net.add_op("WHERE", [net.add_random_input(11)], output=(np.int64,)))
    values = np.array([0, -0.0, 1, np.nan, 6e-8, 0, 0, -2, -0.0, 3, 0], F16)
    [actual] = run_inference(create_delegated_interpreter(net.to_bytes()), [values])
    assert actual.ravel().tolist() == [2, 3, 4, 7, 9]


@pytest.mark.parametrize(
    "build_net",
    [build_if, build_keras_rnn, build_running_total, lambda: build_lstm("float")],
    ids=["if", "while", "variables", "lstm"],
)
def test_control_flow_and_state_take_float16(build_net):
    assert_matches_float32_copy(build_net(), lambda model: [create_delegated_interpreter(model)])
