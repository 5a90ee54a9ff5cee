"""The linear form of an expression: a tuple of instructions that can be hashed, compared and printed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .expression import Expr
from .tensor import DType


class Instruction(NamedTuple):
    """One operation of a `Formula`."""

    op: str
    dtype: DType
    args: tuple[int, ...]
    """The indices of earlier instructions."""
    params: tuple[Any, ...]


Formula = tuple[Instruction, ...]


def linearize_expression(expression: Expr, describe_read: Callable[[Expr], tuple[Any, ...]]) -> Formula:
    """Return the instructions of `expression`, with common subexpressions eliminated.

    `describe_read` returns the instruction parameters for a node that reads a tensor.
    """
    instructions: dict[Instruction, int] = {}
    node_indices: dict[Expr, int] = {}
    for node in expression.nodes:
        params = describe_read(node) if node.tensor else node.params
        instruction = Instruction(node.op, node.dtype, tuple(node_indices[arg] for arg in node.args), params)
        node_indices[node] = instructions.setdefault(instruction, len(instructions))
    return tuple(instructions)
