"""Partitions a model and compiles it for one target, and decides who stores its resource variables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import NamedTuple

import numpy as np

from ..compiler.routine_sets import load_driver
from ..converter.conversion import Conversion, get_state_tensors
from ..converter.model import ModelNode
from ..converter.variables import find_assigned_variables, iter_variable_accesses
from ..delegate.host.nested_subgraphs import iter_nested_subgraphs
from ..delegate.host.subgraph import NodeSubset, Subgraph
from ..delegate.options import Options
from ..delegate.partitioning.host_nodes import find_costly_control_flow
from ..delegate.partitioning.partition_result import PartitionResult
from ..delegate.partitioning.partition_spec import InputSignature, PartitionSpec
from ..delegate.partitioning.partitioner import partition_subgraph
from ..delegate.partitioning.program_provider import ProgramProvider
from ..graph.tensor import I64, Array, UnsupportedError, require
from ..runtime.executable import CompiledProgram, Executable
from ..runtime.program import Program
from .program_search import compile_programs

ExampleInputs = Mapping[tuple[int, tuple[int, ...]], Sequence[InputSignature]]
"""The input signatures that must have code, by a subgraph's index and the node indices of one of its phases."""
_NO_SHAPES_REASON = "no valid input shapes are known for it; give --shape or an example input"


class CompiledPhase(NamedTuple):
    """A partition, or one phase of it, with its programs."""

    spec: PartitionSpec
    programs: list[tuple[InputSignature, Program]]
    """Each program, with one input signature that it serves."""
    float32_programs: list[tuple[InputSignature, Program]]
    """The programs that replace `programs` once a value has left the range of float16, if that can happen."""


class CompiledSubgraph(NamedTuple):
    """The compiled partitions of `subgraph`."""

    subgraph: Subgraph
    partition_result: PartitionResult
    phases: list[CompiledPhase]
    subsets: list[NodeSubset]
    """The partitions, as the host describes them."""

    @property
    def partitions(self) -> list[list[CompiledPhase]]:
        """The phases, grouped by partition."""
        partitions: list[list[CompiledPhase]] = []
        for phase in self.phases:
            if not phase.spec.is_later_phase:
                partitions.append([])
            partitions[-1].append(phase)
        return partitions

    @property
    def host_required_reason(self) -> str:
        """The reason that the subgraph cannot run without a host, or "" if it can."""
        reasons = self.partition_result.reasons
        if reasons:
            index, reason = next(iter(reasons.items()))
            count = f"{len(reasons)} of {len(self.partition_result.operators)}"
            return f"{count} nodes are left to the host; the first is node {index}, {reason}"
        if len(self.partitions) > 1:
            return f"the graph runs in {len(self.partitions)} partitions"
        return ""


@dataclass
class Variant:
    """A model that is compiled for the target of `options`."""

    options: Options
    subgraphs: dict[int, CompiledSubgraph] = field(default_factory=dict)
    """The compiled subgraphs by index, apart from those that are inlined into their callers."""
    inlined_subgraphs: set[int] = field(default_factory=set)
    variable_bytes: dict[str, int] = field(default_factory=dict)
    """The size of each resource variable that the library stores. It stores either all of them or none."""
    initial_values: dict[str, Array] = field(default_factory=dict)


def compile_variant(
    subgraphs: Sequence[Subgraph], entry_indices: set[int], options: Options, examples: ExampleInputs
) -> Variant:
    """Compile the subgraphs at `entry_indices`, and those that they call. All `subgraphs` must be acquired."""
    settings = replace(options.settings, exact_cache_bytes=options.settings.target.cache_bytes)
    options = options.disable_adoption()._replace(settings=settings)
    variant = _compile_subgraphs(subgraphs, entry_indices, options, examples)
    try:
        _collect_variables(variant, subgraphs)
    except UnsupportedError as error:  # A library cannot access the host's variables.
        return _compile_subgraphs(subgraphs, entry_indices, options, examples, host_variables_reason=str(error))
    return variant


def compile_delegate_variant(
    variant: Variant, subgraphs: Sequence[Subgraph], entry_indices: set[int], examples: ExampleInputs
) -> Variant:
    """Return the form of `variant` to use with a host, which stores the variables if the library's would differ."""
    if not variant.variable_bytes or not variant.options.allows_fallback:
        return variant
    for compiled in variant.subgraphs.values():
        reason = ""
        if find_costly_control_flow(compiled.subgraph):
            reason = "a branch or loop may skip large ones"
        elif any(_has_assignment_before_check(compiled.subgraph, phase) for phase in compiled.phases):
            reason = "one is assigned before a node that can fail"
        if reason:
            return _compile_subgraphs(subgraphs, entry_indices, variant.options, examples, reason)
    return variant


def _has_assignment_before_check(subgraph: Subgraph, phase: CompiledPhase) -> bool:
    """Return whether `phase` changes state before a node that can fail.

    A library undoes all state changes of a failed run, whereas the host keeps those that precede the failing node.
    """
    nodes = [subgraph.nodes[index] for index in phase.spec.nodes]
    later_nodes = dropwhile(lambda node: not (find_assigned_variables([node]) or get_state_tensors(node)), nodes)
    prefixes = tuple(f"node {node.index}, " for node in later_nodes)
    messages = (message for _, program in phase.programs for message in program.error_messages)
    return phase.spec.needs_variable_sync and any(message.startswith(prefixes) for message in messages)


