"""The calling thread's cumulative floating-point exception flags, on AArch64 and x86-64."""

from __future__ import annotations

from typing import NamedTuple

from ...graph.tensor import I32, I64
from ..language import Function, Value

_MEMORY_BARRIER = 'call void asm sideeffect "", "~{memory}"()'
"""LLVM does not order arithmetic relative to the status register, but no load or store crosses this."""


class ExceptionMasks(NamedTuple):
    """The bits of the status register that an overflow, and a tiny inexact result, set."""

    overflow: int
    underflow: int


def get_exception_masks(function: Function) -> ExceptionMasks:
    if function.machine == "aarch64":
        return ExceptionMasks(overflow=1 << 2, underflow=1 << 3)
    return ExceptionMasks(overflow=1 << 3, underflow=1 << 4)


def get_float_status(function: Function) -> Value:
    """Emit a read of the status register as an int64. It follows all the arithmetic whose results have been stored."""
    if function.machine == "aarch64":
        function.emit_void(_MEMORY_BARRIER)
        return function.call_intrinsic("aarch64.get.fpsr", [], I64)
    mxcsr = function.alloca(I32)
    function.call_intrinsic("x86.sse.stmxcsr", [mxcsr])
    return mxcsr[0].cast(I64)


def clear_float_exceptions(function: Function, mask: int) -> None:
    """Emit code that clears the flags in `mask`. A write may flush the pipeline, so it is skipped if they are clear."""
    status = get_float_status(function)
    with function.if_then((status & mask).differs(0), is_unlikely=True):
        cleared = status & ~mask
        if function.machine == "aarch64":
            function.call_intrinsic("aarch64.set.fpsr", [cleared])
        else:
            function.call_intrinsic("x86.sse.ldmxcsr", [function.make_variable(cleared.cast(I32))])
    function.emit_void(_MEMORY_BARRIER)
