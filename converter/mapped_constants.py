"""Makes a graph read constants that need no packing, such as embedding tables, in place from the model's memory."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from ..graph.expression import Expr
from ..graph.graph import Graph
from ..graph.layers import Computation, Layer, Reshape
from ..graph.tensor import Array, Encoding, Tensor
from .model import ModelNode, ModelTensor
from .operators import OPERATORS

MIN_IN_PLACE_BYTES = 64 * 1024
"""A smaller elementwise operand is more useful as a compile-time constant. A lookup table is always read in place."""


def find_in_place_constants(graph: Graph, sources: Iterable[ModelTensor]) -> list[ModelTensor]:
    """Return the constants among `sources` that `graph` can read in place."""
    keys = {_get_memory_key(tensor.values) for tensor in _iter_candidates(graph)}
    return [
        source
        for source in sources
        if source.stored is not None and source.stored.size and _get_memory_key(source.stored) in keys
    ]


def find_lookup_tables(nodes: Iterable[ModelNode]) -> list[ModelTensor]:
    """Return the constants that `nodes` gather from. Unlike `find_in_place_constants`, this needs no graph."""
    gathers = (node for node in nodes if node.op in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"))
    tables = dict.fromkeys(node.inputs[OPERATORS[node.op].data_input or 0] for node in gathers)
    return [table for table in tables if table and table.stored is not None and table.stored.size]


def replace_constants_with_inputs(nodes: Sequence[ModelNode], indices: Container[int]) -> list[ModelNode]:
    """Return `nodes`, with each constant whose index is in `indices` replaced by a run-time input."""
    constants = {
        source for node in nodes for source in node.inputs if source and source.read and source.index in indices
    }
    if not constants:
        return list(nodes)
    inputs: dict[ModelTensor | None, ModelTensor] = {}
    for constant in constants:
        unsupported_reason = "is sparse" if constant.is_sparse else constant.unsupported_reason
        inputs[constant] = replace(constant, read=None, stored=None, unsupported_reason=unsupported_reason)
    return [replace(node, inputs=tuple(inputs.get(source, source) for source in node.inputs)) for node in nodes]


def bind_constants_as_inputs(graph: Graph, sources: Sequence[ModelTensor]) -> Graph:
    """Return `graph` with a flat input appended for each of `sources`, which replaces the constant in its layers."""
    inputs = []
    inputs_by_key = {}
    for source in sources:
        assert source.stored is not None
        inputs.append(Tensor(source.stored.shape, Encoding(source.stored.dtype), name=source.name))
        inputs_by_key[_get_memory_key(source.stored)] = inputs[-1]
    reshapes = {}
    for constant in _iter_candidates(graph):
        if flat_input := inputs_by_key.get(_get_memory_key(constant.values)):
            reshapes[constant] = Reshape(Tensor(constant.shape, constant.encoding, name=constant.name), flat_input)

    def rewrite_read(node: Expr) -> Expr | None:
        return replace(node, tensor=reshapes[node.tensor].output) if node.tensor in reshapes else None

    def rewrite_layer(layer: Layer) -> Layer:
        if isinstance(layer, Computation):
            return replace(layer, expression=layer.expression.rewrite(rewrite_read))
        return layer

    graph = replace(graph, inputs=(*graph.inputs, *inputs))
    return graph.with_layers([*reshapes.values(), *map(rewrite_layer, graph.layers)]) if reshapes else graph


def _iter_candidates(graph: Graph) -> Iterator[Tensor]:
    """Yield the contiguous constants that the expressions of `graph` gather from, and the large ones that they load."""
    for layer in graph.layers:
        if not isinstance(layer, Computation):
            continue
        for node in layer.expression.nodes:
            tensor = node.tensor
            if not tensor or tensor.data is None or not tensor.data.flags.c_contiguous:
                continue
            if node.op == "take" or tensor.data.nbytes >= MIN_IN_PLACE_BYTES:
                yield tensor


def _get_memory_key(array: Array) -> tuple[object, ...]:
    """Return a key that is equal for arrays that view the same bytes with the same type."""
    return array.ctypes.data, array.nbytes, array.dtype
