"""Checks the invariants that every pass may assume and must preserve."""

from __future__ import annotations

from collections.abc import Iterator

from .control_flow import Loop
from .expression import Expr
from .graph import Graph
from .layers import (
    Attention,
    Computation,
    Convolution,
    Depthwise,
    InsertSlices,
    Layer,
    Pool,
    Rearrangement,
    Reduce,
    Reshape,
)
from .sizes import is_known_equal
from .tensor import BOOL, Shape

_COMPARISON_OPS = ("less", "less_equal", "equal")
_TYPE_CHANGING_OPS = ("cast", "bitcast", "quantize", "subtract_zero_point", "convert_signedness", "take", "lookup")


def iter_violations(graph: Graph) -> Iterator[str]:
    """Yield a message for each invariant that `graph` violates."""
    defined = set(graph.inputs)
    for layer in graph.layers:
        undefined = [tensor for tensor in layer.inputs if tensor.data is None and tensor not in defined]
        messages = [f"reads '{tensor.name}' before it is defined" for tensor in undefined]
        if layer.output in defined or layer.output.data is not None:
            messages.append("redefines its output tensor")
        messages += _iter_layer_violations(layer)
        yield from (f"{type(layer).__name__} '{layer.output.name}' {message}" for message in messages)
        defined.add(layer.output)
    if len(set(graph.outputs)) < len(graph.outputs) or not defined.difference(graph.inputs).issuperset(graph.outputs):
        yield "each output must be produced by a distinct layer"


def _iter_layer_violations(layer: Layer) -> Iterator[str]:
    output = layer.output
    if isinstance(layer, Computation):
        yield from _iter_expression_violations(layer.expression, output.shape)
        if layer.expression.dtype != output.dtype:
            yield f"stores {layer.expression.dtype} as {output.dtype}"
    if isinstance(layer, Reduce):
        yield from _iter_expression_violations(layer.term, layer.shape)
    if isinstance(layer, Attention):
        yield from _iter_expression_violations(layer.logit, (*output.shape[:-1], layer.keys.shape[-2]))
    if isinstance(layer, Convolution | Depthwise | Pool) and output.size and not _is_window_in_bounds(layer):
        yield "has a window that exceeds its padded input"
    if isinstance(layer, Rearrangement | InsertSlices):
        sources = layer.slices if isinstance(layer, InsertSlices) else layer.inputs
        if any(source.dtype != output.dtype for source in sources):
            yield "changes the dtype of the elements that it copies"
    if isinstance(layer, Reshape) and not is_known_equal(layer.input.size, output.size):
        yield "changes the number of elements"
    if isinstance(layer, Loop):
        states = zip(layer.body.inputs[: len(layer.initial)], layer.body.outputs)
        if not all(is_known_equal(old.shape, new.shape) and old.dtype == new.dtype for old, new in states):
            yield "changes the shape or dtype of a state"
        yield from (f"has a body in which {message}" for message in iter_violations(layer.body))


def _is_window_in_bounds(layer: Convolution | Depthwise | Pool) -> bool:
    for axis, stride in enumerate(layer.stride):
        if isinstance(layer, Pool):
            span = layer.window_size[axis]
        else:
            span = (layer.weights.shape[1 + axis] - 1) * layer.dilation[axis] + 1
        padding = sum(layer.padding[axis]) if layer.padding else 0
        tensor_axis = axis - 1 - len(layer.stride)
        if (layer.output.shape[tensor_axis] - 1) * stride + span > layer.input.shape[tensor_axis] + padding:
            return False
    return True


def _iter_expression_violations(expression: Expr, shape: Shape) -> Iterator[str]:
    for node in expression.nodes:
        operands = node.args[1:] if node.op in ("select", "select_unlikely") else node.args
        dtypes = {operand.dtype for operand in operands}
        is_comparison = node.op in _COMPARISON_OPS
        if not is_comparison:
            dtypes.add(node.dtype)
        if (len(dtypes) > 1 and node.op not in _TYPE_CHANGING_OPS) or (is_comparison and node.dtype != BOOL):
            yield f"mixes types in '{node.op}'"
        if node.tensor and node.tensor.dtype != node.dtype:
            yield f"reads '{node.tensor.name}' as {node.dtype}"
        if node.tensor and node.op == "load":
            pairs = zip(node.tensor.shape[::-1], (*shape[::-1], *[1] * node.tensor.rank))
            if not all(is_known_equal(extent, 1) or is_known_equal(extent, target) for extent, target in pairs):
                yield f"reads '{node.tensor.name}', which does not broadcast to its shape"
