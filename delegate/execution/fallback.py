"""The fallback: claimed nodes that run on the host's own kernels, called from inside our node.

This module builds the records that `native/fallback.py` walks. Each node gets a new instance of its kernel, since the
host's own instance may have cached results that no longer exist, such as dequantized weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...graph.tensor import require
from ...runtime.memory import compute_lifetimes
from ..host import abi
from ..host.abi import ffi, read_ints
from ..host.structs import TfLiteNode, TfLiteRegistration
from ..host.subgraph import Subgraph
from ..memory.workspace import Workspace
from ..native.records import (
    ENTRY_ROUTINES,
    FallbackOutput,
    FallbackRecord,
    FallbackStepRecord,
    FallbackTensor,
    GrowableBuffer,
)
from ..native.template import Template
from ..partitioning.partition_spec import PartitionSpec

_ROUTINE_TYPE = ffi.typeof("int (*)(uintptr_t, uintptr_t, void *, void *)")


class FallbackStep(NamedTuple):
    """The tensor indices of one node, or of one nested partition."""

    inputs: list[int]
    outputs: list[int]
    intermediates: set[int]
    """The inputs and outputs that exist only inside the partition."""


class FallbackSchedule(NamedTuple):
    """The steps that run a partition, and the buffers of its intermediate tensors."""

    steps: list[FallbackStep]
    buffer_indices: dict[int, int]
    """The buffer of each intermediate tensor. Tensors with disjoint lifetimes share one, whatever their sizes."""
    producer_steps: dict[int, int]
    """The index of the step that produces each output of the partition."""

    @property
    def buffer_count(self) -> int:
        return max(self.buffer_indices.values(), default=-1) + 1


def plan_fallback_steps(
    subgraph: Subgraph, spec: PartitionSpec, sequence: Sequence[int | PartitionSpec], replacements: dict[int, int]
) -> FallbackSchedule:
    """Schedule `spec` as a `sequence` of node indices and nested partitions.

    `replacements` maps each tensor of `find_shared_outputs` to the tensor that the kernels use in its place.
    """
    for source in sequence:
        if isinstance(source, int):
            replacements = replacements | {
                output: replacements.get(loop_input, loop_input)
                for output, loop_input in iter_passthrough_outputs(subgraph, source)
                if output not in spec.outputs
            }
    operands = [_get_operands(subgraph, source, replacements) for source in sequence]
    producers = {tensor: index for index, (_, outputs) in enumerate(operands) for tensor in outputs if tensor >= 0}
    intermediates = producers.keys() - set(spec.outputs)
    steps = [
        FallbackStep(inputs, outputs, intermediates.intersection(inputs + outputs)) for inputs, outputs in operands
    ]
    buffer_indices = dict(_assign_buffers(compute_lifetimes(step.intermediates for step in steps)))
    producer_steps = {tensor: producers[tensor] for tensor in spec.outputs if tensor in producers}
    return FallbackSchedule(steps, buffer_indices, producer_steps)


def add_fallback(
    template: Template,
    schedule: FallbackSchedule,
    shared_buffers: Sequence[GrowableBuffer],
    scratch_buffers: GrowableBuffer,
) -> FallbackRecord:
    """Add the records of `schedule`. The routine `initialize_step` must later give each step its kernel.

    `shared_buffers` has `schedule.buffer_count` elements, and `scratch_buffers` is the first of `MAX_TEMPORARIES`.
    """
    first_persistent = template.add_buffers(len(schedule.buffer_indices))
    # A resize may wait for this function, so the many `FallbackTensor` records are added as rows of words.
    tensor_rows = {
        tensor_index: (tensor_index, shared_buffers[buffer_index].location, (first_persistent + row_index).location)
        for row_index, (tensor_index, buffer_index) in enumerate(schedule.buffer_indices.items())
    }
    first_step = template.add_struct(FallbackStepRecord, len(schedule.steps))
    for step_index, step in enumerate(schedule.steps):
        node = template.add_struct(TfLiteNode)
        template.add_struct(TfLiteRegistration)  # Kernels find their registration directly after their node.
        node.inputs = template.add_constant_ints(step.inputs)
        node.outputs = template.add_constant_ints(step.outputs)
        tensor_words = [word for tensor_index in step.intermediates for word in tensor_rows[tensor_index]]
        step_record = first_step + step_index
        step_record.node = node
        step_record.tensors = FallbackTensor(template.add_words(tensor_words))
        step_record.tensor_count = len(step.intermediates)

    first_output = template.add_struct(FallbackOutput, len(schedule.producer_steps))
    for index, (tensor_index, step_index) in enumerate(schedule.producer_steps.items()):
        output = first_output + index
        output.tensor_index = tensor_index
        output.step_index = step_index
    fallback = template.add_struct(FallbackRecord)
    fallback.steps = first_step
    fallback.step_count = len(schedule.steps)
    fallback.outputs = first_output
    fallback.output_count = len(schedule.producer_steps)
    fallback.scratch_buffers = scratch_buffers
    return fallback


class Fallback:
    """Runs `spec` as a `sequence` of node indices and nested partitions, whose binding addresses are in `bindings`."""

    def __init__(
        self,
        subgraph: Subgraph,
        spec: PartitionSpec,
        sequence: Sequence[int | PartitionSpec],
        bindings: Mapping[PartitionSpec, int],
        workspace: Workspace,
        runtime_table_address: int,
    ) -> None:
        for source in sequence:
            if isinstance(source, int):
                require(subgraph.has_kernel(source), f"the host has no kernel for node {source}")
        self._context = subgraph.context
        self._runtime_table_address = runtime_table_address
        replacements = {index: _clone_tensor(subgraph.context, index) for index in find_shared_outputs(subgraph, spec)}
        schedule = plan_fallback_steps(subgraph, spec, sequence, replacements)
        shared_buffers = [workspace.get_fallback_buffer(index) for index in range(schedule.buffer_count)]
        template = Template()
        record = add_fallback(template, schedule, shared_buffers, workspace.scratch.first)
        self.record = template.instantiate().resolve(record)

        first_step = self.record.steps
        for index, source in enumerate(sequence):
            step = first_step + index
            if isinstance(source, int):
                self._attach_kernel(step, *map(ffi.addressof, subgraph.get_node_and_registration(source)))
            else:
                self._attach_kernel(step, *_create_partition_kernel())
                step.is_partition = True
                step.node.user_data = bindings[source]

    def close(self) -> None:
        """Free the kernels. This must be called while the host's context still exists."""
        self._call_routine("release_steps", self.record.process_address, self._context, ffi.NULL)

    def _attach_kernel(self, step: FallbackStepRecord, node: Any, registration: Any) -> None:
        if self._call_routine("initialize_step", step.process_address, node, registration) != abi.OK:
            raise MemoryError

    def _call_routine(self, name: str, record_address: int, *pointers: Any) -> int:
        routine = ffi.cast(_ROUTINE_TYPE, ENTRY_ROUTINES.load_addresses(None)[name])
        return int(routine(self._runtime_table_address, record_address, *pointers))


