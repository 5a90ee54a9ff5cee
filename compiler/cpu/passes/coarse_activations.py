"""Shortens the SiLU and GELU between two dynamic-range layers, where rounding to 8 bits hides the difference.

The argument of such an activation has the error of its layer's quantized input, and its result is quantized again. Each
of those adds at least 1e-3 of the tensor's range, and an approximation at most 2.5e-4 of the argument or of 1.
"""

from __future__ import annotations

from dataclasses import replace

from ....graph.decompositions import Gate
from ....graph.expression import Expr
from ....graph.graph import Graph
from ....graph.layers import Convolution, Layer, Reduce
from ....graph.tensor import F32, Tensor
from ...passes.rewriting import rewrite_layer

GATES = {
    "silu": Gate((8.603527e-06, -0.0002937993, 0.003526345, -0.01538583, -0.05628641, 0.9169495), 3, limit=11),
    "gelu": Gate((0.0007197242, 0.001482629, -0.03383237, -0.0909383, 0.9169839), 3, limit=4.6),
    "gelu_approximation": Gate((0.0005493589, 0.001799291, -0.03381348, -0.09099259, 0.9169875), 3, limit=4.6),
}


def approximate_requantized_activations(graph: Graph) -> Graph:
    """Approximate the activations of each dynamic-range layer that reaches the outputs only through another one."""
    exposed: set[Tensor] = set(graph.outputs)
    layers = []
    for layer in reversed(graph.layers):
        is_dynamic_range = _is_dynamic_range(layer)
        if layer.output not in exposed:
            if is_dynamic_range:
                layer = rewrite_layer(layer, GATES, _approximate_node)
        elif is_dynamic_range and isinstance(layer, Convolution):
            exposed.update(layer.expression.tensors)
        elif not (isinstance(layer, Reduce) and layer.combine == "extremes"):  # These only choose a scale.
            exposed.update(layer.inputs)
        layers.append(layer)
    return replace(graph, layers=tuple(reversed(layers)))


def _is_dynamic_range(layer: Layer) -> bool:
    """Return whether the legalized `layer` computes floats from integers, without a quantized result in between."""
    if not isinstance(layer, Convolution) or layer.input.dtype.kind == "f" or layer.output.dtype.kind != "f":
        return False
    return all(node.op != "quantize" for node in layer.expression.nodes)


def _approximate_node(node: Expr) -> Expr | None:
    if node.op not in GATES or node.dtype != F32:
        return None
    [is_reproducible] = node.params
    return None if is_reproducible else GATES[node.op].apply(*node.args)
