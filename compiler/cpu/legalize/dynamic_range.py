"""Dynamic-range quantization: float activations are quantized at run time, so that int8 kernels can be used."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from ....graph.builder import Builder
from ....graph.expression import (
    Expr,
    bitcast,
    cast,
    clamp,
    get_literal_value,
    load,
    load_constant,
    load_result,
    make_literal,
    maximum,
    multiply_add,
    subtract_zero_point,
    take,
)
from ....graph.layers import Computation, Convolution, Elementwise, InsertSlices, Layer, Rearrangement, Reduce
from ....graph.ops.compressed import CompressedTensor, sum_scaled_rows
from ....graph.ops.filters import get_weight_scales
from ....graph.ops.functions import ROUNDING_BIAS, round_to_even
from ....graph.sizes import get_size_estimate, is_known_equal
from ....graph.tensor import F16, F32, I8, I16, I32, U8, Encoding, Quantization, Tensor, make_constant

MIN_ELEMENTS_FOR_ROW_RANGES = 16384
"""From this size, an image's range is first reduced per row, which can run in parallel and in the producer's bands."""
MIN_ELEMENTS_FOR_SLICE_RANGES = 2**17
"""From this size, a concatenation's range comes from its slices, each of which is read while it is in the cache."""
MIN_SCALE = 1e-36
"""A smaller scale is inverted as if it had this value, so that its reciprocal is finite."""
_QUANTIZED = Encoding(I8, Quantization((1.0,)))


@dataclass(frozen=True)
class DynamicQuantization:
    """A float tensor that is quantized at run time: real = (quantized - zero_point) * scale."""

    quantized: Tensor
    scale: Tensor
    zero_point: Tensor


def dequantize_weights(builder: Builder, weights: Tensor) -> Tensor:
    """Return the quantized `weights` [outputs, ...] in float32."""
    scales = get_weight_scales(weights, weights.shape[0]).reshape(-1, *[1] * (weights.rank - 1))
    centered = subtract_zero_point(load(weights), weights.encoding.zero_point)
    return builder.add_elementwise(centered * load_constant(scales, F32))


def quantize_dynamically(builder: Builder, source: Tensor, axes: range) -> DynamicQuantization:
    """Map the range of `source` along `axes`, including zero, to int8. No host kernel quantizes more finely.

    `axes` must end with the last axis.
    """

    def build() -> DynamicQuantization:
        producer = builder.get_producer(source)
        if isinstance(producer, InsertSlices) and _is_zero_padding(producer, axes):
            # Zeros do not change the range, so the quantized values are padded instead of the floats.
            unpadded = quantize_dynamically(builder, producer.slices[0], axes)
            fill = cast(cast(load(unpadded.zero_point), I32), I8)
            output = Tensor(source.shape, _QUANTIZED)
            padded = builder.add(replace(producer, output=output, slices=(unpadded.quantized,), fill=fill))
            return replace(unpadded, quantized=padded)
        scale, zero_point = _add_parameters(builder, source, axes)
        return DynamicQuantization(_quantize_tensor(builder, source, axes, scale, zero_point), scale, zero_point)

    return builder.memoize((DynamicQuantization, source, axes), build)


def _add_parameters(builder: Builder, source: Tensor, axes: range) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero point for `source`. The zero point is a constant if no value can be negative."""
    if _is_nonnegative(builder, source):
        maxima = builder.reduce("maximum", load(source), axes[1:]) if _has_row_ranges(source, axes) else source
        scale = builder.reduce("maximum", load(maxima), axes, maximum(load_result(F32), 0) * (1 / 255))
        return scale, make_constant(np.array(-128, F32))
    extremes = _add_extremes(builder, source, axes)
    highest, negated_lowest = (take(extremes, {axes[-1]: make_literal(index, I32)}) for index in range(2))
    shape = (*extremes.shape[:-1], 1)
    step = (highest + negated_lowest) * (1 / 255)
    zero_point = round_to_even(negated_lowest * _invert_scale(step)) - 128
    return builder.add_elementwise(step, shape=shape), builder.add_elementwise(zero_point, shape=shape)


def _add_extremes(builder: Builder, source: Tensor, axes: range) -> Tensor:
    """Return the maximum and the negated minimum of `source` and zero over `axes`, as a last axis of two elements."""

    def add_reduction(reduced_axes: range, expression: Expr) -> Tensor:
        shape = (*(1 if axis in reduced_axes else extent for axis, extent in enumerate(source.shape[:-1])), 2)
        output = Tensor(shape, Encoding(F32))
        return builder.add(Reduce(output, expression, "extremes", load(source), source.shape, tuple(reduced_axes)))

    def build() -> Tensor:
        producer = builder.get_producer(source)
        if original := _find_upsampled_tensor(producer, axes):
            return _add_extremes(builder, original, axes)
        slices = _find_concatenated_slices(producer, axes)
        is_large = get_size_estimate(source.size) >= MIN_ELEMENTS_FOR_SLICE_RANGES
        if slices and (is_large or _has_upsampled_slice(builder, slices, axes)):
            slice_extremes = (load(_add_extremes(builder, part, axes)) for part in slices)
            return builder.add_elementwise(reduce(maximum, slice_extremes))
        with_zero = maximum(load_result(F32), 0)
        if _has_row_ranges(source, axes):
            return builder.reduce("maximum", load(add_reduction(axes[1:], load_result(F32))), axes[:1], with_zero)
        return add_reduction(axes, with_zero)

    return builder.memoize((_add_extremes, source, axes), build)


def _quantize_tensor(builder: Builder, source: Tensor, axes: range, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Return `source` as int8. An upsampled tensor is quantized first, and then upsampled."""
    producer = builder.get_producer(source)
    output = Tensor(source.shape, _QUANTIZED)
    if isinstance(producer, Elementwise) and (original := _find_upsampled_tensor(producer, axes)):
        quantized = _quantize_tensor(builder, original, axes, scale, zero_point)
        return builder.add(Elementwise(output, replace(producer.expression, tensor=quantized, dtype=I8)))
    slices = _find_concatenated_slices(producer, axes)
    if isinstance(producer, InsertSlices) and _has_upsampled_slice(builder, slices, axes):
        slices = tuple(_quantize_tensor(builder, part, axes, scale, zero_point) for part in slices)
        return builder.add(replace(producer, output=output, slices=slices))
    # One operation scales, adds the zero point, and rounds into the low bits. At a tie the integer can be 128.
    biased = multiply_add(load(source), _invert_scale(load(scale)), load(zero_point) + ROUNDING_BIAS)
    return builder.add_elementwise(cast(clamp(cast(bitcast(biased, I32), I16), -128, 127), I8), _QUANTIZED)


