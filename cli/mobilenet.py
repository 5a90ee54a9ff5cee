"""Writes a MobileNet v2 with seeded random weights in memory, so that a benchmark needs no download."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..converter.writer import NO_ACTIVATION, RELU6, SAME, ModelWriter
from ..graph.tensor import F32, I8, I32, DType, Shape, ceil_div, get_limits

# Expansion factor, channel count, repeat count and first stride: table 2 of Sandler et al., 2018.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_RELU6_RANGE = (0.0, 6.0)
_LINEAR_RANGE = (-12.0, 12.0)
_INPUT_RANGE = (-1.0, 1.0)


class _FeatureMap(NamedTuple):
    """An activation tensor of the model being written."""

    tensor_index: int
    shape: Shape
    scale: float


def build_mobilenet_v2(dtype: DType, size: int = 224, width: int = 1) -> bytes:
    """Return a .tflite model for images of `size` by `size` pixels. `width` multiplies the channel counts.

    `dtype` is float32, int8 (with per-channel weight scales) or uint8.
    """
    network = _NetworkWriter(dtype)
    x = network.add_feature_map((1, size, size, 3), _INPUT_RANGE)
    network.writer.subgraph.inputs.append(x.tensor_index)
    x = network.add_convolution(x, 32 * width, kernel_size=3, stride=2)
    for expansion, channel_count, repeat_count, first_stride in _STAGES:
        for stride in (first_stride, *[1] * (repeat_count - 1)):
            y = network.add_convolution(x, x.shape[-1] * expansion) if expansion > 1 else x
            y = network.add_convolution(y, y.shape[-1], kernel_size=3, stride=stride, is_depthwise=True)
            y = network.add_convolution(y, channel_count * width, activation=NO_ACTIVATION)
            if x.shape == y.shape:
                y = network.add_operator("ADD", [x.tensor_index, y.tensor_index], y.shape, _LINEAR_RANGE, "Add")
            x = y
    x = network.add_convolution(x, 1280 * width)
    axes = network.writer.add_constant(np.array([1, 2], I32))
    pooled_shape = (1, 1, 1, 1280 * width)
    x = network.add_operator("MEAN", [x.tensor_index, axes], pooled_shape, _RELU6_RANGE, "Reducer", keepDims=True)
    logits = network.add_convolution(x, 1001, activation=NO_ACTIVATION)
    network.writer.add_outputs(logits.tensor_index)
    return network.writer.to_bytes()


class _NetworkWriter:
    """Adds operators with random weights to a `ModelWriter`, quantized if `dtype` is an integer type."""

    def __init__(self, dtype: DType) -> None:
        self.writer = ModelWriter()
        self._dtype = dtype
        self._random = np.random.default_rng(0)

    def add_feature_map(self, shape: Shape, value_range: tuple[float, float]) -> _FeatureMap:
        """Add an activation tensor whose quantization covers `value_range`."""
        if self._dtype == F32:
            return _FeatureMap(self.writer.add_tensor(shape, F32), shape, 1.0)
        low, high = value_range
        scale = (high - low) / 255
        zero_point = round(get_limits(self._dtype)[0] - low / scale)
        return _FeatureMap(self.writer.add_tensor(shape, self._dtype, scale, zero_point), shape, scale)

    def add_operator(
        self, name: str, inputs: list[int], shape: Shape, value_range: tuple[float, float], options: str, **fields: Any
    ) -> _FeatureMap:
        """Add the operator `name`, and return its output, which has `shape` and `value_range`."""
        output = self.add_feature_map(shape, value_range)
        self.writer.add_operator(name, inputs, [output.tensor_index], options, **fields)
        return output

    def add_convolution(
        self,
        x: _FeatureMap,
        channel_count: int,
        kernel_size: int = 1,
        stride: int = 1,
        is_depthwise: bool = False,
        activation: int = RELU6,
    ) -> _FeatureMap:
        """Add a convolution of `x` with SAME padding and `channel_count` output channels."""
        fields = {"padding": SAME, "strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
        if is_depthwise:
            name, options = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
            weight_shape = (1, kernel_size, kernel_size, channel_count)
            fields["depthMultiplier"] = 1
        else:
            name, options = "CONV_2D", "Conv2D"
            weight_shape = (channel_count, kernel_size, kernel_size, x.shape[-1])
        gain = 2 if activation == RELU6 else 1  # He initialization preserves the variance from layer to layer.
        deviation = math.sqrt(gain * channel_count / math.prod(weight_shape))
        weights = self._random.standard_normal(weight_shape, F32) * deviation
        bias = self._random.standard_normal(channel_count, F32) / 20
        constants = self._add_weights_and_bias(weights, bias, x.scale, channel_axis=3 if is_depthwise else 0)
        output_shape = (1, ceil_div(x.shape[1], stride), ceil_div(x.shape[2], stride), channel_count)
        value_range = _RELU6_RANGE if activation == RELU6 else _LINEAR_RANGE
        return self.add_operator(name, [x.tensor_index, *constants], output_shape, value_range, options, **fields)

    def _add_weights_and_bias(self, weights: Any, bias: Any, input_scale: float, channel_axis: int) -> list[int]:
        """Quantize the float `weights` and `bias` if the model is quantized, and return their tensor indices."""
        if self._dtype == F32:
            return [self.writer.add_constant(weights), self.writer.add_constant(bias)]
        if self._dtype == I8:
            scale = np.abs(weights).max(tuple({0, 1, 2, 3} - {channel_axis}), keepdims=True) / 127
            zero_point = 0
        else:
            scale = np.ptp(weights) / 255
            zero_point = round(-weights.min() / scale)
            channel_axis = 0  # XNNPACK rejects a single scale with any other quantized dimension.
        quantized = (np.rint(weights / scale) + zero_point).clip(*get_limits(self._dtype)).astype(self._dtype)
        bias_scale = np.ravel(scale) * input_scale
        return [
            self.writer.add_constant(quantized, np.ravel(scale), zero_point, channel_axis),
            self.writer.add_constant(np.rint(bias / bias_scale).astype(I32), bias_scale),
        ]
