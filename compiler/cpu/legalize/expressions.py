"""Expands integer division, for which the CPU has no vector instruction."""

from __future__ import annotations

from ....graph.expression import Expr, cast
from ....graph.layers import Layer
from ....graph.tensor import F64, I32, I64
from ...passes.rewriting import rewrite_layer


def legalize_layer_expressions(layer: Layer) -> Layer:
    """Return `layer` with its integer divisions of up to 32 bits expanded."""
    return rewrite_layer(layer, {"quotient"}, _expand_quotient)


def _expand_quotient(node: Expr) -> Expr | None:
    if node.op != "quotient" or node.dtype == I64:
        return None
    # Float64 division is exact for operands of up to 32 bits.
    dividend, divisor = (cast(arg, F64) for arg in node.args)
    return cast(cast(dividend / divisor, I32), node.dtype)
