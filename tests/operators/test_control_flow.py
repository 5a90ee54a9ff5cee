"""Tests control flow, signatures and resource variables, in generated code and in the fallback to host kernels."""

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import BOOL, F32, I32
from support.control_flow import VALUES, ControlFlowNet, add_row_sum, build_accumulator, build_keras_rnn
from support.harness import (
    assert_close,
    create_builtin_interpreter,
    create_default_interpreter,
    create_delegated_interpreter,
    disable_compilation,
    generate_random_inputs,
    run_inference,
)
from support.models import build_signature_model
from support.net import generate_values


@pytest.fixture(autouse=True, params=["compiled", pytest.param("fallback", marks=pytest.mark.falls_back)])
def execution_mode(request, caplog):
    """Run each test twice: with generated code, and with every partition falling back to the host's kernels."""
    if request.param == "compiled":
        yield
        return
    with disable_compilation():
        yield
    assert any("runs on the host's kernels" in record.message for record in caplog.get_records("call"))


def load_net(net, **options):
    """Return a delegated interpreter, and `(subgraph index, operator name)` for each node outside the partitions."""
    delegate = neonlite.Delegate(options)
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
    return interpreter, [(node.subgraph, node.op) for node in delegate.report().nodes if node.partition is None]


def check_single_partition(net, *input_sets, depth=1):
    """Assert that `net` is one partition, and matches the builtin kernels on `input_sets` or on random inputs."""
    interpreter, host_nodes = load_net(net)
    reference = create_builtin_interpreter(net.to_bytes())
    if not input_sets:
        input_sets = [generate_random_inputs(reference, seed) for seed in range(3)]
    for inputs in input_sets:
        assert_close(run_inference(interpreter, inputs), run_inference(reference, inputs), depth=depth)
    assert host_nodes == []
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE") == 1


def test_loop_with_data_dependent_trip_count():
    net = ControlFlowNet()
    x, limit = net.add_random_input(5), net.add_random_input()

    def build_condition(x, _count, limit):
        return net.add_less(net.add_op("SUM", [x, net.add_ints([0])], "Reducer"), limit)

    def build_body(x, count, limit):
        return [net.add_sum(x, x), net.add_sum(count, net.add_ints(1)), limit]

    results = net.add_while([x, net.add_ints(0), limit], build_condition, build_body)
    net.add_outputs(results[0], results[1], net.add_op("NEG", [results[2]]))
    check_single_partition(net, *([VALUES, np.array(limit, F32)] for limit in (1000, 0, 11, 1e30)))


def test_loop_variables_that_depend_on_each_other():
    net = ControlFlowNet()
    inputs = [net.add_random_input(3, 40) for _ in range(4)]

    def build_body(_, a, b, c, d):
        return [
            b,
            net.add_sum(a, b),
            net.add_op("REVERSE_V2", [c, net.add_ints([1])]),
            net.add_sum(d, net.add_op("NEG", [c])),
        ]

    net.add_outputs(*net.add_counted_loop(net.add_ints(7), inputs, build_body))
    check_single_partition(net)


def test_loop_and_branch_nested_in_a_loop():
    net = ControlFlowNet()

    def build_inner_body(j, x):
        return [net.add_sum(x, net.add_op("CAST", [j], output=(F32,)))]

    def build_outer_body(i, x, total):
        [x] = net.add_counted_loop(i, [x], build_inner_body)
        condition = net.add_less(i, net.add_ints(2))
        [total] = net.add_if(
            condition, [x, total], lambda x, y: [net.add_sum(x, y)], lambda x, y: [net.add_op("NEG", [y])]
        )
        return [x, total]

    trip_count = net.add_input((), I32)
    loop_variables = [net.add_random_input(5), net.add_random_input(5)]
    net.add_outputs(*net.add_counted_loop(trip_count, loop_variables, build_outer_body))
    check_single_partition(net, *([np.array(count, I32), VALUES, VALUES + 1] for count in (5, 0, 1, 2)))


def test_keras_rnn_with_several_sequence_lengths():
    random = np.random.default_rng(0)
    input_sets = [
        [generate_values((length, batch_size, 8), F32, random), generate_values((batch_size, 8), F32, random)]
        for length, batch_size in ((6, 2), (30, 2), (1, 2), (9, 3))
    ]
    check_single_partition(build_keras_rnn(), *input_sets, depth=8 * 30)


