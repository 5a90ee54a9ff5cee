"""Splits a partition into phases where its own results determine shapes, as the output of a WHERE does.

The host still sees one node. Each phase is a separate program, which is selected after the previous phase has run. Only
the first phase can set its output shapes before the invoke, and only if none of its shapes depends on a value.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import takewhile

from ...converter.conversion import Conversion, get_state_tensors
from ...converter.model import ModelNode
from ...converter.variables import iter_variable_accesses
from ..host.subgraph import NodeSubset


def split_into_phases(subset: NodeSubset, nodes: Mapping[int, ModelNode], conversion: Conversion) -> list[NodeSubset]:
    """Return the phases of `subset` in execution order. `conversion` has converted `nodes`, which are by index."""
    if conversion.pending_shape_arguments.keys().isdisjoint(subset.nodes):
        return [subset]
    members = [nodes[index] for index in subset.nodes]
    static_nodes = _find_static_producers(members, subset.outputs, conversion)
    other_nodes = [node for node in members if node not in static_nodes]
    groups = _split_at_shape_arguments([*static_nodes, *other_nodes], conversion)
    if static_nodes and any(node.index in conversion.pending_shape_arguments for node in groups[0]):
        groups[:1] = groups[0][: len(static_nodes)], groups[0][len(static_nodes) :]
    if len(groups) == 1:
        return [subset]
    phases = []
    live_tensors = set(subset.outputs)
    for group in reversed(groups):
        phase = create_subset(group, live_tensors)
        phases.append(phase)
        live_tensors.update(index for index in phase.inputs if index not in conversion.folded)
    return phases[::-1]


def create_subset(nodes: Sequence[ModelNode], live_tensors: Container[int]) -> NodeSubset:
    """Describe `nodes` as the host describes a partition. Its outputs are those of `live_tensors` that they produce."""
    produced = [tensor.index for node in nodes for tensor in node.outputs]
    inputs = {tensor.index for node in nodes for tensor in node.inputs if tensor}.difference(produced)
    outputs = tuple(index for index in produced if index in live_tensors)
    return NodeSubset(tuple(node.index for node in nodes), tuple(sorted(inputs)), outputs)


def find_dynamic_tensors(nodes: Iterable[ModelNode], conversion: Conversion) -> set[int]:
    """Return the indices of the outputs of `nodes` whose shapes may depend on values that are known only in a run."""
    dynamic_tensors: set[int] = set()
    for node in nodes:
        has_dynamic_input = any(tensor and tensor.index in dynamic_tensors for tensor in node.inputs)
        if has_dynamic_input or node.index in conversion.pending_shape_arguments:
            dynamic_tensors.update(tensor.index for tensor in node.outputs)
    return dynamic_tensors


def _split_at_shape_arguments(nodes: Sequence[ModelNode], conversion: Conversion) -> list[list[ModelNode]]:
    """Split `nodes` before each one whose shape argument is produced in the current group."""
    groups: list[list[ModelNode]] = [[]]
    produced: set[int] = set()
    for node in nodes:
        if not produced.isdisjoint(conversion.pending_shape_arguments.get(node.index, ())):
            groups.append([])
            produced.clear()
        groups[-1].append(node)
        produced.update(tensor.index for tensor in node.outputs)
    return groups


def _find_static_producers(
    nodes: Sequence[ModelNode], outputs: Sequence[int], conversion: Conversion
) -> dict[ModelNode, None]:
    """Return, as an ordered set, the `nodes` that must run first for the `outputs` whose shapes are static."""
    dynamic_nodes = conversion.pending_shape_arguments
    stored_outputs = set(outputs).difference(conversion.folded)
    if any(iter_variable_accesses(nodes)) or any(get_state_tensors(node) or node.op == "CALL_ONCE" for node in nodes):
        # State changes keep their order relative to any node that can fail.
        prefix = dict.fromkeys(takewhile(lambda node: node.index not in dynamic_nodes, nodes))
        has_output = any(tensor.index in stored_outputs for node in prefix for tensor in node.outputs)
        return prefix if has_output else {}
    live_tensors = stored_outputs - find_dynamic_tensors(nodes, conversion)
    producers = []
    for node in reversed(nodes):
        if any(tensor.index in live_tensors for tensor in node.outputs):
            producers.append(node)
            live_tensors.update(tensor.index for tensor in node.inputs if tensor)
    return dict.fromkeys(reversed(producers))
