"""An interpreter for the layers that compute shape arguments, on numbers and symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from ..graph.builder import Builder
from ..graph.decompositions import decompose_function
from ..graph.evaluate import evaluate_node
from ..graph.expression import FUNCTION_OPS, Expr, cast, clamp, get_literal_value, make_literal
from ..graph.folding import fold_layer
from ..graph.layers import CumulativeSum, Elementwise, InsertSlices, Layer, Rearrangement, Reduce
from ..graph.ops.functions import round_to_even
from ..graph.sizes import is_symbolic, symbolic_less, symbolic_max, symbolic_min
from ..graph.tensor import (
    BOOL,
    F32,
    I64,
    Array,
    DType,
    ShapeMismatchError,
    Tensor,
    UnsupportedError,
    get_limits,
    make_constant,
    require,
)
from .scalar_expressions import evaluate_scalar, is_scalar_op

# Booleans are the integers 0 and 1, so that a condition needs no guard.
_INTEGER_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": lambda x: symbolic_max(x, -x),
    "minimum": symbolic_min,
    "maximum": symbolic_max,
    "less": symbolic_less,
    "less_equal": lambda x, y: 1 - symbolic_less(y, x),
    "equal": lambda x, y: 1 - symbolic_less(x, y) - symbolic_less(y, x),
    "select": lambda condition, if_true, if_false: if_false + condition * (if_true - if_false),
    "quotient": lambda x, y: x // y if (x < 0) == (y < 0) else -(-x // y),
}
_BOOLEAN_OPERATIONS: dict[str, Callable[..., int]] = {
    "bitwise_and": operator.mul,
    "bitwise_or": symbolic_max,
    "bitwise_xor": lambda x, y: x + y - 2 * x * y,
}


class ShapeEvaluator:
    """Evaluates tensors to numpy object arrays of numbers and sizes. `scalar_expressions` describes symbolic floats."""

    def __init__(self, builder: Builder, inputs: Mapping[Tensor, Array], unsupported_reason: str) -> None:
        """`inputs` has the values of graph inputs. `unsupported_reason` is raised for what cannot be evaluated."""
        self._builder = builder
        self._unsupported_reason = unsupported_reason
        self._values: dict[Tensor | Expr, Array] = dict(inputs.items())
        self._may_specialize = not inputs
        """Whether a guard may fix a size to its current value. For an input, that would compile without bound."""

    def evaluate_tensor(self, tensor: Tensor) -> Array:
        if tensor not in self._values:
            layer = self._builder.get_producer(tensor)
            self._values[tensor] = self._evaluate_layer(layer) if layer else tensor.values.astype(object)
        return self._values[tensor]

    def _evaluate_layer(self, layer: Layer) -> Array:
        shape = tuple(map(int, layer.output.shape))
        match layer:
            case Elementwise():
                return np.broadcast_to(self._evaluate_expression(layer.expression), shape)
            case Reduce():
                terms = np.broadcast_to(self._evaluate_expression(layer.term), layer.shape)
                rows = np.moveaxis(terms, layer.axes, range(-len(layer.axes), 0)).reshape(layer.output.size, -1)
                require(rows.size, self._unsupported_reason)
                combine = _get_combiner(layer.combine, layer.term.dtype)
                totals = np.array([reduce(combine, row) for row in rows], object).reshape(shape)
                self._values.update((node, totals) for node in layer.expression.nodes if node.op == "result")
                return np.broadcast_to(self._evaluate_expression(layer.expression), shape)
            case CumulativeSum():
                return _compute_cumulative_sum(layer, self.evaluate_tensor(layer.input))
            case Rearrangement() | InsertSlices():
                return self._evaluate_data_movement(layer, shape)
        raise UnsupportedError(self._unsupported_reason)

    def _evaluate_data_movement(self, layer: Rearrangement | InsertSlices, shape: tuple[int, ...]) -> Array:
        """Constant-fold `layer` on the indices of its inputs' elements, and gather the elements by the result."""
        elements: list[Any] = []
        indices = []
        for values in map(self.evaluate_tensor, layer.slices if isinstance(layer, InsertSlices) else layer.inputs):
            indices.append(make_constant(np.arange(len(elements), len(elements) + values.size).reshape(values.shape)))
            elements += values.ravel().tolist()
        output = Tensor(shape, indices[0].encoding)
        if isinstance(layer, Rearrangement):
            layer = replace(layer, output=output, input=indices[0])
        elif layer.fill:
            elements.append(self._evaluate_expression(layer.fill).item())
            layer = replace(layer, output=output, slices=tuple(indices), fill=make_literal(len(elements) - 1, I64))
        else:
            layer = replace(layer, output=output, slices=tuple(indices))
        order = fold_layer(layer)
        require(order is not None, self._unsupported_reason)
        return np.asarray(np.array(elements, object)[order], object)

    def _evaluate_expression(self, node: Expr) -> Array:
        if node not in self._values:
            self._values[node] = np.asarray(self._evaluate_operation(node), object)
        return self._values[node]

    def _evaluate_operation(self, node: Expr) -> Any:
        if node.op == "literal":
            return get_literal_value(node)
        if node.op == "size":
            return node.params[0]
        if node.op == "load":
            return self.evaluate_tensor(node.tensors[0])
        if node.op == "take" and node.tensor:
            table = make_constant(self.evaluate_tensor(node.tensor))
            return evaluate_node(replace(node, tensor=table), *map(self._specialize, node.args))
        source = node.args[-1] if node.args else node
        if node.op in FUNCTION_OPS:
            return self._evaluate_expression(decompose_function(node))
        if node.op == "subtract_zero_point":
            return self._evaluate_expression(cast(source, F32) - node.params[0])
        if node.op == "quantize":
            saturated = clamp(round_to_even(source) + node.params[0], *get_limits(node.dtype))
            return self._evaluate_expression(cast(saturated, node.dtype))
        operand_types = [operand.dtype for operand in node.args]
        is_integer_op = "f" not in (node.dtype.kind, source.dtype.kind)
        involves_floats = not is_integer_op or any(tensor.dtype.kind == "f" for tensor in node.tensors)
        if involves_floats and node.args and is_scalar_op(node.op, operand_types, node.dtype):
            evaluate = partial(evaluate_scalar, node.op, operand_types, node.dtype)
            rows = np.broadcast(*map(self._evaluate_expression, node.args))
            return np.array([evaluate(*row) for row in rows], object).reshape(rows.shape)
        if is_integer_op:
            if node.op == "cast":
                return _map_integers(lambda x: x, self._evaluate_expression(source), dtype=node.dtype)
            if function := (_BOOLEAN_OPERATIONS if source.dtype == BOOL else _INTEGER_OPERATIONS).get(node.op):
                return _map_integers(function, *map(self._evaluate_expression, node.args), dtype=node.dtype)
        require(self._may_specialize, self._unsupported_reason)
        with np.errstate(all="ignore"):
            return np.asarray(evaluate_node(node, *map(self._specialize, node.args))).astype(node.dtype).astype(object)

    def _specialize(self, node: Expr) -> Array:
        """Return `node` as a plain numeric array. This guards each symbolic size in it to keep its current value."""
        is_constant = all(tensor.data is not None for tensor in node.tensors)
        require(self._may_specialize or is_constant, self._unsupported_reason)
        values = self._evaluate_expression(node)
        require(node.dtype.kind != "f" or not is_symbolic(*values.flat), self._unsupported_reason)
        return values.astype(node.dtype)


