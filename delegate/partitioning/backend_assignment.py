"""Offers a model's nodes to the registered backends that the option `backends` lists ahead of the CPU backend."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...compiler.backend import Backend, choose_backend
from ...compiler.nodes import GraphNode, GraphTensor, Hints
from ...converter.conversion import Conversion, get_state_tensors
from ...converter.model import ModelNode, ModelTensor
from ...converter.operators import OPERATORS
from ...converter.variables import iter_variable_accesses
from ...graph.builder import Builder
from ...graph.tensor import Shape, Tensor, UnsupportedError, require
from ...network.layer import Layer
from ..options import Options

log = logging.getLogger("neonlite")


class ModelOperator:
    """The `layer` of a node that comes from a model. `op` is the operator's name, such as "CONV_2D".

    `options` has the fields of the operator's options struct, such as its strides and its fused activation.

    It compares equal to a graph API layer that builds the same layer graph from the same inputs, so that a backend
    which tests for `Activation("square")` also recognizes SQUARE.
    """

    node: GraphNode

    def __init__(self, source: ModelNode, follows_xnnpack: bool) -> None:
        self.op = source.op
        self.options = OPERATORS[source.op].parse_options(source.options)
        self._source = source
        self._follows_xnnpack = follows_xnnpack

    def __repr__(self) -> str:
        return self.op

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layer):
            return self is other
        try:
            other_graph = replace(self.node, layer=other).build_graph()
        except (UnsupportedError, ValueError):
            return False
        return other_graph.compute_fingerprint() == self.node.build_graph().compute_fingerprint()

    def build_node(self, builder: Builder, node: GraphNode, inputs: Sequence[Tensor]) -> list[Tensor]:
        return Conversion.convert_node(builder, self._source, inputs, self._follows_xnnpack)

    def find_sub_tensor_origins(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> None:
        return None


class BackendAssigner:
    """Assigns nodes that `conversion` has converted to the first of `options.workload_backends` that supports them."""

    def __init__(self, conversion: Conversion, options: Options, follows_xnnpack: bool, thread_count: int = 1) -> None:
        self._conversion = conversion
        self._backends = options.workload_backends
        self._follows_xnnpack = follows_xnnpack
        self._hints = Hints(threads=thread_count, fast_math=options.settings.fast_math)
        self._tensors: dict[int, GraphTensor] = {}

    def assign(self, source: ModelNode) -> tuple[GraphNode, Backend]:
        """Return the node for `source` and its backend, or raise `UnsupportedError` with each backend's reason."""
        node = self._create_node(source)
        try:
            backend, reason = choose_backend(node, self._backends)
        except Exception as error:
            log.warning("a backend has failed to validate node %d, %s: %r", source.index, source.op, error)
            raise UnsupportedError(f"a backend has failed: {error!r}") from error
        if not backend:
            raise UnsupportedError(reason)
        return node, backend

    def get_tensor(self, source: ModelTensor) -> GraphTensor:
        """Return the node tensor for `source`, which all the nodes of this assigner share."""
        if source.index not in self._tensors:
            tensor = self._conversion.get_tensor(source)
            # A value that follows from shapes is an ordinary input at run time.
            is_constant = source.read or source.index in self._conversion.folded
            constant = tensor if is_constant else None
            self._tensors[source.index] = GraphTensor(source.name, tensor.shape, tensor.encoding, constant=constant)
        return self._tensors[source.index]

    def _create_node(self, source: ModelNode) -> GraphNode:
        """Return `source` as a node. A workload is a pure function, so it can have no state and no run-time check."""
        has_state = get_state_tensors(source) or any(iter_variable_accesses([source])) or not source.outputs
        require(not has_state, "only a CPU backend can run a node that has state")
        require(not self._conversion.can_fail(source.index), "only a CPU backend can check inputs at run time")
        is_shape = any(tensor.index in self._conversion.shape_derived_constants for tensor in source.outputs)
        require(not is_shape, "only a CPU backend can compute shapes")
        inputs = [self.get_tensor(tensor) for tensor in source.inputs if tensor]
        outputs = [self.get_tensor(tensor) for tensor in source.outputs]
        operator = ModelOperator(source, self._follows_xnnpack)
        operator.node = GraphNode(outputs[0].name, operator, inputs, outputs, self._hints)
        operator.node.build_graph()  # It raises an error if a shape depends on an input's values.
        return operator.node
