"""Dense layers and batched matrix products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.expression import cast, load, load_constant
from ...graph.ops import filters
from ...graph.ops.block_quantization import round_to_scaled_int4
from ...graph.ops.compressed import CompressedTensor
from ...graph.ops.compressed_dense import build_compressed_dense
from ...graph.ops.filters import EpilogueSpec, apply_real_epilogue
from ...graph.ops.hadamard import MAX_DENSE_SIZE, build_hadamard_transform, find_hadamard_scale
from ...graph.tensor import F32, I8, I16, I32, U8, Encoding, Tensor, require, require_shape
from ..compressed_constants import build_compressed_tensor
from ..registry import NodeContext, lowers, parse_flexbuffers_map, require_per_tensor_scale, require_rank, require_type
from .convolutions import WEIGHT_LIMITS, make_epilogue, transpose_weights

_QUANT_SPEC_ZERO_POINTS = {"int2_fp32_int4_e8m0_drq": 0.0, "cint2_fp32_int4_e8m0_drq": -0.5}
"""The zero point of the int2 weights, for each name that a `quant_spec` may have."""
_QUANT_SPEC_BLOCK_SIZE = 32
_FLOAT_SUMS = EpilogueSpec(None, Encoding(F32))


@lowers(
    "FULLY_CONNECTED",
    "activation weights_format keep_axes:?",
    limits=f"{WEIGHT_LIMITS}; int8 may have a float32 output; constant weights may be int4, int2 or blockwise; "
    f"a `quant_spec` is {' or '.join(f'`{name}`' for name in _QUANT_SPEC_ZERO_POINTS)}",
    compressed_input=1,
)
def fully_connected(node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank(2, weights)
    require(node.options.weights_format == 0, f"the weights '{weights.name}' are in the unsupported shuffled format")
    if node.options.keep_axes:
        return _multiply_rows(node, x, weights, bias)
    # If the rows already lie along the last axis, `x` keeps its other axes, and so need not be contiguous.
    rows = x if x.shape[-1:] == weights.shape[1:] else node.builder.reshape(x, (-1, weights.shape[1]))
    return node.builder.reshape(_multiply_rows(node, rows, weights, bias), (-1, weights.shape[0]))


def _multiply_rows(node: NodeContext, rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Lower FULLY_CONNECTED for `rows`, whose last axis is the depth."""
    builder, source = node.builder, node.source.inputs[1]
    assert source
    if node.source.quant_spec:
        rows, weights = _apply_quant_spec(node, rows, weights)
    if isinstance(weights, CompressedTensor):
        if source.block_shape:
            return build_compressed_dense(builder, rows, weights, _make_blockwise_epilogue(node, rows, bias))
        # The host's builtin kernels ignore such zero points, and XNNPACK rejects them.
        require(
            weights.is_dequantized or not weights.zero_points.any(), f"the weights '{weights.name}' have zero points"
        )
        return build_compressed_dense(builder, rows, weights, make_epilogue(node, rows, weights, bias))
    epilogue = make_epilogue(node, rows, weights, bias, {U8: [I16], I8: [F32]}.get(rows.dtype, []))
    if rows.dtype == I8 and node.output.dtype == F32:  # The bias is then a float too.
        require(not weights.encoding.zero_point, f"the weights '{weights.name}' have zero points")
        return apply_real_epilogue(builder, load(filters.build_dense(builder, rows, weights, _FLOAT_SUMS)), epilogue)
    # The quantizer's recipes write a Hadamard rotation as a dense layer.
    is_large_float_constant = weights.dtype == F32 and weights.data is not None and len(weights.data) > MAX_DENSE_SIZE
    if is_large_float_constant and (scale := find_hadamard_scale(weights.values)):
        filters.require_same_depth(rows, weights)
        rotated = build_hadamard_transform(builder, rows, weights.shape[0], scale)
        return apply_real_epilogue(builder, load(rotated), epilogue)
    return filters.build_dense(builder, rows, weights, epilogue)


