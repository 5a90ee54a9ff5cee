"""The binding of a partition: the record that is the `user_data` of its node in the host's graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ...graph.tensor import I64
from ...kernels.structs import RECORD_WORD_BYTES, ProcessLocation
from ..host.structs import TfLiteNode
from ..memory.late_inputs import LateInputs
from ..native.records import BindingRecord, RuntimeTable, WorkspaceRecord
from ..native.template import Template
from ..partitioning.partition_spec import PartitionSpec

_BindingT = TypeVar("_BindingT", bound=BindingRecord)


def add_binding(
    template: Template,
    record_type: type[_BindingT],
    spec: PartitionSpec,
    runtime: RuntimeTable,
    workspace: WorkspaceRecord,
    remap_tensor: Callable[[int], int] = int,
) -> _BindingT:
    """Add a binding for `spec`, with no plans yet. `remap_tensor` maps a model's tensor index to the context's."""
    binding = template.add_struct(record_type)
    binding.runtime = runtime
    binding.workspace = workspace
    binding.tensor_indices = template.add_constant_words(_list_tensor_indices(spec, remap_tensor))
    binding.shape_key = template.add_zeros(RECORD_WORD_BYTES * spec.max_shape_key_length)
    binding.input_copies = template.add_buffers(len(spec.inputs))
    binding.original_data = template.add_zeros(RECORD_WORD_BYTES * len(spec.inputs))
    binding.input_count = len(spec.inputs)
    binding.first_output = spec.first_output
    binding.argument_count = len(spec.shape_arguments)
    binding.is_later_phase = spec.is_later_phase
    _describe_outputs(binding, spec)
    return binding


class Binding:
    """The binding of `spec` in this process."""

    def __init__(self, spec: PartitionSpec, runtime: RuntimeTable, workspace: WorkspaceRecord) -> None:
        template = Template()
        record = add_binding(template, BindingRecord, spec, runtime, workspace)
        instance = template.instantiate()
        self.record = instance.resolve(record)
        self.address = self.record.process_address
        self.shape_key = instance.get_word_view(self.record.read(BindingRecord.shape_key), spec.max_shape_key_length)
        """The buffer in which native code builds the key of the current inputs."""
        plan_location = self.record.get_location(BindingRecord.plan)
        assert isinstance(plan_location, ProcessLocation)
        self.plan_address = instance.get_word_view(plan_location.address, 1)
        """A view of the field `plan`. Unlike `record`, it does not keep the input copies allocated."""
        self.recording: object = None
        """The owner of the memory that the field `recording` points to."""

    def set_spec(self, spec: PartitionSpec) -> None:
        """Update the binding for `spec`, which differs from the previous one only in its outputs."""
        self._tensor_indices = np.array(_list_tensor_indices(spec, int), I64)
        self.record.tensor_indices = self._tensor_indices
        _describe_outputs(self.record, spec)

    def set_late_inputs(self, late_inputs: LateInputs, is_first: bool) -> None:
        """Share `late_inputs` with the subgraph's other partitions. The one that `is_first` saves their contents."""
        self._late_inputs = late_inputs
        self.record.late_inputs = late_inputs.first
        self.record.late_input_count = late_inputs.count
        self.record.saves_late_inputs = is_first

    def set_next_phase(self, binding: Binding) -> None:
        """Make native code continue with `binding` after this phase. The caller keeps `binding` alive."""
        self._next_node = TfLiteNode.allocate()
        self._next_node.user_data = binding.record
        self.record.next_phase = self._next_node


def _describe_outputs(binding: BindingRecord, spec: PartitionSpec) -> None:
    binding.tensor_count = spec.first_output + len(spec.outputs)
    binding.is_stateful = spec.needs_variable_sync or not set(spec.inputs).isdisjoint(spec.outputs)


def _list_tensor_indices(spec: PartitionSpec, remap_tensor: Callable[[int], int]) -> list[int]:
    """Return the contents of `BindingRecord.tensor_indices`. A negative shape argument is a complemented index."""
    arguments = [remap_tensor(index) if index >= 0 else ~remap_tensor(~index) for index in spec.shape_arguments]
    gap = [-1] * (spec.first_output - len(spec.inputs))
    return [*map(remap_tensor, spec.inputs), *gap, *map(remap_tensor, spec.outputs), *arguments]
