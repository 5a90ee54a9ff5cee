"""Converts a small quantized operand to float once, instead of at each position that it is broadcast to.

Results are bit-identical.
"""

from __future__ import annotations

from dataclasses import replace

from ...graph.builder import Builder
from ...graph.expression import Expr
from ...graph.graph import Graph
from ...graph.layers import Elementwise
from ...graph.sizes import get_size_estimate


def convert_before_broadcasting(graph: Graph, min_broadcast_factor: int) -> Graph:
    """Give the conversion of an operand its own layer if each element is used `min_broadcast_factor` times or more."""
    builder = Builder()

    def hoist_conversions(layer: Elementwise) -> Elementwise:
        builder.name = layer.output.name

        def hoist_conversion(node: Expr) -> Expr | None:
            if node.op != "subtract_zero_point" or node.args[0].op != "load":
                return None
            [operand] = node.tensors
            # An operand that is constant along a row is converted outside the inner loop anyway.
            if not operand.rank or get_size_estimate(operand.shape[-1]) <= 1:
                return None
            if min_broadcast_factor * get_size_estimate(operand.size) > get_size_estimate(layer.output.size):
                return None
            return builder.precompute(node)

        return replace(layer, expression=layer.expression.rewrite(hoist_conversion))

    layers = [hoist_conversions(layer) if isinstance(layer, Elementwise) else layer for layer in graph.layers]
    return graph.with_layers([*layers, *builder.layers]) if builder.layers else graph
