"""Input shapes that change between invokes, data-dependent shapes, empty tensors and high ranks."""

import time
from contextlib import nullcontext

import neonlite
import numpy as np
import pytest
from neonlite.compiler.workers import background
from neonlite.converter.operators import OPERATORS
from neonlite.delegate.execution import plan_ring
from neonlite.delegate.execution.partition import Partition, get_live_partitions
from neonlite.delegate.partitioning import program_provider
from neonlite.graph.tensor import F32, I8, I32
from support.commands import run_json_command
from support.harness import (
    HOST,
    TARGETS,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    create_builtin_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    disable_compilation,
    generate_net_inputs,
    get_example_count,
    run_inference,
)
from support.invocation import add_indices_above
from support.models import build_small_network
from support.net import Net, generate_values
from support.operator_generators import GENERATORS, SeededCase, generate_model
from support.random_graphs import RandomGraph
from support.resizable_models import RESIZABLE_MODELS
from support.subprocesses import run_in_subprocess
from support.symbolic_programs import check_symbolic

requires_persistent_partitions = pytest.mark.skipif(
    HOST == "tflite_runtime", reason="tflite_runtime recreates the partitions at every resize"
)


def get_latest_partition():
    return get_live_partitions()[-1]


def count_symbolic_programs():
    """Return how many symbolic programs the latest partition has loaded."""
    return sum(program.is_symbolic for program in get_latest_partition().provider.cache.loaded.values())


def mark_dynamic_axes(net, *axes):
    """Mark `axes` as dynamic in the shape signature of each input of `net`, and return `net`."""
    for index in net.subgraph.inputs:
        tensor = net.subgraph.tensors[index]
        tensor.shapeSignature = [-1 if axis in axes else extent for axis, extent in enumerate(tensor.shape)]
    return net


def wait_for_background_compilation():
    while background.COMPILATION_QUEUE:
        time.sleep(0.005)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.kernels) if "int8" in name else name for name in RESIZABLE_MODELS]
)
def test_one_symbolic_program_serves_every_length(name, target):
    net, get_shape = RESIZABLE_MODELS[name]()
    model = net.to_bytes()
    delegate = neonlite.Delegate(target=target, cache_dir="")
    interpreter = create_delegated_interpreter(model, delegate)
    steps = 1 if net.dtype == F32 else 3
    for length in (7, 6, 67, 1, 19, 96, 3, 2, 16, 131):
        inputs = [generate_values(get_shape(length), net.dtype, net.random)]
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        actual = run_inference(interpreter, inputs)
        expected = run_inference(create_reference_interpreter(model), inputs)
        assert_close(actual, expected, steps=steps, depth=net.depth + 54 + length, unbiased=False)
        assert all(node.delegated for node in delegate.report().nodes)
    assert count_symbolic_programs() == 1


@pytest.mark.kernels
@pytest.mark.parametrize("name", GENERATORS)
def test_symbolic_operator_matches_static_programs_where_its_guards_pass(name):
    types = OPERATORS[name].types
    for seed in range(get_example_count(2)):
        net = generate_model(SeededCase(name, types[(seed + len(name)) % len(types)], seed))
        delegate = neonlite.Delegate(cache_dir="", target=TARGETS[(seed + len(name)) % len(TARGETS)])
        interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
        if get_latest_partition().provider.create_converter().spec.shape_arguments:
            run_inference(interpreter, generate_net_inputs(net, interpreter))
        check_symbolic(get_latest_partition(), seed, trials=3)
        assert interpreter and all(node.delegated for node in delegate.report().nodes)


@pytest.mark.parametrize("seed", range(2 * get_example_count(6)))
def test_symbolic_random_graph_matches_static_programs_where_its_guards_pass(seed):
    earlier_partitions = get_live_partitions()
    delegate = neonlite.Delegate(cache_dir="", target=TARGETS[seed % len(TARGETS)])
    interpreter = create_delegated_interpreter(RandomGraph(seed, resizable=True).to_bytes(), delegate)
    partitions = [partition for partition in get_live_partitions() if partition not in earlier_partitions]
    for partition in partitions:
        check_symbolic(partition, seed, trials=2, depth=100_000)
    assert interpreter and partitions


@requires_persistent_partitions
@pytest.mark.parametrize("name", RESIZABLE_MODELS)
def test_resize_to_a_new_length_does_not_call_python(name, monkeypatch):
    net, get_shape = RESIZABLE_MODELS[name]()
    interpreter = create_delegated_interpreter(net.to_bytes())
    run_inference(interpreter, [np.zeros(get_shape(200), net.dtype)])
    monkeypatch.delattr(Partition, "select_plan")
    for length in range(20, 199, 7):
        assert run_inference(interpreter, [np.zeros(get_shape(length), net.dtype)])[0].size


