"""Replaces functions from one byte to another by 256-entry lookup tables, or by int16 arithmetic with equal results.

Results are bit-identical.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...graph.evaluate import evaluate
from ...graph.expression import Expr, lookup
from ...graph.graph import Graph
from ...graph.layers import Computation
from ...graph.tensor import BYTES, Tensor, make_constant
from .linear_tables import fit_linear_form

_UNCOUNTED_OPS = {"quantize", "subtract_zero_point", "convert_signedness", "minimum", "maximum", "literal"}
"""The operations that are cheaper than a lookup, and so do not justify a table."""
_LINEAR_OPS = {*_UNCOUNTED_OPS, "add", "subtract", "multiply", "negative", "absolute", "less", "select", "load"}
"""A function with any other operation is not searched for a linear form."""
_MAX_UNIFORM_ELEMENTS = 4
"""A per-channel constant of an image, such as its mean, may have one value for all the channels."""


def build_lookup_tables(graph: Graph, min_operations: int, product_shift: int) -> Graph:
    """Replace each byte-to-byte subexpression that has `min_operations` or more arithmetic operations by a lookup.

    If `min_operations` is over 1, a lookup costs more than a multiplication. Linear functions then become arithmetic
    that uses `multiply_high` with `product_shift`.
    """
    return graph.with_layers(
        replace(layer, expression=_insert_lookups(layer.expression, min_operations, product_shift))
        if isinstance(layer, Computation)
        else layer
        for layer in graph.layers
    )


def _insert_lookups(expression: Expr, min_operations: int, product_shift: int) -> Expr:
    if sum(node.dtype in BYTES for node in expression.nodes) < 2:
        return expression
    loads: dict[Tensor, Expr] = {}
    expression = expression.rewrite(lambda node: loads.setdefault(node.tensors[0], node) if node.op == "load" else None)
    sources = _find_sources(expression)
    replacements: dict[Expr, Expr] = {}

    def replace_function(node: Expr, source: Expr) -> Expr | None:
        """Return a cheaper form of `node`, which is a function of the byte `source` alone, or None if there is none."""
        inner_nodes = set(node.nodes) - set(source.nodes)
        operation_count = sum(inner.op not in _UNCOUNTED_OPS for inner in inner_nodes)
        if not operation_count:
            return None
        inputs = np.arange(256, dtype=np.uint8).view(source.dtype)
        constants = {inner: inner.tensors[0].values.ravel()[:1] for inner in inner_nodes if inner.op == "load"}
        table = evaluate(node, {source: inputs, **constants}).reshape(256)
        if min_operations > 1 and all(inner.op in _LINEAR_OPS for inner in inner_nodes):
            zero_points = {inner.params[0] for inner in inner_nodes if inner.op == "subtract_zero_point"}
            if form := fit_linear_form(inputs, table, sorted(zero_points), product_shift):
                return form.build_expression(rebuild(source), node.dtype)
        return lookup(make_constant(table), rebuild(source)) if operation_count >= min_operations else None

    def rebuild(node: Expr) -> Expr:
        if node not in replacements:
            source = next(iter(sources[node]), node)
            replacement = replace_function(node, source) if node.dtype in BYTES and source is not node else None
            replacements[node] = replacement or replace(node, args=tuple(map(rebuild, node.args)))
        return replacements[node]

    return rebuild(expression)


def _find_sources(expression: Expr) -> dict[Expr, set[Expr]]:
    """Map each node of `expression` to the deepest nodes that it is a function of.

    A byte node that is not a function of exactly one other byte node is its own source.
    """
    sources: dict[Expr, set[Expr]] = {}
    for node in expression.nodes:
        inherited = set().union(*(sources[arg] for arg in node.args))
        is_variable = node.op in ("result", "take", "size") or (
            node.op == "load" and not _is_uniform_constant(node.tensors[0])
        )
        has_one_byte_source = len(inherited) == 1 and all(source.dtype in BYTES for source in inherited)
        is_source = is_variable or (node.dtype in BYTES and inherited and not has_one_byte_source)
        sources[node] = {node} if is_source else inherited
    return sources


def _is_uniform_constant(tensor: Tensor) -> bool:
    """Return whether `tensor` is a scalar constant, or a short constant whose elements all have the same bits."""
    if tensor.data is None or not 0 < tensor.data.size <= _MAX_UNIFORM_ELEMENTS:
        return False
    return bool(tensor.data.tobytes() == tensor.data.flat[0].tobytes() * tensor.data.size)
