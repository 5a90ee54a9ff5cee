"""Chooses the accumulator type of a convolution, and whether its bias is the initial value or part of the epilogue."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ....graph.builder import Builder
from ....graph.evaluate import evaluate, is_constant
from ....graph.expression import Expr, cast, load, load_constant, load_result, multiply_add
from ....graph.layers import ConvolutionBase
from ....graph.ops.filters import get_weight_scales
from ....graph.ops.quantized import load_centered
from ....graph.sizes import get_size_bounds, get_size_estimate
from ....graph.tensor import BYTES, F32, F64, I16, I32, I64, Array, DType, Encoding, Tensor, make_constant
from ....kernels.cpu.wide_sums import MAX_INPUT_MAGNITUDE, PRODUCTS_IN_INT32
from .dynamic_range import DynamicQuantization

MIN_POSITIONS_TO_PRECOMPUTE = 128
"""If this many positions share a run-time scale, its products with the per-channel constants get their own layers."""


def add_unpadded_convolution(
    builder: Builder, layer: ConvolutionBase, quantization: DynamicQuantization | None = None
) -> Tensor:
    """Add `layer`, which has no padding, in a form that a kernel takes, and return its output.

    With `quantization`, the input of `layer` is a part of `quantization.quantized`.
    """
    if layer.input.dtype == I16:
        return _add_int16_convolution(builder, layer)
    sums = load_result(I32 if layer.input.dtype in BYTES else F32)
    initial = _make_zero_bias(layer, sums.dtype)
    if quantization:
        initial, sums = _dequantize_sums(builder, layer, quantization)
    elif _can_start_from_bias(layer):
        initial = layer.bias
    else:
        sums = add_bias(layer, sums)
    return builder.add(replace(layer, expression=apply_epilogue(layer, sums), bias=initial))


def add_bias(layer: ConvolutionBase, sums: Expr) -> Expr:
    """Return `sums` plus the bias of `layer`, if it has one. For an int16 input, the addition is in int64."""
    if not layer.has_bias:
        return sums
    dtype = I64 if layer.input.dtype == I16 else sums.dtype
    return cast(sums, dtype) + cast(load(layer.bias), dtype)


def apply_epilogue(layer: ConvolutionBase, sums: Expr) -> Expr:
    """Return the expression of `layer` applied to `sums`, whose dtype may be narrower than that of its result."""

    def rewrite_node(node: Expr) -> Expr | None:
        if node.op != "cast":
            return sums if node.op == "result" else None
        [operand] = node.args
        if (operand.dtype, node.dtype) == (I64, F32):  # Vector units convert int64 only to float64.
            operand = cast(operand, F64)
        return cast(operand, node.dtype)

    return layer.expression.rewrite(rewrite_node)


def _can_start_from_bias(layer: ConvolutionBase) -> bool:
    """Return whether `layer` has a bias that can be packed with its weights, as the accumulators' initial value."""
    return layer.has_bias and layer.bias.data is not None and layer.has_plain_weights


def _make_zero_bias(layer: ConvolutionBase, dtype: DType) -> Tensor:
    """Return zeros in the shape that the kernels take: one for each output with plain weights, otherwise one."""
    return make_constant(np.zeros(layer.weights.shape[0] if layer.has_plain_weights else 1, dtype))


def _get_summed_axes(layer: ConvolutionBase) -> range:
    """Return the axes of the weights of `layer` that each output sums over."""
    return range(1 if layer.stride else layer.weights.rank - 1, layer.weights.rank)


def _count_products(layer: ConvolutionBase) -> int:
    return math.prod(layer.weights.shape[axis] for axis in _get_summed_axes(layer))


def _sum_weights(builder: Builder, layer: ConvolutionBase, dtype: DType) -> Expr:
    """Return each output's sum of weights minus their zero point, which corrects for the input's zero point."""
    weights = layer.weights
    axes = tuple(_get_summed_axes(layer))
    if weights.data is None:
        totals = builder.reduce("add", load_centered(weights, dtype), axes, keep_axes=False)
    else:  # Constant folding would create a wide copy of the weights.
        offset = weights.encoding.zero_point * _count_products(layer)
        totals = make_constant(weights.data.sum(axes, dtype) - dtype.type(offset))
    *batch, output_count = totals.shape
    return load(builder.reshape(totals, (*batch, 1, output_count)) if batch else totals)


