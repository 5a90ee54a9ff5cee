"""Tests the subroutines that kernels share."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest
from neonlite.compiler.cpu.codegen.kernel_compiler import KernelCompiler
from neonlite.compiler.cpu.codegen.linker import link
from neonlite.compiler.cpu.codegen.llvm import compile_to_object
from neonlite.compiler.settings import Settings
from neonlite.graph.tensor import I64
from neonlite.kernels.cpu.axes import Strides
from neonlite.kernels.cpu.loop_nest import Kernel
from neonlite.kernels.targets import find_target
from neonlite.runtime.memory import copy_to_executable_memory

OPERANDS = (("output", I64),)


@dataclass(frozen=True)
class MultiplyAdd(Kernel):
    """Computes `output * factor + addend` in a subroutine, of which `addend` is an argument."""

    factor: int
    addend: int

    def emit(self, isa, cursor):
        with cursor.outline("multiply_add", ["output"], self.addend) as (start, [addend]):
            start["output"][0] = start["output"][0] * self.factor + addend


def run_kernels(parameters):
    """Return the number of subroutines of a `MultiplyAdd` for each of `parameters`, and each one's result for 10."""
    kernels = [MultiplyAdd(OPERANDS, Strides(), *pair) for pair in parameters]
    with KernelCompiler(kernels, Settings(find_target())) as compiler:
        image, offsets = link(compiler.wait_for_code(), subroutines=compiler.subroutines)
    code, outputs = copy_to_executable_memory(image), np.full(len(kernels), 10, I64)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    for index, offset in enumerate(offsets):
        table = np.array([outputs[index:].ctypes.data], np.uint64)
        prototype(code.ctypes.data + offset)(table.ctypes.data, 1, None)
    return len(compiler.subroutines), outputs.tolist()


def test_equal_subroutines_are_linked_once():
    assert run_kernels([(3, 1), (3, -2), (5, 1)]) == (2, [31, 28, 51])
    # A cached kernel, and a new kernel whose subroutine is cached.
    assert run_kernels([(5, 1), (3, 7)]) == (2, [51, 37])


def test_subroutine_that_uses_a_value_of_its_caller_is_rejected():
    class CapturingKernel(Kernel):
        def emit(self, isa, cursor):
            value = cursor["output"][0]
            with cursor.outline("capture", ["output"]) as (start, _):
                start["output"][0] = start["output"][0] + value

    target = find_target()
    [subroutine] = CapturingKernel(OPERANDS, Strides()).build(target.isa).subroutines.values()
    with pytest.raises(RuntimeError, match="undefined value"):
        compile_to_object(str(subroutine.module), *target.llvm_arguments)
