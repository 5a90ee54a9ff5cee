"""A shape that one node rejects makes only that node fall back, and the rejection is cached for other sizes."""

import gc

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution import partition
from neonlite.delegate.partitioning import partition_converter
from neonlite.graph.tensor import BOOL, F16, F32, I16
from support.control_flow import ControlFlowNet
from support.harness import (
    HOST,
    assert_close,
    create_delegated_interpreter,
    create_host_builtin_interpreter,
    run_inference,
)
from support.invocation import list_host_operators, load_model
from support.net import Net, generate_values

pytestmark = pytest.mark.falls_back


def add_resizing_branch(net, condition, x):
    """Add an IF whose branches have the same output shape only if `x` has one row."""

    def add_row_mean(x):
        return [net.add_op("MEAN", [x, net.add_ints([0])], "Reducer", keepDims=True)]

    return net.add_if(condition, [x], lambda x: [net.add_op("NEG", [x])], add_row_mean)[0]


def build_branches_between_dense_layers(branch_count=1):
    """Return dense layers with an IF between each pair. All read float16 weights through one DEQUANTIZE."""
    net = ControlFlowNet()
    x, condition = net.add_random_input(1, 8), net.add_input((), BOOL)
    float16_weights = net.add_constant(generate_values((8, 8), F16, net.random) / 8)
    weights = net.add_op("DEQUANTIZE", [float16_weights], output=(F32,), version=3)
    first_output = y = net.add_op("FULLY_CONNECTED", [x, weights, -1], "FullyConnected")
    for _ in range(branch_count):
        net.subgraph.tensors[y].shape = [1, 8]
        y = net.add_op("FULLY_CONNECTED", [add_resizing_branch(net, condition, y), weights, -1], "FullyConnected")
    return net.finish(first_output, y)


def list_main_host_operators(delegate):
    return [node.op for node in delegate.report().nodes if not node.delegated and not node.subgraph]


@pytest.mark.parametrize("branch_count", [1, 3])
def test_only_rejected_nodes_run_on_the_host(branch_count):
    net = build_branches_between_dense_layers(branch_count)
    interpreter, delegate = load_model(net)
    for row_count, condition in ((1, True), (5, True), (5, False), (1, False), (3, True), (2, True)):
        inputs = [generate_values((row_count, 8), F32, net.random), np.array(condition)]
        # The host's IF writes to freed memory if its output becomes dynamic after a run, so each run gets a new
        # builtin interpreter.
        expected = run_inference(create_host_builtin_interpreter(net.to_bytes()), inputs)
        assert_close(run_inference(interpreter, inputs), expected, depth=8 * 4, magnitude=4)
        if condition:
            assert list_main_host_operators(delegate) == (["IF"] * branch_count if row_count > 1 else [])
    del interpreter
    gc.collect()
    assert not partition.PARTITIONS.nested


def test_rejection_is_cached_for_all_sizes_that_it_covers(monkeypatch):
    net = build_branches_between_dense_layers()
    interpreter, delegate = load_model(net)
    for row_count in (2, 3):
        run_inference(interpreter, [np.ones((row_count, 8), F32), np.array(True)])
    monkeypatch.delattr(partition_converter.PartitionConverter, "convert")
    for row_count in range(4, 14):
        assert run_inference(interpreter, [np.ones((row_count, 8), F32), np.array(True)])[1].shape == (row_count, 8)
    assert list_main_host_operators(delegate) == ["IF"]


def test_size_over_the_limit_does_not_make_smaller_sizes_fall_back():
    net = Net()
    interpreter, delegate = load_model(net.finish(net.add_op("LOGICAL_NOT", [net.add_input((4,), BOOL)])))
    for length in (2**24 + 1, 9):
        assert run_inference(interpreter, [np.zeros(length, BOOL)])[0].all()
        assert list_host_operators(delegate) == (["LOGICAL_NOT"] if length > 9 else [])


def test_outputs_around_a_rejected_node_have_shapes_after_allocate_tensors():
    net = Net(I16)
    x = net.add_op("NEG", [net.add_input((1, 8), F32)])
    logits = net.add_op("QUANTIZE", [x], output=(I16, 1e-3, 0))
    scores = net.add_op("SOFTMAX", [logits], "Softmax", (I16, 2**-15, 0), version=3, beta=1.0)
    interpreter, delegate = load_model(net.finish(x, net.add_op("DEQUANTIZE", [scores], output=(F32,), version=3)))
    interpreter.resize_tensor_input(0, [1, 70_000])
    interpreter.allocate_tensors()
    assert [interpreter.get_tensor(index).shape for index in net.subgraph.outputs] == [(1, 70_000)] * 2
    inputs = [np.arange(70_000, dtype=F32)[None] % 20]
    expected = run_inference(create_host_builtin_interpreter(net.to_bytes()), inputs)
    assert_close(run_inference(interpreter, inputs), expected, steps=0)
    assert list_host_operators(delegate) == ["SOFTMAX"]


def test_variables_keep_their_values_when_a_partition_is_split():
    net = ControlFlowNet()
    net.add_variable_initializer(total=np.zeros((1, 8), F32))
    x, condition, handle = net.add_random_input(1, 8), net.add_input((), BOOL), net.add_var_handle()
    previous_total = net.add_read_variable(handle, (1, 8))
    y = net.add_op("SUM", [add_resizing_branch(net, condition, x), net.add_ints([0])], "Reducer", keepDims=True)
    total = net.add_sum(previous_total, y)
    net.add_assign_variable(handle, total)
    interpreter, delegate = load_model(net.finish(total))
    expected = 0
    for row_count in (1, 1, 4, 1, 2):
        expected -= row_count
        assert run_inference(interpreter, [np.ones((row_count, 8), F32), np.array(True)])[0].tolist() == [
            [expected] * 8
        ]
        assert list_main_host_operators(delegate) == (["IF"] if row_count > 1 else [])


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="only LiteRT applies XNNPACK first")
@pytest.mark.nothing_delegated
def test_branch_is_delegated_after_xnnpack_and_the_report_gives_the_reason():
    net = ControlFlowNet()
    x, condition = net.add_random_input(8), net.add_input((), BOOL)

    def add_square(x):
        y = net.add_op("MUL", [x, x], "Mul")
        net.subgraph.tensors[y].shape = [8]
        return [y]

    net.add_outputs(*net.add_if(condition, [add_square(x)[0]], add_square, lambda x: [x]))
    delegate = neonlite.Delegate()
    interpreter = create_delegated_interpreter(
        net.to_bytes(), delegate, experimental_default_delegate_latest_features=True
    )
    assert run_inference(interpreter, [np.full(8, 2, F32), np.array(True)])[0].tolist() == [16] * 8
    main_nodes = {node.op: node for node in delegate.report().nodes if not node.subgraph}
    assert main_nodes["IF"].delegated and "XNNPack" in main_nodes["DELEGATE"].reason
