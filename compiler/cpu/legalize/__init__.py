"""Legalization: rewrites a device-neutral graph to the layers and operations that the CPU kernels take.

In the legalized graph, no window has padding, there is no `Pool` or `TransposedConvolution`, each convolution has the
operand and accumulator types of a kernel, and only 64-bit integers are divided. Loop bodies have no loop-invariant
layers. Functions such as `exp` remain single operations until a pass has chosen their precision.

An error here would cost a whole partition. So `graph.ops` checks, while it builds a node, the size limits of
each tensor that legalization adds and that can be larger than the node's inputs and output.
"""

from __future__ import annotations

from dataclasses import replace

from ....graph.builder import Builder
from ....graph.control_flow import Loop
from ....graph.graph import Graph
from ....graph.layers import Convolution, Depthwise, Layer, Pool, Reshape, TransposedConvolution
from ...passes.loop_invariants import hoist_loop_invariants
from .convolutions import legalize_convolution, legalize_depthwise, legalize_transposed_convolution
from .expressions import legalize_layer_expressions
from .pools import legalize_pool


def legalize_graph(graph: Graph, outer: Builder | None = None) -> Graph:
    """Return `graph` in the form that the CPU passes and kernels take. A legalized graph is returned unchanged.

    This may record guards in `graph.symbols`, so a cache key must be computed from the result. For a loop body,
    `outer` is the builder of the enclosing graph.
    """
    if graph.is_legalized:
        return graph
    builder = Builder(outer)
    for layer in graph.layers:
        builder.name = layer.output.name
        builder.register(_legalize_layer(builder, layer))
    return replace(graph.with_layers(map(legalize_layer_expressions, builder.layers)), is_legalized=True)


def _legalize_layer(builder: Builder, layer: Layer) -> Layer:
    """Return the layer that replaces `layer`, and add the layers that it depends on to `builder`."""
    match layer:
        case Convolution():
            output = legalize_convolution(builder, layer)
        case Depthwise():
            output = legalize_depthwise(builder, layer)
        case TransposedConvolution():
            output = legalize_transposed_convolution(builder, layer)
        case Pool():
            output = legalize_pool(builder, layer)
        case Loop():
            return hoist_loop_invariants(builder, replace(layer, body=legalize_graph(layer.body, builder)))
        case _:
            return layer
    producer = builder.get_producer(output)
    if producer is None:  # The output has been folded to a constant.
        return Reshape(layer.output, output)
    return replace(producer, output=layer.output)
