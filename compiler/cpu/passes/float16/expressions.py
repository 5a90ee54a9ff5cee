"""Translates float32 expressions to float16 arithmetic."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .....graph.expression import Expr, cast, get_literal_value, load, make_literal
from .....graph.tensor import BOOL, F16, F32, Array, make_constant
from .approximations import APPROXIMATIONS

_MAX_FLOAT16 = float(np.finfo(F16).max)
_MIN_NORMAL_FLOAT16 = float(np.finfo(F16).tiny)
_EXACT_OPS = {"minimum", "maximum", "negative", "absolute", "select", "less", "less_equal"}
_ROUNDED_OPS = {"add", "subtract", "multiply", "multiply_add", "divide"}
_FUNCTION_OPS = set(APPROXIMATIONS) - {"exp_of_nonpositive"}
"""The weights of a softmax stay in float32, except in an `Attention` layer."""
_RECTIFIER_OPS = {"silu", "gelu", "gelu_approximation"}
"""The smooth forms of ReLU. Their float16 error is about that of their argument, whatever uses the result."""
_LEAF_OPS = {"result", "load", "take", "literal"}


def is_in_float16_range(values: Array | float) -> bool:
    """Return whether the largest finite magnitude in `values` is zero or a normal float16."""
    magnitudes = np.abs(values)
    magnitude = float(magnitudes.max(initial=0))
    if not np.isfinite(magnitude):
        magnitude = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
    return magnitude == 0 or _MIN_NORMAL_FLOAT16 <= magnitude <= _MAX_FLOAT16


def can_narrow(expression: Expr) -> bool:
    """Return whether `expression` can be computed in float16 if its result and its run-time tensors are float16."""
    return all(map(_can_narrow_node, _list_value_nodes(expression)))


def is_activation(expression: Expr) -> bool:
    """Return whether `expression` only selects and rectifies values, so that float32 would add no precision."""
    return all(node.op in _LEAF_OPS or node.op in _EXACT_OPS or node.op in _RECTIFIER_OPS for node in expression.nodes)


def narrow_arithmetic(expression: Expr) -> Expr:
    """Use float16 in `expression` for what it converts to float16, and for rectifiers of float16 values."""

    def narrow_node(node: Expr) -> Expr | None:
        if node.op == "cast" and node.dtype == F16:
            return _translate_to_float16(node.args[0])
        if node.op in _RECTIFIER_OPS and (translated := _translate_to_float16(node)):
            return cast(translated, F32)
        return None

    return expression.rewrite(narrow_node)


def _translate_to_float16(value: Expr) -> Expr | None:
    """Return `value` in float16 arithmetic, or None unless all its run-time operands are converted from float16."""
    translated: dict[Expr, Expr | None] = {}

    def translate(node: Expr) -> Expr | None:
        if node not in translated:
            translated[node] = translate_node(node)
        return translated[node]

    def translate_node(node: Expr) -> Expr | None:
        if node.dtype == F16:
            return node
        if not _can_narrow_node(node):
            return None
        if node.op == "literal":
            return make_literal(get_literal_value(node), F16)
        if node.op in _LEAF_OPS:
            data = node.tensor.data if node.tensor else None
            return None if data is None else load(make_constant(data.astype(F16)))
        args = tuple(filter(None, map(translate, node.args)))
        if len(args) < len(node.args):
            return None
        if node.op == "cast":
            return args[0]
        if node.op == "divide":
            return args[0] * load(make_constant(np.asarray(1 / _get_constant_values(node.args[1]), F16)))
        return replace(node, args=args, dtype=F16 if node.dtype == F32 else node.dtype)

    return translate(value)


def _list_value_nodes(expression: Expr) -> list[Expr]:
    """Return the nodes of `expression`, except for those that only compute the indices of a read."""
    live_nodes = {expression}
    for node in reversed(expression.nodes):
        if node in live_nodes and node.op != "take":
            live_nodes.update(node.args)
    return list(live_nodes)


def _get_constant_values(node: Expr) -> Array:
    """Return the values of a literal or of a load of a constant. For any other `node`, return an empty array."""
    if node.op == "literal":
        return np.asarray(get_literal_value(node))
    if node.op == "load" and node.tensors[0].data is not None:
        return node.tensors[0].data
    return np.empty(0)


def _can_narrow_node(node: Expr) -> bool:
    if node.dtype not in (F16, F32) and not (node.dtype == BOOL and node.op in _EXACT_OPS):
        return False
    if node.op == "take":  # A table is read in place from the model, and a float16 copy would not be.
        return node.tensor is not None and node.tensor.data is None
    if node.op in _LEAF_OPS:
        return is_in_float16_range(_get_constant_values(node))
    if node.op in _FUNCTION_OPS:
        [is_reproducible] = node.params
        return not is_reproducible
    if node.op == "divide":  # It becomes a multiplication.
        divisors = _get_constant_values(node.args[1])
        return divisors.size > 0 and bool(divisors.all()) and is_in_float16_range(1 / divisors)
    if node.op == "multiply" and _is_same_value(*node.args):  # A square overflows from 256, as in a variance.
        return False
    return node.op == "cast" or node.op in _EXACT_OPS or node.op in _ROUNDED_OPS


def _is_same_value(first: Expr, second: Expr) -> bool:
    if first.op == second.op == "cast":
        return _is_same_value(first.args[0], second.args[0])
    return first is second or (first.op == second.op == "load" and first.tensor is second.tensor)
