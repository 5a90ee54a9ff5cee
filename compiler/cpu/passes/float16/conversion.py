"""Rewrites the layers of a graph to read, compute and store what `selection` has chosen in float16."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .....graph.expression import Expr, cast, load, load_result
from .....graph.graph import Graph
from .....graph.layers import (
    Attention,
    Computation,
    ConvolutionBase,
    Elementwise,
    InsertSlices,
    Layer,
    Rearrangement,
    Reduce,
    Reshape,
)
from .....graph.tensor import F16, F32, Encoding, Tensor
from ..attention import narrow_attention
from .expressions import narrow_arithmetic
from .selection import EXTREMA, Float16Selection, list_operands, select_float16


def convert_to_float16(graph: Graph, names: Collection[str] | None, float32_names: Collection[str] = ()) -> Graph:
    """Return `graph` with the parts in float16 that `select_float16` chooses for `names` and `float32_names`."""
    converter = _Converter(select_float16(graph, names, float32_names))
    layers = [converted for layer in graph.layers for converted in converter.convert_layer(layer)]
    return graph.with_layers([*layers, *converter.narrowing_layers])


class _Converter:
    """Converts layers in a topological order. A layer that it adds has the name of the tensor that it converts."""

    def __init__(self, selection: Float16Selection) -> None:
        self._selection = selection
        self._narrowed: dict[Tensor, Tensor] = {}
        self.narrowing_layers: list[Layer] = []
        """The layers that make float16 copies of the operands that are stored as float32."""

    def convert_layer(self, layer: Layer) -> list[Layer]:
        """Return the replacement of `layer`, and a layer that widens its float16 output in case that is needed."""
        output = layer.output
        is_stored_as_float16 = output in self._selection.tensors
        if layer in self._selection.products:
            layer = self._narrow_product(layer)
        elif is_stored_as_float16:
            layer = self._narrow_copy(layer)
        layer = self._redirect_reads(layer)
        if isinstance(layer, Computation) and output not in self._selection.excluded:
            layer = _narrow_computation(layer, is_stored_as_float16)
        if not is_stored_as_float16:
            return [layer]
        narrowed = self._narrow_tensor(output)
        if isinstance(layer, Elementwise) and layer.expression.op == "load" and layer.inputs[0].shape == output.shape:
            layer = Reshape(output, layer.inputs[0])  # It widened a tensor that the model itself has as float16.
        return [replace(layer, output=narrowed), Elementwise(output, cast(load(narrowed), F32))]

    def _narrow_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == F16:
            return tensor
        if tensor not in self._narrowed:
            data = None if tensor.data is None else tensor.data.astype(F16)
            narrowed = self._narrowed[tensor] = Tensor(tensor.shape, Encoding(F16), data, tensor.name)
            if data is None and tensor not in self._selection.tensors:
                self.narrowing_layers.append(Elementwise(narrowed, cast(load(tensor), F16)))
        return self._narrowed[tensor]

    def _redirect_reads(self, layer: Layer) -> Layer:
        """Return `layer` with its expressions reading the float16 form of each tensor that is stored as float16."""
        if not isinstance(layer, Computation | Attention) or self._selection.tensors.isdisjoint(layer.inputs):
            return layer

        def redirect_read(node: Expr) -> Expr | None:
            if node.tensor in self._selection.tensors:
                return cast(replace(node, tensor=self._narrow_tensor(node.tensor), dtype=F16), F32)
            return None

        changes: dict[str, Any] = {
            name: value.rewrite(redirect_read) for name, value in vars(layer).items() if isinstance(value, Expr)
        }
        return replace(layer, **changes)

    def _narrow_product(self, layer: Layer) -> Layer:
        if isinstance(layer, Attention):
            tensors = (layer.output, *list_operands(layer))
            return narrow_attention(layer, {tensor: self._narrow_tensor(tensor) for tensor in tensors})
        assert isinstance(layer, ConvolutionBase)
        source, weights, bias = map(self._narrow_tensor, (layer.input, layer.weights, layer.bias))
        return replace(layer, expression=_widen_result(layer.expression), input=source, weights=weights, bias=bias)

    def _narrow_copy(self, layer: Layer) -> Layer:
        if isinstance(layer, Rearrangement):
            return replace(layer, input=self._narrow_tensor(layer.input))
        if isinstance(layer, InsertSlices):
            fill = layer.fill and narrow_arithmetic(cast(layer.fill, F16))
            return replace(layer, slices=tuple(map(self._narrow_tensor, layer.slices)), fill=fill)
        return layer


def _narrow_computation(layer: Computation, is_stored_as_float16: bool) -> Computation:
    """Return `layer` with float16 arithmetic where that is possible. A sum still accumulates in float32."""
    if isinstance(layer, Reduce) and layer.combine in EXTREMA and layer.term.op == "cast":
        [source] = layer.term.args
        if source.dtype == F16 and layer.term.dtype == F32:
            layer = replace(layer, term=source, expression=_widen_result(layer.expression))
    expression = cast(layer.expression, F16) if is_stored_as_float16 else layer.expression
    return replace(layer, expression=narrow_arithmetic(expression))


def _widen_result(expression: Expr) -> Expr:
    """Return the float32 epilogue `expression` for a float16 result."""
    return expression.substitute_result(cast(load_result(F16), F32))
