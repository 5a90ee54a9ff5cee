"""Dense layers whose weights are a `CompressedTensor`, for float32 and for quantized int8 inputs."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..builder import Builder
from ..expression import Expr, load, load_constant, load_result
from ..layers import Convolution
from ..tensor import F16, F32, I8, U8, Encoding, Quantization, Tensor, WidenedFloat16, make_constant
from .compressed import CompressedTensor, sum_scaled_rows
from .filters import EpilogueSpec, apply_real_epilogue, build_dense, create_convolution_layer, require_same_depth

_FLOAT32 = Encoding(F32)
_PLAIN_SUMS = EpilogueSpec(None, _FLOAT32)


def build_compressed_dense(
    builder: Builder, source: Tensor, weights: CompressedTensor, epilogue: EpilogueSpec
) -> Tensor:
    """Multiply `source` [batch..., rows, inputs] by `weights` [batch..., outputs, inputs]. A bias is float32.

    The weights stay compressed if they are one row-wise matrix.
    """
    require_same_depth(source, weights)
    if weights.rank > 2 and math.prod(weights.shape[:-2]) == 1:
        source = builder.reshape(source, (1,) * (weights.rank - source.rank) + source.shape)
        weights = weights.to_matrix(weights.rank - 1)
    if not weights.is_rowwise:
        sums = build_dense(builder, builder.convert(source, _FLOAT32), weights.decompressed, _PLAIN_SUMS)
        return apply_real_epilogue(builder, load(sums), epilogue)
    if weights.is_dequantized and weights.zero_points.shape[-1:] in ((), (1,)):
        return _add_dense_layer(builder, source, weights, epilogue)
    if weights.values.dtype == U8:
        weights = replace(weights, data=(weights.values ^ 0x80).view(I8), zero_points=weights.zero_points - 128)
    if weights.block and source.dtype == F32 and not weights.zero_points.any():
        return _add_dense_layer(builder, source, weights, epilogue)
    products = _multiply_symmetric(builder, source, replace(weights, zero_points=np.zeros((), F32)))
    if weights.zero_points.any():
        products -= _multiply_zero_points(builder, source, weights)
    return apply_real_epilogue(builder, products, epilogue)


def _add_dense_layer(builder: Builder, source: Tensor, weights: CompressedTensor, epilogue: EpilogueSpec) -> Tensor:
    shape = (*source.shape[:-1], weights.shape[0])
    return builder.add(create_convolution_layer(builder, Convolution, source, weights, shape, epilogue))


def _multiply_symmetric(builder: Builder, source: Tensor, weights: CompressedTensor) -> Expr:
    """Return the real product of `source` and the int8 `weights`, which have no zero points."""
    if not weights.block and not weights.is_dequantized:
        per_channel = make_constant(weights.values, Quantization(weights.scales))
        return load(build_dense(builder, source, per_channel, _PLAIN_SUMS))
    if source.dtype == F32:
        return load(_add_dense_layer(builder, source, weights, _PLAIN_SUMS))
    offsets = load_constant(source.encoding.zero_point * sum_scaled_rows(weights.values, weights.scales), F32)
    expression = (load_result(F32) - offsets) * source.encoding.scale
    stored = builder.reshape(source, source.shape, Encoding(I8, Quantization((1.0,))))
    output = Tensor((*source.shape[:-1], weights.shape[0]), _FLOAT32)
    return load(builder.add(Convolution(output, expression, stored, weights, make_constant(np.zeros((), F32)), (), ())))


def _multiply_zero_points(builder: Builder, source: Tensor, weights: CompressedTensor) -> Expr:
    """Return the part of the product that the zero points of `weights` remove.

    That is a small product with the sum of each block of `source`. Those sums come from a dense layer too, so that a
    backend that quantizes `source` gives both terms the same rounding errors, which then cancel.
    """
    output_count, depth = weights.shape
    block_count = depth // (weights.block or depth)
    membership = np.repeat(np.eye(block_count, dtype=I8), depth // block_count, axis=1)
    summing_weights = CompressedTensor(
        membership.shape,
        _FLOAT32,
        membership,
        scales=np.ones((), F32),
        zero_points=np.zeros((), F32),
        is_dequantized=weights.is_dequantized,
    )
    block_sums = builder.add_elementwise(_multiply_symmetric(builder, source, summing_weights))
    offsets = np.broadcast_to(weights.zero_points * weights.scales.astype(F32), (output_count, block_count)).copy()
    with np.errstate(over="ignore"):
        tensor_type = WidenedFloat16 if np.array_equal(offsets.astype(F16), offsets) else Tensor
    return load(build_dense(builder, block_sums, tensor_type(offsets.shape, _FLOAT32, offsets), _PLAIN_SUMS))
