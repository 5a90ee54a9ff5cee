"""Fallback of claimed nodes to the host's kernels, placeholder shapes, and background compilation."""

import copy
import gc
import threading
import time

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.compiler.cpu import program_loader
from neonlite.compiler.workers import background
from neonlite.converter.writer import SAME, VALID
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.native.records import BindingRecord
from neonlite.delegate.partitioning import partition_cache
from neonlite.graph.tensor import F16, F32, I8, I16, I32, I64
from neonlite.runtime.cache import disk_cache
from neonlite.runtime.process.forks import release_fork_lock
from support.harness import (
    HOST,
    TYPES,
    assert_close,
    assert_same_bits,
    create_default_interpreter,
    create_delegated_interpreter,
    create_host_builtin_interpreter,
    create_reference_interpreter,
    disable_compilation,
    generate_random_inputs,
    run_inference,
)
from support.invocation import declare_inferred_shapes, invoke_with, load_model
from support.models import build_small_network
from support.net import Net, generate_values
from support.recurrent import build_lstm
from support.subprocesses import run_in_subprocess

falls_back = pytest.mark.falls_back
requires_xnnpack_resizing = pytest.mark.skipif(
    HOST == "tflite_runtime", reason="tflite_runtime's XNNPACK uses the builtin kernels' shapes"
)
TIMEOUT_SECONDS = 600
"""The timeout only turns a hang into a failure."""


@pytest.fixture(autouse=True)
def clear_shared_programs():
    """Hide the programs of earlier tests, whose interpreters may not have been garbage-collected yet."""
    partition_cache.MEMORY_CACHE.in_use.clear()
    disk_cache.CACHE_USAGE.reset()


def load_uncached(net, **options):
    """Return an interpreter for `net` that uses no disk cache, and its delegate."""
    return load_model(net, cache_dir="", **options)


def run_on_new_delegate(net, inputs):
    """Return the outputs of `net` from a new interpreter that waits for its generated code."""
    interpreter, _ = load_uncached(net)
    return run_inference(interpreter, inputs)


def list_node_statuses(delegate):
    """Return for each node "compiled", "fallback" (claimed, but on the host's kernels) or "declined" (not claimed)."""
    statuses = []
    for node in delegate.report().nodes:
        if node.delegated:
            statuses.append("compiled")
        elif node.partition is None:
            statuses.append("declined")
        else:
            statuses.append("fallback")
    return statuses


def generate_inputs(net, *shapes):
    """Return random values for the inputs of `net`, with `shapes`."""
    return [generate_values(shape, net.dtypes[index], net.random) for shape, index in zip(shapes, net.subgraph.inputs)]


def assert_identical_to_builtin(net, interpreter, inputs):
    actual = run_inference(interpreter, inputs)
    assert_same_bits(actual, run_inference(create_host_builtin_interpreter(net.to_bytes()), inputs))


def list_warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def build_int16_softmax():
    """Return an int16 SOFTMAX, for which NeonLite supports rows of up to 65,536 elements."""
    net = Net(I16)
    y = net.add_op("SOFTMAX", [net.add_input((1, 8), I16, 1e-3)], "Softmax", (I16, 2**-15, 0), version=3, beta=1.0)
    return net.finish(y)


def build_two_partitions():
    """Return a net with two partitions, which both read float16 weights through one DEQUANTIZE."""
    net = Net()
    float16_weights = net.add_constant(generate_values((6, 6), F16, net.random))
    weights = net.add_op("DEQUANTIZE", [float16_weights], output=(F32,), version=3)
    y = net.add_op("FULLY_CONNECTED", [net.add_random_input(2, 6), weights, -1], "FullyConnected")
    y = net.add_unsupported_op(y, net.add_op("EXP", [y]))
    return declare_inferred_shapes(net.finish(net.add_op("FULLY_CONNECTED", [y, weights, -1], "FullyConnected")))


