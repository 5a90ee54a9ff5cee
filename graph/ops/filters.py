"""Convolutions and dense layers, for every supported pair of activation and weight types."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ..builder import Builder, are_non_negative, broadcast_shapes, compute_padded_shape, infer_shape
from ..expression import Expr, cast, clamp, load, load_constant, load_result, quantize
from ..layers import Convolution, ConvolutionBase, Depthwise, Padding, TransposedConvolution
from ..sizes import is_known_equal, symbolic_max
from ..tensor import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    Array,
    DType,
    Encoding,
    Shape,
    Tensor,
    ceil_div,
    make_constant,
    require,
    require_shape,
    require_storable,
)
from .fixed_point import compute_short_multiplier
from .quantized import UNBOUNDED, ClampBounds, clamp_stored, encode_real
from .window import Window, extract_windows, get_layer_padding

WEIGHT_TYPES = {F32: (F32, I8), I8: (I8,), U8: (U8,), I16: (I8, I16)}
"""The supported weight dtypes for each activation dtype."""
_BIAS_TYPES = {F32: (F32,), I8: (I32,), U8: (I32,), I16: (I64, I32)}
"""The supported bias dtypes for each activation dtype. The first is the dtype of the layer's result."""
MAX_TRANSPOSED_STRIDE_PRODUCT = 4096
"""A backend may compile one convolution for each output offset within the stride of a transposed convolution."""


@dataclass(frozen=True)
class EpilogueSpec:
    """The bias, output encoding and real clamp bounds to apply to the sums of a convolution or dense layer."""

    bias: Tensor | None
    encoding: Encoding
    bounds: ClampBounds = UNBOUNDED


def build_convolution(
    builder: Builder, source: Tensor, weights: Tensor, window: Window, epilogue: EpilogueSpec, method: str = ""
) -> Tensor:
    """Convolve `source` with `weights` [outputs, window..., inputs]. Fewer inputs than channels imply groups.

    A non-empty `method` is a user's hint, which the backend must follow.
    """
    shape = _infer_convolution_shape(source, weights, window)
    padding = get_layer_padding(source, window)
    layer = create_convolution_layer(builder, Convolution, source, weights, shape, epilogue, window, padding)
    if method.startswith("winograd"):
        assert isinstance(layer, Convolution)
        reason = get_winograd_unsupported_reason(layer)
        require(not reason, f"Winograd's method cannot apply: {reason}")
    return builder.add(replace(layer, required_method=method))


def get_winograd_unsupported_reason(layer: Convolution) -> str:
    """Return why Winograd's method cannot compute `layer`, or "" if it can."""
    if layer.input.dtype.kind != "f" or layer.weights.dtype.kind != "f" or not layer.has_plain_weights:
        return "it needs float activations and constant weights"
    if layer.weights.shape[1:-1] != (3, 3) or set(layer.stride + layer.dilation) != {1} or layer.groups != 1:
        return "it needs a 3x3 window with no stride, dilation or groups"
    return ""


def build_gemm_convolution(
    builder: Builder, source: Tensor, weights: Tensor, window: Window, epilogue: EpilogueSpec
) -> Tensor:
    """Convolve by im2col: copy each window of `source` into a matrix row, and multiply the matrix by `weights`."""
    *positions, output_count = _infer_convolution_shape(source, weights, window)
    require(source.shape[-1] == weights.shape[-1], "the GEMM method cannot apply to a grouped convolution")
    matrix = builder.reshape(weights, (output_count, -1))
    rows = builder.reshape(extract_windows(builder, source, window), (*positions, matrix.shape[1]))
    return build_dense(builder, rows, matrix, epilogue)


def build_dense(builder: Builder, source: Tensor, weights: Tensor, epilogue: EpilogueSpec) -> Tensor:
    """Multiply `source` [batch..., rows, inputs] by `weights` [batch..., outputs, inputs].

    If `weights` has no batch axes, `source` may be a single row.
    """
    require_same_depth(source, weights)
    if is_known_equal(math.prod(weights.shape[:-2]), 1):
        rows = (1,) * (weights.rank - max(source.rank, 2)) + source.shape[:-1]
        weights = builder.reshape(weights, weights.shape[-2:], _get_unbatched_encoding(weights))
    else:
        rows = (*broadcast_shapes(source.shape[:-2], weights.shape[:-2]), source.shape[-2])
    source = builder.reshape(source, (1,) * (len(rows) + 1 - source.rank) + source.shape)
    return builder.add(
        create_convolution_layer(builder, Convolution, source, weights, (*rows, weights.shape[-2]), epilogue)
    )


