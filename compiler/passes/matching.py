"""Analyses that let a pass match what an expression computes, regardless of how it is written."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph.evaluate import evaluate, is_constant
from ...graph.expression import Expr, get_literal_value
from ...graph.tensor import F32, Array, Tensor


class NoMatchError(Exception):
    """The graph does not have the form that a pass is looking for."""


def require_match(condition: object) -> None:
    """Raise `NoMatchError` if `condition` is false."""
    if not condition:
        raise NoMatchError


def list_factor_orders(node: Expr) -> list[tuple[Expr, Expr]]:
    """Return the operands of `node` in both orders if it is a multiplication, and otherwise an empty list."""
    if node.op != "multiply":
        return []
    left, right = node.args
    return [(left, right), (right, left)]


def get_scalar_value(node: Expr) -> float | None:
    """Return the value of `node` if it is a literal or loads a constant with one element, and otherwise None."""
    if node.op == "load" and (data := node.tensors[0].data) is not None and data.size == 1:
        value: float = data.item()
        return value
    return get_literal_value(node) if node.op == "literal" else None


class AffineFunction(NamedTuple):
    """The function `scale * x + shift`, whose coefficients broadcast. None means that a coefficient does not occur."""

    scale: Array | None = None
    shift: Array | None = None

    def multiply(self, factor: Array) -> AffineFunction:
        scale = factor if self.scale is None else self.scale * factor
        return AffineFunction(scale, None if self.shift is None else self.shift * factor)

    def add(self, term: Array) -> AffineFunction:
        return AffineFunction(self.scale, term if self.shift is None else self.shift + term)


def match_affine_function(node: Expr, source: Tensor) -> AffineFunction:
    """Return the float32 `node` as an affine function of one load of `source`, or raise `NoMatchError`.

    The two are equal in exact arithmetic, and may round differently.
    """
    if node.op == "load" and node.tensor is source:
        return AffineFunction()
    if node.op == "multiply_add":
        return match_affine_function(node.args[0] * node.args[1] + node.args[2], source)
    variables = [arg for arg in node.args if not is_constant(arg)]
    require_match(node.dtype == F32 and len(variables) == 1)
    [variable] = variables
    function = match_affine_function(variable, source)
    constants = [evaluate(arg) for arg in node.args if arg is not variable]
    is_first_operand = variable is node.args[0]
    minus_one = np.array(-1, F32)
    match node.op:
        case "negative":
            return function.multiply(minus_one)
        case "multiply":
            return function.multiply(constants[0])
        case "divide" if is_first_operand:
            return function.multiply(1 / constants[0])
        case "add":
            return function.add(constants[0])
        case "subtract":
            return function.add(-constants[0]) if is_first_operand else function.multiply(minus_one).add(constants[0])
    raise NoMatchError
