"""Rewrites dense layers and ordinary, depthwise and transposed convolutions to the forms that the CPU kernels take."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import TypeVar

from ....graph.builder import Builder
from ....graph.expression import cast, load, load_result
from ....graph.layers import Convolution, ConvolutionBase, Depthwise, InsertSlices, TransposedConvolution
from ....graph.ops.compressed import CompressedTensor
from ....graph.ops.filters import compute_transposed_padding, divide_channels, is_dynamic_range
from ....graph.ops.quantized import load_centered
from ....graph.ops.window import Window, extract_windows, pad_for_window
from ....graph.sizes import get_size_estimate, is_known_equal, symbolic_max
from ....graph.tensor import BYTES, F32, I16, I32, I64, Tensor, ceil_div, get_limits
from ....kernels.cpu.wide_sums import PRODUCTS_IN_INT32
from .accumulators import add_bias, add_unpadded_convolution, apply_epilogue
from .borders import Region, build_regions, split_dilated_window, split_graph_input
from .dynamic_range import DynamicQuantization, add_compressed_dense, dequantize_weights, quantize_dynamically

_Layer = TypeVar("_Layer", bound=ConvolutionBase)

MAX_UNROLLED_TAPS = 256
"""The depthwise kernel unrolls its window, so a larger window runs as a reduction."""
MAX_FLOAT_PRODUCTS = 16
"""A dynamic-range convolution with at most this many products per output is cheaper in float32 than quantized."""
BLOCK_MULTIPLE = 16
"""Every micro-kernel takes a whole number of steps over a quantization block whose size is a multiple of this."""


def legalize_convolution(builder: Builder, layer: Convolution) -> Tensor:
    """Add the layers that compute the convolution or dense `layer`, and return their output."""
    if isinstance(layer.weights, CompressedTensor):
        if layer.weights.block % BLOCK_MULTIPLE == 0:
            return add_compressed_dense(builder, layer, layer.weights)
        source = layer.input if layer.input.dtype == F32 else builder.add_elementwise(cast(load(layer.input), F32))
        layer = replace(layer, input=source, weights=layer.weights.decompressed)
    if not layer.stride:
        source, quantization = _quantize_input(builder, layer, first_axis=layer.input.rank - 1)
        return add_unpadded_convolution(builder, replace(layer, input=source), quantization)
    window = _get_window(layer)
    if not layer.required_method:
        product_count = get_size_estimate(math.prod(layer.weights.shape[1:]))
        if is_dynamic_range(layer.input, layer.weights) and product_count <= MAX_FLOAT_PRODUCTS:
            layer = replace(layer, weights=dequantize_weights(builder, layer.weights))
        if regions := split_dilated_window(layer.input, layer.weights, window):
            source, quantization = _quantize_input(builder, layer, first_axis=1)
            return _add_regions(builder, replace(layer, input=source), regions, quantization)
    layer = _pad_input(builder, layer)
    source, quantization = _quantize_input(builder, layer, first_axis=1)
    return add_unpadded_convolution(builder, replace(layer, input=source), quantization)


def legalize_depthwise(builder: Builder, layer: Depthwise) -> Tensor:
    """Add the layers that compute the depthwise convolution `layer`, and return their output."""
    source, weights = layer.input, layer.weights
    is_generic = layer.required_method == "generic"
    if is_dynamic_range(source, weights):  # Quantizing the input would cost more than it saves.
        weights = dequantize_weights(builder, weights)
    if is_known_equal(source.shape[-1], 1) and not is_generic:
        weights = builder.reshape(weights, (*weights.shape, 1))
        operands = (source, weights, layer.bias, layer.stride, layer.dilation)
        return legalize_convolution(
            builder, Convolution(layer.output, layer.expression, *operands, padding=layer.padding)
        )
    multiplier, _ = divide_channels(weights.shape[0], source.shape[-1])
    if multiplier > 1:  # The kernel has one output for each input channel, so the channels are repeated.
        channels = load(builder.reshape(source, (*source.shape, 1)))
        repeated = builder.add_elementwise(channels, source.encoding, (*source.shape, multiplier))
        source = builder.reshape(repeated, (*source.shape[:-1], weights.shape[0]))
    layer = replace(layer, input=source, weights=weights)
    window = _get_window(layer)
    # The depthwise kernel has no 64-bit totals.
    max_taps = PRODUCTS_IN_INT32 if source.dtype == I16 else MAX_UNROLLED_TAPS
    if is_generic or weights.data is None or math.prod(window.size) > max_taps:
        return _add_depthwise_reduction(builder, layer)
    if regions := split_dilated_window(source, weights, window) or split_graph_input(builder, source, window):
        return _add_regions(builder, layer, regions)
    return add_unpadded_convolution(builder, _pad_input(builder, layer))


def legalize_transposed_convolution(builder: Builder, layer: TransposedConvolution) -> Tensor:
    """Add the layers that compute `layer`, and return their output.

    The outputs at one offset within the stride all use the same taps, so each offset is an ordinary convolution.
    """
    extents, sizes, strides = layer.output.shape[1:-1], layer.weights.shape[1:-1], layer.stride
    crops = [before for before, _ in layer.padding]
    input_padding, weight_padding = compute_transposed_padding(layer)
    padded_input = builder.pad(layer.input, input_padding)
    padded_weights = builder.pad(layer.weights, weight_padding)
    padded_input, quantization = _quantize_input(builder, replace(layer, input=padded_input), first_axis=1)

    outputs, origins = [], []
    ones = (1,) * len(strides)
    for offsets in product(*(range(min(stride, extent)) for stride, extent in zip(strides, extents))):
        source, weights = padded_input, padded_weights
        counts = [ceil_div(extent - offset, stride) for extent, offset, stride in zip(extents, offsets, strides)]
        for axis, stride in enumerate(strides):
            last_input, first_tap = divmod(offsets[axis] + crops[axis], stride)
            tap_count = symbolic_max(ceil_div(sizes[axis] - first_tap, stride), 1)
            weights = builder.slice_along(weights, 1 + axis, first_tap + (tap_count - 1) * stride, tap_count, -stride)
            first_input = last_input + ceil_div(sizes[axis], stride) - tap_count
            source = builder.slice_along(source, 1 + axis, first_input, counts[axis] + tap_count - 1)
        output = Tensor((layer.output.shape[0], *counts, layer.output.shape[-1]), layer.output.encoding)
        convolution = Convolution(output, layer.expression, source, weights, layer.bias, ones, ones)
        outputs.append(add_unpadded_convolution(builder, convolution, quantization))
        origins.append((0, *offsets, 0))
    return builder.add(InsertSlices(layer.output, tuple(outputs), tuple(origins), (1, *strides, 1)))


def _get_window(layer: ConvolutionBase) -> Window:
    size = layer.weights.shape[1 : 1 + len(layer.stride)]
    return Window(size, layer.stride, layer.dilation, is_same_padding=False, explicit_padding=layer.padding)


def _pad_input(builder: Builder, layer: _Layer) -> _Layer:
    """Return `layer` with its padding moved to a layer of its own."""
    if not layer.padding:
        return layer
    return replace(layer, input=pad_for_window(builder, layer.input, _get_window(layer)), padding=())


def _quantize_input(
    builder: Builder, layer: ConvolutionBase, first_axis: int
) -> tuple[Tensor, DynamicQuantization | None]:
    """Return the input for the kernel of `layer`, and its quantization over the axes from `first_axis` if dynamic."""
    if not is_dynamic_range(layer.input, layer.weights):
        return layer.input, None
    quantization = quantize_dynamically(builder, layer.input, range(first_axis, layer.input.rank))
    return quantization.quantized, quantization


def _add_regions(
    builder: Builder, layer: ConvolutionBase, regions: list[Region], quantization: DynamicQuantization | None = None
) -> Tensor:
    """Add one unpadded copy of `layer` for each of `regions`, and return the assembled output."""

    def build_region(region: Region, source: Tensor, _: Window) -> Tensor:
        weights = layer.weights
        for axis, segment in enumerate(region, 1):
            weights = builder.slice_along(weights, axis, segment.taps.start, len(segment.taps))
        shape = (source.shape[0], *(len(segment.outputs) for segment in region), weights.shape[0])
        output = Tensor(shape, layer.output.encoding)
        unpadded = replace(layer, output=output, input=source, weights=weights, padding=())
        return add_unpadded_convolution(builder, unpadded, quantization)

    return build_regions(builder, layer.input, _get_window(layer), regions, build_region)


def _add_depthwise_reduction(builder: Builder, layer: Depthwise) -> Tensor:
    """Add `layer` as a reduction over the windows of its input, and return its output."""
    window = _get_window(layer)
    windows = extract_windows(builder, layer.input, window, output_extents=layer.output.shape[1:-1])
    weights = builder.transpose(layer.weights, (1, 2, 0))
    if layer.input.dtype == F32:
        term = load(windows) * load(weights)
    else:
        max_product = _get_max_magnitude(windows) * _get_max_magnitude(weights)
        dtype = I32 if layer.input.dtype in BYTES or math.prod(window.size) * max_product < 2**31 else I64
        term = load_centered(windows, dtype) * load_centered(weights, dtype)
    expression = apply_epilogue(layer, add_bias(layer, load_result(term.dtype)))
    return builder.reduce("add", term, window.axes, expression, layer.output.encoding, keep_axes=False)


def _get_max_magnitude(tensor: Tensor) -> int:
    """Return the largest possible magnitude of a value of `tensor` minus its zero point."""
    return int(max(abs(limit - tensor.encoding.zero_point) for limit in get_limits(tensor.dtype)))
