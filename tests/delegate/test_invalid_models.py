"""Invalid nodes are declined before they are claimed, and failures at run time are ordinary errors of the host."""

import cProfile
import os
import pstats
import re

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import F32, I8, I32, I64
from support.harness import (
    IS_THOROUGH,
    assert_matches_reference,
    create_delegated_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.net import Net
from support.subprocesses import run_in_subprocess

INDEXING_OPERATORS = {
    "GATHER": lambda net, index: net.add_op("GATHER", [net.add_random_input(5, 3), index], "Gather"),
    "GATHER_ND": lambda net, index: net.add_op("GATHER_ND", [net.add_random_input(5, 3), index]),
    "EMBEDDING_LOOKUP": lambda net, index: net.add_op(
        "EMBEDDING_LOOKUP", [index, net.add_random_input(5, 3)], output=(F32,)
    ),
    "SCATTER_ND": lambda net, index: net.add_op(
        "SCATTER_ND", [index, net.add_random_input(3), net.add_ints([5, 3])], output=(F32,)
    ),
    "SLICE": lambda net, index: net.add_op("SLICE", [net.add_random_input(7), index, net.add_ints([3])]),
}
"""Each function adds a node for which the valid values of `index` are 0 to 4."""


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
@pytest.mark.parametrize("name", INDEXING_OPERATORS)
def test_out_of_bounds_index_raises_and_the_interpreter_recovers(name, dtype):
    net = Net()
    net.add_outputs(INDEXING_OPERATORS[name](net, net.add_input((1,), dtype)))
    data = np.ones(net.subgraph.tensors[1].shape, F32)
    invalid_indices = [5, -1, np.iinfo(dtype).max, np.iinfo(dtype).min]
    if dtype == I64:
        invalid_indices.append(2**32)
    for interpreter in iter_target_interpreters(net):
        for index in invalid_indices:
            with pytest.raises(RuntimeError, match=f"{name}: 't0' holds an index out of bounds"):
                run_inference(interpreter, [np.array([index], dtype), data])
        assert run_inference(interpreter, [np.array([4], dtype), data])[0].sum() == 3


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "dtype", "overflow_result"),
    [
        ("DIV", I32, None),
        ("FLOOR_DIV", I32, -(2**31)),
        ("FLOOR_MOD", I32, 0),
        ("FLOOR_MOD", I64, 0),
        ("FLOOR_DIV", I8, -128),
    ],
    ids=str,
)
def test_integer_division_never_traps(name, dtype, overflow_result):
    """`overflow_result` is the result for the minimum value and -1, or None if that is unspecified."""
    net = Net(dtype)
    options = "Div" if name == "DIV" else ""
    net.add_outputs(net.add_op(name, [net.add_random_input(3), net.add_random_input(3)], options))
    dividends = np.array([np.iinfo(dtype).min, 7, 7], dtype)
    for interpreter in iter_target_interpreters(net):
        with pytest.raises(RuntimeError, match="division by zero: 't1'"):
            run_inference(interpreter, [dividends, np.array([1, 0, 1], dtype)])
        [results] = run_inference(interpreter, [dividends, np.array([-1, 7, 7], dtype)])
        assert results[1] == (0 if name == "FLOOR_MOD" else 1)
        if overflow_result is not None:
            assert results[0] == overflow_result


@pytest.mark.parametrize("name", ["SQRT", "RSQRT"])
def test_square_root_of_a_negative_quantized_value_raises(name):
    net = Net(I8)
    net.add_outputs(net.add_op(name, [net.add_random_input(2, zero_point=0)]))
    with pytest.raises(RuntimeError, match="'t0' holds a negative value"):
        run_inference(create_delegated_interpreter(net.to_bytes()), [np.array([4, -1], I8)])


