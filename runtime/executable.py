"""A program that is loaded into memory, and an instance of it that is ready to run."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from ..graph.tensor import I64, U8, Array, Shape
from ..kernels.structs import Location, ProcessLocation
from .memory import MemoryPool, copy_to_executable_memory
from .process.libc import ffi
from .process.signal_safety import CleanupGenerator, signal_safe_contextmanager
from .program import ARENA_BASE, CONSTANTS_BASE, FIRST_EXTERNAL_BASE, FLAGS_BASE, DriverAddresses, Program
from .records import PoolState, RunContext, ShapeOperation, TableHeader, TablePatch
from .threads import ThreadPool

_AddressT = TypeVar("_AddressT")
_TABLE_HEADER_WORDS = TableHeader.get_size() // 8

log = logging.getLogger("neonlite")


class CompiledProgram:
    """A program's executable code and packed weights. It is immutable, so executables on any threads may share it."""

    def __init__(self, program: Program, target_name: str, driver: DriverAddresses) -> None:
        self.program = program
        self.driver = driver
        self.code = copy_to_executable_memory(program.code) if program.code.size else program.code
        externals = [0] * len(program.io_dtypes)
        weights = [array.ctypes.data for array in program.weights.values()]
        self.bases = np.array(list_base_addresses(program.constants.ctypes.data, 0, externals, weights), I64)
        """The base addresses of the operands. Only those of the constants and the weights are set."""
        if log.isEnabledFor(logging.DEBUG):
            for label in program.labels:
                log.debug("%s: workload %s", target_name, label)

    @property
    def is_symbolic(self) -> bool:
        return self.program.is_symbolic

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in (self.program.constants, *self.program.weights.values()))


def list_base_addresses(
    constants: _AddressT, flags: _AddressT, externals: Iterable[_AddressT | int], weights: Iterable[_AddressT]
) -> list[_AddressT | int]:
    """Return the array that a program's operands index by their base. The arena's entry is 0 until a run sets it."""
    bases: list[_AddressT | int] = [0] * FIRST_EXTERNAL_BASE
    bases[CONSTANTS_BASE] = constants
    bases[FLAGS_BASE] = flags
    return [*bases, *externals, *weights]


def initialize_context(
    context: RunContext,
    program: Program,
    code: Location,
    table: Location,
    bases: Location,
    operations: Location,
    patches: Location,
    registers: Location,
) -> None:
    """Fill the zeroed `context` for a single-threaded run of `program`, whose arrays are at the given locations."""
    context.code = code
    context.blocks = table + 8 * program.first_block
    context.block_words = len(program.table) - program.first_block
    context.bases = bases
    context.flag_count = len(program.error_messages)
    context.table = TableHeader(table)
    context.operations = ShapeOperation(operations)
    context.operation_count = len(program.shape_operations)
    context.patches = TablePatch(patches)
    context.patch_count = len(program.patches)
    context.registers = registers


class Executable:
    """An instance of a program, whose inputs and outputs are at the addresses in `externals`. It is not thread-safe.

    Native callers store the addresses of the arena and the externals in `bases`, and pass `context` to the driver.
    """

    def __init__(
        self, compiled: CompiledProgram, memory: MemoryPool | None = None, threads: ThreadPool | None = None
    ) -> None:
        program = compiled.program
        self.compiled = compiled
        self.memory = memory or MemoryPool()
        self._threads = threads
        self._flags = np.zeros(program.flag_bytes, U8)
        self.bases = compiled.bases.copy()
        self.bases[FLAGS_BASE] = self._flags.ctypes.data
        self.externals = self.bases[FIRST_EXTERNAL_BASE:][: len(program.io_dtypes)]
        self.table = program.table.copy() if len(program.shape_operations) else program.table
        self._registers = np.arange(2 + len(program.shape_operations), dtype=I64)
        arrays = (compiled.code, self.table, self.bases, program.shape_operations, program.patches, self._registers)
        self.context = np.zeros(RunContext.get_size(), U8)
        """The bytes of the `RunContext`."""
        context = RunContext.from_array(self.context)
        initialize_context(context, program, *(ProcessLocation(array.ctypes.data) for array in arrays))
        if threads:
            context.pool = PoolState.from_address(threads.address)
        self.call = ffi.cast("int (*)(uintptr_t)", compiled.driver.run)

    @property
    def arena_bytes(self) -> int:
        return int(self.table[0])

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the inputs, followed by those of the outputs."""
        words = iter(self.table[_TABLE_HEADER_WORDS : self.compiled.program.first_block].tolist())
        return [tuple(next(words) for _ in range(rank)) for rank in words]

    @property
    def status(self) -> int:
        """The driver's status for the last run: 0, or the 1-based index of the first failed check."""
        error_flags = self._flags[: len(self.compiled.program.error_messages)]
        return next((index for index, flag in enumerate(error_flags, 1) if flag), 0)

    def list_out_of_range_layers(self) -> list[str]:
        """Return those of the program's `range_layers` that were out of float16's range in the last run."""
        program = self.compiled.program
        return [name for name, flag in zip(program.range_layers, self._flags[len(program.error_messages) :]) if flag]

    def resize(self, shape_key: Array) -> bool:
        """Resize a symbolic program for `shape_key`. Return False, and change nothing, if a guard fails."""
        return not self.compiled.is_symbolic or self.evaluate_sizes(shape_key)

    def evaluate_sizes(self, shape_key: Array) -> bool:
        """Run the program's shape function on `shape_key`, and return whether its guards hold."""
        resize = ffi.cast("int (*)(uintptr_t, uintptr_t)", self.compiled.driver.resize)
        return not resize(self.context.ctypes.data, shape_key.ctypes.data)

    def run(self) -> None:
        """Run the program once. Raise `ValueError` if one of its run-time checks fails."""
        with self.acquire_arena():
            status = self.call(self.context.ctypes.data)
        if status:
            raise ValueError(self.compiled.program.error_messages[status - 1])

    @signal_safe_contextmanager
    def acquire_arena(self) -> CleanupGenerator:
        """Acquire the memory pool and put the arena in it, so that `call` may be used inside the block."""
        if not self.externals.all():
            for index, shape in enumerate(self.shapes):
                if not self.externals[index] and 0 not in shape:
                    raise ValueError(f"input or output {index}, of shape {shape}, has no memory")
        with self.memory.acquire():
            self.memory.reserve(self.arena_bytes)
            self.bases[ARENA_BASE] = self.memory.memory.ctypes.data
            yield
