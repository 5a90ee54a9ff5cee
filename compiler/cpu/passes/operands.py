"""Converts the operands of quantized convolutions to the types of a CPU's micro-kernel. Results are bit-identical."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ....graph.builder import Builder
from ....graph.expression import (
    Expr,
    cast,
    convert_signedness,
    get_signedness_offset,
    load,
    load_constant,
    load_result,
    make_literal,
)
from ....graph.graph import Graph
from ....graph.layers import Computation, Convolution, ConvolutionBase, Elementwise, InsertSlices, Layer, Rearrangement
from ....graph.ops.quantized import load_centered
from ....graph.sizes import is_symbolic
from ....graph.tensor import BYTES, I8, I32, DType, Encoding, Tensor, make_constant
from ....kernels.cpu.outliers import find_outliers

MAX_DOT_PRODUCT_LENGTH = 4
"""The maximum number of products that any micro-kernel sums in one step."""


def store_activations_as(graph: Graph, dtype: DType) -> Graph:
    """Give each 8-bit convolution its input in `dtype`. The conversion is done early, so that a producer fuses it."""
    producers = {layer.output: layer for layer in graph.layers}
    inputs = (layer.input for layer in graph.layers if isinstance(layer, ConvolutionBase))
    selected = {tensor: None for tensor in inputs if tensor.dtype in BYTES and tensor.dtype != dtype}
    if not selected:
        return graph
    for layer in reversed(graph.layers):
        if layer.output in selected and isinstance(layer, InsertSlices | Rearrangement):
            selected.update(dict.fromkeys(layer.slices if isinstance(layer, InsertSlices) else layer.inputs))
    converted = {
        tensor: Tensor(tensor.shape, _convert_encoding(tensor, dtype), name=tensor.name) for tensor in selected
    }

    def create_producer(tensor: Tensor) -> Layer:
        """Return the layer that computes the converted form of `tensor`."""
        producer = producers.get(tensor)
        if isinstance(producer, Rearrangement):
            return replace(producer, output=converted[tensor], input=converted[producer.input])
        if isinstance(producer, InsertSlices):
            slices = tuple(converted[part] for part in producer.slices)
            fill = producer.fill and _convert_value(producer.fill, dtype)
            return replace(producer, output=converted[tensor], slices=slices, fill=fill)
        return Elementwise(converted[tensor], _convert_value(load(tensor), dtype))

    # Other consumers read the converted tensor too, so that the original need not be stored.
    loads = {old: _convert_value(load(new), old.dtype) for old, new in converted.items() if old in producers}

    def redirect_inputs(layer: Layer) -> Layer:
        if isinstance(layer, ConvolutionBase):
            layer = replace(layer, input=converted.get(layer.input, layer.input))
        if isinstance(layer, Computation):
            layer = replace(layer, expression=layer.expression.substitute_loads(loads))
        return layer

    return graph.with_layers([*map(redirect_inputs, graph.layers), *map(create_producer, converted)])


def fit_weights(graph: Graph, dtype: DType) -> Graph:
    """Give each 8-bit convolution weights that `dtype` can represent, and add a correction term to its epilogue.

    Run-time integer weights of any type are padded to a multiple of `MAX_DOT_PRODUCT_LENGTH` input channels.
    """
    builder = Builder()
    layers = []
    for layer in graph.layers:
        if isinstance(layer, Convolution) and layer.input.dtype.kind != "f":
            builder.name = layer.output.name
            if not layer.has_plain_weights:
                if layer.weights.dtype in BYTES:
                    layer = _remove_zero_points(builder, layer, dtype)
                layer = _pad_input_channels(builder, layer)
            elif layer.weights.dtype in BYTES and dtype == I8:
                layer = _narrow_weights_to_int8(builder, layer)
        layers.append(layer)
    return graph.with_layers([*layers, *builder.layers])


def _convert_encoding(tensor: Tensor, dtype: DType) -> Encoding:
    """Return the encoding that the values of `tensor` have after `_convert_value` to `dtype`."""
    return tensor.encoding.shift_zero_point(dtype, get_signedness_offset(tensor.dtype, dtype))


def _convert_value(value: Expr, dtype: DType) -> Expr:
    return convert_signedness(value, dtype) if dtype in BYTES and value.dtype in BYTES else cast(value, dtype)


def _sum_windows(builder: Builder, layer: Convolution, factor: int) -> Expr:
    """Return `factor` times the sum, over each window of `layer`, of the inputs minus their zero point.

    The sum is equal for all output channels of a group, so a reduction or a convolution with one output computes it.
    """
    source = layer.input
    window_size = layer.weights.shape[-1 - len(layer.stride) : -1]
    scaled_sum = load_result(I32) * load_constant(factor, I32)
    if layer.groups == 1 and all(extent == 1 for extent in (*window_size, *layer.stride)):
        offset = builder.precompute(make_literal(factor * source.encoding.zero_point, I32) * source.shape[-1])
        return load(builder.reduce("add", cast(load(source), I32), [-1], scaled_sum - offset))
    if is_symbolic(*layer.weights.shape):
        return _reduce_windows(builder, layer, scaled_sum)
    channel_count = 1 if layer.groups == 1 else layer.output.shape[-1]
    convolution = replace(
        layer,
        output=Tensor((*layer.output.shape[:-1], channel_count), Encoding(I32)),
        expression=scaled_sum,
        weights=make_constant(np.ones((channel_count, *layer.weights.shape[1:]), I8)),
        bias=make_constant(np.zeros(channel_count, I32)),
    )
    return load(builder.add(convolution))


def _reduce_windows(builder: Builder, layer: Convolution, epilogue: Expr) -> Expr:
    """Sum the windows of `layer` by a reduction with `epilogue`, since constant ones cannot have a symbolic shape."""
    *positions, output_count = layer.output.shape
    window_shape = layer.weights.shape[1:]
    channel_axis = layer.input.rank - 1
    position_steps = [(0, 1), *enumerate(layer.stride, 1), (channel_axis, window_shape[-1])]
    window_steps = [*enumerate(layer.dilation, 1), (channel_axis, 1)]
    windows = builder.add_strided(layer.input, (*positions, layer.groups, *window_shape), position_steps + window_steps)
    sums = builder.reduce("add", load_centered(windows, I32), range(-len(window_shape), 0), epilogue, keep_axes=False)
    if layer.groups == 1:
        return load(sums)
    group_sums = load(builder.reshape(sums, (*sums.shape, 1)))
    repeated = builder.add_elementwise(group_sums, shape=(*sums.shape, output_count // layer.groups))
    return load(builder.reshape(repeated, layer.output.shape))


def _narrow_weights_to_int8(builder: Builder, layer: Convolution) -> Convolution:
    """Return `layer` with constant weights that fit int8 after their zero point z is subtracted.

    w - z can need nine bits. With m in the middle of the range of the dtype, x (w - z) = x (w - m) + x (m - z).
    """
    weights = layer.weights.values
    zero_point = layer.weights.encoding.zero_point
    if not weights.size or (int(weights.min()) - zero_point >= -128 and int(weights.max()) - zero_point <= 127):
        return layer
    # The direct method adds a few outliers itself, but they could overflow the transforms of Winograd's method.
    may_use_winograd = weights.shape[1:-1] == (3, 3) and layer.stride == (1, 1)
    if not may_use_winograd and find_outliers(layer) is not None:
        return layer
    middle = -get_signedness_offset(weights.dtype, I8)
    centered = make_constant((weights ^ weights.dtype.type(middle)).view(I8))
    correction = _sum_windows(builder, layer, middle - zero_point)
    return replace(layer, expression=layer.expression.add_to_result(correction), weights=centered)


def _remove_zero_points(builder: Builder, layer: Convolution, dtype: DType) -> Convolution:
    """Return `layer` with its run-time weights in `dtype`, for a kernel that sums only the raw products x w.

    The epilogue adds the other terms of (x - a)(w - b) = x w - a w - b (x - a).
    """
    weights = builder.add_elementwise(_convert_value(load(layer.weights), dtype))
    scaled_sum = load_result(I32) * load_constant(-layer.input.encoding.zero_point, I32)
    summed_axes = range(-1 - len(layer.stride), 0)
    totals = builder.reduce("add", cast(load(weights), I32), summed_axes, scaled_sum, keep_axes=False)
    leading_axes = (*layer.weight_batch, 1) if layer.weight_batch else ()
    correction = load(builder.reshape(totals, (*leading_axes, totals.shape[-1])))
    if weight_zero_point := _convert_encoding(layer.weights, dtype).zero_point:
        correction += _sum_windows(builder, layer, -weight_zero_point)
    return replace(layer, expression=layer.expression.add_to_result(correction), weights=weights)


def _pad_input_channels(builder: Builder, layer: Convolution) -> Convolution:
    """Pad each group's channels in the input and the run-time weights of `layer` with zeros to whole dot products."""

    def pad_groups(tensor: Tensor, group_count: int) -> Tensor:
        *leading_axes, channel_count = tensor.shape
        group_size = channel_count // group_count
        missing_count = -group_size % MAX_DOT_PRODUCT_LENGTH
        if not missing_count:
            return tensor
        groups = builder.reshape(tensor, (*leading_axes, group_count, group_size))
        padded = builder.pad(groups, [*[(0, 0)] * tensor.rank, (0, missing_count)], fill=0)
        return builder.reshape(padded, (*leading_axes, math.prod(padded.shape[-2:])))

    return replace(layer, input=pad_groups(layer.input, layer.groups), weights=pad_groups(layer.weights, 1))
