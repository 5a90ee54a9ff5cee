"""Constant folding: evaluates layers whose inputs are all constant, such as shape arithmetic and weight conversions."""

from __future__ import annotations

import numpy as np

from .evaluate import evaluate, is_constant
from .expression import Expr
from .layers import Elementwise, InsertSlices, Layer, Reduce, Reshape, Strided
from .sizes import is_symbolic
from .tensor import Array, get_limits

MAX_EXPANDED_ELEMENTS = 4096
"""A folded output may be much larger than its inputs only up to this size. Beyond it, computing beats storing."""


def fold_layer(layer: Layer) -> Array | None:
    """Return the values of the output of `layer`, or None if it is to be computed at run time."""
    if any(tensor.data is None for tensor in layer.inputs) or _has_symbolic_sizes(layer):
        return None
    if layer.output.size > max(2 * sum(tensor.size for tensor in layer.inputs), MAX_EXPANDED_ELEMENTS):
        return None
    shape = layer.output.shape
    match layer:
        case Elementwise():
            values = evaluate(layer.expression)
            return np.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)
        case Reshape():
            return layer.input.values.reshape(shape)
        case Strided():
            return _fold_strided(layer) if layer.output.size else np.empty(shape, layer.output.dtype)
        case InsertSlices():
            return _fold_insert_slices(layer)
        case Reduce():
            return _fold_reduce(layer)
    return None


def _has_symbolic_sizes(layer: Layer) -> bool:
    numbers = list(layer.output.shape)
    for value in vars(layer).values():
        if isinstance(value, Expr) and not is_constant(value):
            return True
        if isinstance(value, tuple):
            numbers += value
    if isinstance(layer, InsertSlices):
        numbers += [start for origin in layer.origins for start in origin]
    return is_symbolic(*numbers)


def _fold_strided(layer: Strided) -> Array:
    source = layer.input.values[tuple(slice(start, None) for start in layer.origin)]
    strides = [layer.input.values.strides[axis] * step for axis, step in layer.axis_steps]
    return np.lib.stride_tricks.as_strided(source, layer.output.shape, strides, writeable=False)


def _fold_insert_slices(layer: InsertSlices) -> Array:
    output = np.full(layer.output.shape, evaluate(layer.fill) if layer.fill else 0, layer.output.dtype)
    for tensor, origin in zip(layer.slices, layer.origins):
        axes = zip(origin, tensor.shape, layer.spacing)
        output[tuple(slice(start, start + count * step, step) for start, count, step in axes)] = tensor.values
    return output


def _fold_reduce(layer: Reduce) -> Array:
    dtype = layer.term.dtype
    lowest, highest = get_limits(dtype)
    combine, identity = {
        "add": (np.add, 0),
        "multiply": (np.multiply, 1),
        "maximum": (np.fmax, lowest),
        "minimum": (np.fmin, highest),
        "extremes": (np.fmax, lowest),
    }[layer.combine]
    with np.errstate(all="ignore"):
        terms = np.broadcast_to(evaluate(layer.term), layer.shape)
        total = combine.reduce(terms, layer.axes, dtype, initial=identity)
        if layer.combine == "extremes":
            total = np.stack([total, combine.reduce(-terms, layer.axes, dtype, initial=identity)], -1)
    results = {node: np.reshape(total, layer.output.shape) for node in layer.expression.nodes if node.op == "result"}
    return np.broadcast_to(evaluate(layer.expression, results), layer.output.shape)
