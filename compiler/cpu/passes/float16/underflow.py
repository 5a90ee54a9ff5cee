"""Finds the tensors in which some channels would underflow float16, and constants would then amplify that error.

The run-time scan only finds a tensor that is tiny as a whole. This analysis estimates the magnitude of each channel
from the constants, on the assumption that the largest input channel of a dense convolution has magnitude 1.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from .....graph.expression import Expr, get_literal_value
from .....graph.graph import Graph
from .....graph.layers import (
    ConvolutionBase,
    Depthwise,
    Elementwise,
    InsertSlices,
    Layer,
    Reduce,
    Reshape,
    Strided,
)
from .....graph.tensor import F32, Array, Tensor
from .....kernels.cpu.range_flags import TINY_MAGNITUDE

UNDERFLOW_ERROR = 2.0**-25
"""The largest absolute error of rounding to a subnormal float16."""
MAX_RELATIVE_ERROR = 2.0**-12
"""The bound on the amplified error of one rounding, relative to the largest channel. A sum has many such errors."""
MAX_WEIGHT = 2.0**12
"""A larger weight amplifies the error of an input that underflows to over 2**-13, whatever produced that input."""
_MAGNITUDE_PRESERVING_OPS = {"cast", "negative", "absolute", "tanh", "silu", "gelu", "gelu_approximation"}
"""The operations whose result is about as large as a small argument."""


class _Estimate(NamedTuple):
    """The magnitudes and the underflow errors along the last axis of a tensor. One entry applies to all channels."""

    magnitudes: Array
    errors: Array

    @property
    def has_inexact_channel(self) -> bool:
        return bool((self.errors > MAX_RELATIVE_ERROR * self.magnitudes).any())


_UNKNOWN = _Estimate(np.ones(1, F32), np.zeros(1, F32))


def find_amplified_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors that must stay in float32, from each layer that underflows to the one that amplifies it."""
    analysis = _UnderflowAnalysis()
    with np.errstate(all="ignore"):  # Constants may be infinite, and a NaN estimate exceeds no bound.
        for layer in graph.layers:
            if layer.output.dtype == F32:
                analysis.visit_layer(layer)
    return analysis.amplified_tensors


