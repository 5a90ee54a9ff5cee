"""The operands and constants that the convolution and depthwise kernels prepare in the same way."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...graph.formula import Formula
from ...graph.layers import Convolution, ConvolutionBase
from ...graph.ops.compressed import sum_scaled_rows
from ...graph.tensor import F32, I16, I32, I64, Array, Tensor, round_up
from ..targets.micro_kernels import WeightRange
from ..view import View
from .axes import Operands
from .vector_emitter import bind_expression


def subtract_weight_zero_point(weights: Array, zero_point: int) -> Array:
    return weights.astype(I16) - zero_point if zero_point else weights


def get_weight_range(weights: Tensor) -> WeightRange | None:
    """Return the range of `weights` minus their zero point, or None unless they are constant integers."""
    if weights.data is None or weights.dtype.kind == "f":
        return None
    lowest, highest = weights.integer_range
    zero_point = weights.encoding.zero_point
    return WeightRange(lowest - zero_point, highest - zero_point)


def compute_initial_accumulators(layer: ConvolutionBase) -> Array:
    """Return the bias of `layer` minus the contribution of its input's zero point.

    An int32 result may wrap around. That is harmless, because the sums then wrap back.
    """
    weights, input_zero_point = layer.weights.values, layer.input.encoding.zero_point
    if isinstance(layer, Convolution) and layer.block_scales and input_zero_point:
        weight_sums = sum_scaled_rows(weights, layer.block_scales.values)
        return np.asarray(layer.bias.values - input_zero_point * weight_sums, F32)
    if layer.bias.dtype.kind == "f" or not input_zero_point:
        return layer.bias.values
    weight_sums = weights.sum(tuple(range(1, weights.ndim)), I64) - layer.weights.encoding.zero_point * weights[0].size
    return np.asarray(layer.bias.values - input_zero_point * weight_sums).astype(I32)


def pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    """Return `array` with zeros appended along `axis`, so that its extent is divisible by `multiple`."""
    padding = round_up(array.shape[axis], multiple) - array.shape[axis]
    if not padding:
        return array
    zeros = np.zeros((*array.shape[:axis], padding, *array.shape[axis + 1 :]), array.dtype)
    return np.concatenate([array, zeros], axis)


def bind_convolution_operands(layer: ConvolutionBase, tensor_views: Mapping[Tensor, View]) -> tuple[Operands, Formula]:
    """Return the operands of `layer` other than its weights and bias, and its epilogue.

    The views have the output's shape. "input" is the first element of each window, with stride 0 along the channels.
    """
    output = tensor_views[layer.output]
    source = tensor_views[layer.input].broadcast(layer.input.shape)
    batch_rank = layer.input.rank - 1 - len(layer.stride)
    steps = (*[1] * batch_rank, *layer.stride, 0)
    operands = {"output": output, "input": source.make_subview((), output.shape, enumerate(steps))}
    return operands, bind_expression(layer.expression, output.shape, tensor_views, operands)
