"""Plans: how a partition runs for some input shapes, and the records through which native code selects one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from ...graph.tensor import I64, Array, Shape
from ...kernels.structs import RECORD_WORD_BYTES, Location
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.memory import allocate
from ...runtime.process.libc import get_address
from ...runtime.program import Program
from ...runtime.records import RunContext, TableHeader
from ..host.abi import ffi
from ..native.records import INSTRUMENTATION_FAILED, PlanRecord
from ..native.template import Template
from ..partitioning.partition_spec import InputSignature, ShapePattern

if TYPE_CHECKING:
    from .instrumentation import LayerProfiler
    from .variables import VariableSync

_PlanT = TypeVar("_PlanT", bound=PlanRecord)


class ProgramAddresses(NamedTuple):
    """The locations of a loaded program's state, and of the driver routines that run and resize it."""

    context: RunContext
    bases: Location | Array
    table: TableHeader
    run: Location | int
    resize: Location | int


def add_plan(template: Template, record_type: type[_PlanT], shape_key: Sequence[int] | Array) -> _PlanT:
    """Add a plan that runs on the host's kernels when the inputs match `shape_key`."""
    plan = template.add_struct(record_type)
    plan.shape_key = template.add_bytes(np.array(shape_key, I64).tobytes())
    return plan


def add_compiled_plan(
    template: Template,
    record_type: type[_PlanT],
    shape_key: Sequence[int],
    program: Program,
    addresses: ProgramAddresses,
) -> _PlanT:
    """Add a plan that runs `program`, which was compiled for inputs that match `shape_key`."""
    if program.is_symbolic:
        # A key of length zero matches nothing, so the first run resizes the program and stores the real key.
        plan = add_plan(template, record_type, (0, *shape_key[1:]))
        plan.resize = addresses.resize
    else:
        plan = add_plan(template, record_type, shape_key)
    plan.run = addresses.run
    plan.context = addresses.context
    plan.bases = addresses.bases
    plan.table = addresses.table
    plan.aliased_inputs = template.add_constant_words(program.aliased_inputs)
    plan.checks_range = program.checks_range
    plan.measures_range = bool(program.range_layers) and not program.checks_range
    return plan