def build_depthwise(
    builder: Builder, source: Tensor, weights: Tensor, window: Window, epilogue: EpilogueSpec, method: str = ""
) -> Tensor:
    """Convolve each channel of `source` with `weights` [outputs, height, width]. Outputs is a multiple of channels.

    The `method` "generic" is a user's hint to use no specialized kernel.
    """
    output_count, channel_count = weights.shape[0], source.shape[-1]
    multiplier, remainder = divide_channels(output_count, channel_count)
    is_valid = channel_count and multiplier and not remainder
    require_shape(is_valid, f"{output_count} filters do not fit {channel_count} input channels")
    shape = (source.shape[0], *window.compute_output_extents(source.shape[1:-1]), output_count)
    padding = get_layer_padding(source, window)
    if multiplier > 1 and (method == "generic" or not is_known_equal(channel_count, 1)):
        # A backend may store the padded input with each channel repeated for each of its outputs.
        extra_channels = (0, output_count - channel_count)
        spatial_padding = window.compute_padding(source.shape[1:-1])
        require_storable(compute_padded_shape(source.shape, [(0, 0), *spatial_padding, extra_channels]))
    layer = create_convolution_layer(builder, Depthwise, source, weights, shape, epilogue, window, padding)
    return builder.add(replace(layer, required_method=method))


def build_transposed_convolution(
    builder: Builder, source: Tensor, weights: Tensor, window: Window, extents: Shape, epilogue: EpilogueSpec
) -> Tensor:
    """Apply the transposed convolution with `weights` [outputs, window..., inputs] that has the output `extents`."""
    is_valid = (
        all(extent > 0 for extent in extents)
        and window.compute_output_extents(extents) == source.shape[1:-1]
        and weights.shape[-1] == source.shape[-1]
    )
    require_shape(
        is_valid,
        f"weights {list(weights.shape)} do not take an input of {list(source.shape)} to a size of {list(extents)}",
    )
    require(
        math.prod(window.stride) <= MAX_TRANSPOSED_STRIDE_PRODUCT,
        f"its strides {list(window.stride)} multiply to over {MAX_TRANSPOSED_STRIDE_PRODUCT}",
    )
    shape = (source.shape[0], *extents, weights.shape[0])
    require(all(map(are_non_negative, window.explicit_padding)), "padding cannot be negative")
    crops = window.compute_padding(extents)
    layer = create_convolution_layer(builder, TransposedConvolution, source, weights, shape, epilogue, window, crops)
    for operand, padding in zip((source, weights), compute_transposed_padding(layer)):
        require_storable(compute_padded_shape(operand.shape, padding))
    return builder.add(layer)


def compute_transposed_padding(layer: ConvolutionBase) -> tuple[Padding, Padding]:
    """Return the padding of each axis of the input and of the weights of the transposed convolution `layer`.

    With it, the outputs at each offset within the stride are an ordinary convolution that has no border.
    """
    input_padding, weight_padding = [], []
    for axis, (stride, (crop, _)) in enumerate(zip(layer.stride, layer.padding), 1):
        max_tap_count = ceil_div(layer.weights.shape[axis], stride)
        last_input = (layer.output.shape[axis] - 1 + crop) // stride
        input_padding.append((max_tap_count - 1, symbolic_max(last_input + 1 - layer.input.shape[axis], 0)))
        weight_padding.append((0, max_tap_count * stride - layer.weights.shape[axis]))
    return ((0, 0), *input_padding, (0, 0)), ((0, 0), *weight_padding, (0, 0))