def get_decline_reason(net, output):
    """Finish `net` with `output`, and return the reason that the report gives for its only declined node."""
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.finish(output).to_bytes(), delegate)
    [node] = (node for node in delegate.report().nodes if not node.delegated)
    return node.reason


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (
            lambda net: net.add_op("TRANSPOSE", [net.add_random_input(4), net.add_input((1,), I32)]),
            "TRANSPOSE: 't1' is computed at run time",
        ),
        (
            lambda net: net.add_op(
                "FILL",
                [net.add_op("CAST", [net.add_random_input(17)], output=(I32,)), net.add_random_input()],
                output=(F32,),
            ),
            "FILL: 't1' is computed from data at run time",
        ),
        (
            lambda net: net.add_op("GATHER", [net.add_random_constant(4), net.add_ints([4])], "Gather"),
            "GATHER: 't1' holds an index out of bounds for length 4",
        ),
        (
            lambda net: net.add_op("ADD", [net.add_random_constant(4), net.add_random_constant(3)], "Add"),
            "ADD: shapes [4] and [3] do not broadcast",
        ),
        (lambda net: net.add_op("SIN", [net.add_input((4,), I32)]), "SIN: 't0' is int32, not float32"),
        (lambda net: net.add_op("RELU", [net.add_input((4,), I8)]), "RELU: 't0' has 0 quantization scales"),
        (
            lambda net: net.add_op("RELU", [net.add_input((4,), np.float64)]),
            "RELU: 't0' is float64, which is not supported",
        ),
        (
            lambda net: net.add_op("RELU", [net.add_random_input(4)], output=(I32,)),
            "RELU: the output is int32, not float32",
        ),
        (
            lambda net: net.add_conv(net.add_random_input(1, 4, 4, 2), 2, 2, stride=0),
            "CONV_2D: window sizes, strides and dilations must be positive",
        ),
        (
            lambda net: net.add_op("TILE", [net.add_random_input(4), net.add_ints([2**30])]),
            "has over 2147483647 elements",
        ),
        (
            lambda net: net.add_op(
                "RFFT2D", [net.add_random_input(1, 6), net.add_ints([1, 6])], output=(np.complex64,)
            ),
            "length 6 is not a power of two",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.nothing_delegated
def test_decline_reason_names_its_cause(build, expected):
    net = Net()
    assert expected in get_decline_reason(net, build(net))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (
            lambda net: net.add_op("ADD", [net.add_random_input(4), net.add_random_input(3)], "Add"),
            "ADD: shapes [4] and [3] do not broadcast",
        ),
        (
            lambda net: net.add_conv(net.add_random_input(1, 4, 4, 3), 2, 2),
            "CONV_2D: weights of shape [2, 1, 1, 2] do not fit 3 input",
        ),
        (
            lambda net: net.add_dense(net.add_random_input(1, 5), 4, 2, keepNumDims=True),
            "FULLY_CONNECTED: weights of shape [2, 4] do not",
        ),
        (
            lambda net: net.add_op("TRANSPOSE", [net.add_random_input(2, 3, 4), net.add_ints([1, 0])]),
            "TRANSPOSE: [1, 0] is not an order of 3",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mismatched_shapes_are_claimed_and_raise_unless_resized(build, expected):
    net = Net()
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(net.finish(build(net)).to_bytes(), delegate)
    assert [node.partition for node in delegate.report().nodes] == [0]
    with pytest.raises(RuntimeError, match=f"{re.escape(expected)}.*the host's own kernels refuse it"):
        interpreter.allocate_tensors()


def test_depthwise_convolution_rejects_an_input_without_channels():
    net = Net()
    delegate = neonlite.Delegate(disable_tflite_runtime_fallback=True)
    net.add_outputs(net.add_depthwise(net.add_random_input(1, 4, 4, 1), 1))
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
    with pytest.raises(RuntimeError, match="1 filters do not fit 0 input channels"):
        run_inference(interpreter, [np.zeros((1, 4, 4, 0), F32)])


def test_shape_from_another_partition_leaves_only_its_consumer_on_the_host():
    net = Net()
    x = net.add_random_input(2, 3)
    shape = net.add_op("SHAPE", [x], "Shape", (I32,), outType=2)
    flat = net.add_op("RESHAPE", [x, net.add_ints([6])])
    y = net.add_op("RESHAPE", [net.add_op("RELU", [net.add_unsupported_op(flat, flat)]), shape])
    assert_matches_reference(net.finish(y), declined=["SHAPE", "MUL", "RESHAPE"])


def test_corrupted_models_crash_or_hang_only_where_the_host_does():
    count = 250 if IS_THOROUGH else 60
    assert run_in_subprocess(f"from support.model_corruption import *; print(*iter_failures(range({count})))") == []


@pytest.mark.parametrize(
    ("shape", "expected"), [((1,) * 33, "33 axes"), ((2**24 + 1,), "axis longer"), ((2**16, 2**15), "over 2147483647")]
)
@pytest.mark.nothing_delegated
def test_tensor_over_a_size_limit_is_declined(shape, expected):
    net = Net(I8)
    assert expected in get_decline_reason(net, net.add_op("RELU", [net.add_random_input(*shape)]))


@pytest.mark.internal_failure
def test_subgraph_with_too_many_nodes_is_declined(monkeypatch):
    monkeypatch.setattr("neonlite.delegate.host.subgraph.MAX_NODES", 0)
    net = Net()
    assert "over 0 nodes" in get_decline_reason(net, net.add_op("RELU", [net.add_random_input(3)]))


def build_residual_chain(node_count, has_host_nodes):
    net = Net()
    x = y = net.add_random_input(1, 4, 4, 4)
    while len(net.subgraph.operators) < node_count:
        y = net.add_op("ADD", [net.add_op("RELU", [net.add_conv(y, 4, 4, size=3)]), y], "Add")
        y = net.add_op("TANH", [y])
        y = net.add_unsupported_op(y, x) if has_host_nodes else net.add_op("MAXIMUM", [y, x])
    for tensor in net.subgraph.tensors:
        tensor.shape = tensor.shape or [1, 4, 4, 4]
    return net.finish(y).to_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("has_host_nodes", [False, True])
def test_load_call_count_is_linear_in_the_node_count(has_host_nodes, tmp_path):
    def count_calls_per_node(node_count):
        model = build_residual_chain(node_count, has_host_nodes)
        delegate = neonlite.Delegate(cache_dir=tmp_path / str(node_count))
        with cProfile.Profile() as profile:
            interpreter = create_delegated_interpreter(model, delegate)
            interpreter.allocate_tensors()
        assert sum(node.delegated for node in delegate.report().nodes) >= 0.8 * node_count
        assert len(os.listdir("/proc/self/fd")) < 200
        return pstats.Stats(profile).total_calls / node_count

    count_calls_per_node(10)  # This compiles the kernels, which the larger models reuse.
    assert count_calls_per_node(5000) < 1.2 * count_calls_per_node(500)
