"""Chooses the layers that multiply in float16, and the tensors that are stored in it.

The operands of those layers must be float16. Any other tensor is float16 only if it derives from their results, and
either leads to such an operand or has no more precision than float16 anyway. So what lies between convolutions is
float16, while softmax, normalization, box decoding and a transformer's residual stream keep float32.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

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
)
from .....graph.sizes import get_size_estimate
from .....graph.tensor import F16, F32, Tensor
from ..attention import can_narrow_attention
from .expressions import can_narrow, is_activation, is_in_float16_range
from .underflow import find_amplified_tensors

EXTREMA = ("minimum", "maximum")


class Float16Selection(NamedTuple):
    """The parts of a float32 graph that use float16."""

    products: set[Layer]
    """The convolutions and attentions that multiply in float16."""
    tensors: set[Tensor]
    """The float32 tensors whose producers store float16 instead."""
    excluded: set[Tensor]
    """The tensors that must stay in float32, with all the arithmetic of their producers."""


def can_use_float16(layer: ConvolutionBase) -> bool:
    """Return whether `layer` is a float32 convolution whose constants are within the range of float16."""
    is_float = layer.input.dtype == F32 and layer.weights.dtype.kind == "f"
    return is_float and _has_float16_constants(layer.input, layer.weights, layer.bias)


def select_float16(graph: Graph, names: Collection[str] | None, float32_names: Collection[str]) -> Float16Selection:
    """Select the convolutions that had these `names` before fusion, or if that is None all that are suitable.

    Tensors with `float32_names` stay in float32, as do their copies and the convolutions that write or read them.
    So do the tensors whose underflow errors constants would amplify.
    """
    excluded = _find_excluded_tensors(graph, float32_names)
    products = {
        layer
        for layer in graph.layers
        if _is_selected_product(layer, names) and excluded.isdisjoint((layer.output, *list_operands(layer)))
    }
    operands = {tensor for layer in products for tensor in list_operands(layer)}
    external = excluded | set(graph.outputs) | _find_input_views(graph)
    convertible = [layer for layer in graph.layers if layer.output.dtype == F32 and layer.output not in external]
    # An attention has no epilogue that could widen its result, even for an output of the graph.
    required = {layer.output for layer in products if isinstance(layer, Attention)}
    for layer in reversed(convertible):
        if layer.output in operands and _is_copy(layer):
            operands.update(list_operands(layer))
        if layer.output in operands and (isinstance(layer, Computation) or _is_copy(layer)):
            required.add(layer.output)

    tolerant = set(operands)
    for layer in reversed(_find_derived_layers(convertible, products, required)):
        if layer.output in tolerant:
            tolerant.update(layer.inputs)
    candidates = [layer for layer in convertible if layer.output in tolerant or _is_lossless(layer)]
    return Float16Selection(products, _drop_widened_tensors(graph, candidates, products, required), excluded)


def list_operands(layer: Layer) -> tuple[Tensor, ...]:
    """Return the inputs of `layer` that it does not read through an expression, and so cannot convert."""
    match layer:
        case ConvolutionBase():
            return layer.input, layer.weights, layer.bias
        case Attention():
            return layer.queries, layer.keys, layer.values
        case InsertSlices():
            return layer.slices
        case Computation():
            return ()
    return layer.inputs


def _is_copy(layer: Layer) -> bool:
    """Return whether `layer` only moves elements, and could move them as float16."""
    if isinstance(layer, InsertSlices):
        return _has_float16_constants(*layer.slices) and (layer.fill is None or can_narrow(layer.fill))
    return isinstance(layer, Rearrangement) and _has_float16_constants(layer.input)


def _has_float16_constants(*tensors: Tensor) -> bool:
    return all(is_in_float16_range(tensor.data) for tensor in tensors if tensor.data is not None)


def _is_selected_product(layer: Layer, names: Collection[str] | None) -> bool:
    if isinstance(layer, Attention):
        return names is None and can_narrow_attention(layer) and _has_float16_constants(*list_operands(layer))
    if not isinstance(layer, ConvolutionBase):
        return False
    name_before_fusion = (*layer.fused_names, layer.output.name)[0]
    return (names is None or name_before_fusion in names) and can_use_float16(layer)


def _is_pool(layer: Layer) -> bool:
    """Return whether `layer` is a sum or an extremum of stored values."""
    return isinstance(layer, Reduce) and layer.term.op == "load" and layer.combine != "multiply"


def _is_lossless(layer: Layer) -> bool:
    """Return whether the output of `layer` has only the precision of float16 if its inputs are float16."""
    if isinstance(layer, Reduce) and layer.combine not in EXTREMA:
        return False
    return not isinstance(layer, Computation) or is_activation(layer.expression)


def _find_excluded_tensors(graph: Graph, names: Collection[str]) -> set[Tensor]:
    excluded = {tensor for tensor in graph.inputs if tensor.name in names} | find_amplified_tensors(graph)
    for layer in graph.layers:
        preserves_range = isinstance(layer, InsertSlices | Rearrangement) or _is_pool(layer)
        if layer.output.name in names or (preserves_range and not excluded.isdisjoint(layer.inputs)):
            excluded.add(layer.output)
    return excluded


def _find_input_views(graph: Graph) -> set[Tensor]:
    """Return the inputs of `graph`, and their slices and transpositions, which the layer that narrows them can read."""
    views = set(graph.inputs)
    for layer in graph.layers:
        if not isinstance(layer, Rearrangement) or layer.input not in views:
            continue
        if get_size_estimate(layer.output.size) <= get_size_estimate(layer.input.size):
            views.add(layer.output)
    return views


def _find_derived_layers(layers: list[Layer], products: set[Layer], required: set[Tensor]) -> list[Layer]:
    """Return those of `layers` that can compute in float16 from `products`, from `required` and from each other."""
    available = set(required)
    derived = []
    for layer in layers:
        if layer in products:
            inputs = layer.expression.tensors if isinstance(layer, Computation) else ()
        elif isinstance(layer, Elementwise) or _is_pool(layer) or _is_copy(layer):
            inputs = layer.inputs
        else:
            continue
        variables = [tensor for tensor in inputs if tensor.data is None and tensor.dtype.kind == "f"]
        has_float16_inputs = all(tensor in available or tensor.dtype == F16 for tensor in variables)
        if not has_float16_inputs or not (variables or layer in products):
            continue
        if not isinstance(layer, Computation) or can_narrow(layer.expression):
            available.add(layer.output)
            derived.append(layer)
    return derived


def _drop_widened_tensors(
    graph: Graph, layers: list[Layer], products: set[Layer], required: set[Tensor]
) -> set[Tensor]:
    """Return `required`, and the outputs of `layers` that derive from it and would need no layer to widen them."""
    while True:
        tensors = required | {layer.output for layer in _find_derived_layers(layers, products, required)}
        widened = {
            tensor
            for layer in graph.layers
            if layer not in products and (isinstance(layer, Computation) or layer.output not in tensors)
            for tensor in list_operands(layer)
            if tensor in tensors and tensor not in required
        }
        if not widened:
            return tensors
        layers = [layer for layer in layers if layer.output not in widened]
