"""Finds the activation functions that a model writes as several operators. This changes how results are rounded."""

from __future__ import annotations

from ...graph.expression import Expr
from ...graph.formula import Formula, linearize_expression
from ...graph.graph import Graph
from ...graph.ops.functions import silu
from .matching import list_factor_orders
from .rewriting import rewrite_operations


def find_silu(graph: Graph) -> Graph:
    """Replace each `x * logistic(x)` in `graph` by one function, unless its bits must be reproducible."""
    return rewrite_operations(graph, {"logistic"}, _replace_silu)


def _replace_silu(node: Expr) -> Expr | None:
    for value, gate in list_factor_orders(node):
        if gate.op == "logistic" and not gate.params[0] and _get_formula(gate.args[0]) == _get_formula(value):
            return silu(value)
    return None


def _get_formula(expression: Expr) -> Formula:
    return linearize_expression(expression, lambda node: (node.tensor, *node.params))
