"""Expands mathematical functions to the primitive operations that the CPU has vector instructions for."""

from __future__ import annotations

from ....graph.decompositions import compute_gelu_logit, compute_logistic_denominator, decompose_function
from ....graph.expression import FUNCTION_OPS, Expr, reciprocal
from ....graph.graph import Graph
from ....graph.tensor import F16
from ....kernels.targets.portable import InstructionSet
from ...passes.rewriting import rewrite_operations
from .float16.approximations import APPROXIMATIONS

_LOGISTIC_OPS = ("logistic", "silu", "gelu_approximation")


def expand_functions(graph: Graph, isa: InstructionSet) -> Graph:
    """Return `graph` with no `FUNCTION_OPS` in the expressions of its layers."""

    def expand_node(node: Expr) -> Expr | None:
        if node.op not in FUNCTION_OPS:
            return None
        if node.dtype == F16:
            return APPROXIMATIONS[node.op](*node.args)
        [is_reproducible] = node.params
        if node.op in _LOGISTIC_OPS and not is_reproducible:
            return _expand_logistic(node, isa)
        return decompose_function(node)

    return rewrite_operations(graph, FUNCTION_OPS, expand_node)


def _expand_logistic(node: Expr, isa: InstructionSet) -> Expr:
    """Return `node`, which is one of the `_LOGISTIC_OPS`, in the fewest operations that are accurate on `isa`."""
    [x] = node.args
    logit = compute_gelu_logit(x) if node.op == "gelu_approximation" else x
    denominator = compute_logistic_denominator(logit, is_fused=isa.has_multiply_add)
    if node.op == "logistic":
        return reciprocal(denominator)
    return x * reciprocal(denominator) if isa.has_slow_division else x / denominator
