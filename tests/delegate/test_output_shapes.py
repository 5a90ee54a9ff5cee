"""Empty outputs, and static outputs of a model that also has outputs with data-dependent shapes."""

import contextlib

import neonlite
import numpy as np
import pytest
from neonlite.graph.tensor import BOOL, F32, I32
from support.control_flow import ControlFlowNet
from support.harness import disable_compilation, load_compiled_model
from support.invocation import add_indices_above, declare_shapes, invoke_with, list_host_operators, load_model
from support.markers import requires_litert
from support.net import Net

EXECUTION_MODES = [contextlib.nullcontext, pytest.param(disable_compilation, marks=pytest.mark.falls_back)]


def add_positive_selection(net, x):
    """Add nodes that compute `x[x > 0]`."""
    return net.add_op("GATHER_ND", [x, add_indices_above(net, x)])


@pytest.mark.parametrize("mode", EXECUTION_MODES)
def test_empty_output_is_an_empty_array(mode):
    net = Net()
    with mode():
        interpreter, delegate = load_model(net.finish(add_positive_selection(net, net.add_random_input(3))))
        interpreter.allocate_tensors()
        for values in np.float32([[-1, -2, -3], [1, -2, 3], [0, 0, 0], [0, 0, 0], [0, 5, 0]]):
            [actual] = invoke_with(interpreter, [values])
            np.testing.assert_array_equal(actual, values[values > 0], strict=True)
            assert interpreter.tensor(net.subgraph.outputs[0])().shape == actual.shape
    assert all(node.partition == 0 for node in delegate.report().nodes)


@pytest.mark.parametrize("shape_source", ["data", "input"])
@pytest.mark.parametrize("producer", ["first", "last", "host"])
def test_static_output_has_its_shape_and_memory_after_allocate_tensors(producer, shape_source):
    net = Net()
    x, length = net.add_random_input(4), net.add_input((1,), I32)
    if producer != "last":
        static_output = net.add_op("NEG", [x])
    if producer == "host":
        static_output = net.add_unsupported_op(static_output, static_output)
    if shape_source == "data":
        dynamic_output = add_positive_selection(net, x)
    else:
        dynamic_output = net.add_op("SLICE", [x, net.add_ints([0]), length])
    if producer == "last":
        static_output = net.add_op("NEG", [x])
    interpreter, delegate = load_model(net.finish(dynamic_output, static_output))
    for count in (4, 7):
        values = np.arange(-1, count - 1, dtype=F32)
        interpreter.resize_tensor_input(x, [count])
        interpreter.allocate_tensors()
        assert interpreter.get_tensor(static_output).shape == (count,)
        actual = invoke_with(interpreter, [values, np.int32([2])])
        np.testing.assert_array_equal(actual[0], values[values > 0] if shape_source == "data" else values[:2])
        np.testing.assert_array_equal(actual[1], values**2 if producer == "host" else -values)
    assert list_host_operators(delegate) == (["MUL"] if producer == "host" else [])


@pytest.mark.falls_back
@pytest.mark.nothing_delegated
def test_fallback_in_a_host_branch_reallocates_outputs_that_the_branch_frees():
    net = ControlFlowNet()
    x, condition = net.add_random_input(4), net.add_input((), BOOL)

    def add_positive_total(x):
        total = net.add_op("SUM", [add_positive_selection(net, x), net.add_ints([0])], "Reducer")
        return [net.add_op("NEG", [net.add_sum(x, total)])]

    [y] = net.add_if(condition, [x], add_positive_total, lambda x: [x])
    with disable_compilation():
        interpreter, delegate = load_model(declare_shapes(net, {y: [4]}).finish(y))
        interpreter.allocate_tensors()
        for values in np.float32([[1, 2, 3, -1], [1, 2, 3, -1], [1, 2, -1, -1]]):
            [actual] = invoke_with(interpreter, [values, np.array(True)])
            np.testing.assert_array_equal(actual, -(values + values[values > 0].sum()))
    assert [node.op for node in delegate.report().nodes if node.partition is None] == ["IF"]


@pytest.mark.parametrize("mode", EXECUTION_MODES)
def test_later_nodes_see_a_shape_that_a_failed_invoke_has_set(mode):
    net = Net()
    selected = add_positive_selection(net, net.add_random_input(64))
    item = net.add_op("GATHER", [selected, net.add_input((1,), I32)], "Gather")
    with mode():
        interpreter, delegate = load_model(net.finish(net.add_unsupported_op(selected, item)))
        interpreter.allocate_tensors()
        for count, index in ((2, 0), (50, 99), (50, 0), (3, 99), (3, 0)):
            actual = invoke_with(interpreter, [(np.arange(64) < count).astype(F32), np.int32([index])])
            if index < count:
                assert actual[0].tolist() == [1] * count
            else:
                assert actual == "error"
    assert [node.op for node in delegate.report().nodes if node.partition is None] == ["MUL"]


@requires_litert
@pytest.mark.parametrize("shape_source", ["input", "host"])
def test_compiled_model_resizes_an_output_within_the_callers_buffer(shape_source):
    net = Net()
    x, stop = net.add_random_input(8), net.add_input((1,), I32)
    end = net.add_unsupported_op(stop, net.add_ints([1])) if shape_source == "host" else stop
    sliced = net.add_op("STRIDED_SLICE", [x, net.add_ints([0]), end, net.add_ints([1])], "StridedSlice")
    y = net.add_op("NEG", [net.add_op("ABS", [sliced])])
    declare_shapes(net, {end: [1], y: [4]}).finish(y).add_signature_def("slice", 0, {"x": x, "stop": stop}, {"y": y})
    environment = neonlite.environment()
    model = load_compiled_model(net.to_bytes(), environment)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for count in (4, 2, 4, 3):
        inputs[0].write(np.arange(8, dtype=F32) + count)
        inputs[1].write(np.int32([count]))
        model.run_by_index(0, inputs, outputs)
        assert outputs[0].read(count, F32).tolist() == [-count - index for index in range(count)]
    inputs[1].write(np.int32([6]))
    with pytest.raises(RuntimeError):
        model.run_by_index(0, inputs, outputs)
    assert [node.op for node in environment.report().nodes if node.delegated] == ["STRIDED_SLICE", "ABS"]
