"""Nodes that the host would skip do not run: those after a failed check, and those in an untaken branch or loop."""

import numpy as np
import pytest
from neonlite.compiler.cpu.legalize import legalize_graph
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.control_flow import Loop
from neonlite.graph.layers import Convolution
from neonlite.graph.tensor import BOOL, F32, I32
from support.c_interface import LibraryError, LibraryInstance
from support.control_flow import ControlFlowNet
from support.harness import assert_close, create_delegated_interpreter, create_host_builtin_interpreter, host
from support.invocation import (
    add_signature,
    create_scalar,
    declare_shapes,
    invoke_with,
    list_host_operators,
    load_model,
)
from support.libraries import load_with_library
from support.net import Net, generate_values
from support.recurrent import build_lstm

TABLE = np.float32([1, 10, 100])
TOKENS = (0, 1, 7, 2, -1, 7, 0)
"""Indices into `TABLE`, of which some are out of bounds."""


def add_lookup(net, token):
    return net.add_op("GATHER", [net.add_constant(TABLE), token], "Gather")


def add_increment(net, name, amount):
    """Add nodes that add `amount` to the variable `name`, and return the new value."""
    handle = net.add_var_handle(name)
    total = net.add_sum(net.add_read_variable(handle, (1,)), amount)
    net.add_assign_variable(handle, total)
    return total


def build_counters(has_host_node=False):
    """Return a net that increments one variable before a lookup and one after it. Neither depends on the lookup."""
    net = ControlFlowNet()
    net.add_variable_initializer(before=np.zeros(1, F32), after=np.zeros(1, F32), total=np.zeros(1, F32))
    token, one = net.add_input((1,), I32), net.add_constant(np.ones(1, F32))
    before = add_increment(net, "before", one)
    if has_host_node:
        zero = net.add_unsupported_op(before, net.add_constant(np.zeros(1, F32)))
        declare_shapes(net, {zero: [1]})
        token = net.add_sum(token, net.add_op("CAST", [zero], output=(I32,)))
    embedding = add_lookup(net, token)
    return net.finish(before, add_increment(net, "after", one), add_increment(net, "total", embedding))


def assert_stream_matches_host(interpreter, net, stream, depth=1):
    """Assert that each input list in `stream` gives the builtin kernels' outputs or error, and that some fail."""
    builtin_interpreter = create_host_builtin_interpreter(net.to_bytes())
    interpreter.allocate_tensors()
    builtin_interpreter.allocate_tensors()
    error_count = 0
    for inputs in stream:
        actual = invoke_with(interpreter, inputs)
        expected = invoke_with(builtin_interpreter, inputs)
        if expected == "error":
            assert actual == "error"
            error_count += 1
        else:
            assert_close(actual, expected, depth=depth, magnitude=1)
    assert error_count


@pytest.mark.parametrize("has_host_node", [False, True])
def test_only_variables_before_a_failed_check_are_updated(has_host_node):
    net = build_counters(has_host_node)
    interpreter, delegate = load_model(net)
    assert_stream_matches_host(interpreter, net, ([np.int32([token])] for token in TOKENS))
    assert list_host_operators(delegate) == (["MUL"] if has_host_node else [])


def test_handle_shared_between_partitions_leaves_the_outputs_static():
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(5, F32))
    handle = net.add_var_handle()
    product = net.add_unsupported_op(net.add_read_variable(handle), net.add_random_input(5))
    declare_shapes(net, {product: [5]})
    net.add_assign_variable(handle, product)
    y = net.add_op("NEG", [product])
    interpreter, delegate = load_model(net.finish(y))
    interpreter.allocate_tensors()
    assert interpreter.get_tensor(y).shape == (5,) and list_host_operators(delegate) == ["MUL"]


def test_failed_invoke_leaves_an_empty_output_static():
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(1, F32))
    x, token = net.add_random_input(2), net.add_input((1,), I32)
    negated = net.add_op("NEG", [x])
    total = add_increment(net, "total", add_lookup(net, token))
    product = net.add_unsupported_op(negated, total)
    interpreter, delegate = load_model(net.finish(negated, product))
    for length in (0, 3):
        interpreter.resize_tensor_input(x, [length])
        interpreter.allocate_tensors()
        assert interpreter.get_tensor(product).shape == (length,)
        assert invoke_with(interpreter, [np.zeros(length, F32), np.int32([7])]) == "error"
    assert list_host_operators(delegate) == ["MUL"]


def test_failed_invoke_changes_no_variable_if_fallback_is_disabled():
    interpreter, _ = load_model(build_counters(), disable_tflite_runtime_fallback=True)
    interpreter.allocate_tensors()
    results = [invoke_with(interpreter, [np.int32([token])]) for token in (1, 7, 2)]
    assert results[1] == "error" and np.concatenate(results[2]).tolist() == [2, 2, 110]


