"""Checks random graphs in two ways: CpuAcc against CpuRef, and each node of CpuRef against the reference kernel.

uv run tests/fuzz.py FIRST_SEED COUNT                  checks them on this machine's targets in turn
uv run tests/fuzz.py resizes FIRST_SEED COUNT          resizes them to any shape, with and without compilation
uv run tests/fuzz.py FIRST_SEED COUNT pi4 DIRECTORY    also cross-compiles them for each pair of target and directory
.ci/emulate cortex-a72 tests/fuzz.py DIRECTORY         runs the cross-compiled graphs and compares the saved outputs
"""

import copy
import faulthandler
import functools
import os
import pickle
import re
import traceback
from dataclasses import replace
from pathlib import Path

import neonlite
import numpy as np
from neonlite.cli.precompile import precompile
from neonlite.compiler.settings import Settings
from neonlite.compiler.workers import process as workers
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.kernels.targets import find_target

from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    HOST,
    TARGETS,
    assert_same_bits,
    create_default_interpreter,
    create_delegated_interpreter,
    create_host_builtin_interpreter,
    create_reference_interpreter,
    disable_compilation,
    generate_random_inputs,
    read_tensor,
    run_inference,
)
from support.net import generate_values
from support.random_graphs import RandomGraph

EXACT_OPERATORS = {"TRANSPOSE", "RESHAPE", "STRIDED_SLICE", "PAD", "CONCATENATION", "SPLIT", "MAXIMUM", "REDUCE_MAX"}
EXACT_OPERATORS |= {"MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2"}
WRONG_RANK_PATTERN = re.compile(
    r"(_2D|TRANSPOSE_CONV): '\w+' has rank \d, not 4|PAD: '\w+' must have shape|slices more axes"
)
"""XNNPACK does not check these operators' rank after a resize, and uses stale extents."""