@falls_back
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_fallback_is_bit_identical_to_the_builtin_kernels(dtype):
    net = build_small_network(dtype)
    with disable_compilation():
        interpreter, delegate = load_uncached(net)
        for shape in [(1, 6, 6, 3), (2, 31, 17, 3), (1, 1, 1, 3), (1, 6, 6, 3), (1, 6, 6, 3)]:
            assert_identical_to_builtin(net, interpreter, generate_inputs(net, shape))
    assert list_node_statuses(delegate) == ["fallback"] * 3


@falls_back
def test_host_kernels_keep_their_persistent_temporaries():
    """The host's kernels for float inputs and int8 weights cache the weights' sums in temporary tensors."""
    net = Net()
    y = net.add_conv(net.add_random_input(1, 6, 6, 8), 8, 16, size=3, weights={"quantized": True}, version=5)
    y = net.add_dense(y, 16, 16, weights={"quantized": True}, asymmetricQuantizeInputs=True, version=9)
    net.add_outputs(net.add_dense(y, 16, 4, weights={"quantized": True}, asymmetricQuantizeInputs=True, version=9))
    interpreter, _ = load_uncached(net)
    with disable_compilation():
        for shape in [(1, 5, 5, 8), (1, 5, 5, 8), (2, 9, 9, 8), (1, 5, 5, 8)]:
            assert_identical_to_builtin(net, interpreter, generate_inputs(net, shape))


@falls_back
def test_fallback_tensors_share_buffers_that_are_freed_with_the_plan(monkeypatch):
    monkeypatch.setattr("neonlite.delegate.execution.plan_ring.MAX_CACHED_PLANS", 1)
    net = Net()
    y = net.add_random_input(8)
    for name in ["NEG", "ABS"] * 20:
        y = net.add_op(name, [y])
    earlier_partitions = get_live_partitions()
    interpreter, _ = load_uncached(net.finish(y))
    [partition] = set(get_live_partitions()).difference(earlier_partitions)

    def get_fallback_buffer_bytes():
        return sum(buffers.capacities.sum() for buffers in partition._workspace._fallback_buffers)

    [values] = generate_inputs(net, (50_000,))
    with disable_compilation():
        np.testing.assert_array_equal(run_inference(interpreter, [values])[0], np.abs(values))
    assert 2 * values.nbytes <= get_fallback_buffer_bytes() < 3 * values.nbytes
    run_inference(interpreter, generate_inputs(net, (8,)))
    assert get_fallback_buffer_bytes() == 0


