"""Evaluates expressions with numpy at compile time, for constant folding and for lookup tables."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .decompositions import decompose_functions
from .expression import Expr, get_literal_value, get_signedness_offset
from .tensor import Array, get_limits

_NUMPY_NAMES = {"shift_left": "left_shift", "shift_right": "right_shift", "select": "where", "select_unlikely": "where"}


def is_constant(expression: Expr) -> bool:
    """Return whether `expression` reads no symbolic size and no run-time tensor."""
    return all(node.op != "size" and not (node.tensor and node.tensor.data is None) for node in expression.nodes)


def evaluate(expression: Expr, known_values: Mapping[Expr, Array] | None = None) -> Array:
    """Return the values of `expression`. Each leaf must be a constant, or lie under a node in `known_values`."""
    values = dict(known_values or {})

    def get_value(node: Expr) -> Array:
        if node not in values:
            computed = evaluate_node(node, *map(get_value, node.args))
            values[node] = np.asarray(computed).astype(node.dtype, copy=False)
        return values[node]

    with np.errstate(all="ignore"):
        return get_value(decompose_functions(expression))


def evaluate_node(node: Expr, *args: Array) -> Array | float:
    """Apply the primitive operation of `node` to `args`. The caller casts the result to `node.dtype`."""
    data = node.tensor.values if node.tensor else np.empty(0)
    computed: Array | float
    match node.op:
        case "literal":
            computed = get_literal_value(node)
        case "size":
            computed = int(node.params[0])
        case "load":
            computed = data
        case "take":
            computed = _take(data, dict(zip(node.params, args)))
        case "lookup":
            computed = data[args[0].view(np.uint8)]
        case "quotient":
            computed = (args[0] - np.fmod(*args)) // args[1]
        case "cast":
            computed = args[0]
        case "bitcast":
            computed = np.array(args[0]).view(node.dtype)
        case "multiply_add":
            computed = args[0].astype(float) * args[1] + args[2]
        case "multiply_high":
            computed = args[0].astype(int) * args[1] >> node.params[0]
        case "inverse_root":
            computed = 1 / np.sqrt(args[0].astype(float))
        case "quantize":
            computed = np.clip(np.rint(args[0]).astype(float) + node.params[0], *get_limits(node.dtype))
        case "subtract_zero_point":
            computed = args[0].astype(int) - node.params[0]
        case "convert_signedness":
            computed = args[0].astype(int) + get_signedness_offset(args[0].dtype, node.dtype)
        case name:
            computed = getattr(np, _NUMPY_NAMES.get(name, name))(*args)
    return computed


def _take(data: Array, indices: Mapping[int, Array]) -> Array:
    """Index `data` by `indices` along the axes that are its keys, and by position along the other axes."""
    grid = np.indices([1 if axis in indices else extent for axis, extent in enumerate(data.shape)], sparse=True)
    selected: Array = data[tuple(indices.get(axis, positions) for axis, positions in enumerate(grid))]
    return selected