def divide_channels(channel_count: int, group_size: int) -> tuple[int, int]:
    """Return the quotient and remainder. Only the quotient is specialized, so run-time weights may be resized."""
    quotient = int(channel_count // symbolic_max(group_size, 1))
    return quotient, channel_count - quotient * symbolic_max(group_size, 1)


def get_weight_scales(weights: Tensor, output_count: int, is_dense: bool = False) -> Array:
    """Validate and return the float32 scales of `weights`: one in all, or one for each output channel."""
    quantization = weights.encoding.quantization
    require(quantization, f"the weights '{weights.name}' have no scale")
    assert quantization
    scale_count = len(quantization.scales)
    axis = weights.rank - 2 if is_dense else 0
    is_valid = scale_count == 1 or (scale_count == output_count == weights.shape[axis] and quantization.axis == axis)
    require(is_valid, f"'{weights.name}' needs one scale, or one for each output")
    return np.array(quantization.scales, F32)


def require_same_depth(source: Tensor, weights: Tensor) -> None:
    """Raise `ShapeMismatchError` unless the last axes of a dense layer's `source` and `weights` are equally long."""
    require_shape(
        source.shape[-1:] == weights.shape[-1:],
        f"weights of shape {list(weights.shape)} do not fit an input of shape {list(source.shape)}",
    )


def is_dynamic_range(source: Tensor, weights: Tensor) -> bool:
    """Return whether the activations `source` are float and `weights` are quantized."""
    return bool(source.dtype == F32 and weights.dtype != F32)


def _infer_convolution_shape(source: Tensor, weights: Tensor, window: Window) -> Shape:
    group_count, remainder = divide_channels(source.shape[-1], weights.shape[-1])
    is_valid = group_count and not remainder and weights.shape[0] % group_count == 0
    require_shape(is_valid, f"weights of shape {list(weights.shape)} do not fit {source.shape[-1]} input channels")
    return (source.shape[0], *window.compute_output_extents(source.shape[1:-1]), weights.shape[0])


def create_convolution_layer(
    builder: Builder,
    layer_type: type[ConvolutionBase],
    source: Tensor,
    weights: Tensor,
    shape: Shape,
    epilogue: EpilogueSpec,
    window: Window | None = None,
    padding: Padding = (),
) -> ConvolutionBase:
    """Validate the weights and the bias, and return a layer with the output `shape`. A dense layer has no `window`."""
    require_shape(weights.size or not math.prod(shape), f"the weights '{weights.name}' are empty")
    output_count = shape[-1]
    if is_dynamic_range(source, weights):
        get_weight_scales(weights, output_count, is_dense=not window)
    bias_types = _BIAS_TYPES[source.dtype]
    if epilogue.bias:
        bias = _flatten_bias(builder, epilogue.bias, output_count, bias_types)
    else:
        bias = make_constant(np.zeros((), bias_types[0]))
    expression = _requantize(load_result(bias_types[0]), source, weights, output_count, epilogue, bool(window))
    stride, dilation = (window.stride, window.dilation) if window else ((), ())
    output = Tensor(shape, epilogue.encoding)
    return layer_type(output, expression, source, weights, bias, stride, dilation, padding=padding)


def apply_real_epilogue(builder: Builder, sums: Expr, epilogue: EpilogueSpec) -> Tensor:
    """Apply `epilogue`, whose bias is float32, to the real `sums` of a product that takes several layers."""
    if epilogue.bias:
        sums += load(_flatten_bias(builder, epilogue.bias, infer_shape(sums)[-1], (F32,)))
    return builder.add_elementwise(encode_real(sums, epilogue.encoding, epilogue.bounds), epilogue.encoding)


def _flatten_bias(builder: Builder, bias: Tensor, output_count: int, dtypes: tuple[DType, ...]) -> Tensor:
    """Require that `bias` has `output_count` values of one of `dtypes`, and return it as a vector."""
    reason = f"the bias '{bias.name}' must be {output_count} values of {' or '.join(map(str, dtypes))}"
    require(bias.dtype in dtypes, reason)
    require_shape(bias.size == output_count, reason)
    return builder.reshape(bias, [output_count])


def _requantize(
    sums: Expr, source: Tensor, weights: Tensor, output_count: int, epilogue: EpilogueSpec, has_window: bool
) -> Expr:
    """Convert `sums`, which include the bias, to the output encoding and clamp them."""
    if source.dtype == F32:
        return clamp(sums, *epilogue.bounds)
    output = epilogue.encoding
    if output.dtype == I32:
        return cast(sums, I32)
    weight_scales = get_weight_scales(weights, output_count, is_dense=not has_window)
    with np.errstate(over="ignore"):
        scales = np.float32(source.encoding.scale) * weight_scales / np.float32(output.scale)
    require(np.isfinite(scales).all(), "the ratio of the input and output scales overflows float32")
    if source.dtype == I16 and _uses_short_multipliers(len(scales), epilogue.bias, has_window):
        scales = _round_to_short_multipliers(source.encoding.scale, weight_scales, output.scale, has_window)
    scaled = cast(sums, F32) * load_constant(scales, F32)
    stored = scaled if output.dtype == F32 else quantize(scaled, output.dtype, output.zero_point)
    return clamp_stored(stored, output, epilogue.bounds)


def _uses_short_multipliers(scale_count: int, bias: Tensor | None, has_window: bool) -> bool:
    """Return whether the reference int16 kernel has 15-bit multipliers: with 64-bit sums, or in a plain matmul."""
    if has_window:
        return not (bias and bias.dtype == I32)
    return not bias and scale_count == 1


def _round_to_short_multipliers(
    input_scale: float, weight_scales: Array, output_scale: float, has_window: bool
) -> Array:
    """Return the requantization scales rounded to the reference's 15 bits, the last of which can move a result by 2."""
    reference_dtype = F64 if has_window else F32
    products = weight_scales.astype(reference_dtype) * np.array([input_scale], F32)
    multipliers, shifts = zip(*(compute_short_multiplier(float(product) / output_scale) for product in products))
    return np.array([math.ldexp(multiplier, shift - 15) for multiplier, shift in zip(multipliers, shifts)], F32)


def _get_unbatched_encoding(weights: Tensor) -> Encoding:
    """Return the encoding of `weights` after its batch axes, which all have length 1, are dropped."""
    quantization = weights.encoding.quantization
    return Encoding(weights.dtype, quantization and replace(quantization, axis=quantization.axis - (weights.rank - 2)))
