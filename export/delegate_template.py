"""Builds the template of an instance that serves a host's interpreter as its delegate."""

from __future__ import annotations

from ..delegate.execution.fallback import add_fallback, find_shared_outputs, plan_fallback_steps
from ..delegate.execution.plans import add_plan
from ..delegate.native.records import MAX_TEMPORARIES, GrowableBuffer, PlanRecord
from ..delegate.native.template import Template
from .constant_template import add_constant_snapshots
from .image import LibraryTemplate
from .instance_builder import InstanceBuilder, PhaseRecords, link_plans
from .native.external_delegate import compute_partition_key
from .records import SubgraphRecord, TensorAdjustment
from .variants import CompiledSubgraph


def build_delegate_template(builder: InstanceBuilder, subgraph_count: int) -> LibraryTemplate:
    """Return the template for the variant of `builder`, whose model has `subgraph_count` subgraphs."""
    template = builder.template
    first_subgraph = template.add_struct(SubgraphRecord, subgraph_count)
    builder.instance.subgraphs = first_subgraph
    phases: list[PhaseRecords] = []
    for index, compiled in sorted(builder.variant.subgraphs.items()):
        phases += _add_subgraph(builder, compiled, first_subgraph + index)
    scratch_buffers = template.add_buffers(MAX_TEMPORARIES)
    for phase in phases:
        # The host's kernels could not find the library's variables, and shared outputs would need cloned tensors.
        if not phase.spec.needs_variable_sync and not find_shared_outputs(phase.subgraph, phase.spec):
            _add_fallback_plan(template, phase, scratch_buffers)
    add_constant_snapshots(builder, phases)
    return builder.finish()


def _add_subgraph(builder: InstanceBuilder, compiled: CompiledSubgraph, record: SubgraphRecord) -> list[PhaseRecords]:
    """Describe `compiled` in `record`, and return the records of all its phases."""
    template, subgraph, result = builder.template, compiled.subgraph, compiled.partition_result
    computed_tensors = {tensor.index for node in subgraph.nodes.values() for tensor in node.outputs}
    all_phases = []
    partition_locations = []
    for subset, compiled_phases in zip(compiled.subsets, compiled.partitions, strict=True):
        phases = builder.add_partition(subgraph, compiled_phases)
        spec, binding = phases[0].spec, phases[0].binding
        reads_only_model_inputs = not subgraph.index and computed_tensors.isdisjoint(spec.inputs)
        binding.must_match_at_claim = spec.has_valid_shapes and reads_only_model_inputs
        binding.partition_key = compute_partition_key(subset.nodes, subset.outputs)
        partition_locations.append(binding.location)
        all_phases += phases
    record.partitions = template.add_words(partition_locations)
    record.partition_count = len(partition_locations)
    record.claimed_nodes = template.add_constant_ints(result.claimed_nodes)
    record.ordered_nodes = template.add_constant_ints(result.ordered_nodes)
    if result.reasons:
        record.declined_message = builder.constants.add_string(compiled.host_required_reason)

    changes = [(tensor_index, type_code, 0) for tensor_index, type_code in result.types.items()]
    changes += [(tensor_index, 0, allocation) for tensor_index, allocation in result.allocations.items()]
    first_adjustment = template.add_struct(TensorAdjustment, len(changes))
    for index, change in enumerate(changes):
        adjustment = first_adjustment + index
        adjustment.tensor_index, adjustment.type, adjustment.allocation = change
    record.adjustments = first_adjustment
    record.adjustment_count = len(changes)
    return all_phases


def _add_fallback_plan(template: Template, phase: PhaseRecords, scratch_buffers: GrowableBuffer) -> None:
    """Give `phase` a plan that runs on the host's kernels. The library assigns it any shapes that have no program."""
    spec, binding = phase.spec, phase.binding
    schedule = plan_fallback_steps(phase.subgraph, spec, spec.nodes, {})
    shared_buffers = [template.add_buffers(1) for _ in range(schedule.buffer_count)]
    binding.fallback = add_fallback(template, schedule, shared_buffers, scratch_buffers)
    binding.node_indices = template.add_constant_words(spec.nodes)
    plan = add_plan(template, PlanRecord, [0] * spec.max_shape_key_length)
    binding.fallback_plan = plan
    if phase.float32_plans:  # The fallback plan leads back to these only once the library has switched to them.
        phase.float32_plans[-1].next = plan
    link_plans([*phase.plans, plan])