def _get_combiner(op: str, dtype: DType) -> Callable[..., Any]:
    """Return the function that applies the binary operation `op` to two scalars of `dtype`."""
    return partial(evaluate_scalar, op, [dtype, dtype], dtype) if dtype.kind == "f" else _INTEGER_OPERATIONS[op]


def _compute_cumulative_sum(layer: CumulativeSum, values: Array) -> Array:
    add = _get_combiner("add", layer.input.dtype)
    direction = -1 if layer.reverse else 1
    rows = np.moveaxis(values, layer.axis, -1)[..., ::direction]
    sums = np.array([list(accumulate(row, add, initial=0)) for row in rows.reshape(-1, rows.shape[-1])], object)
    sums = sums[:, :-1] if layer.exclusive else sums[:, 1:]
    return np.moveaxis(sums.reshape(rows.shape)[..., ::direction], -1, layer.axis)


def _map_integers(function: Callable[..., int], *arrays: Array, dtype: DType) -> Array:
    """Apply `function` elementwise to `arrays`. Each result must fit `dtype`, since symbolic sizes do not wrap."""
    low, high = get_limits(dtype)
    rows = np.broadcast(*arrays)
    results = [function(*row) for row in rows]
    if not all(low <= result <= high for result in results):
        raise ShapeMismatchError(f"arithmetic on shapes overflows {dtype}")
    return np.array(results, object).reshape(rows.shape)
