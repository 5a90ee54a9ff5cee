"""Operators that change a tensor's type or quantization."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...graph.expression import Expr, cast, load, load_constant, select, subtract_zero_point
from ...graph.layers import DynamicUpdateSlice, Elementwise
from ...graph.ops import fourier
from ...graph.ops.compressed import CompressedTensor
from ...graph.ops.functions import round_to_even
from ...graph.ops.quantized import encode_real
from ...graph.sizes import is_known_equal
from ...graph.tensor import (
    BOOL,
    C64,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    DType,
    Encoding,
    Quantization,
    Tensor,
    get_limits,
    make_constant,
    require,
    require_shape,
)
from ..compressed_constants import build_compressed_tensor
from ..registry import (
    ALL_TYPES,
    COPYABLE_TYPES,
    QUANTIZED_TYPES,
    REAL_TYPES,
    NodeContext,
    lowers,
    require_per_tensor_scale,
)
from .elementwise import apply_to_real

MIN_COMPRESSED_ELEMENTS = 1024
"""DEQUANTIZE folds a smaller constant to float32 at once."""


def cast_saturating(value: Expr, dtype: DType) -> Expr:
    """Convert the float `value` to the integer type `dtype`, rounding towards zero and saturating. NaN gives 0."""
    low, high = get_limits(dtype)
    is_in_range = (value >= low) & (value < high + 1)
    integer = cast(cast(select(is_in_range, value, value.to_operand(0)), I64 if dtype == I64 else I32), dtype)
    return select(value >= high + 1, integer.to_operand(high), select(value < low, integer.to_operand(low), integer))


def load_channel_scales(encoding: Encoding, x: Tensor) -> Expr:
    """Return the scales of `encoding` as a constant that broadcasts along the quantized axis of `x`."""
    assert encoding.quantization
    scales, axis = encoding.quantization.scales, encoding.quantization.axis
    if len(scales) == 1:
        return load_constant(scales[0], F32)
    require_shape(x.shape[axis:][:1] == (len(scales),), f"{len(scales)} scales do not fit axis {axis} of '{x.name}'")
    return load_constant(np.reshape(scales, (-1, *[1] * (x.rank - 1 - axis))), F32)


@lowers("CAST", types=COPYABLE_TYPES, limits="A cast from complex64 takes the real part")
def cast_(node: NodeContext, x: Tensor) -> Tensor:
    dtype = node.output.dtype
    require(dtype in (*ALL_TYPES, x.dtype), f"unsupported output type {dtype} of '{node.output_name}'")
    if x.dtype == C64 and dtype != C64:
        x = node.builder.add_elementwise(fourier.split_complex(node.builder, x)[0])
    is_float_to_integer = x.dtype == F32 and dtype not in (F32, BOOL)
    value = cast_saturating(load(x), dtype) if is_float_to_integer else cast(load(x), dtype)
    return node.builder.add_elementwise(value, node.output)


@lowers("QUANTIZE", types=(*REAL_TYPES, I32))
def quantize(node: NodeContext, x: Tensor) -> Tensor:
    [source], [target] = node.source.inputs, node.source.outputs
    assert source
    if x.dtype == I32:  # No other operator reads the scale of an int32 tensor, so its `Encoding` has none.
        require(len(source.scales) == 1, f"'{x.name}' has {len(source.scales)} quantization scales, not one")
        x = node.builder.reshape(x, x.shape, Encoding(I32, Quantization(source.scales, source.zero_points[0])))
    elif target.dtype == I32:
        require(
            x.dtype == I16 and len(target.scales) == 1 and target.scales[0] > 0,
            f"the int32 output '{target.name}' needs an int16 input and one positive scale, "
            f"got {x.dtype} and {len(target.scales)} scales",
        )
        require_per_tensor_scale(node, x)
        factor = x.encoding.scale / target.scales[0] * (1 + 2**-40)  # The excess makes ties round away from zero.
        scaled = cast(subtract_zero_point(load(x), x.encoding.zero_point), F64) * factor
        return node.builder.add_elementwise(cast_saturating(round_to_even(scaled) + target.zero_points[0], I32))
    quantization = node.output.quantization
    require(quantization, f"the output '{target.name}' must have a quantized type and a scale")
    if x.dtype == F32 and quantization and len(quantization.scales) > 1:
        unit_scale = Encoding(node.output.dtype, Quantization((1.0,), quantization.zero_point))
        scaled = load(x) / load_channel_scales(node.output, x)
        return node.builder.add_elementwise(encode_real(scaled, unit_scale), node.output)
    return _quantize_only_update(node, x) or apply_to_real(node, lambda x: x, x)


def _quantize_only_update(node: NodeContext, x: Tensor) -> Tensor | None:
    """Return `x` quantized as an update in place, if it is a dequantized cache with one slice updated, or else None."""
    layer = node.builder.get_producer(x)
    if x.dtype != F32 or not isinstance(layer, DynamicUpdateSlice):
        return None
    dequantization = node.builder.get_producer(layer.base)
    if not isinstance(dequantization, Elementwise):
        return None
    stored = encode_real(dequantization.expression, node.output)
    if stored.op != "load" or not is_known_equal(stored.tensors[0].shape, x.shape):
        return None
    update = node.builder.convert(layer.update, node.output)
    return node.builder.add(DynamicUpdateSlice(Tensor(x.shape, node.output), stored.tensors[0], update, layer.origin))


@lowers("DEQUANTIZE", types=(F16, *QUANTIZED_TYPES), compressed_input=0)
def dequantize(node: NodeContext, x: Tensor) -> Tensor:
    [source] = node.source.inputs
    if isinstance(x, CompressedTensor):
        require(not x.is_dequantized, f"'{x.name}' is float32 already")
        return replace(x, is_dequantized=True)
    if source and source.read and x.size >= MIN_COMPRESSED_ELEMENTS:
        return build_compressed_tensor(source, is_dequantized=True)
    if x.dtype == F16:
        return node.builder.add_elementwise(cast(load(x), F32))
    if x.encoding.quantization and len(x.encoding.quantization.scales) > 1:
        centred = subtract_zero_point(load(x), x.encoding.zero_point)
        return node.builder.add_elementwise(centred * load_channel_scales(x.encoding, x))
    require(node.output.dtype == F32, f"'{node.output_name}' is {node.output.dtype}, not float32")
    return apply_to_real(node, lambda x: x, x)


@lowers("DENSIFY", types=(F32, F16, I8), limits="A constant input")
def densify(node: NodeContext, x: Tensor) -> Tensor:
    """Return the values of `x`, which `ModelTensor.read` has already expanded."""
    return make_constant(x.values)
