"""Exceptions to the rule that the host runs the unsupported nodes and NeonLite runs the others."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from ...converter.conversion import Conversion
from ...converter.model import ModelNode, ModelTensor, Variable
from ...converter.variables import ASSIGN, iter_variable_accesses
from ..host import abi
from ..host.subgraph import Subgraph

MAX_CONDITIONAL_VARIABLE_BYTES = 16 * 1024
"""Copying this much takes about as long as the host takes to skip a branch."""


def find_costly_control_flow(subgraph: Subgraph) -> dict[int, str]:
    """Return a reason for each IF or WHILE that may skip all its uses of large variables.

    The host then runs the node, but its bodies are still delegated.
    """
    reasons = {}
    for node in subgraph.nodes.values():
        size = sum(map(_count_bytes, set(_iter_conditional_variables(node))))
        if size > MAX_CONDITIONAL_VARIABLE_BYTES:
            reasons[node.index] = f"it may skip its use of variables of {size} bytes, which a program would copy anyway"
    return reasons


def find_resizing_assignments(subgraph: Subgraph) -> dict[int, str]:
    """Return a reason for each ASSIGN_VARIABLE whose value has a dynamic dimension that no read fixes."""
    reasons = {}
    for node, variable, is_nested in iter_variable_accesses(subgraph.nodes.values()):
        if node.op == ASSIGN and not is_nested and variable.shape is None:
            value = node.inputs[-1]
            if value and subgraph.get_dynamic_axes(value.index):
                reasons[node.index] = f"the shape of the variable '{variable.name}' varies"
    return reasons


class AliasingHazards(NamedTuple):
    """The indices of the nodes that are affected if the application uses an input's buffer for an output."""

    ordered: set[int]
    """Readers of the input and later writers of the output, which are safe as long as they are not reordered."""
    adopted: set[int]
    """Declined nodes that write the output before a read, or read the input after a write. A partition runs them."""


def find_aliasing_hazards(subgraph: Subgraph, declined: Container[int], conversion: Conversion) -> AliasingHazards:
    """Check each pair of an input's reader and an output's writer that includes one of the `declined` nodes."""
    output_indices = {index for subset in subgraph.full_partitioning for index in subset.outputs}
    producers = {tensor: node for node in subgraph.nodes.values() for tensor in node.outputs}
    readers_by_input: dict[ModelTensor, list[ModelNode]] = defaultdict(list)
    for node in subgraph.nodes.values():
        for tensor in node.inputs:
            if tensor and tensor not in producers and not tensor.read and not tensor.is_variable:
                readers_by_input[tensor].append(node)
    hazards = AliasingHazards(set(), set())
    for output, writer in producers.items():
        if output.index not in output_indices:
            continue
        output_size = math.prod(conversion.get_shape(output))
        readers = {
            reader
            for tensor, input_readers in readers_by_input.items()
            if tensor.type_name == output.type_name and math.prod(tensor.shape) == output_size
            for reader in input_readers
            if (reader.index in declined or writer.index in declined)
            # Among many caches of one shape, each output is paired only with the input that its writer updates.
            and not (reader.op == writer.op == "DYNAMIC_UPDATE_SLICE" and tensor not in writer.inputs)
        }
        if not readers:
            continue
        for reader in readers - _find_ancestors(writer, producers):
            if subgraph.positions[reader.index] < subgraph.positions[writer.index]:
                hazards.ordered.update((reader.index, writer.index))
            else:
                declined_nodes = (node for node in (reader, writer) if node.index in declined)
                hazards.adopted.update(node.index for node in declined_nodes if _can_adopt(subgraph, node))
    return hazards


def _find_ancestors(node: ModelNode, producers: Mapping[ModelTensor, ModelNode]) -> set[ModelNode]:
    """Return `node` and all the nodes whose results it depends on."""
    ancestors, pending = {node}, [node]
    while pending:
        parents = {producers[tensor] for tensor in pending.pop().inputs if tensor and tensor in producers} - ancestors
        ancestors |= parents
        pending += parents
    return ancestors


def _can_adopt(subgraph: Subgraph, node: ModelNode) -> bool:
    """Return whether a new instance of the host's kernel, which shares no state with the original, can run `node`."""
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor]
    is_stateless = all(tensor.dtype is not None and not (tensor.variable or tensor.is_variable) for tensor in tensors)
    _, registration = subgraph.get_node_and_registration(node.index)
    is_call = registration.builtin_code in (abi.DELEGATE, abi.IF, abi.WHILE, abi.COMPOSITE)
    return is_stateless and not is_call and subgraph.has_kernel(node.index)


def _iter_conditional_variables(node: ModelNode) -> Iterator[Variable]:
    """Yield the variables that `node` accesses inside a branch, or inside a loop that may run zero times."""
    if node.op == "IF" or (node.op == "WHILE" and node.bodies and not _has_constant_start(node)):
        yield from (access.variable for access in iter_variable_accesses([node]))
    elif node.op != "CALL_ONCE":
        for body in node.bodies:
            for body_node in body.nodes:
                yield from _iter_conditional_variables(body_node)


def _has_constant_start(loop: ModelNode) -> bool:
    """Return whether the first value of the condition of `loop` depends only on constants."""
    condition = loop.bodies[0]
    used = {tensor for node in condition.nodes for tensor in node.inputs}.union(condition.outputs)
    initial_values = (outer for inner, outer in zip(condition.inputs, loop.inputs) if inner and inner in used)
    return all(value and value.read for value in initial_values) and not any(iter_variable_accesses(condition.nodes))


def _count_bytes(variable: Variable) -> int:
    """Return the size of `variable`, or 0 if it is unknown."""
    if variable.dtype is None or variable.shape is None:
        return 0
    return math.prod(variable.shape) * variable.dtype.itemsize