class Plan:
    """A plan that runs on the host's kernels for inputs that match `signature`. Subclasses run in other ways."""

    def __init__(self, signature: InputSignature, expiry_flag: Array | None = None, key_length: int = 0) -> None:
        """`key_length` reserves space for keys that are longer than that of `signature`."""
        shape_key = signature.shape_key
        shape_key += (0,) * (key_length - len(shape_key))
        template = Template()
        record = self._add_record(template, shape_key)
        instance = template.instantiate()
        self.record = instance.resolve(record)
        self.address = self.record.process_address
        self.shape_key = instance.get_word_view(self.record.read(PlanRecord.shape_key), len(shape_key))
        """The key that the plan currently serves. Native code updates that of a symbolic plan."""
        self.is_symbolic = False
        """Whether guards decide which keys the plan serves."""
        if expiry_flag is not None:
            self.set_expiry_flag(expiry_flag)

    def set_expiry_flag(self, flag: Array | None) -> None:
        """Make native code ask for a new plan once the word in `flag` is nonzero. With None the plan never expires."""
        self.record.expiry_flag = flag
        self._expiry_flag = flag

    def run_workloads(self) -> int:
        """Run a plan that native code hands to Python, and return its status."""
        raise NotImplementedError

    def describe_status(self, status: int) -> str:
        """Return the error message for the positive `status` of a run."""
        raise NotImplementedError

    def _set_shapes(self, shapes: Iterable[Shape]) -> None:
        """Give a plan that has no program a table with the `shapes` of its inputs and outputs."""
        table = [0] * (TableHeader.get_size() // RECORD_WORD_BYTES)
        for shape in shapes:
            table += (len(shape), *shape)
        self._table = TableHeader.from_array(np.array(table, I64))
        self.record.table = self._table

    def _add_record(self, template: Template, shape_key: Sequence[int]) -> PlanRecord:
        return add_plan(template, PlanRecord, shape_key)


class ShapeOnlyPlan(Plan):
    """A plan that gives `shapes` to the inputs and outputs in one `prepare`. It expires before anything can run."""

    def __init__(self, signature: InputSignature, shapes: Iterable[Shape]) -> None:
        super().__init__(signature, np.ones(1, I64))
        self._set_shapes(shapes)
        self.record.run = -1  # It is never called, but null would select the host's kernels.


class GuardedPlan(Plan):
    """A plan that runs on the host's kernels for any shape key of up to `key_length` words that `guards` accepts."""

    def __init__(self, signature: InputSignature, guards: CompiledProgram, key_length: int) -> None:
        super().__init__(signature, key_length=key_length)
        self.is_symbolic = True
        self._guards = Executable(guards)
        addresses = _get_program_addresses(self._guards)
        self.record.resize = addresses.resize
        self.record.context = addresses.context


class CompiledPlan(Plan):
    """A plan that runs `executable`. If that is symbolic, the plan serves any shape key that its guards accept."""

    def __init__(self, signature: InputSignature, shape_pattern: ShapePattern, executable: Executable) -> None:
        self.first_signature = signature
        self.shape_pattern = shape_pattern
        self.executable = executable
        super().__init__(signature)
        self.is_symbolic = executable.compiled.is_symbolic

    def try_resize(self, signature: InputSignature) -> bool:
        """Return whether the plan serves `signature`. If so, a symbolic plan is resized for it."""
        shape_key = np.array(signature.shape_key, I64)
        if not self.is_symbolic:
            return np.array_equal(shape_key, self.shape_key)
        if not self.executable.resize(shape_key):
            return False
        self.shape_key[:] = shape_key
        return True

    def pin_shape(self) -> None:
        """Make the plan serve only its current shape key, even if its program is symbolic."""
        self.is_symbolic = False
        self.record.resize = None

    def describe_status(self, status: int) -> str:
        return self.executable.compiled.program.error_messages[status - 1]

    def attach_variables(self, variable_sync: VariableSync) -> VariableSync:
        """Make each run load and store its variables through `variable_sync`, and return that."""
        self.record.variable_sync = variable_sync.record
        self._variable_sync = variable_sync
        return variable_sync

    def enable_instrumentation(self, profiler: LayerProfiler | None, debug_names: Sequence[str]) -> None:
        """Make the plan run through Python, to time it with `profiler` and print its last outputs as `debug_names`."""
        from .instrumentation import print_tensors  # A warm start does without the profiler.

        executable = self.executable
        first_debug_index = len(executable.externals) - len(debug_names)

        def run(context_address: int) -> int:
            dtypes = map(np.dtype, executable.compiled.program.io_dtypes[first_debug_index:])
            arrays = [
                allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
                for shape, dtype in zip(executable.shapes[first_debug_index:], dtypes)
            ]
            executable.externals[first_debug_index:] = [array.ctypes.data for array in arrays]
            if profiler:
                profiler.run(executable)
            else:
                executable.call(context_address)
            print_tensors(debug_names, arrays)
            return executable.status

        self._callback = ffi.callback("int(uintptr_t)", run, error=INSTRUMENTATION_FAILED)
        self.record.run = get_address(self._callback)

    def _add_record(self, template: Template, shape_key: Sequence[int]) -> PlanRecord:
        program = self.executable.compiled.program
        return add_compiled_plan(template, PlanRecord, shape_key, program, _get_program_addresses(self.executable))


def _get_program_addresses(executable: Executable) -> ProgramAddresses:
    driver = executable.compiled.driver
    context, table = RunContext.from_array(executable.context), TableHeader.from_array(executable.table)
    return ProgramAddresses(context, executable.bases, table, driver.run, driver.resize)
