"""Tests that no kernel accesses memory outside its buffers, or reads uninitialized memory."""

import signal

import pytest
from neonlite.compiler.cpu import group_lowering
from neonlite.converter.operators import OPERATORS
from neonlite.delegate.execution.partition import get_live_partitions
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import TYPES, get_example_count, iter_target_interpreters
from support.models import build_few_channel_convolutions, build_sparse_convolution
from support.net import Net
from support.operator_generators import GENERATORS, SeededCase, generate_model
from support.subprocesses import run_in_subprocess

pytestmark = pytest.mark.kernels


def check_memory_accesses(net):
    for _ in iter_target_interpreters(net):
        assert_no_out_of_bounds_access(get_live_partitions()[-1:])


@pytest.mark.parametrize("name", GENERATORS)
def test_operator_stays_in_bounds(name):
    types = OPERATORS[name].types
    for seed in range(get_example_count(2)):
        check_memory_accesses(generate_model(SeededCase(name, types[(seed + len(name)) % len(types)], seed)))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_specialized_convolution_methods_stay_in_bounds(dtype):
    net = Net(dtype)
    check_memory_accesses(net.finish(net.add_conv(net.add_random_input(1, 13, 11, 35), 35, 33, size=3)))
    check_memory_accesses(build_few_channel_convolutions(dtype))
    check_memory_accesses(build_sparse_convolution())


def test_check_detects_an_uninitialized_read(monkeypatch):
    monkeypatch.setattr(group_lowering, "_lower_insert_slices", lambda *_: [])
    net = Net(seed=7)
    with pytest.raises(AssertionError):
        check_memory_accesses(net.finish(net.add_conv(net.add_random_input(1, 4, 4, 2), 2, 2, size=3)))


def test_check_detects_an_out_of_bounds_read():
    output_lines = run_in_subprocess("""
        from compiler.test_memory_safety import *
        from neonlite.kernels.targets.portable import InstructionSet
        InstructionSet.load = lambda self, source, count, lanes: source.load(lanes)
        sys.frozen = True  # A frozen program compiles in its own process, where the patch applies.
        net = Net()
        if os.fork() == 0:
            TARGETS[:] = ["portable"]
            check_memory_accesses(net.finish(net.add_op("NEG", [net.add_random_input(3)])))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert output_lines == [str(-signal.SIGSEGV)]