def _apply_quant_spec(node: NodeContext, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float32 operands whose plain product is what the `quant_spec` of `node` defines."""
    spec: dict[str, Any] = parse_flexbuffers_map(node.source.quant_spec, "the quant_spec")
    name, dilation = spec.get("spec"), spec.get("act_dilation")
    require(isinstance(name, str) and name in _QUANT_SPEC_ZERO_POINTS, f"the quant_spec {name!r} is not supported")
    require(
        isinstance(dilation, int | float) and 0 <= dilation < math.inf,
        f"act_dilation must be finite and non-negative, got {dilation!r}",
    )
    source = node.source.inputs[1]
    assert source
    require_type(rows, F32)
    require(
        source.read
        and source.type_name == "int2"
        and not (source.is_sparse or any(source.zero_points) or source.quantized_axis)
        and len(source.scales) == weights.shape[0]
        and weights.shape[1] % _QUANT_SPEC_BLOCK_SIZE == 0,
        f"its quant_spec needs '{weights.name}' to be a dense int2 constant with a scale for each output, "
        f"no zero points, and a depth that {_QUANT_SPEC_BLOCK_SIZE} divides",
    )
    filters.require_same_depth(rows, weights)
    zero_points = np.array(_QUANT_SPEC_ZERO_POINTS[spec["spec"]], F32)
    return (
        round_to_scaled_int4(node.builder, rows, _QUANT_SPEC_BLOCK_SIZE, spec["act_dilation"]),
        replace(build_compressed_tensor(source, is_dequantized=True), zero_points=zero_points),
    )


def _make_blockwise_epilogue(node: NodeContext, x: Tensor, bias: Tensor | None) -> EpilogueSpec:
    """Validate the types of a product whose weights have a `block_shape`. Return its epilogue, with a float32 bias."""
    require_type(x, F32, I8)
    require_per_tensor_scale(node, x)
    output_type = node.output.dtype
    require(output_type in (F32, x.dtype), f"unsupported output type {output_type} for input type {x.dtype}")
    if bias and output_type == I8:  # The products have no common scale, so the bias has its own.
        source = node.source.inputs[2]
        assert source
        require_type(bias, I32)
        require(
            len(source.scales) in (1, bias.size) and not any(source.zero_points),
            f"the bias '{bias.name}' needs one scale or one for each output, and no zero points",
        )
        stored = cast(load(node.builder.reshape(bias, [bias.size])), F32)
        bias = node.builder.add_elementwise(stored * load_constant(source.scales, F32))
    if hasattr(node.options, "activation"):
        return EpilogueSpec(bias, node.output, node.activation_bounds)
    return EpilogueSpec(bias, node.output)


@lowers(
    "BATCH_MATMUL",
    "transpose_x:? transpose_y:?",
    (F32, I8, I16),
    limits=f"{WEIGHT_LIMITS}, with per-tensor or per-channel scales; int8 may have an int32 or float32 output, "
    "and a constant right operand with a `block_shape`",
    compressed_input=1,
)
def batch_matmul(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
    require_shape(
        min(x.rank, y.rank) >= 2, f"'{x.name}' and '{y.name}' must have rank 2 or more, got {x.rank} and {y.rank}"
    )

    def transpose_matrices(operand: Tensor) -> Tensor:
        return transpose_weights(node, operand, (*range(operand.rank - 2), operand.rank - 1, operand.rank - 2))

    if isinstance(y, CompressedTensor):
        source = node.source.inputs[1]
        assert source
        if source.block_shape:
            require_type(x, I8)
            weights = y if node.options.transpose_y else build_compressed_tensor(source, is_transposed=True)
            epilogue = _make_blockwise_epilogue(node, x, None)
            rows = transpose_matrices(x) if node.options.transpose_x else x
            return build_compressed_dense(node.builder, rows, weights, epilogue)
        require(y.is_dequantized, f"'{y.name}' has blockwise quantization or per-channel zero points")
        y = y.decompressed
    epilogue = make_epilogue(node, x, y, None, [I32, F32] if x.dtype == I8 else [])
    if node.output.dtype == I32:  # The reference then multiplies the stored values.
        x, y = (node.builder.reshape(operand, operand.shape, Encoding(operand.dtype)) for operand in (x, y))
    if node.options.transpose_x:
        x = transpose_matrices(x)
    if not node.options.transpose_y:  # A dense layer's weights have a row for each output.
        y = transpose_matrices(y)
    return filters.build_dense(node.builder, x, y, epilogue)