def test_out_of_bounds_index_aborts_a_loop():
    interpreter, _ = load_net(build_keras_rnn(extra_iterations=2**30))
    with pytest.raises(RuntimeError, match="out of bounds"):
        run_inference(interpreter, generate_random_inputs(interpreter))


def test_loop_with_growing_tensor_is_declined():
    earlier_partitions = get_live_partitions()
    net = ControlFlowNet()

    def build_body(_, x):
        return [net.add_op("CONCATENATION", [x, net.add_sum(x, x)], "Concatenation")]

    [x] = net.add_counted_loop(net.add_ints(6), [net.add_random_input(5)], build_body)
    interpreter, host_nodes = load_net(net.finish(net.add_op("NEG", [x])))
    expected = VALUES
    for _ in range(6):
        expected = np.concatenate([expected, 2 * expected])
    for _ in range(2):
        np.testing.assert_array_equal(run_inference(interpreter, [VALUES])[0], -expected)
    assert host_nodes == [(0, "WHILE")]
    partitions = [partition for partition in get_live_partitions() if partition not in earlier_partitions]
    assert all(len(partition.provider.cache.loaded) <= 2 for partition in partitions)


def test_both_branches_of_an_if():
    net = ControlFlowNet()
    condition, x = net.add_input((1,), BOOL), net.add_random_input(1, 40, 40, 8)

    def build_then(x):
        return [net.add_conv(net.add_conv(x, 8, 16, 3), 16, 8, 3), net.add_ints([1, 2])]

    net.add_outputs(*net.add_if(condition, [x], build_then, lambda x: [x, net.add_ints([3, 4])]))
    image = generate_values((1, 40, 40, 8), F32, net.random)
    check_single_partition(
        net, *([np.array([condition]), image] for condition in (True, False, True)), depth=16 * 9 * 8
    )


@pytest.mark.nothing_delegated
def test_if_with_different_branch_shapes_is_declined():
    net = ControlFlowNet()
    condition, x = net.add_input((), BOOL), net.add_random_input(5)
    outputs = net.add_if(
        condition, [x], lambda x: [net.add_op("NEG", [x])], lambda x: [net.add_op("TILE", [x, net.add_ints([2])])]
    )
    interpreter, host_nodes = load_net(net.finish(*outputs))
    assert len(run_inference(interpreter, [np.array(True), VALUES])[0]) == 5
    assert len(run_inference(interpreter, [np.array(False), VALUES])[0]) == 10
    assert host_nodes == [(0, "IF")]


def test_each_signature_is_delegated():
    interpreter, host_nodes = load_net(build_signature_model("NEG", "SQUARE"))
    np.testing.assert_array_equal(interpreter.get_signature_runner("SQUARE")(x=VALUES)["y"], VALUES**2)
    np.testing.assert_array_equal(interpreter.get_signature_runner("NEG")(x=VALUES)["y"], -VALUES)
    assert host_nodes == []


def test_variable_is_read_before_and_after_assignment():
    check_single_partition(build_accumulator())


def test_each_interpreter_has_its_own_variables():
    first, second = (load_net(build_accumulator())[0] for _ in range(2))
    actual = [run_inference(interpreter, [VALUES])[0] for interpreter in (first, first, second, first)]
    np.testing.assert_array_equal(actual, [-1 - count * VALUES for count in (1, 2, 1, 3)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"last-delegate-node-index": 3},
        pytest.param({"first-delegate-node-index": 1}, marks=pytest.mark.nothing_delegated),
    ],
)
def test_variable_accesses_stay_ordered_around_host_nodes(options):
    def add_halving_on_host(net, x):
        half = net.add_unsupported_op(x, net.add_constant(np.full(5, 0.5, F32)))
        net.subgraph.tensors[half].shape = [5]
        return half

    net = build_accumulator(add_halving_on_host)
    interpreter, host_nodes = load_net(net, **options)
    reference = create_builtin_interpreter(net.to_bytes())
    for _ in range(3):
        assert_close(run_inference(interpreter, [VALUES]), run_inference(reference, [VALUES]))
    if not options:
        assert host_nodes == [(0, "MUL")]


