"""Compiles the native functions that do not depend on the model."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

import numpy as np

from ....graph.tensor import I64
from ....kernels.targets import Target
from ....runtime.program import Program
from ...workers.pool import run_in_worker
from .linker import ObjectFunction, link
from .llvm import compile_to_object


def compile_routines(module: str, symbols: Sequence[str], target: Target, in_process: bool = False) -> Program:
    """Compile the functions named `symbols` in `NATIVE_FUNCTIONS` of `module`, for the baseline CPU of `target`.

    The result's table holds the offset of each function. LLVM runs in a worker unless `in_process` is set.
    """
    functions = {function.symbol: function for function in import_module(module).NATIVE_FUNCTIONS}
    objects = []
    for symbol in symbols:
        arguments = (str(functions[symbol].build(target.machine).module), *target.baseline.llvm_arguments)
        elf = compile_to_object(*arguments) if in_process else run_in_worker(compile_to_object, *arguments)
        objects.append(ObjectFunction(elf))
    code, offsets = link(objects)
    return Program(code, np.array(offsets, I64))