def find_shared_outputs(subgraph: Subgraph, spec: PartitionSpec) -> list[int]:
    """Return the intermediate tensors of `spec` that other partitions compute too. Each needs a private clone."""
    nodes = (subgraph.get_node_and_registration(index)[0] for index in spec.shared_nodes)
    return [tensor for node in nodes for tensor in read_ints(node.outputs) if tensor not in spec.outputs]


def iter_passthrough_outputs(subgraph: Subgraph, node_index: int) -> Iterator[tuple[int, int]]:
    """If `node_index` is a WHILE, yield `(output, input)` for each loop variable that its body passes on unchanged.

    The host's kernel does not write such an output if it sees no reader, and it cannot see those inside a partition.
    """
    node, registration = subgraph.get_node_and_registration(node_index)
    if registration.builtin_code != abi.WHILE:
        return
    for body in subgraph.bodies.get(node_index, ())[1:]:  # The condition comes first.
        variables = zip(read_ints(node.outputs), read_ints(node.inputs), body.outputs, body.inputs)
        for output, loop_input, body_output, body_input in variables:
            if body_output == body_input and output >= 0:
                yield output, loop_input


def _get_operands(
    subgraph: Subgraph, source: int | PartitionSpec, replacements: Mapping[int, int]
) -> tuple[list[int], list[int]]:
    """Return the input and output tensors of the node or nested partition `source`, after `replacements`."""
    if isinstance(source, PartitionSpec):
        return list(source.inputs), [index for index in source.outputs if index not in source.inputs]
    node, registration = subgraph.get_node_and_registration(source)
    inputs = [replacements.get(index, index) for index in read_ints(node.inputs)]
    outputs = [replacements.get(index, index) for index in read_ints(node.outputs)]
    if registration.builtin_code == abi.WHILE:  # The loop itself keeps its passthrough outputs.
        outputs = [old if new in inputs else new for old, new in zip(read_ints(node.outputs), outputs)]
    return inputs, outputs


def _assign_buffers(lifetimes: Mapping[int, tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Assign each tensor in `lifetimes` the lowest buffer index whose previous tensor is no longer live.

    Yield `(tensor_index, buffer_index)`.
    """
    last_uses: list[int] = []
    for tensor_index, (first_use, last_use) in lifetimes.items():
        buffer_index = next((index for index, step in enumerate(last_uses) if step < first_use), len(last_uses))
        last_uses[buffer_index : buffer_index + 1] = [last_use]
        yield tensor_index, buffer_index


def _create_partition_kernel() -> tuple[Any, Any]:
    """Return a node and a registration whose kernel runs a partition."""
    addresses = ENTRY_ROUTINES.load_addresses(None)
    functions = {name: ffi.cast("void *", addresses[name]) for name in ("prepare", "invoke")}
    return ffi.new("Node *"), ffi.new("Registration *", functions)


def _clone_tensor(context: Any, index: int) -> int:
    """Add a tensor with the type, shape and quantization of tensor `index` to `context`, and return its index."""
    clone_index = ffi.new("int *")
    if context.AddTensors(context, 1, clone_index) != abi.OK:
        raise MemoryError
    source, clone = context.tensors[index], context.tensors[clone_index[0]]
    for name in ("type", "scale", "zero_point", "bytes"):
        setattr(clone, name, getattr(source, name))
    clone.allocation = abi.ARENA
    clone.dims = abi.copy_ints_to_host_heap(read_ints(source.dims))
    affine = source.quantization
    if source.quantization_type == abi.AFFINE and affine:
        copy = abi.copy_to_host_heap(ffi.buffer(affine)[:], "Affine *")
        copy.scales = abi.copy_to_host_heap(ffi.buffer(affine.scales, 4 + 4 * affine.scales.size)[:], "Floats *")
        copy.zero_points = abi.copy_ints_to_host_heap(read_ints(affine.zero_points))
        clone.quantization_type = abi.AFFINE
        clone.quantization = copy
    return int(clone_index[0])