def limit_cache_size(target, seed):
    """Return `target`, for half of the seeds with a cache so small that even these graphs run in bands."""
    if seed // 7 % 2 == 0:
        return target
    band_bytes = (1000, 3000, 8000)[seed // 14 % 3]
    return replace(target, cache_bytes=target.cache_bytes * band_bytes // target.isa.band_bytes)


def create_delegate_for_target(target):
    delegate = neonlite.Delegate(cache_dir="")
    delegate._options = delegate._options._replace(settings=replace(delegate._options.settings, target=target))
    return delegate


def assert_graph_outputs_match(actual_outputs, expected_outputs, is_float):
    if not is_float:  # Adding zero drops the sign of a float zero, which Arm's fmax and fmin choose differently.
        return assert_same_bits([array + 0 for array in actual_outputs], [array + 0 for array in expected_outputs])
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        # Rounding of about 1e-6 in one layer can grow a hundredfold through a dozen more.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max(initial=1))
        assert actual.shape == expected.shape


def assert_delegated(delegate):
    """Assert that only the nodes from `RandomGraph.add_host_node` stay on the host."""
    host_nodes = (node for node in delegate.report().nodes if not node.delegated)
    assert all(node.op == "CAST" or "fused activation 4" in node.reason for node in host_nodes), delegate.report()


def allocate_and_return(interpreter):
    interpreter.allocate_tensors()
    return interpreter


def read_all_tensors(net, interpreter, inputs):
    """Return the values of the inputs and of every operator's outputs, by tensor index."""
    output_indices = [index for operator in net.subgraph.operators for index in operator.outputs]
    details = {detail["index"]: detail for detail in interpreter.get_tensor_details()}
    return dict(zip(net.subgraph.inputs, inputs)) | {
        index: read_tensor(interpreter, details[index]) for index in output_indices
    }


def create_unoptimized_interpreter(net):
    """Return an interpreter that runs `net` on the CpuRef backend and keeps every intermediate tensor."""
    output_indices = [index for operator in net.subgraph.operators for index in operator.outputs]
    delegate = neonlite.Delegate(backends="CpuRef", number_of_threads=1, keep_tensors=output_indices, cache_dir="")
    return create_delegated_interpreter(net.to_bytes(), delegate)


def check_each_node(net, values, oracle=create_reference_interpreter):
    """Compare each node's output in `values` with that of `oracle` for the same node inputs.

    One model holds all the nodes, disconnected from each other, so that errors do not accumulate.
    """
    isolated_net = copy.deepcopy(net)
    graph, feeds = isolated_net.subgraph, {}
    graph.inputs = []
    graph.outputs = [index for operator in graph.operators for index in operator.outputs]
    for operator in graph.operators:
        for position, index in enumerate(operator.inputs):
            if index in values:
                operator.inputs[position] = isolated_net.add_input(
                    net.subgraph.tensors[index].shape, *net.get_encoding(index)
                )
                feeds[operator.inputs[position]] = values[index]
    expected_outputs = run_inference(allocate_and_return(oracle(isolated_net.to_bytes())), list(feeds.values()))
    for index, expected in zip(graph.outputs, expected_outputs):
        producer = next(operator for operator in net.subgraph.operators if index in operator.outputs)
        sources, name = producer.inputs, net.get_operator_name(producer)
        max_abs_value = max(
            np.abs(array).max(initial=0) for array in (expected, *(values[i] for i in sources if i in values))
        )
        tolerance = 2e-6 * max(max_abs_value, 1) * net.depth**0.5 if expected.dtype.kind == "f" else 1
        if name in EXACT_OPERATORS:
            tolerance = 0
        assert values[index].shape == expected.shape
        assert np.abs(values[index].astype(float) - expected).max(initial=0) <= tolerance, f"tensor {index}, {name}"


def iter_resized_inputs(net, inputs, count):
    """Yield `count` versions of `inputs` whose first has another batch size and height."""
    first, *other_inputs = inputs
    if {"CAST", "TRANSPOSE_CONV"}.intersection(map(net.get_operator_name, net.subgraph.operators)):
        return  # The shapes of a constant divisor and of TRANSPOSE_CONV's output cannot change.
    for _ in range(count):
        shape = (net.draw_choice([1, 2, 3]), first.shape[1] + net.draw_choice([0, 1, 2, 5, 6]), *first.shape[2:])
        yield [generate_values(shape, first.dtype, net.random), *other_inputs]


def check_random_graph(seed, cross_compilations=()):
    """Check the graph for `seed`, and cross-compile it for each `(target, directory)` in `cross_compilations`."""
    net = RandomGraph(seed)
    model, is_float = net.to_bytes(), net.kind == "float"
    unoptimized = create_unoptimized_interpreter(net)
    inputs = generate_random_inputs(unoptimized, seed)
    expected = run_inference(unoptimized, inputs)
    check_each_node(net, read_all_tensors(net, unoptimized, inputs))

    earlier_partitions = get_live_partitions()
    delegate = create_delegate_for_target(limit_cache_size(find_target(TARGETS[seed // 42 % len(TARGETS)]), seed))
    optimized = create_delegated_interpreter(model, delegate)
    assert_delegated(delegate)
    assert_graph_outputs_match(run_inference(optimized, inputs), expected, is_float)
    partitions = set(get_live_partitions()).difference(earlier_partitions)
    if seed % 3 == 0:
        assert_no_out_of_bounds_access(partitions)
    for target, directory in cross_compilations:
        precompile(partitions, Settings(limit_cache_size(target, seed), directory))
        (directory / f"{seed}.case").write_bytes(pickle.dumps((model, inputs, expected, is_float)))
    for resized in iter_resized_inputs(net, inputs, 5 if seed % 23 == 0 else 0):
        try:
            expected = run_inference(unoptimized, resized)
        except RuntimeError:  # The shapes no longer fit together.
            continue
        assert_graph_outputs_match(run_inference(optimized, resized), expected, is_float)


def run_or_get_error(interpreter, inputs):
    """Return the outputs for `inputs`, or the exception that the interpreter raises."""
    try:
        return run_inference(interpreter, inputs)
    except (RuntimeError, ValueError) as error:
        return error


def run_in_forked_child(create_interpreter, inputs):
    """Return `run_or_get_error` of a new interpreter, or None if it crashes, as host kernels do on some shapes."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            faulthandler.disable()
            with open(writer, "wb") as pipe:
                pickle.dump(run_or_get_error(create_interpreter(), inputs), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        pickled = pipe.read()
    return pickle.loads(pickled) if os.waitpid(child, 0)[1] == 0 else None


def generate_resized_inputs(net, count):
    first, *other_inputs = generate_random_inputs(create_reference_interpreter(net.to_bytes()))
    cases = [
        [generate_values(net.draw_resized_shape(first.shape), first.dtype, net.random), *other_inputs]
        for _ in range(count)
    ]
    if HOST != "tflite_runtime":
        return cases
    # Its filters read out of bounds on shapes that later hosts refuse, and its int16 depthwise one on a new multiplier.
    if net.kind == "int16" and "DEPTHWISE_CONV_2D" in map(net.get_operator_name, net.subgraph.operators):
        return []
    return [
        inputs
        for inputs in cases
        if isinstance(run_in_forked_child(lambda: create_reference_interpreter(net.to_bytes()), inputs), list)
    ]


def check_resizes(seed):
    """Compare random resizes with the default interpreter.

    One interpreter runs them all, so that each starts from the state that the previous resize or its error left.
    """
    net = RandomGraph(seed, resizable=True)
    model = net.to_bytes()
    interpreter = create_delegated_interpreter(
        model, neonlite.Delegate(cache_dir="", target=TARGETS[seed // 42 % len(TARGETS)])
    )

    def create_baseline(is_allocated):
        baseline = create_default_interpreter(model)
        return allocate_and_return(baseline) if is_allocated else baseline

    for number, inputs in enumerate(generate_resized_inputs(net, 4)):
        # XNNPACK takes its nodes at the first allocation, and judges them by the shapes that they have then.
        create_interpreter = functools.partial(create_baseline, is_allocated=number % 2)
        expected = run_in_forked_child(create_interpreter, inputs)
        if expected is None and run_in_forked_child(lambda: create_host_builtin_interpreter(model), inputs) is None:
            continue
        actual = run_or_get_error(interpreter, inputs)
        if not isinstance(expected, list) or (isinstance(actual, Exception) and WRONG_RANK_PATTERN.search(str(actual))):
            continue
        assert isinstance(actual, list), f"{inputs[0].shape}: {actual}"
        assert_matches_default(net, inputs, actual, expected)


def assert_matches_default(net, inputs, actual_outputs, expected_outputs):
    # XNNPACK leaves the other extents of an empty output unset.
    assert [array.size and array.shape for array in actual_outputs] == [
        array.size and array.shape for array in expected_outputs
    ], inputs[0].shape
    pairs = [(actual, expected) for actual, expected in zip(actual_outputs, expected_outputs) if actual.size]
    if net.kind == "float":
        assert_graph_outputs_match([actual for actual, _ in pairs], [expected for _, expected in pairs], is_float=True)
    elif not all(np.array_equal(*pair) for pair in pairs):
        # The promise is one step in each operator, which later ones may magnify.
        unoptimized = create_unoptimized_interpreter(net)
        assert_graph_outputs_match(actual_outputs, run_inference(unoptimized, inputs), is_float=False)
        check_each_node(net, read_all_tensors(net, unoptimized, inputs), create_default_interpreter)


def check_fallback(seed):
    """Check that without compilation any shape gives the bits of the builtin kernels, or an error where they do."""
    net = RandomGraph(seed, resizable=True)
    model = net.to_bytes()
    with disable_compilation():
        interpreter = create_delegated_interpreter(model, neonlite.Delegate(cache_dir=""))
        first = generate_random_inputs(interpreter)
        for inputs in (first, *generate_resized_inputs(net, 5), first):
            expected = run_in_forked_child(lambda: create_host_builtin_interpreter(model), inputs)
            if isinstance(expected, list):
                assert_same_bits(run_inference(interpreter, inputs), expected)
            elif expected:
                assert isinstance(run_or_get_error(interpreter, inputs), Exception), inputs[0].shape


def check_all_resizes(seed):
    check_resizes(seed)
    check_fallback(seed)


def replay_case(path):
    model, inputs, expected, is_float = pickle.loads(path.read_bytes())
    delegate = neonlite.Delegate(cache_dir=path.parent)
    assert_graph_outputs_match(run_inference(create_delegated_interpreter(model, delegate), inputs), expected, is_float)
    assert_delegated(delegate)
    assert not workers.WORKERS.connected, "a program was missing from the cross-compiled cache"


def main(arguments):
    """Run the checks that the command line's `arguments` select, and return whether any failed."""
    if len(arguments) == 1:
        cases = {path.name: (replay_case, path) for path in sorted(Path(*arguments).glob("*.case"))}
    elif arguments[0] == "resizes":
        first_seed, count = map(int, arguments[1:])
        cases = {seed: (check_all_resizes, seed) for seed in range(first_seed, first_seed + count)}
    else:
        first_seed, count, *targets_and_directories = arguments
        cross_compilations = [
            (find_target(name, allow_cross_compile=True), Path(directory))
            for name, directory in zip(targets_and_directories[::2], targets_and_directories[1::2], strict=True)
        ]
        cases = {
            seed: (check_random_graph, seed, cross_compilations)
            for seed in range(int(first_seed), int(first_seed) + int(count))
        }
    failed = []
    for name, (function, *operands) in cases.items():
        try:
            function(*operands)
        except Exception:
            failed.append(name)
            print(f"{name}: {traceback.format_exc(-2)[:900]}", flush=True)
    print(f"{len(cases)} graphs, {len(failed)} failed: {failed}")
    return bool(failed) or not cases