@pytest.mark.parametrize("trigger", ["earlier resize", "shape signature", "neonlite compile"])
def test_warm_start_needs_no_compiler_for_a_new_shape(tmp_path, trigger):
    """`trigger` is what puts the symbolic program in the disk cache."""
    net = build_small_network()
    if trigger != "earlier resize":
        mark_dynamic_axes(net, 1, 2)
    path = tmp_path / "model.tflite"
    path.write_bytes(net.to_bytes())
    script = f"""
        path = Path({str(path)!r})
        delegate = neonlite.Delegate(disable_tflite_runtime_fallback=True)
        interpreter = host.Interpreter(str(path), experimental_delegates=[delegate])
        for height in map(int, os.environ["HEIGHTS"].split()):
            inputs = [np.ones((1, height, height + 3, 3), F32)]
            expected = run_inference(create_builtin_interpreter(path.read_bytes()), inputs)
            assert_close(run_inference(interpreter, inputs), expected, depth=27)
        print("neonlite.compiler.cpu.pipeline" in sys.modules)
    """
    if trigger == "neonlite compile":
        assert run_json_command("compile", path, "--cache-dir", tmp_path)["is_complete"]
    else:
        heights = "9" if trigger == "earlier resize" else ""
        assert run_in_subprocess(script, HEIGHTS=heights, NEONLITE_CACHE_DIR=str(tmp_path)) == ["True"]
    assert run_in_subprocess(script, HEIGHTS="40 1 17", NEONLITE_CACHE_DIR=str(tmp_path)) == ["False"]


@pytest.mark.parametrize("name", ["float attention", "int8 squares", "winograd"])
def test_frequent_shape_is_specialized_with_bit_identical_outputs(name):
    net, get_shape = RESIZABLE_MODELS[name]()
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(cache_dir=""))
    inputs = [generate_values(get_shape(301), net.dtype, net.random)]
    expected = run_inference(interpreter, inputs)
    assert get_latest_partition().plans.current.executable.compiled.is_symbolic
    for _ in range(12):
        assert_same_bits(run_inference(interpreter, inputs), expected)
        wait_for_background_compilation()
    assert not get_latest_partition().plans.current.executable.compiled.is_symbolic


def test_program_that_updates_a_resizable_cache_is_not_specialized():
    net = Net()
    cache, update = net.add_random_input(4, 1024), net.add_random_input(1, 1024)
    updated = net.add_op("DYNAMIC_UPDATE_SLICE", [cache, update, net.add_input((2,), I32)])
    model = net.finish(updated, net.add_op("TANH", [updated])).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(cache_dir=""))
    for _ in range(12):
        run_inference(interpreter, [np.ones((300, 1024), F32), np.ones((1, 1024), F32), np.zeros(2, I32)])
        wait_for_background_compilation()
    assert get_latest_partition().plans.current.executable.compiled.is_symbolic


def test_interpreter_may_be_freed_during_specialization(tmp_path):
    net, get_shape = RESIZABLE_MODELS["winograd"]()
    interpreter = create_delegated_interpreter(bytes(bytearray(net.to_bytes())), neonlite.Delegate(cache_dir=tmp_path))
    for _ in range(9):
        wait_for_background_compilation()
        run_inference(interpreter, [np.ones(get_shape(302), F32)])
    del interpreter
    wait_for_background_compilation()
    assert len(list(tmp_path.glob("program-*"))) == 3


def test_shapes_past_max_variants_get_static_programs_and_old_plans_are_evicted(monkeypatch):
    """A depthwise filter's depth multiplier, which follows from the input's channels, is never symbolic."""
    monkeypatch.setattr(plan_ring, "MAX_CACHED_PLANS", 4)
    monkeypatch.setattr(program_provider, "MAX_VARIANTS", 2)
    net = Net(I8)
    model = net.finish(net.add_depthwise(net.add_random_input(1, 3, 3, 24), 24)).to_bytes()
    interpreter = create_delegated_interpreter(model)
    for channel_count in (24, 2, 3, 4, 6, 8, 12, 2, 12, 24, 6):
        inputs = [generate_values((1, 3, 3, channel_count), I8, net.random)]
        expected = run_inference(create_reference_interpreter(model), inputs)
        assert_close(run_inference(interpreter, inputs), expected, unbiased=False)
    assert count_symbolic_programs() == 2 and len(get_latest_partition().plans) <= 4


