"""Builds the `PartitionSpec` of a subset of converted nodes."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from ...converter.conversion import Conversion, get_state_tensors
from ...converter.model import ModelNode
from ...converter.variables import find_assigned_variables, find_read_variables, iter_variable_accesses
from ..host import abi
from ..host.subgraph import NodeSubset, Subgraph
from .partition_spec import PartitionSpec


class PartitionSpecBuilder:
    """Describes subsets of `nodes`, which must have been added to `conversion` before `build_spec` is called."""

    def __init__(self, subgraph: Subgraph, nodes: Mapping[int, ModelNode], conversion: Conversion) -> None:
        self._subgraph = subgraph
        self._nodes = nodes
        self._conversion = conversion
        self._tensors = {
            tensor.index: tensor for node in nodes.values() for tensor in (*node.inputs, *node.outputs) if tensor
        }
        self.producers = {tensor.index: node for node in nodes.values() for tensor in node.outputs}
        """By tensor index."""

    def build_spec(self, subset: NodeSubset, stored: Container[int], prints_data: bool = False) -> PartitionSpec:
        """Return the spec of `subset`, whose outputs are its states and the tensors of `stored` that it produces."""
        folded, tensors = self._conversion.folded, self._tensors
        inputs = tuple(index for index in subset.inputs if index >= 0 and not (index in folded or tensors[index].read))
        produced = [tensor.index for index in subset.nodes for tensor in self._nodes[index].outputs]
        outputs = [index for index in produced if index in stored]
        outputs += [state.index for index in subset.nodes for state in get_state_tensors(self._nodes[index])]
        debug_outputs = []
        if prints_data:
            debug_outputs = [index for index in produced if index not in folded and not tensors[index].variable]
        node_indices = self._include_constant_producers(subset)
        nodes = [self._nodes[index] for index in node_indices]
        # The host requires memory for a constant that passes between partitions, so a fallback must not reassign it.
        unstored_constants = [index for index in subset.outputs if index in folded and index not in stored]
        shared_nodes = set(node_indices).difference(subset.nodes)
        shared_nodes.update(self.producers[index].index for index in unstored_constants)
        shape_arguments = [index for index in self._find_shape_sources(node_indices) if max(index, ~index) in inputs]
        return PartitionSpec(
            nodes=node_indices,
            inputs=inputs,
            input_types=tuple(map(self.get_type_code, inputs)),
            outputs=tuple(outputs),
            input_shapes=tuple(self._conversion.get_shape(tensors[index]) for index in inputs),
            dynamic_axes=tuple(map(self._subgraph.get_dynamic_axes, inputs)),
            shape_arguments=tuple(sorted(shape_arguments)),
            shared_nodes=frozenset(shared_nodes),
            debug_outputs=tuple(debug_outputs),
            loaded_variables=tuple(
                (variable.name, variable.shape or (), variable.is_shape_declared)
                for variable in find_read_variables(nodes)
            ),
            assigned_variables=tuple(variable.name for variable in find_assigned_variables(nodes)),
            needs_variable_sync=any(iter_variable_accesses(nodes)) or any(node.op == "CALL_ONCE" for node in nodes),
        )

    def get_type_code(self, tensor_index: int) -> int:
        """Return the `TfLiteType` that tensor `tensor_index` has at run time, which the model file may have wrong."""
        type_name = self._tensors[tensor_index].type_name
        if type_name in abi.TYPE_NAMES:
            return abi.TYPE_NAMES.index(type_name)
        return int(self._subgraph.context.tensors[tensor_index].type)

    def _include_constant_producers(self, subset: NodeSubset) -> tuple[int, ...]:
        """Return the nodes of `subset` and those that produce its folded inputs, in execution order."""
        folded = self._conversion.folded
        node_indices = set(subset.nodes)
        pending = [index for index in subset.inputs if index in folded]
        while pending:
            producer = self.producers[pending.pop()]
            if producer.index not in node_indices:
                node_indices.add(producer.index)
                pending += [tensor.index for tensor in producer.inputs if tensor and tensor.index in folded]
        return tuple(sorted(node_indices, key=self._subgraph.positions.__getitem__))

    def _find_shape_sources(self, node_indices: Sequence[int]) -> set[int]:
        """Return the tensors from whose values the nodes `node_indices` compute shapes."""
        sources: set[int] = set()
        if self._conversion.pending_shape_arguments.keys().isdisjoint(node_indices):
            return sources
        for node in map(self._nodes.__getitem__, reversed(node_indices)):
            sources.update(self._conversion.shape_arguments.get(node.index, ()))
            if node.op not in ("SHAPE", "RANK") and any(tensor.index in sources for tensor in node.outputs):
                sources.update(tensor.index for tensor in node.inputs if tensor)
        return sources
