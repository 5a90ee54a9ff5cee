"""Builds the template of a library's instance from the same record builders that the delegate uses in process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from ..compiler.cpu.codegen.shared_library import CODE_ADDRESS
from ..delegate.execution.binding import add_binding
from ..delegate.execution.plans import ProgramAddresses, add_compiled_plan
from ..delegate.execution.variables import VariableLayout
from ..delegate.host.structs import TfLiteNode
from ..delegate.host.subgraph import Subgraph
from ..delegate.memory.late_inputs import add_late_inputs
from ..delegate.native.records import PlanRecord, RuntimeTable, VariableSyncRecord
from ..delegate.native.template import RelativeAddress
from ..delegate.partitioning.partition_spec import InputSignature, PartitionSpec
from ..graph.tensor import I64, U8
from ..kernels.machines import MACHINES
from ..kernels.structs import Location
from ..runtime.executable import initialize_context, list_base_addresses
from ..runtime.program import Program
from ..runtime.records import POOL_ALIGNMENT, PoolState, RunContext, TableHeader
from .image import LibraryTemplate, Segment
from .native.linking import CODE_ALIGNMENT, NativeCode
from .records import (
    CODE_SEGMENT,
    DATA_SEGMENT,
    MESSAGE_BYTES,
    ExportedBindingRecord,
    ExportedPlanRecord,
    InstanceRecord,
    StateRecord,
)
from .variants import CompiledPhase, Variant


class PhaseRecords(NamedTuple):
    """The records of one phase of a partition of `subgraph`."""

    subgraph: Subgraph
    spec: PartitionSpec
    binding: ExportedBindingRecord
    plans: Sequence[PlanRecord]
    float32_plans: Sequence[PlanRecord]


class _State(NamedTuple):
    """The values of a `StateRecord`."""

    memory: Location
    size_bytes: int
    initial_value: Location | None
    fill_byte: int


class InstanceBuilder:
    """Builds the template for `variant`. Code goes to the segment of `native`, and read-only data to `constants`."""

    def __init__(self, variant: Variant, native: NativeCode, constants: Segment) -> None:
        self.variant = variant
        self.constants = constants
        self.template = LibraryTemplate(MACHINES[variant.options.settings.target.machine].word_bytes, constants)
        self.instance = self.template.add_struct(InstanceRecord)
        self.template.register_buffer(self.instance.arena)
        self._native = native
        self._parallel_contexts: list[Location] = []
        self._states: list[_State] = []
        self._variables = VariableLayout(self.template, variant.variable_bytes)
        for name, size_bytes in variant.variable_bytes.items():
            initial_bytes = np.frombuffer(variant.initial_values.get(name, np.zeros(0)).tobytes(), U8)
            initial_value = constants.add(initial_bytes) if initial_bytes.any() else None
            self.add_state(self._variables.get_location(name, is_assigned=True), size_bytes, initial_value)

    def get_function(self, name: str) -> RelativeAddress:
        """Return the address of the library's native function `name`."""
        return RelativeAddress(CODE_SEGMENT, self._native.addresses[name] - CODE_ADDRESS)

    def add_state(
        self, memory: Location, size_bytes: int, initial_value: Location | None = None, fill_byte: int = 0
    ) -> None:
        """Make a reset restore `size_bytes` at `memory` to `initial_value`, or without one to `fill_byte`."""
        self._states.append(_State(memory, size_bytes, initial_value, fill_byte))

    def add_node(self, binding: ExportedBindingRecord) -> TfLiteNode:
        """Add a host node whose `user_data` is `binding`."""
        node = self.template.add_struct(TfLiteNode)
        node.user_data = binding
        return node

    def add_partition(
        self, subgraph: Subgraph, phases: Sequence[CompiledPhase], remap_tensor: Callable[[int], int] = int
    ) -> list[PhaseRecords]:
        """Add the records of a partition's `phases`. `remap_tensor` maps a model's tensor index to the context's."""
        records = [self._add_phase(subgraph, phase, remap_tensor) for phase in phases]
        specs = [phase.spec for phase in phases]
        late_inputs, late_input_count = add_late_inputs(self.template, specs, subgraph.full_partitioning, remap_tensor)
        for phase in records:
            phase.binding.late_inputs = late_inputs
            phase.binding.late_input_count = late_input_count
        records[0].binding.saves_late_inputs = True
        for earlier, later in pairwise(records):
            earlier.binding.next_phase = self.add_node(later.binding)
        return records

    def add_program(self, program: Program, externals: Sequence[int | Location]) -> ProgramAddresses:
        """Add `program`, and the state that `Executable` holds in process. `externals` are its inputs and outputs."""
        template, constants = self.template, self.constants
        flags = template.add_zeros(program.flag_bytes, alignment=1)
        weights = [constants.add(array, name) for name, array in program.weights.items()]
        bases = template.add_words(list_base_addresses(constants.add(program.constants), flags, externals, weights))
        is_patched = len(program.shape_operations) > 0
        table = template.add_bytes(program.table.tobytes()) if is_patched else constants.add(program.table)
        context = template.add_struct(RunContext)
        initialize_context(
            context,
            program,
            self._native.segment.add(program.code, alignment=CODE_ALIGNMENT),
            table,
            bases,
            constants.add(program.shape_operations),
            constants.add(program.patches),
            template.add_bytes(np.arange(2 + len(program.shape_operations), dtype=I64).tobytes()),
        )
        if program.is_parallel:
            self._parallel_contexts.append(context.location)
        run, resize = self.get_function("driver.run"), self.get_function("driver.resize")
        return ProgramAddresses(context, bases, TableHeader(table), run, resize)

    def finish(self) -> LibraryTemplate:
        """Complete the `InstanceRecord`, and return the template."""
        template, instance = self.template, self.instance
        instance.pool = PoolState(template.add_zeros(PoolState.get_size(), POOL_ALIGNMENT))
        instance.thread_count = 1
        instance.parallel_contexts = template.add_words(self._parallel_contexts)
        instance.parallel_count = len(self._parallel_contexts)
        instance.buffers = template.add_words(template.buffers)
        instance.buffer_count = len(template.buffers)
        instance.message = template.add_zeros(MESSAGE_BYTES, alignment=1)
        instance.has_variables = bool(self.variant.variable_bytes)
        first_state = template.add_struct(StateRecord, len(self._states))
        for index, state in enumerate(self._states):
            record = first_state + index
            record.memory, record.size_bytes, record.initial_value, record.fill_byte = state
        instance.states = first_state
        instance.state_count = len(self._states)
        return template

    def _add_phase(self, subgraph: Subgraph, phase: CompiledPhase, remap_tensor: Callable[[int], int]) -> PhaseRecords:
        template, spec = self.template, phase.spec
        runtime = RuntimeTable(RelativeAddress(DATA_SEGMENT, 0))
        binding = add_binding(template, ExportedBindingRecord, spec, runtime, self.instance, remap_tensor)
        externals = self._list_externals(subgraph, spec)
        variable_sync = self._add_variable_sync(phase)

        def add_program_plan(signature: InputSignature, program: Program) -> PlanRecord:
            addresses = self.add_program(program, externals)
            plan = add_compiled_plan(template, ExportedPlanRecord, signature.shape_key, program, addresses)
            plan.variable_sync = variable_sync
            plan.error_messages = template.add_words([*map(self.constants.add_string, program.error_messages)])
            return plan

        plans = list(starmap(add_program_plan, phase.programs))
        float32_plans = list(starmap(add_program_plan, phase.float32_programs))
        binding.plan = link_plans(plans)
        if float32_plans:
            binding.float32_plan = link_plans(float32_plans)
        return PhaseRecords(subgraph, spec, binding, plans, float32_plans)

    def _list_externals(self, subgraph: Subgraph, spec: PartitionSpec) -> list[int | Location]:
        """Return the address of each input and output of the programs of `spec`, or 0 where a run supplies it."""
        externals: list[int | Location] = [0] * len(spec.inputs)
        for name, *_ in spec.loaded_variables:
            # A variable's value lives in its assigned copy. A run that also assigns it reads the loaded copy instead.
            externals.append(self._variables.get_location(name, is_assigned=name not in spec.assigned_variables))
        constants = (subgraph.tensors[index].stored for index in spec.constants)
        externals += [self.constants.add(constant) for constant in constants if constant is not None]
        externals += [0] * len(spec.outputs)
        externals += [self._variables.get_location(name, is_assigned=True) for name in spec.assigned_variables]
        return externals

    def _add_variable_sync(self, phase: CompiledPhase) -> VariableSyncRecord | None:
        """Add a record that copies variables before each run, if `phase` reads any that it assigns, or can fail.

        A failed run is undone from the same copy. A library's variables are always resident, so it has no kernel calls.
        """
        can_fail = any(program.error_messages for _, program in phase.programs)
        loaded_names = {name for name, *_ in phase.spec.loaded_variables}
        copied_names = [name for name in phase.spec.assigned_variables if can_fail or name in loaded_names]
        if not copied_names:
            return None
        storage = self._variables.add_storage_record(self.template, copied_names)
        storage.is_resident = storage.is_dirty = True
        variable_sync = self.template.add_struct(VariableSyncRecord)
        variable_sync.storage = storage
        return variable_sync


def link_plans(plans: Sequence[PlanRecord]) -> PlanRecord:
    """Make `plans`, which must not be empty, a circular list, and return the first."""
    for plan, next_plan in pairwise([*plans, plans[0]]):
        plan.next = next_plan
    return plans[0]