def _compile_subgraphs(
    subgraphs: Sequence[Subgraph],
    entry_indices: set[int],
    options: Options,
    examples: ExampleInputs,
    host_variables_reason: str = "",
) -> Variant:
    """Compile what `entry_indices` reach. With a `host_variables_reason`, nodes that use variables are excluded."""
    variant = Variant(options)
    pending = sorted(entry_indices)
    while pending:
        subgraph_index = pending.pop(0)
        subgraph = subgraphs[subgraph_index]
        excluded_nodes = {}
        if host_variables_reason:
            reason = f"the host must store the variables, since {host_variables_reason}"
            excluded_nodes = {node.index: reason for node in subgraph.nodes.values() if _uses_variables(node)}
        compiled = variant.subgraphs[subgraph_index] = _compile_subgraph(subgraph, options, examples, excluded_nodes)
        for node_index, bodies in subgraph.bodies.items():
            if node_index in compiled.partition_result.reasons:
                pending += {body.subgraph_index for body in bodies}.difference(pending, variant.subgraphs)
            else:
                variant.inlined_subgraphs.update(body.subgraph_index for body in iter_nested_subgraphs(bodies))
    # A subgraph that is also inlined could be invoked from inside one of our own runs, so it is left to the host.
    for subgraph_index in variant.inlined_subgraphs - entry_indices:
        variant.subgraphs.pop(subgraph_index, None)
    return variant


def _compile_subgraph(
    subgraph: Subgraph, options: Options, examples: ExampleInputs, excluded_nodes: Mapping[int, str]
) -> CompiledSubgraph:
    """Partition and compile `subgraph`. `excluded_nodes` maps each node that must not be claimed to the reason."""
    options = options.adapt_to_model(subgraph)
    result = partition_subgraph(subgraph, options, excluded_nodes)
    if result.failure:
        raise RuntimeError(f"NeonLite has failed: {result.failure}")
    phases = []
    for spec, nodes, cache in zip(result.specs, result.partition_nodes, result.program_caches):
        provider = ProgramProvider(subgraph, spec, cache, options)
        required = examples.get((subgraph.index or 0, spec.nodes), ())
        programs = compile_programs(spec, provider, options.settings, required)
        if not programs:  # XNNPACK is faster than the kernels that a claimed node falls back on.
            excluded_nodes = {**excluded_nodes, **dict.fromkeys(nodes, _NO_SHAPES_REASON)}
            return _compile_subgraph(subgraph, options, examples, excluded_nodes)
        float32_programs = []
        if any(program.checks_range for _, program in programs):
            float32_programs = _compile_float32_programs(provider, required)
        phases.append(CompiledPhase(spec, programs, float32_programs))
    return CompiledSubgraph(subgraph, result, phases, subgraph.preview_partitions(result.claimed_nodes))


def _compile_float32_programs(
    provider: ProgramProvider, required: Sequence[InputSignature]
) -> list[tuple[InputSignature, Program]]:
    """Return what `compile_programs` gives for the partition of `provider` with every layer in float32."""
    provider = provider.with_settings(provider.options.settings.without_float16())
    return compile_programs(provider.spec, provider, provider.options.settings, required)


def _uses_variables(node: ModelNode) -> bool:
    operands = filter(None, (*node.inputs, *node.outputs))
    has_handle = any(tensor.variable or tensor.type_name == "resource" for tensor in operands)
    return node.op == "CALL_ONCE" or any(iter_variable_accesses([node])) or (has_handle and "HASHTABLE" not in node.op)


def _collect_variables(variant: Variant, subgraphs: Sequence[Subgraph]) -> None:
    """Record the size and initial value of each variable in `variant`. Raise if the library cannot store them all."""
    for subgraph in subgraphs:
        if subgraph.index not in (*variant.subgraphs, *variant.inlined_subgraphs):
            uses_variables = any(map(_uses_variables, subgraph.nodes.values()))
            require(not uses_variables, f"it may run subgraph {subgraph.index}, which uses them")
    for compiled in variant.subgraphs.values():
        for node in filter(_uses_variables, compiled.subgraph.nodes.values()):
            require(node.index not in compiled.partition_result.reasons, f"it runs node {node.index}, {node.op}")
            if node.op == "CALL_ONCE":
                variant.initial_values.update(_evaluate_initializer(node))
    sizes = [(name, values.nbytes) for name, values in variant.initial_values.items()]
    for compiled in variant.subgraphs.values():
        for phase in compiled.phases:
            if phase.spec.needs_variable_sync:
                sizes += _iter_variable_sizes(phase)
    for name, size_bytes in sizes:
        known_bytes = variant.variable_bytes.setdefault(name, size_bytes)
        require(known_bytes == size_bytes, f"the size of '{name}' changes from {known_bytes} to {size_bytes} bytes")


def _evaluate_initializer(node: ModelNode) -> Iterator[tuple[str, Array]]:
    """Yield the name and value of each variable that the CALL_ONCE `node` assigns."""
    for body in node.bodies:
        conversion = Conversion({}, {})
        for body_node in body.nodes:
            conversion.add_node(body_node)
        for variable, value in conversion.get_assigned_variables().items():
            require(value.data is not None, f"the initial value of '{variable.name}' is not a constant")
            yield variable.name, value.values


def _iter_variable_sizes(phase: CompiledPhase) -> Iterator[tuple[str, int]]:
    """Yield the name and size in bytes of each variable that each program of `phase` loads or assigns."""
    spec = phase.spec
    for signature, program in phase.programs:
        executable = Executable(CompiledProgram(program, "", load_driver(None)))
        if executable.compiled.is_symbolic:
            executable.resize(np.array(signature.shape_key, I64))
        io_bytes = [
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in zip(executable.shapes, program.io_dtypes)
        ]
        yield from zip((name for name, *_ in spec.loaded_variables), io_bytes[len(spec.inputs) :])
        yield from zip(spec.assigned_variables, io_bytes[spec.first_output + len(spec.outputs) :])