def _dequantize_sums(
    builder: Builder, layer: ConvolutionBase, quantization: DynamicQuantization
) -> tuple[Tensor, Expr]:
    """Return the initial int32 sums over an input that is quantized at run time, and the real result with its bias."""
    weight_scales = get_weight_scales(layer.weights, layer.output.shape[-1], is_dense=not layer.stride)
    zero_point, weight_sums = load(quantization.zero_point), _sum_weights(builder, layer, I32)
    offset = cast(zero_point, I32) * weight_sums
    factor = load(quantization.scale) * load_constant(weight_scales, F32)
    elements_per_position = get_size_estimate(quantization.scale.size * quantization.quantized.shape[-1])
    position_count = get_size_estimate(quantization.quantized.size) // max(elements_per_position, 1)
    is_precomputed = position_count >= MIN_POSITIONS_TO_PRECOMPUTE
    if is_precomputed:
        factor = builder.precompute(factor)
    initial = _make_zero_bias(layer, I32)
    if layer.has_plain_weights and is_constant(offset):
        initial = make_constant(-evaluate(offset))
        sums = cast(load_result(I32), F32)
    elif is_precomputed:
        sums = cast(load_result(I32) - builder.precompute(offset), F32)
    elif is_constant(weight_sums):  # A float multiply-add costs half as much as an integer multiplication.
        sums = multiply_add(builder.precompute(-cast(weight_sums, F32)), zero_point, cast(load_result(I32), F32))
    else:
        sums = cast(load_result(I32) - offset, F32)
    return initial, multiply_add(sums, factor, load(layer.bias)) if layer.has_bias else sums * factor


def _add_int16_convolution(builder: Builder, layer: ConvolutionBase) -> Tensor:
    """Add `layer` with exact sums: int32 where the weights prove that this cannot overflow, and otherwise int64."""
    product_count = _count_products(layer)
    zero_point = layer.input.encoding.zero_point
    source = builder.reshape(layer.input, layer.input.shape, Encoding(I16)) if zero_point else layer.input
    initial = _make_zero_bias(layer, I32)

    def load_sums(plane: Tensor) -> Expr:
        return load_result(I32 if _can_sum_in_int32(plane, product_count) else I64)

    low_plane, high_plane = _split_weights(builder, layer.weights)
    terms = []
    if high_plane:
        output = Tensor(layer.output.shape, Encoding(I64))
        shifted = cast(load_sums(high_plane), I64) << 8
        high_layer = replace(layer, output=output, expression=shifted, input=source, weights=high_plane, bias=initial)
        terms.append(load(builder.add(high_layer)))
    if zero_point:
        terms.append(_sum_weights(builder, layer, I64) * -zero_point)
    sums = load_sums(low_plane)
    if terms:
        sums = sum(terms, cast(sums, I64))
    if _can_start_from_bias(layer) and _can_sum_in_int32(low_plane, product_count, layer.bias.values):
        initial = make_constant(layer.bias.values.astype(I32))
    else:
        sums = add_bias(layer, sums)
    expression = apply_epilogue(layer, sums)
    return builder.add(replace(layer, expression=expression, input=source, weights=low_plane, bias=initial))


def _split_weights(builder: Builder, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return `weights` minus their zero point as int16 planes: the low byte and the rest, or whole if 8-bit."""

    def build() -> tuple[Tensor, Tensor | None]:
        centered = load_centered(weights, I32)
        if weights.dtype in BYTES:
            return builder.add_elementwise(cast(centered, I16)), None
        return builder.add_elementwise(cast(centered & 255, I16)), builder.add_elementwise(cast(centered >> 8, I16))

    return builder.memoize((_split_weights, weights), build)


def _can_sum_in_int32(plane: Tensor, product_count: int, initial: Array | int = 0) -> bool:
    """Return whether `initial` plus each output's `product_count` products with `plane` fits int32 for any input."""
    if plane.data is None or not plane.size:
        return get_size_bounds(product_count)[1] <= PRODUCTS_IN_INT32
    magnitudes = np.abs(plane.data).reshape(-1, product_count).sum(axis=1, dtype=float)
    return bool((magnitudes * MAX_INPUT_MAGNITUDE + np.abs(np.asarray(initial, float)) < 2**31).all())