def test_position_embedding_for_a_symbolic_length():
    net = Net()
    x, table = net.add_random_input(1, 5, 8), net.add_random_constant(64, 8)
    length = net.add_op("GATHER", [net.add_op("SHAPE", [x], "Shape", (I32,), outType=2), net.add_ints(1)], "Gather")
    limit = net.add_op("FLOOR_DIV", [net.add_op("ADD", [length, length], "Add"), net.add_ints(2)])
    rows = net.add_op("GATHER", [table, net.add_op("RANGE", [net.add_ints(0), limit, net.add_ints(1)])], "Gather")
    model = net.finish(net.add_op("ADD", [x, rows], "Add")).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(disable_tflite_runtime_fallback=True))
    for length in (5, 9, 64, 2, 1, 33):
        inputs = [generate_values((1, length, 8), F32, net.random)]
        assert_same_bits(run_inference(interpreter, inputs), run_inference(create_reference_interpreter(model), inputs))
    assert count_symbolic_programs() == 1
    with pytest.raises(RuntimeError, match="out of bounds"):
        run_inference(interpreter, [np.zeros((1, 65, 8), F32)])


def build_with_runtime_shape_argument(name):
    """Return a net whose operator `name` takes its shape argument from the last input.

    Also return a function that maps a case number from 0 to 6 to a value of that input.
    """
    net = Net()
    x = net.add_random_input(1, 6, 10, 4)
    argument_shape, get_argument = {
        "RESHAPE": ((2,), lambda case: [[2, 3, 4, 5, 6, 8, 10][case], -1]),
        "BROADCAST_TO": ((4,), lambda case: [case + 1, 6, 10, 4]),
        "TILE": ((4,), lambda case: [1, case + 1, 2, 1]),
        "PAD": ((4, 2), lambda case: [[0, 0], [case, 1], [case % 2, 7 - case], [0, 0]]),
        "RESIZE_BILINEAR": ((2,), lambda case: [3 + 4 * case, 20 - case]),
        "SLICE": ((4,), lambda case: [1, case % 5 + 1, 9 - case, 3]),
        "STRIDED_SLICE": ((4,), lambda case: [1, case % 5 + 1, 9 - case, 4]),
        "FILL": ((2,), lambda case: [case + 1, 40 - case]),
        "RANGE": ((), lambda case: 3 + 5 * case),
    }[name]
    size = net.add_op("MUL", [net.add_input(argument_shape, I32), net.add_ints(1)], "Mul")
    inputs, options = {
        "SLICE": ([x, net.add_ints([0] * 4), size], ""),
        "STRIDED_SLICE": ([x, net.add_ints([0] * 4), size, net.add_ints([1] * 4)], "StridedSlice"),
        "FILL": ([size, net.add_constant(np.float32(2))], ""),
        "RANGE": ([net.add_ints(1), size, net.add_ints(2)], ""),
        "RESIZE_BILINEAR": ([x, size], "ResizeBilinear"),
    }.get(name, ([x, size], ""))
    dtype = I32 if name == "RANGE" else F32
    version = 2 if name == "BROADCAST_TO" else 1
    y = net.add_op(name, inputs, options, (dtype,), version=version)
    return net.finish(net.add_op("NEG", [y]), net.add_op("NEG", [x])), get_argument


@pytest.mark.parametrize(
    "name", ["RESHAPE", "BROADCAST_TO", "TILE", "PAD", "RESIZE_BILINEAR", "SLICE", "STRIDED_SLICE", "FILL", "RANGE"]
)
def test_shape_argument_from_a_runtime_input(name):
    net, get_argument = build_with_runtime_shape_argument(name)
    interpreter = create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(disable_tflite_runtime_fallback=True))
    for case in (3, 4, 0, 6, 1, 5, 3):
        inputs = [generate_values((1, 6, 10, 4), F32, net.random), np.array(get_argument(case), I32)]
        expected = run_inference(create_reference_interpreter(net.to_bytes()), inputs)
        assert_close(run_inference(interpreter, inputs), expected)
    assert count_symbolic_programs() == 1


@pytest.mark.falls_back
def test_invalid_shape_argument_raises_and_the_interpreter_recovers():
    net, _ = build_with_runtime_shape_argument("RESHAPE")
    interpreter = create_delegated_interpreter(net.to_bytes())
    x = np.ones((1, 6, 10, 4), F32)
    for shape in ([4, 60], [7, 60], [-3, -80], [8, 30]):
        if shape[0] in (4, 8):
            assert run_inference(interpreter, [x, np.array(shape, I32)])[0].shape == tuple(shape)
        else:
            with pytest.raises(RuntimeError, match="cannot be reshaped"):
                run_inference(interpreter, [x, np.array(shape, I32)])


