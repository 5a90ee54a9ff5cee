"""Orders a graph's layers so that those which can run in the same bands are adjacent. Results are bit-identical."""

from __future__ import annotations

from dataclasses import replace

from ...graph.graph import Graph
from ...graph.layers import Elementwise, Layer, Reduce, Strided
from ...graph.sizes import is_known_equal
from ...graph.tensor import Tensor


def schedule_small_results_early(graph: Graph) -> Graph:
    """Move the extremes of a tensor, and each vector of per-channel values, to just after the last of its inputs.

    The extremes then read rows that are still in the cache. A vector has no rows, so it would otherwise separate a
    convolution from the producer of its input. A later call of `Graph.with_layers` would restore the default order.
    """
    if not any(_is_extremes(layer) for layer in graph.layers):
        return graph
    extreme_sources = {tensor for layer in graph.layers if _is_extremes(layer) for tensor in layer.inputs}
    # A key is the index of a layer that stays, followed by the indices of a chain of moved layers that follow it.
    keys: dict[Tensor, tuple[int, ...]] = {}
    for index, layer in enumerate(graph.layers):
        input_keys = [keys[tensor] for tensor in layer.inputs if tensor in keys]
        is_slice_for_extremes = isinstance(layer, Strided) and layer.output in extreme_sources
        if input_keys and (_is_extremes(layer) or is_slice_for_extremes or _is_channel_vector(layer)):
            keys[layer.output] = (*max(input_keys), index)
        else:
            keys[layer.output] = (index,)
    return replace(graph, layers=tuple(sorted(graph.layers, key=lambda layer: keys[layer.output])))


def _is_extremes(layer: Layer) -> bool:
    return isinstance(layer, Reduce) and layer.combine == "extremes"


def _is_channel_vector(layer: Layer) -> bool:
    """Return whether `layer` computes one row, without an indexed read, which might have to follow a run-time check."""
    if not isinstance(layer, Elementwise) or any(node.op == "take" for node in layer.expression.nodes):
        return False
    return all(is_known_equal(extent, 1) for extent in layer.output.shape[:-1])