@pytest.mark.nothing_delegated
def test_exported_library_updates_variables_like_the_host_or_not_at_all(export):
    net = build_counters()
    library = export(net)
    interpreter = create_delegated_interpreter(net.to_bytes(), host.load_delegate(str(library)))
    assert_stream_matches_host(interpreter, net, ([np.int32([token])] for token in TOKENS))
    assert "DELEGATE" in {operator["op_name"] for operator in interpreter._get_ops_details()}
    strict_interpreter = load_with_library(library, net)
    instance = LibraryInstance(library)
    strict_interpreter.allocate_tensors()
    assert invoke_with(strict_interpreter, [np.int32([7])]) == "error"
    with pytest.raises(LibraryError, match="out of bounds"):
        instance.run([np.int32([7])])
    for outputs in (invoke_with(strict_interpreter, [np.int32([2])]), instance.run([np.int32([2])])):
        assert np.concatenate(outputs).tolist() == [1, 1, 100]


def test_loop_keeps_assignments_from_iterations_before_a_failure():
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(1, F32))

    def add_item(index, x):
        add_increment(net, "total", add_lookup(net, net.add_op("RESHAPE", [index, net.add_ints([1])])))
        return [x]

    net.add_counted_loop(net.add_input((), I32), [net.add_constant(np.zeros(1, F32))], add_item)
    interpreter, delegate = load_model(net.finish(net.add_read_variable(net.add_var_handle(), (1,))))
    assert_stream_matches_host(interpreter, net, ([create_scalar(count)] for count in (2, 5, 0, 1)))
    assert list_host_operators(delegate) == []


@pytest.mark.parametrize("is_check_first", [False, True])
def test_lstm_state_is_updated_only_before_a_failed_check(is_check_first):
    net = build_lstm("float", time=1, batch=1)
    net.add_outputs(add_lookup(net, net.add_input((1,), I32)))
    if is_check_first:
        net.subgraph.operators.reverse()
    interpreter, delegate = load_model(net)
    stream = ([generate_values((1, 1, 13), F32, net.random), np.int32([token])] for token in TOKENS)
    assert_stream_matches_host(interpreter, net, stream, depth=29 * len(TOKENS))
    assert list_host_operators(delegate) == []


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_loop_runs_after_a_failed_check(is_nested):
    """The loop terminates only for an index that is in bounds, so a regression makes this test hang."""
    net = ControlFlowNet()

    def add_lookup_and_loop(token):
        item = add_lookup(net, token)
        [last] = net.add_while([token], lambda x: net.add_less(net.add_ints(2), x), lambda x: [net.add_op("ABS", [x])])
        return [item, last]

    token = net.add_input((), I32)
    if is_nested:
        is_positive = net.add_less(net.add_ints(0), token)
        net.add_outputs(*net.add_if(is_positive, [token], add_lookup_and_loop, add_lookup_and_loop))
    else:
        net.add_outputs(*add_lookup_and_loop(token))
    interpreter, delegate = load_model(net)
    interpreter.allocate_tensors()
    assert invoke_with(interpreter, [create_scalar(7)]) == "error"
    assert invoke_with(interpreter, [create_scalar(2)]) == [100, 2]
    assert list_host_operators(delegate) == []


def test_output_after_a_failed_check_is_not_written():
    net = Net()
    x, token = net.add_random_input(4), net.add_input((1,), I32)
    item = add_lookup(net, token)
    negated = net.add_op("NEG", [x])
    interpreter, delegate = load_model(net.finish(item, negated))
    interpreter.allocate_tensors()
    invoke_with(interpreter, [np.ones(4, F32), np.int32([0])])
    assert invoke_with(interpreter, [np.zeros(4, F32), np.int32([3])]) == "error"
    assert interpreter.get_tensor(negated).tolist() == [-1] * 4 and list_host_operators(delegate) == []


def test_loop_without_iterations_does_not_compute_its_invariants():
    net = ControlFlowNet()
    weights = np.arange(16, dtype=F32).reshape(4, 4)

    def add_product(_, total, x):
        product = net.add_op("FULLY_CONNECTED", [x, net.add_constant(weights), -1], "FullyConnected")
        return [net.add_sum(total, product), x]

    def has_convolution(graph):
        return any(isinstance(layer, Convolution) for layer in graph.layers)

    count, x = net.add_input((), I32), net.add_random_input(1, 4)
    net.add_outputs(net.add_counted_loop(count, [x, x], add_product)[0])
    earlier_partitions = get_live_partitions()
    interpreter, _ = load_model(net)
    interpreter.allocate_tensors()
    values = np.float32([[1, 2, 3, 4]])
    for iteration_count in (0, 3, 0, 1):
        [actual] = invoke_with(interpreter, [create_scalar(iteration_count), values])
        np.testing.assert_array_equal(actual, values + iteration_count * values @ weights.T)
    partition = next(partition for partition in get_live_partitions() if partition not in earlier_partitions)
    [(_, converted)] = partition.iter_graphs()
    graph = legalize_graph(converted)
    loops = [layer for layer in graph.layers if isinstance(layer, Loop)]
    assert [loop.kind for loop in loops if has_convolution(loop.body)] == ["if"]
    assert not has_convolution(graph)