def test_data_dependent_row_count():
    net = Net()
    x, scores = net.add_random_input(300, 8), net.add_random_input(300)
    selected_rows = net.add_op("GATHER_ND", [x, add_indices_above(net, scores)])
    model = net.finish(net.add_dense(selected_rows, 8, 5)).to_bytes()
    delegate = neonlite.Delegate(cache_dir="")
    interpreter = create_delegated_interpreter(model, delegate)
    initial_program_count = count_symbolic_programs()
    for row_count in (17, 300, 1, 120, 0, 45, 2):
        inputs = [generate_values((300, 8), F32, net.random), np.where(np.arange(300) < row_count, 1, -1).astype(F32)]
        [actual] = run_inference(interpreter, inputs)
        if row_count:
            assert_close([actual], run_inference(create_builtin_interpreter(model), inputs), depth=8, magnitude=2)
        assert actual.shape == (row_count, 5)
        assert {(node.delegated, node.partition) for node in delegate.report().nodes} == {(True, 0)}
    assert count_symbolic_programs() == initial_program_count <= 3  # No row count has needed a compilation.
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("DELEGATE") == 1


@pytest.mark.parametrize("is_compiled", [True, pytest.param(False, marks=pytest.mark.falls_back)])
def test_nms_with_a_data_dependent_box_count(is_compiled):
    net = Net()
    boxes, logits = net.add_random_input(50, 4), net.add_random_input(50)
    scores = net.add_op("LOGISTIC", [logits])
    shape = net.add_op("SHAPE", [boxes], "Shape", (I32,), outType=2)
    indices, valid_count = net.add_tensor((20,), I32), net.add_tensor((), I32)
    max_output_size = net.add_ints(20)
    iou_threshold, score_threshold = net.add_constant(np.float32(0.4)), net.add_constant(np.float32(0.7))
    operands = [boxes, scores, max_output_size, iou_threshold, score_threshold]
    net.add_operator("NON_MAX_SUPPRESSION_V4", operands, [indices, valid_count])
    origin = net.add_ints([0])
    valid_indices = net.add_op("SLICE", [indices, origin, net.add_op("RESHAPE", [valid_count, net.add_ints([1])])])
    negated_boxes = net.add_op("RESHAPE", [net.add_op("NEG", [boxes]), shape])
    selected_boxes = net.add_op("GATHER", [negated_boxes, valid_indices], "Gather")
    for index, inner_shape in ((valid_indices, []), (selected_boxes, [4])):
        net.subgraph.tensors[index].shape = [1, *inner_shape]
        net.subgraph.tensors[index].shapeSignature = [-1, *inner_shape]
    model = net.finish(scores, selected_boxes, add_indices_above(net, selected_boxes, 1)).to_bytes()
    builtin_interpreter = create_builtin_interpreter(model)
    box_counts = set()
    with nullcontext() if is_compiled else disable_compilation():
        delegate = neonlite.Delegate()
        interpreter = create_delegated_interpreter(model, delegate)
        for offset in (0, -2, -9, 3, -2):
            inputs = [generate_values((50, 4), F32, net.random), generate_values(50, F32, net.random) + offset]
            actual = run_inference(interpreter, inputs)
            assert_close(actual, run_inference(builtin_interpreter, inputs))
            box_counts.add(len(actual[1]))
    assert len(box_counts) > 2 and 0 in box_counts
    assert {(node.delegated, node.partition) for node in delegate.report().nodes} == {(is_compiled, 0)}


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["SUM", "REDUCE_MAX", "REDUCE_PROD"])
def test_reduction_over_an_empty_axis(name):
    net = Net(I32)
    net.add_outputs(net.add_op(name, [net.add_random_input(3, 0), net.add_ints([1])], "Reducer"))
    assert_matches_reference(net, steps=0)


def test_empty_tensors_propagate():
    net = Net()
    x = net.add_op("TRANSPOSE", [net.add_random_input(3, 0, 2), net.add_ints([2, 1, 0])])
    y = net.add_op("GATHER", [net.add_random_input(4, 3), net.add_input((0,), I32)], "Gather")
    padded = net.add_op("PAD", [x, net.add_ints([[0, 0], [1, 1], [0, 0]])])
    assert_matches_reference(net.finish(net.add_op("TANH", [x]), net.add_dense(y, 3, 5), padded), steps=0)


@pytest.mark.kernels
def test_rank_eight():
    net = Net()
    operands = [net.add_random_input(2, 1, 3, 1, 2, 1, 2, 5), net.add_random_input(2, 1, 2, 1, 3, 1, 5)]
    x = net.add_op("ADD", operands, "Add")
    x = net.add_op("TRANSPOSE", [x, net.add_ints([7, 1, 6, 0, 5, 2, 4, 3])])
    net.depth = 6
    assert_matches_reference(net.finish(net.add_op("SUM", [x, net.add_ints([1, 4])], "Reducer")))
