"""Convolutions, and the validation that matrix products share with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...graph.ops import filters
from ...graph.ops.filters import EpilogueSpec
from ...graph.ops.quantized import UNBOUNDED
from ...graph.ops.window import Window
from ...graph.sizes import is_known_equal
from ...graph.tensor import (
    F32,
    DType,
    Encoding,
    Shape,
    Tensor,
    UnsupportedError,
    require,
    require_shape,
)
from ..registry import NodeContext, lowers, require_per_tensor_scale, require_rank, require_type

# The values of `TfLitePadding`, which differ from those in a model file.
SAME = 1
VALID = 2
WEIGHT_LIMITS = "float32 and int16 also take int8 weights"


def make_window(node: NodeContext, size: Shape) -> Window:
    """Return the window of `size` with the padding, strides and dilations in the options of `node`."""
    options = node.options
    require(options.padding in (SAME, VALID), f"padding must be SAME or VALID, got code {options.padding}")
    axis_names = "dhw"[-len(size) :]
    stride = tuple(getattr(options, f"stride_{axis}", 1) for axis in axis_names)
    dilation = tuple(getattr(options, f"dilation_{axis}", 1) for axis in axis_names)
    return Window(size, stride, dilation, options.padding == SAME)


def make_epilogue(
    node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor | None, extra_output_types: Sequence[DType] = ()
) -> EpilogueSpec:
    """Validate the operand types, and return the epilogue. The output has the type of `x`, or an extra type."""
    require_type(weights, *filters.WEIGHT_TYPES[x.dtype])
    require_per_tensor_scale(node, x)
    if node.output.dtype not in (x.dtype, *extra_output_types):
        raise UnsupportedError(f"unsupported output type {node.output.dtype} for input type {x.dtype}")
    return EpilogueSpec(bias, node.output, node.activation_bounds if hasattr(node.options, "activation") else UNBOUNDED)


def transpose_weights(node: NodeContext, weights: Tensor, order: Sequence[int]) -> Tensor:
    """Transpose `weights` by `order`, and update their quantized axis to match."""
    transposed = node.builder.transpose(weights, order)
    quantization = weights.encoding.quantization
    if quantization and quantization.axis in order:
        encoding = Encoding(weights.dtype, replace(quantization, axis=order.index(quantization.axis)))
        transposed = node.builder.reshape(transposed, transposed.shape, encoding)
    transposed.name = weights.name
    return transposed


@lowers("CONV_2D", "padding stride_w stride_h activation dilation_w dilation_h", limits=WEIGHT_LIMITS)
def conv_2d(node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank(4, x, weights)
    window = make_window(node, weights.shape[1:3])
    return filters.build_convolution(node.builder, x, weights, window, make_epilogue(node, x, weights, bias))


@lowers("CONV_3D", "padding stride_w stride_h stride_d dilation_w dilation_h dilation_d activation", [F32])
def conv_3d(node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank(5, x, weights)
    output_major = transpose_weights(node, weights, (4, 0, 1, 2, 3))
    window = make_window(node, weights.shape[:3])
    return filters.build_convolution(node.builder, x, output_major, window, make_epilogue(node, x, weights, bias))


@lowers(
    "DEPTHWISE_CONV_2D", "padding stride_w stride_h multiplier activation dilation_w dilation_h", limits=WEIGHT_LIMITS
)
def depthwise_conv_2d(node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank(4, x, weights)
    require(
        weights.shape[0] == 1,
        f"the weights '{weights.name}' must have shape [1, height, width, outputs], got {list(weights.shape)}",
    )
    output_major = transpose_weights(node, weights, (3, 1, 2, 0))
    output_major = node.builder.reshape(output_major, output_major.shape[:3])
    window = make_window(node, weights.shape[1:3])
    return filters.build_depthwise(node.builder, x, output_major, window, make_epilogue(node, x, weights, bias))


@lowers("TRANSPOSE_CONV", "padding stride_w stride_h activation", data_input=2, limits=WEIGHT_LIMITS)
def transpose_conv(node: NodeContext, shape: Tensor, weights: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank(4, x, weights)
    output_shape = node.get_sizes(shape)
    window = make_window(node, weights.shape[1:3])
    subject = f"the output shape '{shape.name}', {list(output_shape)},"
    check = require if node.is_shape_derived(shape) else require_shape
    check(output_shape[3:] == weights.shape[:1], f"{subject} does not match weights of shape {list(weights.shape)}")
    extents = output_shape[1:3]
    epilogue = make_epilogue(node, x, weights, bias)
    # How much larger the input is than `output_shape` implies, along each spatial axis.
    excesses = [actual - implied for actual, implied in zip(x.shape[1:3], window.compute_output_extents(extents))]
    is_consistent = is_known_equal((output_shape[0], *excesses), (x.shape[0], 0, 0))
    is_constant = node.source.inputs[0] and node.source.inputs[0].read
    if not is_consistent and is_constant and node.should_follow_xnnpack():
        # XNNPACK takes only the padding from a constant shape, and derives the output size from the input.
        extents = tuple(extent + stride * excess for extent, stride, excess in zip(extents, window.stride, excesses))
    else:
        require_shape(
            output_shape[0] == x.shape[0] and not any(excesses),
            f"{subject} does not match an input of shape {list(x.shape)}",
        )
    return filters.build_transposed_convolution(node.builder, x, weights, window, extents, epilogue)


@lowers("Convolution2DTransposeBias", "padding stride_w stride_h", [F32])
def convolution_2d_transpose_bias(node: NodeContext, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Lower MediaPipe's transposed convolution, which infers its output shape."""
    require_rank(4, x, weights)
    window = make_window(node, weights.shape[1:3])
    extents = window.compute_transposed_extents(x.shape[1:3])
    epilogue = make_epilogue(node, x, weights, bias)
    return filters.build_transposed_convolution(node.builder, x, weights, window, extents, epilogue)
