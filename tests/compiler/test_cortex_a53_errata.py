"""Tests that code which may run on a Cortex-A53 avoids errata 835769 and 843419. Any machine can inspect the code."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from neonlite.compiler.cpu.codegen import linker
from neonlite.compiler.cpu.codegen.linker import ObjectFunction, link
from neonlite.compiler.cpu.codegen.llvm import compile_to_object
from neonlite.compiler.cpu.pipeline import compile_graph
from neonlite.compiler.routine_sets import DRIVER_ROUTINES
from neonlite.compiler.settings import Settings
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.delegate.native.records import ENTRY_ROUTINES
from neonlite.delegate.plugin import shim
from neonlite.graph.tensor import I32, I64
from neonlite.kernels.language import Function
from neonlite.kernels.targets import TARGETS
from neonlite.runtime.memory import copy_to_executable_memory
from support.harness import create_delegated_interpreter
from support.net import Net

pytestmark = pytest.mark.kernels
A53_TARGETS = {
    target.name: target for target in TARGETS if target.machine == "aarch64" and not target.required_features
}
PORTABLE = A53_TARGETS["portable"]
PAGE_WORDS = 1024


def to_instruction_words(code):
    return np.frombuffer(code, "<u4", len(code) // 4).astype(I64)


def find_erratum_835769_sequences(code):
    """Return the index of each load, store or prefetch before a madd, msub, smaddl, smsubl, umaddl or umsubl."""
    words = to_instruction_words(code)
    is_memory_access = words & 0x0A000000 == 0x08000000
    is_multiply = (words >> 24 == 0x9B) & np.isin(words >> 21 & 7, (0, 1, 5))
    has_addend = words >> 10 & 31 != 31  # With the zero register as its addend, the instruction is a plain multiply.
    return np.flatnonzero(is_memory_access[:-1] & (is_multiply & has_addend)[1:]).tolist()


def find_erratum_843419_sequences(code):
    """Return the index of each adrp in the last two words of a 4 KB page, where the erratum's sequence starts."""
    adrp_indices = np.flatnonzero(to_instruction_words(code) & 0x9F000000 == 0x90000000)
    return adrp_indices[adrp_indices % PAGE_WORDS >= PAGE_WORDS - 2].tolist()


def assert_avoids_errata(code):
    assert len(code)
    assert not find_erratum_835769_sequences(code)
    assert not find_erratum_843419_sequences(code)


def compile_multiply_add_model(target):
    """Return code for a gather and an int64 expression, which both multiply-add values that they have just loaded."""
    net = Net(I64)
    x = net.add_random_input(9, 7, 3)
    indices = net.add_fixed_input(np.zeros((5, 2), I32))
    product = net.add_op("MUL", [net.add_random_input(1), net.add_random_input(1)], "Mul")
    net.add_outputs(net.add_op("ADD", [product, net.add_random_input(1)], "Add"), net.add_op("GATHER_ND", [x, indices]))
    _interpreter = create_delegated_interpreter(net.to_bytes())  # The interpreter keeps the partition alive.
    [(_, graph)] = get_live_partitions()[-1].iter_graphs()
    return compile_graph(graph, Settings(target)).code


@pytest.mark.parametrize("name", A53_TARGETS)
def test_kernels_avoid_errata(name):
    assert_avoids_errata(compile_multiply_add_model(A53_TARGETS[name]))
    assert find_erratum_835769_sequences(compile_multiply_add_model(replace(A53_TARGETS[name], llvm_features="")))


@pytest.mark.parametrize("routines", [DRIVER_ROUTINES, ENTRY_ROUTINES], ids=["driver", "entry"])
def test_runtime_routines_avoid_errata(routines):
    assert_avoids_errata(routines.get_program(PORTABLE, None).code)


def test_plugin_library_avoids_errata():
    assert_avoids_errata(*shim.build_plugin_library(PORTABLE).code)


def compile_constant_sums():
    """Return a function that sums vectors from the constant pool, each addressed by an adrp, and the expected sums."""
    function = Function("sums", 1, "aarch64")
    numbers = range(10**6, 10**6 + 1500)
    sums = function.parameters[0].as_pointer(I64)
    for number in numbers:
        sums.store(sums.load(2) + function.make_constant([number, -3 * number], I64))
        # An occasional extra instruction varies the offsets of the adrp instructions within a page.
        function.force_evaluation([function.make_constant(0, I64)] if number % 7 == 0 else [], "r")
    function.emit_return()
    object_code = compile_to_object(str(function.module), *PORTABLE.llvm_arguments)
    return ObjectFunction(object_code), [sum(numbers), -3 * sum(numbers)]


def test_linker_moves_adrp_away_from_page_ends(monkeypatch):
    function, _ = compile_constant_sums()
    assert_avoids_errata(link([function])[0])
    monkeypatch.setattr(linker, "_LAST_WORDS_OF_A_PAGE", ())
    assert find_erratum_843419_sequences(link([function])[0])


@pytest.mark.skipif(not PORTABLE.is_runnable, reason="the test runs AArch64 code")
def test_moved_adrp_addresses_the_right_constant():
    function, expected = compile_constant_sums()
    sums = np.zeros(2, I64)
    image, [entry] = link([function])
    code = copy_to_executable_memory(image)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.ctypes.data + entry)(sums.ctypes.data)
    assert sums.tolist() == expected