class _UnderflowAnalysis:
    """Propagates estimates through layers in a topological order."""

    def __init__(self) -> None:
        self.amplified_tensors: set[Tensor] = set()
        self._estimates: dict[Tensor, _Estimate] = {}
        self._error_sources: dict[Tensor, list[Tensor]] = {}
        """For each tensor, the inputs of its producer that have an inexact channel."""
        self._inexact_tensors: set[Tensor] = set()

    def visit_layer(self, layer: Layer) -> None:
        output = layer.output
        self._error_sources[output] = [tensor for tensor in layer.inputs if tensor in self._inexact_tensors]
        estimate = self._estimate_layer(layer)
        if estimate.errors.max(initial=0) > MAX_RELATIVE_ERROR * estimate.magnitudes.max(initial=0):
            self._mark_amplified(output)
            estimate = _make_exact(estimate.magnitudes)
        estimate = self._estimates[output] = _add_rounding_error(estimate)
        if estimate.has_inexact_channel:
            self._inexact_tensors.add(output)

    def _mark_amplified(self, tensor: Tensor) -> None:
        pending = [tensor]
        while pending:
            tensor = pending.pop()
            self.amplified_tensors.add(tensor)
            pending += self._error_sources.pop(tensor, ())

    def _estimate_tensor(self, tensor: Tensor) -> _Estimate:
        if tensor.data is None or tensor.dtype.kind != "f":
            return self._estimates.get(tensor, _UNKNOWN)
        return _make_exact(_compute_max_magnitudes(np.atleast_1d(tensor.data), -1))

    def _estimate_layer(self, layer: Layer) -> _Estimate:
        channel_count = _get_channel_count(layer.output)
        if not channel_count:
            return _UNKNOWN
        result = _UNKNOWN
        match layer:
            case ConvolutionBase():
                result = _add_rounding_error(self._estimate_convolution(layer))
            case Reduce() if layer.combine != "multiply" and len(layer.shape) - 1 not in layer.axes:
                result = self._estimate_expression(layer.term, _UNKNOWN)
            case Reshape() if _get_channel_count(layer.input) == channel_count:
                return self._estimate_tensor(layer.input)
            case Strided() if layer.axis_steps[-1] == (layer.input.rank - 1, 1):
                source, start = self._estimate_tensor(layer.input), layer.origin[-1]
                if isinstance(start, int) and source.magnitudes.size >= start + channel_count:
                    return _Estimate(*(values[start : start + channel_count] for values in source))
            case InsertSlices() if layer.spacing[-1] == 1:
                return self._estimate_concatenation(layer, channel_count)
        if isinstance(layer, Elementwise | ConvolutionBase | Reduce) and result.magnitudes.size in (1, channel_count):
            return self._estimate_expression(layer.expression, result)
        return _UNKNOWN

    def _estimate_concatenation(self, layer: InsertSlices, channel_count: int) -> _Estimate:
        output = _make_exact(np.zeros(channel_count, F32))
        for tensor, (*_, start) in zip(layer.slices, layer.origins):
            if not isinstance(start, int) or not _get_channel_count(tensor):
                return _UNKNOWN
            channels = slice(start, start + _get_channel_count(tensor))
            for target, values in zip(output, self._estimate_tensor(tensor)):
                target[channels] = np.maximum(target[channels], values)
        return output

    def _estimate_convolution(self, layer: ConvolutionBase) -> _Estimate:
        weights = layer.weights.data
        if weights is None or not layer.has_plain_weights or weights.dtype.kind != "f" or not weights.size:
            return _UNKNOWN
        gains = _compute_max_magnitudes(weights, 0)
        if gains.max() > MAX_WEIGHT:
            self._mark_amplified(layer.input)
        source = self._estimate_tensor(layer.input)
        if isinstance(layer, Depthwise):
            products = _Estimate(*(gains * values.repeat(gains.size // values.size) for values in source))
        elif layer.input in self._inexact_tensors:
            group_count = max(source.magnitudes.size // weights.shape[-1], 1)
            matrices = np.abs(weights, dtype=F32).reshape(group_count, gains.size // group_count, -1, weights.shape[-1])
            matrices = matrices.max(axis=2) / source.magnitudes.max()
            products = _Estimate(*((matrices * values.reshape(group_count, 1, -1)).max(2).ravel() for values in source))
        else:
            products = _make_exact(gains)
        return _add_estimates(products, self._estimate_tensor(layer.bias))

    def _estimate_expression(self, expression: Expr, result: _Estimate) -> _Estimate:
        estimates: dict[Expr, _Estimate] = {}
        for node in expression.nodes:
            if node.op == "result":
                estimates[node] = result
            elif node.op == "load":
                estimates[node] = self._estimate_tensor(node.tensors[0])
            else:
                estimates[node] = _estimate_operation(node, [estimates[argument] for argument in node.args])
        return estimates[expression]


def _estimate_operation(node: Expr, arguments: list[_Estimate]) -> _Estimate:
    if node.dtype.kind != "f":
        return _UNKNOWN
    match node.op:
        case "literal":
            return _make_exact(np.array([abs(get_literal_value(node))], F32))
        case "add" | "subtract":
            return _add_estimates(*arguments)
        case "select":
            return _add_estimates(*arguments[1:])
        case "minimum" | "maximum":  # A literal bound, such as that of ReLU6, does not make a small value larger.
            variables = [estimate for estimate, operand in zip(arguments, node.args) if operand.op != "literal"]
            return reduce(_add_estimates, variables or arguments)
        case "multiply":
            return _multiply_estimates(*arguments)
        case "multiply_add":
            return _add_estimates(_multiply_estimates(*arguments[:2]), arguments[2])
        case "divide":
            return _multiply_estimates(arguments[0], _make_exact(1 / arguments[1].magnitudes))
    return arguments[0] if node.op in _MAGNITUDE_PRESERVING_OPS else _UNKNOWN


def _make_exact(magnitudes: Array) -> _Estimate:
    return _Estimate(magnitudes, np.zeros(magnitudes.shape, F32))


def _add_estimates(first: _Estimate, second: _Estimate) -> _Estimate:
    return _Estimate(np.maximum(first.magnitudes, second.magnitudes), np.maximum(first.errors, second.errors))


def _multiply_estimates(first: _Estimate, second: _Estimate) -> _Estimate:
    errors = np.maximum(first.errors * second.magnitudes, second.errors * first.magnitudes)
    return _Estimate(first.magnitudes * second.magnitudes, errors)


def _add_rounding_error(estimate: _Estimate) -> _Estimate:
    """Return `estimate` after rounding to float16. A tensor that is tiny as a whole is left to the run-time scan."""
    if estimate.magnitudes.max(initial=0) < TINY_MAGNITUDE:
        return estimate
    return estimate._replace(errors=np.maximum(estimate.errors, np.minimum(estimate.magnitudes, UNDERFLOW_ERROR)))


def _get_channel_count(tensor: Tensor) -> int:
    """Return the length of the last axis of `tensor`, or 0 if it has none or that is symbolic."""
    length = tensor.shape[-1] if tensor.rank else 0
    return length if isinstance(length, int) else 0


def _compute_max_magnitudes(values: Array, axis: int) -> Array:
    """Return the largest magnitude at each index of `axis`. It compares bits, since numpy's float16 is slow."""
    bits = values.view(f"i{values.itemsize}")
    other_axes = tuple(index for index in range(values.ndim) if index != axis % values.ndim)
    largest: Array = (bits & np.iinfo(bits.dtype).max).max(axis=other_axes, initial=0)
    return largest.view(values.dtype).astype(F32)