def _invert_scale(scale: Expr) -> Expr:
    return 1 / maximum(scale, MIN_SCALE)


def _has_row_ranges(source: Tensor, axes: range) -> bool:
    return len(axes) > 2 and get_size_estimate(source.size) >= MIN_ELEMENTS_FOR_ROW_RANGES


def _is_nonnegative(builder: Builder, tensor: Tensor) -> bool:
    """Return whether `tensor` is the result of a ReLU, or of another clamp to a range without negative values."""
    producer = builder.get_producer(tensor)
    if isinstance(producer, Rearrangement):
        return _is_nonnegative(builder, producer.input)
    if not isinstance(producer, Computation):
        return False
    node = producer.expression
    while node.op in ("minimum", "maximum") and node.args[1].op == "literal" and get_literal_value(node.args[1]) >= 0:
        if node.op == "maximum":
            return True
        node = node.args[0]
    return False


def _find_upsampled_tensor(layer: Layer | None, axes: range) -> Tensor | None:
    """Return the tensor of which `layer` repeats every element along `axes`, as a nearest-neighbor upsampling does."""
    if not isinstance(layer, Elementwise) or layer.expression.op != "take":
        return None
    original = layer.expression.tensor
    assert original
    if original.rank != layer.output.rank or not is_known_equal(
        original.shape[: axes[0]], layer.output.shape[: axes[0]]
    ):
        return None
    for axis, index in zip(layer.expression.params, layer.expression.args):
        indices = index.tensors[0].data if index.op == "load" else None
        if axis not in axes or indices is None or indices.ndim < original.rank - axis:
            return None
        varies_along_axis = indices.size == indices.shape[axis - original.rank]
        if not varies_along_axis or not is_known_equal(len(set(indices.flat)), original.shape[axis]):
            return None
    return original


def _find_concatenated_slices(layer: Layer | None, axes: range) -> tuple[Tensor, ...]:
    """Return the slices of `layer` if it concatenates them along `axes`, and otherwise an empty tuple."""
    if isinstance(layer, InsertSlices) and not layer.fill and _is_insertion_along(layer, axes):
        return layer.slices
    return ()


def _has_upsampled_slice(builder: Builder, slices: tuple[Tensor, ...], axes: range) -> bool:
    return any(_find_upsampled_tensor(builder.get_producer(part), axes) for part in slices)


def add_compressed_dense(builder: Builder, layer: Convolution, weights: CompressedTensor) -> Tensor:
    """Add the dense `layer` with its compressed `weights` as plain int8 or float16, and return its output."""
    source = layer.input
    output_count = weights.shape[0]
    values = weights.values
    zero_points = weights.zero_points.ravel().astype(F32)
    if values.dtype == U8:
        values = (values ^ 0x80).view(I8)
        zero_points = zero_points - 128
    sums = load_result(F32)
    if not weights.block and values.dtype != F16:
        sums *= load_constant(weights.scales.ravel(), F32)
    if not weights.is_dequantized and source.dtype == F32:
        quantization = quantize_dynamically(builder, source, range(source.rank - 1, source.rank))
        row_totals = load_constant(sum_scaled_rows(values, weights.scales), F32)
        source = quantization.quantized
        sums = (sums - load(quantization.zero_point) * row_totals) * load(quantization.scale)
    if layer.has_bias:
        sums += load(layer.bias)
    legalized = replace(
        layer,
        expression=layer.expression.substitute_result(sums),
        input=source,
        weights=make_constant(values),
        bias=make_constant(np.zeros(output_count, F32)),
        block_scales=make_constant(weights.scales) if weights.block else None,
        zero_points=make_constant(np.broadcast_to(zero_points, output_count)) if zero_points.any() else None,
    )
    return builder.add(legalized)


def _is_zero_padding(layer: InsertSlices, axes: range) -> bool:
    """Return whether `layer` pads with zeros, and only along `axes`."""
    is_zero = layer.fill is not None and layer.fill.op == "literal" and get_literal_value(layer.fill) == 0
    return is_zero and _is_insertion_along(layer, axes)


def _is_insertion_along(layer: InsertSlices, axes: range) -> bool:
    """Return whether the slices of `layer` differ from its output only along `axes`."""
    return all(is_known_equal(part.shape[: axes[0]], layer.output.shape[: axes[0]]) for part in layer.slices)
