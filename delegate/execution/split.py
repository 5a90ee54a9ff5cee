"""Splits a partition into nodes that run on the host's kernels and nested partitions that are compiled around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from ...converter.conversion import Conversion, UnsupportedNodeError, is_folded
from ...converter.mapped_constants import find_lookup_tables, replace_constants_with_inputs
from ...converter.model import ModelNode
from ...runtime.cancellation import raise_if_cancelled
from ..host.subgraph import Subgraph
from ..partitioning.partition_spec import PartitionSpec, SplitSpec
from ..partitioning.phases import create_subset, split_into_phases
from ..partitioning.spec_builder import PartitionSpecBuilder
from .fallback import iter_passthrough_outputs


def split_partition(
    subgraph: Subgraph, spec: PartitionSpec, split: SplitSpec
) -> tuple[list[int | PartitionSpec], dict[int, str]]:
    """Return the steps that run `spec`, and the reasons for any nodes besides `split.host_nodes` that fall back.

    A step is the spec of a nested partition, or the index of a node that runs on the host's kernel.
    """
    original_nodes = [subgraph.nodes[index] for index in spec.nodes]
    # The application may overwrite the constants that `spec` reads in place, so they must not be compiled in.
    in_place = set(spec.constants).difference(tensor.index for tensor in find_lookup_tables(original_nodes))
    runtime_inputs = {*spec.inputs, *split.changed_constants, *in_place}
    nodes = {node.index: node for node in replace_constants_with_inputs(original_nodes, runtime_inputs)}
    conversion = Conversion(dict(zip(spec.inputs, spec.input_shapes)), follows_xnnpack=subgraph.host.xnnpack_resizes)
    reasons = {}
    for node in nodes.values():
        raise_if_cancelled()
        try:
            if node.index not in split.host_nodes:
                conversion.add_node(node)
        except UnsupportedNodeError as error:
            if not error.is_shape_mismatch:
                reasons[node.index] = str(error)
    host_nodes = {*split.host_nodes, *reasons}
    while dependent_nodes := _find_dependent_nodes(subgraph, nodes, conversion, host_nodes):
        for index in dependent_nodes:
            reasons[index] = "it shares a handle or a loop's input with a node that runs on the host"
        host_nodes.update(dependent_nodes)
    host_nodes.update(_find_constant_producers(nodes, conversion, host_nodes, spec.outputs))

    steps: list[int | PartitionSpec] = []
    executed = [node for node in nodes.values() if node.index in host_nodes or not is_folded(node, conversion.folded)]
    workload_nodes = set(split.workload_nodes)
    groups = groupby(executed, lambda node: (node.index in host_nodes, node.index in workload_nodes))
    for (is_on_host, is_workload), group in groups:
        if is_on_host:
            steps += (node.index for node in group)
            continue
        members = list(group)
        other_nodes = set(executed).difference(members)
        live_tensors = {tensor.index for node in other_nodes for tensor in node.inputs if tensor}.union(spec.outputs)
        subset = create_subset(members, live_tensors)
        group_conversion = conversion
        if conversion.shape_derived_constants.intersection(subset.inputs):
            group_conversion = _convert_in_isolation(members, conversion, subgraph.host.xnnpack_resizes)
        builder = PartitionSpecBuilder(subgraph, nodes, group_conversion)
        for phase in split_into_phases(subset, nodes, group_conversion):
            stored = set(phase.outputs).difference(conversion.folded)
            nested_spec = builder.build_spec(phase, stored, prints_data=bool(spec.debug_outputs) and not is_workload)
            if is_workload:
                steps.append(nested_spec._replace(workload_nodes=phase.nodes))
            else:
                tables = find_lookup_tables(nodes[index] for index in nested_spec.nodes)
                steps.append(nested_spec._replace(constants=tuple(table.index for table in tables)))
    return steps, reasons


def _convert_in_isolation(members: Sequence[ModelNode], outer: Conversion, follows_xnnpack: bool) -> Conversion:
    """Return a dry run of only `members`, in which a shape that an earlier step computes is a shape argument."""
    shapes = {tensor.index: outer.get_shape(tensor) for node in members for tensor in node.inputs if tensor}
    conversion = Conversion(shapes, None, follows_xnnpack, outer.folded)
    for node in members:
        with suppress(UnsupportedNodeError):  # The nested partition reports it, and falls back.
            conversion.add_node(node)
    return conversion


def _find_dependent_nodes(
    subgraph: Subgraph, nodes: Mapping[int, ModelNode], conversion: Conversion, host_nodes: set[int]
) -> list[int]:
    """Return the other `nodes` that use a tensor which is unavailable to a program when `host_nodes` fall back.

    A program neither writes nor reads a variable's handle, unless it can fold the VAR_HANDLE itself. The host's WHILE
    does not write an output that only passes an input through.
    """
    handles = {tensor.index for node in nodes.values() for tensor in node.inputs if tensor and tensor.variable}
    unavailable = handles.difference(conversion.folded)
    unavailable.update(output for index in host_nodes for output, _ in iter_passthrough_outputs(subgraph, index))
    return [
        index
        for index, node in nodes.items()
        if index not in host_nodes
        and any(tensor and tensor.index in unavailable for tensor in (*node.inputs, *node.outputs))
    ]


def _find_constant_producers(
    nodes: Mapping[int, ModelNode], conversion: Conversion, host_nodes: set[int], outputs: Sequence[int]
) -> set[int]:
    """Return the folded nodes whose results `host_nodes` read or `outputs` lists. Nested partitions fold their own."""
    live_tensors = set(outputs)
    producers = set()
    for node in reversed([*nodes.values()]):
        if is_folded(node, conversion.folded) and any(tensor.index in live_tensors for tensor in node.outputs):
            producers.add(node.index)
        if node.index in host_nodes or node.index in producers:
            live_tensors.update(tensor.index for tensor in node.inputs if tensor)
    return producers
