"""Splits a global pool in two, so that most of its work can run band by band with the layer that it reads.

Integer results are bit-identical. Floats are added in a different order.
"""

from __future__ import annotations

from dataclasses import replace

from ...graph.expression import load, load_result
from ...graph.graph import Graph
from ...graph.layers import Layer, Reduce
from ...graph.tensor import Encoding, Tensor

MIN_ROW_TERMS = 8
"""With fewer terms in each row, storing and combining the rows' results costs more than it saves."""


def reduce_rows_first(graph: Graph, min_bytes: int) -> Graph:
    """Make each global pool of a computed image of at least `min_bytes` reduce each row, and then the rows' results."""
    if graph.symbols:
        return graph
    replacements: list[Layer] = []
    for layer in graph.layers:
        if type(layer) is not Reduce or layer.combine == "multiply" or len(layer.term.tensors) != 1:
            continue
        [image] = layer.term.tensors
        if image in graph.inputs or image.shape != layer.shape or image.size * image.dtype.itemsize < min_bytes:
            continue
        long_axes = [axis for axis, extent in enumerate(layer.shape) if extent > 1]
        if len(long_axes) != 3 or [axis for axis in long_axes if axis in layer.axes] != long_axes[:2]:
            continue
        column_axis = long_axes[1]
        if layer.shape[column_axis] < MIN_ROW_TERMS:
            continue
        dtype = layer.term.dtype
        shape = (*layer.shape[:column_axis], 1, *layer.shape[column_axis + 1 :])
        row_results = Tensor(shape, Encoding(dtype), name=layer.output.name)
        replacements.append(
            Reduce(row_results, load_result(dtype), layer.combine, layer.term, layer.shape, (column_axis,))
        )
        replacements.append(replace(layer, term=load(row_results), shape=shape))
    return graph.with_layers([*graph.layers, *replacements]) if replacements else graph
