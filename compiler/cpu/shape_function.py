"""Compiles the symbolic sizes in a program's table to operations that the driver runs when the shapes change."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from ...graph.polynomials import Terms
from ...graph.sizes import Size, Symbols
from ...graph.tensor import I64, Array
from ...runtime.program import (
    FLOOR_DIVIDE_OPCODE,
    GUARD_RANGE_OPCODE,
    LOAD_KEY_OPCODE,
    MAX_SIZE_VALUE,
    MAXIMUM_OPCODE,
    MULTIPLY_ADD_OPCODE,
    MULTIPLY_OPCODE,
)
from ...runtime.scalar_operations import CONSTANT_OPCODE, SCALAR_OPCODES

_ZERO_REGISTER, _ONE_REGISTER, _FIRST_RESULT_REGISTER = range(3)
_ATOM_OPCODES = {"maximum": MAXIMUM_OPCODE, "quotient": FLOOR_DIVIDE_OPCODE, **SCALAR_OPCODES}


def compile_shape_function(table: Sequence[int], symbols: Symbols | None) -> tuple[Array, Array, Array]:
    """Return `table` with zeros for its symbolic sizes, the operations that compute those, and the table's patches.

    The operations that check the guards of `symbols` come first. A patch is an index in `table` and a register.
    """
    if not symbols:
        return np.array(table, I64), np.empty((0, 4), I64), np.empty((0, 2), I64)
    assembler = _Assembler(symbols)
    for terms, bounds in symbols.guards.items():
        low, high = (int(min(max(bound, -MAX_SIZE_VALUE), MAX_SIZE_VALUE)) for bound in bounds)
        assembler.emit(GUARD_RANGE_OPCODE, assembler.emit_polynomial(terms), low, high)
    patches = [
        (index, assembler.emit_polynomial(word.terms)) for index, word in enumerate(table) if isinstance(word, Size)
    ]
    static_table = np.array([0 if isinstance(word, Size) else word for word in table], I64)
    return static_table, np.array(list(assembler.operations), I64), np.array(patches, I64).reshape(-1, 2)


class _Assembler:
    """Emits each distinct operation once. Every method returns the register that holds its result."""

    def __init__(self, symbols: Symbols) -> None:
        self.operations: dict[tuple[int, int, int, int], int] = {}
        self._symbols = symbols
        self._atom_registers: dict[int, int] = {}

    def emit(self, opcode: int, first: int, second: int = 0, third: int = 0) -> int:
        return self.operations.setdefault((opcode, first, second, third), _FIRST_RESULT_REGISTER + len(self.operations))

    def emit_polynomial(self, terms: Terms) -> int:
        if len(terms) == 1 and not terms[0][0]:
            return self.emit(CONSTANT_OPCODE, terms[0][1])
        total = _ZERO_REGISTER
        for atoms, coefficient in reversed(terms):  # The constant is added last, so that more sums are shared.
            product = _ONE_REGISTER
            if atoms:
                product = reduce(partial(self.emit, MULTIPLY_OPCODE), map(self._emit_atom, atoms))
            if total == _ZERO_REGISTER and coefficient == 1:
                total = product
            else:
                total = self.emit(MULTIPLY_ADD_OPCODE, product, coefficient, total)
        return total

    def _emit_atom(self, index: int) -> int:
        if index not in self._atom_registers:
            atom = self._symbols.atoms[index]
            if atom.operation == "symbol":
                register = self.emit(LOAD_KEY_OPCODE, atom.key_index)
            else:
                left, right = self.emit_polynomial(atom.left), self.emit_polynomial(atom.right)
                register = self.emit(_ATOM_OPCODES[atom.operation], left, right)
            self._atom_registers[index] = register
        return self._atom_registers[index]
