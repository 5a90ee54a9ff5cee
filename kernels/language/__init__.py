"""The kernel language: typed scalars, vectors and pointers whose operators emit LLVM IR.

Python's own loops and conditions run while the code is generated, so they unroll and specialize it. Methods such as
`Function.for_range` and `Function.if_then` emit the control flow that runs later. No optimization pass runs before
instruction selection, so the machine code follows what a kernel emits. `kernels/structs.py` adds typed structs.
"""

from .builder import (
    Callee,
    Function,
    Module,
    Number,
    Pointer,
    Value,
    broadcast_values,
    concatenate,
    round_up_to_power_of_two,
)
from .ir_format import ADDRESS, BFLOAT16, U32

__all__ = [
    "ADDRESS",
    "BFLOAT16",
    "U32",
    "Callee",
    "Function",
    "Module",
    "Number",
    "Pointer",
    "Value",
    "broadcast_values",
    "concatenate",
    "round_up_to_power_of_two",
]
