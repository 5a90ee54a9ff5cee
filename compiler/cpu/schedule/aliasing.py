"""Finds the outputs that may share an input's memory, as a key-value cache does from one token to the next."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ....graph.graph import Graph
from ....graph.layers import DynamicUpdateSlice, Layer, Reshape
from ....graph.tensor import Tensor
from ....kernels.view import View
from .groups import LayerGroup


class Alias(NamedTuple):
    """The indices of an input and an output of a graph that may have the same address."""

    input_index: int
    output_index: int


def find_aliased_copies(
    graph: Graph, groups: Sequence[LayerGroup], tensor_views: Mapping[Tensor, View], in_place_layers: Container[Layer]
) -> dict[LayerGroup, Alias]:
    """Return each group that initializes an output of `graph` with a copy of an input that is not read afterwards."""
    input_indices = {tensor_views[tensor].buffer: index for index, tensor in enumerate(graph.inputs)}
    output_indices = {tensor_views[tensor].buffer: index for index, tensor in enumerate(graph.outputs)}
    last_readers = {tensor_views[tensor].buffer: group for group in groups for tensor in group.inputs}
    aliases = {}
    for group in groups:
        layer, target = group.root, tensor_views[group.output]
        output_index = output_indices.pop(target.buffer, None)  # Only the first group to write an output qualifies.
        if output_index is None or not isinstance(layer, DynamicUpdateSlice | Reshape) or layer not in in_place_layers:
            continue
        source = tensor_views[layer.inputs[0]]
        is_whole = source.is_whole and target.is_whole
        is_read_once = [tensor_views[tensor].buffer for tensor in group.inputs].count(source.buffer) == 1
        if is_whole and is_read_once and source.buffer in input_indices and last_readers[source.buffer] is group:
            aliases[group] = Alias(input_indices[source.buffer], output_index)
    return aliases
