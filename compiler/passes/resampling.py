"""Moves a pointwise convolution before the upsampling or broadcast that it follows, where there are fewer pixels.

Integer results are bit-identical. Floats are added in a different order.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...graph.builder import Builder
from ...graph.expression import Expr, load, load_result, take
from ...graph.graph import Graph
from ...graph.layers import Convolution, Elementwise, Layer
from ...graph.ops.filters import is_dynamic_range
from ...graph.tensor import BYTES, F32, I32, Array, Encoding, Tensor, make_constant
from .access_patterns import merge_digits, trace_access
from .data_movement import is_concatenation
from .matching import list_factor_orders

MIN_CHANNELS = 8
"""With fewer input channels, resampling the sums would cost as much as the products save."""
MIN_UPSAMPLING_FACTOR = 1.5


class _Resampling(NamedTuple):
    """An `expression` that computes each pixel as a weighted sum of pixels of `source`, alike for every channel."""

    source: Tensor
    expression: Expr

    def apply_to(self, tensor: Tensor) -> Expr:
        """Return the expression that resamples `tensor` instead of `source`."""
        return self.expression.rewrite(
            lambda node: replace(node, tensor=tensor, dtype=tensor.dtype) if node.tensor is self.source else None
        )


def convolve_before_resampling(graph: Graph) -> Graph:
    """Hoist the pointwise convolutions of `graph`, which is returned unchanged if it has symbolic sizes."""
    if graph.symbols:
        return graph
    builder = Builder()
    hoister = _ConvolutionHoister(builder, {layer.output: layer for layer in graph.layers})
    layers = []
    for layer in graph.layers:
        builder.name = layer.output.name
        layers.append(hoister.hoist(layer) if isinstance(layer, Convolution) and _is_pointwise(layer) else layer)
    return graph.with_layers([*layers, *builder.layers]) if builder.layers else graph


def _is_pointwise(layer: Convolution) -> bool:
    """Return whether `layer` is a float or 8-bit 1x1 convolution with constant weights and bias."""
    if not layer.has_plain_weights or layer.bias.data is None or layer.padding:
        return False
    if layer.input.dtype not in (F32, *BYTES) or is_dynamic_range(layer.input, layer.weights):
        return False
    return layer.stride == layer.weights.shape[1:-1] == (1, 1) and layer.groups == 1 and layer.output.size > 0


class _ConvolutionHoister:
    """Rewrites pointwise convolutions, and adds the new layers that they read to `builder`."""

    def __init__(self, builder: Builder, producers: dict[Tensor, Layer]) -> None:
        self._builder = builder
        self._producers = producers

    def hoist(self, layer: Convolution) -> Layer:
        """Convolve each resampled channel range of the input of `layer` first, and resample it in the epilogue."""
        remaining_inputs, remaining_weights, terms = [], [], []
        start = 0
        for tensor in self._split_channels(layer.input):
            weights = layer.weights.values[..., start : start + tensor.shape[-1]]
            start += tensor.shape[-1]
            if resampling := self._match_resampling(tensor):
                terms.append(resampling.apply_to(self._convolve(layer, resampling.source, weights)))
            else:
                remaining_inputs.append(tensor)
                remaining_weights.append(weights)
        if not terms:
            return layer
        total = sum(terms[1:], terms[0])
        if not remaining_inputs:
            if layer.bias.values.any():
                total += load(layer.bias)
            return Elementwise(layer.output, layer.expression.substitute_result(total))
        concatenated = self._builder.concatenate(remaining_inputs, -1)
        return replace(
            layer,
            input=self._builder.reshape(concatenated, concatenated.shape, layer.input.encoding),
            weights=make_constant(np.concatenate(remaining_weights, -1), layer.weights.encoding.quantization),
            expression=layer.expression.add_to_result(total),
        )

    def _convolve(self, layer: Convolution, source: Tensor, weights: Array) -> Tensor:
        """Add a copy of `layer` that applies `weights` to `source`, with no bias or epilogue. Return its output."""
        dtype = layer.bias.dtype
        convolution = replace(
            layer,
            output=Tensor((*source.shape[:-1], len(weights)), Encoding(dtype)),
            expression=load_result(dtype),
            input=self._builder.reshape(source, source.shape, layer.input.encoding),
            weights=make_constant(np.ascontiguousarray(weights), layer.weights.encoding.quantization),
            bias=make_constant(np.zeros(len(weights), dtype)),
        )
        return self._builder.add(self.hoist(convolution))

    def _split_channels(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Return the slices of `tensor` if it is a concatenation along the channels, and otherwise `tensor` alone."""
        producer = self._producers.get(tensor)
        if is_concatenation(producer):
            is_in_order = list(producer.origins) == sorted(producer.origins)
            if is_in_order and all(part.shape[:-1] == tensor.shape[:-1] for part in producer.slices):
                return producer.slices
        return (tensor,)

    def _match_resampling(self, tensor: Tensor) -> _Resampling | None:
        """Return the resampling of a smaller image that gives `tensor`, or None if there is none."""
        layer = self._producers.get(tensor)
        if tensor.shape[-1] < MIN_CHANNELS:
            return None
        if not isinstance(layer, Elementwise):
            return self._match_repetition(tensor)
        per_channel_inputs = [operand for operand in layer.inputs if operand.rank and operand.shape[-1] > 1]
        if len(per_channel_inputs) != 1:
            return None
        [source] = per_channel_inputs
        if source.rank != tensor.rank or source.shape[-1] != tensor.shape[-1]:
            return None
        if MIN_UPSAMPLING_FACTOR * source.size <= tensor.size and _is_linear(layer.expression, source):
            return _Resampling(source, layer.expression)
        # A function of each value alone, such as a requantization, commutes with a resampling that only repeats pixels.
        is_unary = source.shape == tensor.shape and all(other is source or other.size == 1 for other in layer.inputs)
        if not is_unary or any(node.op == "take" for node in layer.expression.nodes):
            return None
        inner = self._match_resampling(source)
        if not inner or not inner.expression.tensor:
            return None
        hoisted = layer.expression.substitute_loads({source: load(inner.source)})
        new_source = self._builder.add_elementwise(hoisted, tensor.encoding)
        return _Resampling(new_source, inner.apply_to(new_source))

    def _match_repetition(self, tensor: Tensor) -> _Resampling | None:
        """Return the resampling if `tensor` repeats pixels by reshapes and broadcasts, as Keras's upsampling does."""
        access = trace_access(tensor, self._producers)
        source = access.base
        if access.offset or source.rank != 4 or tensor.rank != 4 or source.size == tensor.size:
            return None
        batch_size, height, width, channel_count = source.shape
        row_factor, column_factor = tensor.shape[1] // height, tensor.shape[2] // width
        if tensor.shape != (batch_size, height * row_factor, width * column_factor, channel_count):
            return None
        rows = ((batch_size * height, width * channel_count), (row_factor, 0))
        if access.digits != merge_digits(rows, ((width, channel_count), (column_factor, 0), (channel_count, 1))):
            return None
        row_indices = np.arange(tensor.shape[1], dtype=I32).reshape(-1, 1, 1) // row_factor
        column_indices = np.arange(tensor.shape[2], dtype=I32).reshape(-1, 1) // column_factor
        indices = {1: load(make_constant(row_indices)), 2: load(make_constant(column_indices))}
        return _Resampling(source, take(source, indices))


def _is_linear(node: Expr, source: Tensor) -> bool:
    """Return whether `node` is a linear combination of elements of `source` that all have the current channel."""
    if node.tensor is source:
        return node.op == "load" or (node.op == "take" and source.rank - 1 not in node.params)
    if node.dtype != F32:
        return False
    if node.op in ("add", "subtract", "negative"):
        return all(_is_linear(arg, source) for arg in node.args)
    return any(source not in factor.tensors and _is_linear(term, source) for term, factor in list_factor_orders(node))
