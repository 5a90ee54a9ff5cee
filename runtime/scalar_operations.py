"""Native code for the operations of `graph/scalar_operations.py`, which the driver runs when shapes change."""

from __future__ import annotations

from collections.abc import Callable

from ..graph.scalar_operations import MAX_TRUNCATED, PORTABLE_OPERATIONS, SCALAR_OPERATIONS
from ..graph.tensor import F32, F64, I32, I64
from ..kernels.language import Pointer, Value
from .program import GUARD_RANGE_OPCODE

CONSTANT_OPCODE = GUARD_RANGE_OPCODE + 1
"""The `ShapeOperation` whose result is the number `first`, which may exceed `MAX_SIZE_VALUE`."""
SCALAR_OPCODES = {name: opcode for opcode, name in enumerate(SCALAR_OPERATIONS, CONSTANT_OPCODE + 1)}

_EMITTERS: dict[str, Callable[[Value, Value], Value]] = {
    **{name: function for name, (_, function) in PORTABLE_OPERATIONS.items()},
    "float_sqrt": lambda operand, _: operand.call_intrinsic("sqrt"),
    "from_integer": lambda operand, _: operand.cast(F64),
    "to_integer": lambda operand, _: (abs(operand) < MAX_TRUNCATED).select(operand, 0).cast(I64),
    "from_float32_bits": lambda operand, _: operand.cast(I32).bitcast(F32).cast(F64),
    "to_float32_bits": lambda operand, _: operand.cast(F32).bitcast(I32),
}


def emit_scalar_operations(opcode: Value, first: Value, second: Value, registers: Pointer, result: Pointer) -> None:
    """Set `result` if `opcode` is `CONSTANT_OPCODE` or a scalar operation on the registers `first` and `second`."""
    function = opcode.function
    with function.if_then(opcode.equals(CONSTANT_OPCODE)):
        result[0] = first
    for name, (operand_dtype, _) in SCALAR_OPERATIONS.items():
        with function.if_then(opcode.equals(SCALAR_OPCODES[name])):
            value = _EMITTERS[name](registers[first].bitcast(operand_dtype), registers[second].bitcast(operand_dtype))
            result[0] = value.bitcast(I64) if value.dtype == F64 else value.cast(I64)