@falls_back
def test_node_whose_output_is_dynamic_on_the_host():
    """The host's SLICE computes its output shape only at run time if its origin is not a constant."""
    net = Net()
    x, origin = net.add_random_input(9, 4), net.add_input((2,), I32)
    negated = net.add_op("NEG", [x])
    sliced = net.add_op("SLICE", [negated, origin, net.add_ints([3, 4])])
    y = net.add_dense(sliced, 4, 5)
    net.add_outputs(negated, sliced, net.add_unsupported_op(y, y))
    interpreter, delegate = load_uncached(net)
    for row_count, start in [(5, 2), (5, 0), (12, 9)]:
        with disable_compilation():
            assert_identical_to_builtin(
                net, interpreter, [*generate_inputs(net, (row_count, 4)), np.array([start, 0], I32)]
            )
        assert list_node_statuses(delegate) == ["fallback"] * 3 + ["declined"]
        inputs = [*generate_inputs(net, (9, 4)), np.array([start // 2, 0], I32)]
        expected = run_inference(create_reference_interpreter(net.to_bytes()), inputs)
        assert_close(run_inference(interpreter, inputs)[:2], expected[:2], steps=0)
        assert list_node_statuses(delegate) == ["compiled"] * 3 + ["declined"]


@falls_back
def test_input_whose_shape_changes_with_each_invoke():
    net = Net()
    unique_values, unique_indices = net.add_tensor((2,), I64), net.add_tensor((6,), I32)
    net.add_operator("UNIQUE", [net.add_input((6,), I64)], [unique_values, unique_indices], "Unique")
    net.add_outputs(net.add_op("SQUARE", [net.add_op("NEG", [net.add_op("CAST", [unique_values], output=(F32,))])]))
    interpreter, delegate = load_uncached(net)
    with disable_compilation():
        for count in (3, 2, 6, 2, 1):
            [actual] = run_inference(interpreter, [np.arange(6) % count])
            np.testing.assert_array_equal(actual, np.arange(count) ** 2)
            assert list_node_statuses(delegate)[1:] == ["compiled" if count == 2 else "fallback"] * 3


@falls_back
def test_shapes_that_the_model_computes():
    net = Net()
    x = net.add_random_input(2, 3)
    shape = net.add_op("SHAPE", [x], "Shape", (I32,), outType=schema.TensorType.INT32)
    y = net.add_op("RESHAPE", [net.add_op("NEG", [x]), net.add_op("REVERSE_V2", [shape, net.add_ints([0])])])
    interpreter, _ = load_uncached(net.finish(y, shape))
    for shape in [(4, 5), (2, 3), (1, 7), (4, 5), (2, 3)]:
        with disable_compilation():
            assert_identical_to_builtin(net, interpreter, generate_inputs(net, shape))


@falls_back
def test_constant_that_another_partition_folds():
    net = build_two_partitions()
    with disable_compilation():
        interpreter, delegate = load_uncached(net)
        for row_count in (2, 5, 5, 1):
            assert_identical_to_builtin(net, interpreter, generate_inputs(net, (row_count, 6)))
    assert [node.partition for node in delegate.report().nodes] == [0, 0, 0, None, 1]
    inputs = generate_inputs(net, (3, 6))
    expected = run_inference(create_reference_interpreter(net.to_bytes()), inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=36, magnitude=20)
    assert list_node_statuses(delegate) == ["compiled"] * 3 + ["declined", "compiled"]


@falls_back
def test_only_shapes_over_a_limit_fall_back_and_are_reported():
    net = build_int16_softmax()
    interpreter, delegate = load_uncached(net)
    assert_identical_to_builtin(net, interpreter, generate_inputs(net, (1, 70_000)))
    [node] = delegate.report().nodes
    assert (node.delegated, node.partition) == (False, 0)
    assert "the sum over 70000 elements" in node.reason
    assert f"host: {node.reason}" in str(delegate.report())
    for shape in [(1, 8), (2, 9)]:
        inputs = generate_inputs(net, shape)
        assert_same_bits(run_inference(interpreter, inputs), run_on_new_delegate(net, inputs))
        [later_node] = delegate.report().nodes
        assert (later_node.delegated, later_node.reason, later_node.fallbacks) == (True, "", (node.reason,))
    assert f"NeonLite (earlier, host: {node.reason})" in str(delegate.report())


@falls_back
def test_each_interpreter_logs_its_fallback_once(caplog):
    net = build_two_partitions()
    with disable_compilation():
        interpreters = [load_uncached(net)[0] for _ in range(2)]
        for count, interpreter in enumerate(interpreters, 1):
            for row_count in (2, 3, 4, 2):
                run_inference(interpreter, generate_inputs(net, (row_count, 6)))
            assert len(list_warnings(caplog)) == count
    assert "the test allows no code" in list_warnings(caplog)[0]


def test_unsupported_shape_raises_if_fallback_is_disabled():
    net = build_int16_softmax()
    interpreter, _ = load_uncached(net, disable_tflite_runtime_fallback=True)
    with pytest.raises(RuntimeError, match=r"the sum over 70000 elements.*fallback is off"):
        run_inference(interpreter, generate_inputs(net, (1, 70_000)))
    assert run_inference(interpreter, generate_inputs(net, (1, 8)))[0].shape == (1, 8)


def test_shape_that_the_host_also_rejects_raises(caplog):
    net = build_small_network()
    interpreter, delegate = load_uncached(net)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"do not fit 4 input channels.*the host's own kernels refuse it"):
            run_inference(interpreter, generate_inputs(net, (1, 6, 6, 4)))
    inputs = generate_inputs(net, (1, 7, 6, 3))
    assert_same_bits(run_inference(interpreter, inputs), run_on_new_delegate(net, inputs))
    assert list_node_statuses(delegate) == ["compiled"] * 3
    assert list_warnings(caplog) == []


@falls_back
def test_host_kernel_failure_raises_and_the_interpreter_recovers():
    net = Net()
    item = net.add_op("GATHER", [net.add_random_input(5), net.add_input((1,), I32)], "Gather")
    net.add_outputs(net.add_op("NEG", [item]))
    values = np.arange(5, dtype=F32)
    with disable_compilation():
        interpreter, _ = load_uncached(net)
        with pytest.raises(RuntimeError, match="the host's own kernels refuse it"):
            run_inference(interpreter, [values, np.array([5], I32)])
        assert run_inference(interpreter, [values, np.array([4], I32)])[0] == -4


@pytest.mark.parametrize("name", ["ResizeBilinear", "ResizeNearestNeighbor"])
def test_resize_of_an_empty_image_raises_where_the_builtin_kernel_would_crash(name):
    net = Net()
    op = "RESIZE_BILINEAR" if name == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR"
    interpreter, _ = load_uncached(
        net.finish(net.add_op(op, [net.add_random_input(1, 2, 2, 3), net.add_ints([4, 4])], name))
    )
    with pytest.raises(RuntimeError, match=r"cannot be resized to \[4, 4\]"):
        run_inference(interpreter, generate_inputs(net, (1, 0, 2, 3)))
    assert run_inference(interpreter, generate_inputs(net, (1, 3, 2, 3)))[0].shape == (1, 4, 4, 3)


def create_failing_function(error):
    def fail(*_, **__):
        # The traceback of `error` itself would keep a partition alive for as long as pytest holds the parameter.
        raise copy.copy(error)

    return fail


@falls_back
@pytest.mark.parametrize("error", [MemoryError(), OSError("no thread"), AssertionError("a bug")], ids=repr)
@pytest.mark.internal_failure
def test_compiler_failure_after_a_resize_falls_back(error, monkeypatch):
    net = build_small_network()
    interpreter, delegate = load_uncached(net)
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(interpreter, inputs)
    monkeypatch.setattr(program_loader, "load_or_compile_program", create_failing_function(error))
    assert_identical_to_builtin(net, interpreter, generate_inputs(net, (1, 9, 9, 3)))
    assert {node.reason for node in delegate.report().nodes} == {f"NeonLite has failed: {error!r}"}
    assert_same_bits(run_inference(interpreter, inputs), expected)
    assert list_node_statuses(delegate) == ["compiled"] * 3


@pytest.mark.internal_failure
@pytest.mark.nothing_delegated
def test_compiler_failure_at_load_leaves_the_model_to_the_default_interpreter(monkeypatch, caplog):
    monkeypatch.setattr(program_loader, "load_or_compile_program", create_failing_function(MemoryError()))
    net = declare_inferred_shapes(build_small_network())
    interpreter, delegate = load_uncached(net)
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(create_default_interpreter(net.to_bytes()), inputs)
    assert_same_bits(run_inference(interpreter, inputs), expected)
    assert list_node_statuses(delegate) == ["declined"] * 3
    [warning] = list_warnings(caplog)
    assert "MemoryError" in warning


def add_transposed_convolution(net, x, padding=SAME, size=8):
    weights, bias = net.add_weights(x, (5, 2, 2, 3), 0)
    fields = {"padding": padding, "strideH": 2, "strideW": 2}
    inputs = [net.add_ints([1, size, size, 5]), weights, x, bias]
    return net.add_op("TRANSPOSE_CONV", inputs, "TransposeConv", net.make_encoding(), version=3, **fields)


def add_length_minus_three(net, x):
    """Add nodes that compute the extent of the first axis of `x`, minus three."""
    shape = net.add_op("SHAPE", [x], "Shape", (I32,), outType=schema.TensorType.INT32)
    length = net.add_op("SLICE", [shape, net.add_ints([0]), net.add_ints([1])])
    return net.add_op("SUB", [length, net.add_ints([3])], "Sub")


PLACEHOLDER_CASES = {
    "channels": ((1, 1, 1, 1), (1, 5, 4, 3), lambda net, x: net.add_conv(x, 3, 4, size=3)),
    "depthwise channels": ((1, 1, 1, 3), (1, 5, 4, 4), lambda net, x: net.add_depthwise(x, 4)),
    "rank": ((), (1, 5, 4, 3), lambda net, x: net.add_conv(x, 3, 4)),
    "depth": ((1, 1), (2, 12), lambda net, x: net.add_dense(x, 12, 4)),
    "depth with kept axes": ((1, 1, 1), (2, 3, 12), lambda net, x: net.add_dense(x, 12, 4, keepNumDims=True)),
    "transposed channels": ((1, 1, 1, 1), (1, 4, 4, 3), add_transposed_convolution),
    "frames": ((1,), (12,), lambda net, x: net.add_op("RESHAPE", [x, net.add_ints([-1, 4])])),
    "broadcast": ((2,), (3, 5), lambda net, x: net.add_op("ADD", [x, net.add_random_constant(5)], "Add")),
    "order": ((1,), (2, 3), lambda net, x: net.add_op("TRANSPOSE", [x, net.add_ints([1, 0])])),
    "paddings": ((1,), (2, 3), lambda net, x: net.add_op("PAD", [x, net.add_ints([[1, 0], [0, 2]])])),
    "slice": ((1,), (4, 3), lambda net, x: net.add_op("SLICE", [x, net.add_ints([1, 0]), net.add_ints([2, -1])])),
    "constant index": ((1, 2), (6, 2), lambda net, x: net.add_op("GATHER", [x, net.add_ints([4, 0])], "Gather")),
    "index depth": ((1,), (3, 4), lambda net, x: net.add_op("GATHER_ND", [x, net.add_ints([[0, 0], [2, 3]])])),
    "empty axis": (
        (0,),
        (5,),
        lambda net, x: net.add_op("ARG_MAX", [x, net.add_ints(0)], "ArgMax", (I32,), outputType=2),
    ),
    "computed multiples": ((1,), (5,), lambda net, x: net.add_op("TILE", [x, add_length_minus_three(net, x)])),
}
"""Each case has a declared input shape that is invalid for the node, a valid shape, and the node's builder."""


@pytest.mark.parametrize("name", PLACEHOLDER_CASES)
def test_node_with_an_invalid_placeholder_shape_is_claimed(name):
    placeholder, shape, build = PLACEHOLDER_CASES[name]
    net = Net()
    net.add_outputs(build(net, net.add_random_input(*placeholder)))
    interpreter, delegate = load_uncached(net)
    inputs = generate_inputs(net, shape)
    expected = run_inference(create_reference_interpreter(net.to_bytes()), inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=net.depth, magnitude=net.magnitude)
    assert set(list_node_statuses(delegate)) == {"compiled"}


@pytest.mark.parametrize("placeholder", [(2, 0, 13), (1, 1, 13), (2, 6, 1)], ids=str)
def test_lstm_with_an_invalid_placeholder_shape_is_claimed(placeholder):
    net = build_lstm("float")
    inputs = generate_inputs(net, (2, 6, 13))
    expected = run_on_new_delegate(net, inputs)
    net.subgraph.tensors[0].shape = list(placeholder)
    interpreter, delegate = load_uncached(net)
    assert_same_bits(run_inference(interpreter, inputs), expected)
    assert list_node_statuses(delegate) == ["compiled"]


def add_valid_pool(net, x, name, **settings):
    return net.add_pool(name, x, 3, padding=VALID, **settings)


XNNPACK_ONLY_CASES = {
    "transposed, larger": ((2, 6, 5, 3), add_transposed_convolution),
    "transposed, smaller": ((1, 1, 2, 3), lambda net, x: add_transposed_convolution(net, x, VALID)),
    "max pool": ((1, 2, 5, 3), lambda net, x: add_valid_pool(net, x, "MAX_POOL_2D")),
    "average pool": ((1, 2, 1, 3), lambda net, x: add_valid_pool(net, x, "AVERAGE_POOL_2D", stride=2)),
    "a pool that XNNPACK declines": ((1, 2, 5, 3), lambda net, x: add_valid_pool(net, x, "MAX_POOL_2D", stride=4)),
    "slice": (
        (1, 3, 2, 3),
        lambda net, x: net.add_op("SLICE", [x, net.add_ints([0, 1, 0, 0]), net.add_ints([1, 3, 3, 2])]),
    ),
    "reshape": ((2, 4, 4, 3), lambda net, x: net.add_op("RESHAPE", [x, net.add_ints([0, 48])])),
}
"""Each case has an input shape that only XNNPACK runs, and the node's builder."""


@requires_xnnpack_resizing
@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("name", XNNPACK_ONLY_CASES)
def test_shapes_that_only_xnnpack_runs(name, dtype):
    shape, build = XNNPACK_ONLY_CASES[name]
    net = Net(dtype)
    net.add_outputs(build(net, net.add_random_input(1, 4, 4, 3)))
    if name != "reshape":  # The builtin kernel rejects its shape at any size.
        declare_inferred_shapes(net)
    interpreter, delegate = load_uncached(net)
    inputs = generate_inputs(net, shape)
    default_interpreter = create_default_interpreter(net.to_bytes())
    default_interpreter.allocate_tensors()
    expected = run_inference(default_interpreter, inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=net.depth, magnitude=net.magnitude, unbiased=False)
    assert list_node_statuses(delegate) == ["compiled"]


WRONG_DECLARED_TYPE_CASES = {
    "ADD": lambda net, x: net.add_op("ADD", [x, x], "Add", (I32,)),
    "NEG": lambda net, x: net.add_op("NEG", [x], output=(I8,)),
    "LESS": lambda net, x: net.add_op("LESS", [x, net.add_random_constant(5)], output=(F32,)),
    "GATHER": lambda net, x: net.add_op("GATHER", [x, net.add_ints([2, 0])], "Gather", (I64,)),
    "ARG_MAX": lambda net, x: net.add_op(
        "ARG_MAX", [x, net.add_ints(1)], "ArgMax", (I32,), outputType=schema.TensorType.INT64
    ),
    "intermediate tensor": lambda net, x: net.add_op(
        "ABS", [net.add_op("SUB", [x, net.add_random_constant(5)], "Sub", (I8,))], output=(F32,)
    ),
}


@falls_back
@pytest.mark.parametrize("name", WRONG_DECLARED_TYPE_CASES)
def test_type_inferred_by_the_host_overrides_the_declared_type(name):
    net = Net()
    y = WRONG_DECLARED_TYPE_CASES[name](net, net.add_random_input(3, 5))
    net.subgraph.tensors[y].shape = [3, 5]
    interpreter, delegate = load_uncached(net.finish(y))
    interpreter.allocate_tensors()
    for shape, expected_status in [((3, 5), "compiled"), ((4, 5), "fallback"), ((3, 5), "compiled")]:
        inputs = generate_inputs(net, shape)
        expected = run_inference(create_host_builtin_interpreter(net.to_bytes()), inputs)
        with disable_compilation():
            assert_close(run_inference(interpreter, inputs), expected, steps=0)
        assert set(list_node_statuses(delegate)) == {expected_status}


class BlockedCompiler:
    """Replaces `compile_in_worker`, and blocks until `finish` is called. It then raises `error`, if that is set."""

    def __init__(self):
        self.error = None
        self._unblocked = threading.Event()
        self._compile_in_worker = program_loader.compile_in_worker

    def __call__(self, *arguments, **keywords):
        with release_fork_lock():  # A real wait for a worker releases the lock too.
            assert self._unblocked.wait(TIMEOUT_SECONDS)
        if self.error:
            raise self.error
        return self._compile_in_worker(*arguments, **keywords)

    def finish(self):
        """Unblock the compilations, and wait until the background queue is empty."""
        self._unblocked.set()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while background.COMPILATION_QUEUE:
            assert time.monotonic() < deadline, f"background compilation took over {TIMEOUT_SECONDS} seconds"
            time.sleep(0.01)


@pytest.fixture
def compiler(monkeypatch):
    blocked_compiler = BlockedCompiler()
    monkeypatch.setattr(program_loader, "compile_in_worker", blocked_compiler)
    yield blocked_compiler
    blocked_compiler.finish()


def invoke_without_allocating(interpreter, inputs):
    """Return the outputs for `inputs`, without a call to `allocate_tensors`, as in an application's loop."""
    outputs = invoke_with(interpreter, inputs)
    assert outputs != "error"
    return outputs


@pytest.mark.parametrize(
    "build", [build_small_network, lambda: build_small_network(I8), build_two_partitions], ids=["f32", "i8", "two"]
)
def test_host_kernels_run_until_background_compilation_finishes(build, compiler, caplog):
    net = build()
    interpreter, delegate = load_uncached(net, wait_for_compile=False)
    inputs = generate_random_inputs(interpreter)
    assert_identical_to_builtin(net, interpreter, inputs)
    claimed_nodes = [node for node in delegate.report().nodes if node.partition is not None]
    assert {node.reason for node in claimed_nodes} == {"its code is still being compiled"}
    compiler.finish()
    assert_same_bits(invoke_without_allocating(interpreter, inputs), run_on_new_delegate(net, inputs))
    assert list_node_statuses(delegate).count("compiled") == len(claimed_nodes)
    assert list_warnings(caplog) == []


def test_switch_to_compiled_code_frees_the_host_kernels(compiler):
    earlier_partitions = get_live_partitions()
    interpreter, _ = load_uncached(build_small_network(), wait_for_compile=False)
    [partition] = set(get_live_partitions()).difference(earlier_partitions)
    inputs = generate_random_inputs(interpreter)
    run_inference(interpreter, inputs)
    assert partition.binding.record.read(BindingRecord.fallback) != 0
    compiler.finish()
    invoke_without_allocating(interpreter, inputs)
    assert partition.binding.record.read(BindingRecord.fallback) == 0


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_lstm_state_survives_the_switch_to_compiled_code(kind, compiler):
    net = build_lstm(kind, time=1)
    interpreter, delegate = load_uncached(net, wait_for_compile=False)
    builtin_interpreter = create_host_builtin_interpreter(net.to_bytes())
    interpreter.allocate_tensors()
    builtin_interpreter.allocate_tensors()
    for step in range(6):
        if step == 3:
            compiler.finish()
        inputs = generate_random_inputs(builtin_interpreter, step)
        actual = invoke_without_allocating(interpreter, inputs)
        assert_close(
            actual, invoke_without_allocating(builtin_interpreter, inputs), depth=29 * 6, magnitude=1, unbiased=False
        )
        assert list_node_statuses(delegate) == ["fallback" if step < 3 else "compiled"]
    zero_state_output = run_inference(create_host_builtin_interpreter(net.to_bytes()), inputs)[0]
    assert not np.allclose(actual[0], zero_state_output, atol=0.01)


def test_dynamic_output_survives_the_switch_to_compiled_code(compiler):
    net = Net()
    sliced = net.add_op("SLICE", [net.add_random_input(9), net.add_input((1,), I32), net.add_ints([3])])
    interpreter, delegate = load_uncached(net.finish(net.add_op("NEG", [sliced])), wait_for_compile=False)
    values = np.arange(9, dtype=F32)
    np.testing.assert_array_equal(run_inference(interpreter, [values, np.array([2], I32)])[0], -values[2:5])
    compiler.finish()
    np.testing.assert_array_equal(invoke_without_allocating(interpreter, [values, np.array([5], I32)])[0], -values[5:8])
    assert list_node_statuses(delegate) == ["compiled"] * 2


def test_resize_during_background_compilation(compiler):
    net = build_small_network()
    interpreter, delegate = load_uncached(net, wait_for_compile=False)
    cases = [generate_inputs(net, shape) for shape in [(1, 6, 6, 3), (1, 9, 5, 3), (1, 6, 6, 3)]]
    for inputs in cases:
        assert_identical_to_builtin(net, interpreter, inputs)
    compiler.finish()
    for inputs in cases:
        assert_same_bits(run_inference(interpreter, inputs), run_on_new_delegate(net, inputs))
        assert list_node_statuses(delegate) == ["compiled"] * 3


def test_cached_program_is_used_immediately(compiler, tmp_path):
    model = build_small_network().to_bytes()
    cold_interpreter = create_delegated_interpreter(model, neonlite.Delegate(cache_dir=tmp_path))
    delegate = neonlite.Delegate(cache_dir=tmp_path, wait_for_compile=False)
    warm_interpreter = create_delegated_interpreter(model, delegate)
    inputs = generate_random_inputs(cold_interpreter)
    assert_same_bits(run_inference(warm_interpreter, inputs), run_inference(cold_interpreter, inputs))
    assert list_node_statuses(delegate) == ["compiled"] * 3


@requires_xnnpack_resizing
def test_shapes_that_the_builtin_kernels_get_wrong_wait_for_compilation(compiler):
    net = Net()
    net.add_outputs(add_valid_pool(net, net.add_random_input(1, 4, 4, 3), "MAX_POOL_2D"))
    interpreter, delegate = load_uncached(net, wait_for_compile=False)
    assert run_inference(interpreter, generate_inputs(net, (1, 2, 2, 3)))[0].shape == (1, 1, 1, 3)
    assert list_node_statuses(delegate) == ["compiled"]


@falls_back
@pytest.mark.internal_failure
def test_background_compiler_failure_falls_back(compiler, caplog):
    net = build_small_network()
    compiler.error = MemoryError()
    interpreter, delegate = load_uncached(net, wait_for_compile=False)
    inputs = generate_random_inputs(interpreter)
    expected = run_inference(interpreter, inputs)
    compiler.finish()
    for _ in range(2):
        assert_same_bits(invoke_without_allocating(interpreter, inputs), expected)
    assert {node.reason for node in delegate.report().nodes} == {"NeonLite has failed: MemoryError()"}
    assert len(list_warnings(caplog)) == 1


def test_interpreter_may_be_freed_during_background_compilation(compiler, tmp_path):
    def load_in_background():
        delegate = neonlite.Delegate(cache_dir=tmp_path, wait_for_compile=False)
        return create_delegated_interpreter(build_small_network().to_bytes(), delegate), delegate

    gc.collect()
    earlier_partitions = get_live_partitions()
    interpreter, _ = load_in_background()
    inputs = generate_random_inputs(interpreter)
    run_inference(interpreter, inputs)
    del interpreter
    gc.collect()
    assert get_live_partitions() == earlier_partitions
    compiler.finish()
    interpreter, delegate = load_in_background()
    assert_same_bits(run_inference(interpreter, inputs), run_on_new_delegate(build_small_network(), inputs))
    assert list_node_statuses(delegate) == ["compiled"] * 3


def test_process_may_exit_during_background_compilation():
    source = """
        delegate = neonlite.Delegate(cache_dir="", wait_for_compile=False)
        interpreter = create_delegated_interpreter(build_small_network().to_bytes(), delegate)
        print(run_inference(interpreter, generate_random_inputs(interpreter))[0].size)
    """
    assert run_in_subprocess(source) == ["10"]


def test_no_new_thread_enters_python_during_shutdown():
    source = """
        import atexit, time
        from neonlite.runtime.process.python_threads import THREAD_STARTER
        from neonlite.runtime.process.libc import ffi, get_address, make_immortal

        def run_after_delay(key):
            time.sleep(0.3)
            print("entered", flush=True)
            return THREAD_STARTER._run(key)

        callback = make_immortal(ffi.callback("uintptr_t(uintptr_t)", run_after_delay))
        THREAD_STARTER._entry_address = get_address(callback)
        assert THREAD_STARTER.start(list)
        atexit._run_exitfuncs()
        print(THREAD_STARTER.start(dict))
    """
    assert run_in_subprocess(source) == ["entered", "0"]
