"""Applies a rewrite rule to all the expressions of a layer or a graph."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from ...graph.expression import Expr
from ...graph.graph import Graph
from ...graph.layers import Layer

Rule = Callable[[Expr], Expr | None]


def rewrite_layer(layer: Layer, ops: Container[str], rule: Rule) -> Layer:
    """Return `layer` after `Expr.rewrite` with `rule`, for each of its expressions that contains any of `ops`."""
    changes: dict[str, Any] = {
        name: value.rewrite(rule)
        for name, value in vars(layer).items()
        if isinstance(value, Expr) and any(node.op in ops for node in value.nodes)
    }
    return replace(layer, **changes) if changes else layer


def rewrite_operations(graph: Graph, ops: Container[str], rule: Rule) -> Graph:
    """Apply `rewrite_layer` to each layer of `graph`. `rule` must not change which tensors an expression reads."""
    return replace(graph, layers=tuple(rewrite_layer(layer, ops, rule) for layer in graph.layers))
