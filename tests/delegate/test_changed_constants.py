"""`set_tensor` on a constant takes effect whenever it does in the default interpreter."""

import numpy as np
import pytest
from neonlite.graph.tensor import BOOL, F32, I16, I32
from support.control_flow import ControlFlowNet
from support.harness import (
    assert_close,
    create_default_interpreter,
    create_delegated_interpreter,
    generate_net_inputs,
    host,
    run_inference,
)
from support.invocation import declare_inferred_shapes, invoke_with, list_host_operators, load_model
from support.net import Net
from support.recurrent import build_lstm


def build_threshold():
    net = Net()
    x = net.add_op("NEG", [net.add_random_input(6)])
    threshold = net.add_constant(np.float32([0.5]))
    net.add_outputs(net.add_op("GREATER", [x, threshold], output=(BOOL,)))
    return declare_inferred_shapes(net), threshold


def build_folded_gain():
    net = Net()
    x = net.add_dense(net.add_random_input(1, 6), 6, 4)
    gain = net.add_constant(np.float32([1, 2, 3, 4]))
    net.add_outputs(net.add_op("MUL", [x, net.add_op("SQUARE", [gain])], "Mul"))
    return declare_inferred_shapes(net), gain


def build_indices():
    net = Net()
    x, indices = net.add_random_input(9), net.add_ints([1, 2])
    net.add_outputs(net.add_op("GATHER", [x, indices], "Gather"))
    return declare_inferred_shapes(net), indices


def build_table():
    net = Net()
    table = net.add_random_constant(5, 3)
    net.add_outputs(net.add_op("GATHER", [table, net.add_fixed_input(np.int32([4, 0]))], "Gather"))
    return declare_inferred_shapes(net), table


def build_dense(dtype):
    net = Net(dtype)
    net.add_outputs(net.add_dense(net.add_random_input(1, 6), 6, 4, version=7))
    return declare_inferred_shapes(net), net.subgraph.operators[0].inputs[1]


def build_dense_with_runtime_bias():
    net = Net()
    x, weights = net.add_random_input(1, 6), net.add_random_constant(4, 6)
    net.add_outputs(net.add_op("FULLY_CONNECTED", [x, weights, net.add_random_input(4)], "FullyConnected"))
    return declare_inferred_shapes(net), weights


def build_lstm_case():
    net = build_lstm("float", time=1, batch=1)
    return net, net.subgraph.operators[0].inputs[2]


MODELS = {
    "threshold": build_threshold,
    "folded gain": build_folded_gain,
    "indices": build_indices,
    "table": build_table,
    "packed weights": lambda: build_dense(F32),
    "weights with a runtime bias": build_dense_with_runtime_bias,
    "int16 weights": lambda: build_dense(I16),
    "lstm weights": build_lstm_case,
}
"""Each function returns a net and the index of the constant to overwrite."""


def compare_with_default(interpreter, net, constant_index, is_set_before_allocating=False):
    """Set the constant in `interpreter` and in a default interpreter, and assert that their outputs match.

    The constant is set before each invoke but the first, or only before the first if `is_set_before_allocating` is
    true. Return whether the outputs differed between invokes.
    """
    default_interpreter = create_default_interpreter(net.to_bytes())
    original_values = interpreter.get_tensor(constant_index)
    inputs = generate_net_inputs(net, interpreter)
    distinct_outputs = set()
    for step in range(4):
        if (step == 0) == is_set_before_allocating:
            values = original_values.copy()
            values.flat[-1] += step + 1  # A change of one element is the easiest to miss.
            interpreter.set_tensor(constant_index, values)
            default_interpreter.set_tensor(constant_index, values)
        actual = run_inference(interpreter, inputs)
        expected = run_inference(default_interpreter, inputs)
        assert_close(actual, expected, depth=29 * 4, magnitude=1, unbiased=False)
        distinct_outputs.add(expected[0].tobytes())
    return len(distinct_outputs) > 1


@pytest.mark.falls_back
@pytest.mark.parametrize("name", MODELS)
def test_constant_is_set_between_invokes(name):
    net, constant_index = MODELS[name]()
    interpreter, delegate = load_model(net)
    has_output_changed = compare_with_default(interpreter, net, constant_index)
    assert has_output_changed == (name != "packed weights")
    assert delegate.report().program_count <= 2
    assert list_host_operators(delegate) == [] or name in ("int16 weights", "lstm weights")


@pytest.mark.falls_back
def test_constant_is_set_in_a_branch():
    net = ControlFlowNet()
    x = net.add_random_input(2)
    constants = []

    def build_scaling_branch(x):
        constants.append(net.add_constant(np.float32([2, 3])))
        return [net.add_op("MUL", [x, constants[-1]], "Mul")]

    [y] = net.add_if(net.add_input((), BOOL), [x], build_scaling_branch, lambda x: [x])
    interpreter, delegate = load_model(net.finish(net.add_op("NEG", [y])))
    interpreter.allocate_tensors()
    inputs = [np.ones(2, F32), np.array(True)]
    assert invoke_with(interpreter, inputs)[0].tolist() == [-2, -3]
    interpreter._interpreter.SetTensor(constants[0], np.float32([2, 7]), 1)
    assert invoke_with(interpreter, inputs)[0].tolist() == [-2, -7]
    assert "NEG" not in list_host_operators(delegate)


def test_changed_constant_survives_a_resize_and_can_be_restored():
    net, threshold = build_threshold()
    interpreter, delegate = load_model(net)
    for length, value in ((6, 0.5), (6, 2), (9, 2), (4, 0.5), (6, -1)):
        values = -np.arange(length, dtype=F32)
        interpreter.set_tensor(threshold, np.float32([value]))
        np.testing.assert_array_equal(run_inference(interpreter, [values])[0], -values > value)
    assert list_host_operators(delegate) == []


@pytest.mark.parametrize(
    ("name", "is_set_before_allocating"), [("threshold", False), ("table", False), ("packed weights", True)]
)
def test_constant_is_set_under_an_exported_delegate(name, is_set_before_allocating, export, capfd):
    net, constant_index = MODELS[name]()
    interpreter = create_delegated_interpreter(net.to_bytes(), host.load_delegate(str(export(net))))
    has_output_changed = compare_with_default(interpreter, net, constant_index, is_set_before_allocating)
    assert has_output_changed == (name != "packed weights")
    stderr = capfd.readouterr().err
    assert ("a constant has been overwritten" in stderr) == (name != "table")
    assert "stays with the host" not in stderr


def test_exported_partition_with_variables_raises_for_a_changed_constant(export):
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(1, F32))
    handle = net.add_var_handle()
    step = net.add_constant(np.ones(1, F32))
    item = net.add_op("GATHER", [net.add_constant(np.zeros(2, F32)), net.add_input((1,), I32)], "Gather")
    total = net.add_sum(net.add_read_variable(handle, (1,)), step)
    net.add_assign_variable(handle, total)
    net.add_outputs(net.add_sum(total, item))
    interpreter = create_delegated_interpreter(net.to_bytes(), host.load_delegate(str(export(net))))
    interpreter.allocate_tensors()
    assert [invoke_with(interpreter, [np.int32([index])]) for index in (0, 2, 1)] == [[1], "error", [2]]
    interpreter.set_tensor(step, np.float32([5]))
    with pytest.raises(RuntimeError, match="a constant has been overwritten"):
        interpreter.invoke()