@pytest.mark.parametrize("operator", ["IF", "WHILE"])
@pytest.mark.parametrize("length", [5, 50_000])
def test_large_conditionally_used_variable_is_not_copied(operator, length):
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(length, F32))
    count, x = net.add_input((), I32), net.add_random_input(1)

    def accumulate(x):
        handle = net.add_var_handle()
        total = net.add_sum(net.add_read_variable(handle, (length,)), x)
        net.add_assign_variable(handle, total)
        return [net.add_op("SLICE", [total, net.add_ints([length - 1]), net.add_ints([1])])]

    if operator == "IF":
        [y] = net.add_if(net.add_less(net.add_ints(0), count), [x], accumulate, lambda x: [x])
    else:
        [y] = net.add_counted_loop(count, [x], lambda _, x: accumulate(x))
    earlier_partitions = get_live_partitions()
    interpreter, delegate = load_model(declare_shapes(net, {y: [1]}).finish(y))
    interpreter.allocate_tensors()
    results = [invoke_with(interpreter, [create_scalar(count), np.float32([2])])[0].item() for count in (1, 0, 1, 1)]
    assert results == [2, 2, 4, 6]
    assert list_host_operators(delegate) == ([operator] if length > 5 else [])
    new_partitions = [partition for partition in get_live_partitions() if partition not in earlier_partitions]
    main_partitions = [partition for partition in new_partitions if partition.subgraph.index == 0]
    assert any(partition.spec.loaded_variables for partition in main_partitions) == (length == 5)
    _, strict_delegate = load_model(net, disable_tflite_runtime_fallback=True)
    assert list_host_operators(strict_delegate) == []


def test_large_conditionally_used_variable_exports_for_other_shapes(export):
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros(5000, F32))
    x, condition = net.add_random_input(2), net.add_input((), BOOL)

    def add_total(x):
        value = net.add_read_variable(net.add_var_handle(), (5000,))
        return [net.add_sum(x, net.add_op("SUM", [value, net.add_ints([0])], "Reducer"))]

    net.add_outputs(*net.add_if(condition, [x], add_total, lambda x: [net.add_op("NEG", [x])]))
    instance = LibraryInstance(export(net, f"--shape=t{x}=7"))
    assert instance.run([np.ones(7, F32), np.array(False)])[0].tolist() == [-1] * 7


def test_branch_assigns_a_variable_that_only_another_signature_reads():
    net = ControlFlowNet()
    initializer_index = net.add_variable_initializer(total=np.zeros(5, F32))
    x, condition = net.add_random_input(5), net.add_input((), BOOL)

    def add_assignment(x):
        net.add_assign_variable(net.add_var_handle(), x)
        return [x]

    net.add_outputs(*net.add_if(condition, [x], add_assignment, lambda x: [x]))
    add_signature(net, "reset", net.subgraph)
    net.start_subgraph()
    net.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=initializer_index)
    net.add_outputs(net.add_read_variable(net.add_var_handle()))
    add_signature(net, "read", net.subgraph)
    interpreter, delegate = load_model(net)
    reset, read = map(interpreter.get_signature_runner, ("reset", "read"))
    for value, condition, expected in ((1, False, 0), (2, True, 2), (3, False, 2)):
        reset(x0=np.full(5, value, F32), x1=np.array(condition))
        assert read()["y0"].tolist() == [expected] * 5
    # The subgraph of the IF has no READ_VARIABLE kernel with which to load the old value.
    assert list_host_operators(delegate) == ["IF"]


def add_int32_read(net):
    value = net.add_tensor((), I32)
    net.add_operator("READ_VARIABLE", [net.add_var_handle()], [value])
    return value


@pytest.mark.falls_back
@pytest.mark.parametrize("has_dynamic_dimension", [False, True])
def test_another_signature_resizes_a_variable(has_dynamic_dimension):
    net = ControlFlowNet()
    initializer_index = net.add_variable_initializer(total=np.zeros(1, I32))
    net.add_outputs(net.add_op("EQUAL", [add_int32_read(net), net.add_input((1,), I32)], output=(BOOL,)))
    add_signature(net, "search", net.subgraph)
    net.start_subgraph()
    net.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=initializer_index)
    values = net.add_input((1,), I32)
    net.subgraph.tensors[values].shapeSignature = [-1] if has_dynamic_dimension else None
    net.add_assign_variable(net.add_var_handle(), values)
    net.add_outputs(net.add_op("NEG", [values]))
    add_signature(net, "store", net.subgraph)
    interpreter, delegate = load_model(net)
    store, search = map(interpreter.get_signature_runner, ("store", "search"))
    program_counts = []
    for length in (1, 3, 1, *range(4, 14)):
        store(x0=np.arange(length, dtype=I32))
        np.testing.assert_array_equal(search(x0=np.int32([2]))["y0"], np.arange(length) == 2)
        program_counts.append(delegate.report().program_count)
    assert program_counts[-1] - program_counts[2] <= 2
    assert {"EQUAL", "NEG"}.isdisjoint(list_host_operators(delegate))