def test_variables_in_a_loop_and_a_branch():
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.ones(5, F32), count=np.array(0, F32))
    should_reset = net.add_input((), BOOL)
    trip_count = net.add_input((), I32)
    x = net.add_random_input(5)
    net.add_if(should_reset, [x], lambda x: net.add_assign_variable(net.add_var_handle(), x), lambda _: [])

    def build_body(_, count, x):
        net.add_assign_variable(count, net.add_sum(net.add_read_variable(count, ()), net.add_constant(np.float32(1))))
        total = net.add_var_handle()
        net.add_assign_variable(total, net.add_sum(net.add_read_variable(total), x))
        return [count, x]

    count = net.add_var_handle("count")
    net.add_counted_loop(trip_count, [count, x], build_body)
    net.add_outputs(net.add_read_variable(net.add_var_handle()), net.add_read_variable(count, ()))
    input_sets = [
        [np.array(should_reset), np.array(trip_count, I32), VALUES]
        for should_reset, trip_count in [(False, 2), (False, 0), (True, 0), (True, 3), (False, 1)]
    ]
    check_single_partition(net, *input_sets)


def build_accumulator_with_setter():
    """Return a net whose signature "add" adds its input to a variable, and whose signature "set" assigns to it."""
    net = build_accumulator()
    main_subgraph = net.subgraph
    net.start_subgraph()
    net.add_operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    handle = net.add_var_handle()
    value = net.add_random_input(5)
    net.add_assign_variable(handle, value)
    net.add_outputs(net.add_op("NEG", [value]))
    for name, subgraph in (("add", main_subgraph), ("set", net.subgraph)):
        subgraph_index = net._model.subgraphs.index(subgraph)
        net.add_signature_def(name, subgraph_index, {"x": subgraph.inputs[0]}, {"y": subgraph.outputs[0]})
    return net


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"min-nodes-per-partition": 5}, marks=pytest.mark.nothing_delegated)]
)
def test_signatures_share_a_variable_whether_delegated_or_not(options):
    net = build_accumulator_with_setter()
    interpreter, host_nodes = load_net(net, **options)
    reference = create_default_interpreter(net.to_bytes())
    for name in ("add", "add", "set", "add", "set", "add"):
        actual = interpreter.get_signature_runner(name)(x=VALUES)["y"]
        expected = reference.get_signature_runner(name)(x=VALUES)["y"]
        np.testing.assert_array_equal(actual, expected)
    assert bool(host_nodes) == bool(options)


def test_reading_an_uninitialized_variable_raises():
    net = ControlFlowNet()
    interpreter, _ = load_net(
        net.finish(net.add_sum(net.add_random_input(5), net.add_read_variable(net.add_var_handle())))
    )
    with pytest.raises(RuntimeError, match="variable"):
        run_inference(interpreter, [VALUES])


def test_variable_persists_across_resizes():
    net = build_accumulator(add_row_sum)
    check_single_partition(net, [VALUES], [np.stack([VALUES] * 3)], [VALUES], depth=3)


@pytest.mark.falls_back
def test_variable_persists_between_generated_code_and_fallback():
    net = build_accumulator(add_row_sum)
    interpreter, _ = load_net(net, cache_dir="")
    reference = create_builtin_interpreter(net.to_bytes())
    for row_count in (1, 1, 3, 1, 3, 1):
        inputs = [np.stack([VALUES] * row_count) if row_count > 1 else VALUES]
        with disable_compilation():
            assert_close(run_inference(interpreter, inputs), run_inference(reference, inputs), depth=3)


def test_new_interpreter_inherits_no_variable_from_a_destroyed_one():
    model = build_accumulator().to_bytes()
    delegate = neonlite.Delegate()
    for _ in range(20):  # Some interpreters reuse the address of their predecessor.
        np.testing.assert_array_equal(
            run_inference(create_delegated_interpreter(model, delegate), [VALUES])[0], -1 - VALUES
        )


def test_control_flow_runs_with_profiling_enabled():
    net = build_keras_rnn()
    interpreter, _ = load_net(net, enable_internal_profiling=True)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_random_inputs(reference)
    assert_close(run_inference(interpreter, inputs), run_inference(reference, inputs), depth=8 * 6)
