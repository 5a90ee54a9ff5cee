"""An interpreter's arena is freed with the interpreter, so no reference cycle makes it wait for the cycle collector."""

import gc
import weakref
from contextlib import contextmanager

import neonlite
import numpy as np
import pytest
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import BOOL, F32
from support.control_flow import ControlFlowNet, build_accumulator
from support.harness import create_delegated_interpreter, generate_random_inputs, run_inference
from support.invocation import load_model
from support.models import build_signature_model, build_small_network, build_three_partitions


@contextmanager
def assert_frees_workspaces():
    """Yield a function that tracks the new partitions. Assert that their workspaces are freed when the block ends."""
    references = []
    earlier_partitions = get_live_partitions()

    def track_partitions():
        for partition in set(get_live_partitions()).difference(earlier_partitions):
            references.extend(map(weakref.ref, (partition._workspace, partition.binding, partition.subgraph)))

    gc.disable()
    try:
        yield track_partitions
        assert references and not [reference() for reference in references if reference()]
    finally:
        gc.enable()


@pytest.mark.parametrize("build_net", [build_small_network, build_three_partitions, build_accumulator])
@pytest.mark.parametrize("options", [{}, {"enable_internal_profiling": True}])
def test_static_plans(build_net, options):
    with assert_frees_workspaces() as track_partitions:
        interpreter, _delegate = load_model(build_net(), **options)
        run_inference(interpreter, generate_random_inputs(interpreter))
        track_partitions()
        del interpreter


def test_compilation_without_workers(in_process_compilation):
    with assert_frees_workspaces() as track_partitions:
        interpreter, _delegate = load_model(build_small_network(seed=7), cache_dir="")
        track_partitions()
        del interpreter


def test_symbolic_plan_with_a_hot_shape():
    with assert_frees_workspaces() as track_partitions:
        interpreter, _delegate = load_model(build_small_network())
        for _ in range(10):
            run_inference(interpreter, [np.ones((1, 64, 64, 3), F32)])
        track_partitions()
        del interpreter


@pytest.mark.falls_back
def test_split_fallback():
    def add_row_mean(x):
        return [net.add_op("MEAN", [x, net.add_ints([0])], "Reducer", keepDims=True)]

    net = ControlFlowNet()
    x, condition = net.add_random_input(1, 8), net.add_input((), BOOL)
    [y] = net.add_if(condition, [x], lambda x: [net.add_op("NEG", [x])], add_row_mean)
    net.finish(net.add_op("ABS", [y]))
    with assert_frees_workspaces() as track_partitions:
        interpreter, _delegate = load_model(net)
        run_inference(interpreter, [np.ones((5, 8), F32), np.array(True)])
        track_partitions()
        del interpreter


def test_buffer_imported_into_a_runner():
    with assert_frees_workspaces() as track_partitions:
        interpreter = create_delegated_interpreter(build_signature_model("ABS").to_bytes())
        runner = interpreter.get_signature_runner()
        neonlite.import_memory(runner, "x", np.ones(2, F32))
        runner()
        track_partitions()
        del interpreter, runner
