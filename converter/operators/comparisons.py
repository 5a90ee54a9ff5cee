"""Elementwise comparisons, and selection by a Boolean condition."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ...graph.expression import Expr, load, select
from ...graph.ops import fixed_point
from ...graph.ops.repetitions import find_repetition
from ...graph.ops.ring_buffers import build_slot_update
from ...graph.sizes import is_known_equal
from ...graph.tensor import BOOL, BYTES, I32, DType, Tensor
from ..registry import (
    ALL_TYPES,
    NUMERIC_TYPES,
    QUANTIZED_TYPES,
    NodeContext,
    lowers,
    require_same_type,
    require_type,
)
from .elementwise import BinaryFunction, apply_to_stored


def _rescale_for_comparison(node: NodeContext, *operands: Tensor) -> Sequence[Tensor]:
    """Return tensors whose stored values compare as the reference kernel compares the two quantized `operands`.

    The reference compares real values in fixed point, so close values may be equal.
    """
    require_same_type(*operands)
    dtype = operands[0].dtype
    if dtype in BYTES:
        shift, common_scale = 8, 1.0
    else:
        shift, common_scale = 14, 2 * max(operand.encoding.scale for operand in operands)
    stored_values = fixed_point.enumerate_values(dtype)
    tables = [
        fixed_point.rescale_values((stored_values - encoding.zero_point) << shift, encoding.scale / common_scale)
        for encoding in (operand.encoding for operand in operands)
    ]
    if (tables[0] == tables[1]).all() and np.diff(tables[0]).all():  # The rescaling preserves the order.
        return operands
    return [
        node.builder.add_elementwise(fixed_point.lookup_table(table.astype(I32), load(operand)), shape=operand.shape)
        for table, operand in zip(tables, operands)
    ]


def _register_comparison(name: str, compare: BinaryFunction, types: Sequence[DType]) -> None:
    @lowers(name, types=types)
    def lower(node: NodeContext, x: Tensor, y: Tensor) -> Tensor:
        if x.dtype in QUANTIZED_TYPES and x.encoding.quantization and y.encoding.quantization:
            x, y = _rescale_for_comparison(node, x, y)
        repetition = find_repetition(node.builder, x)
        if repetition and y.rank <= x.rank and is_known_equal(y.size, 1):
            return repetition.apply_to(node.builder, apply_to_stored(node, compare, repetition.source, y))
        return apply_to_stored(node, compare, x, y)


_register_comparison("EQUAL", Expr.equals, ALL_TYPES)
_register_comparison("NOT_EQUAL", lambda x, y: ~x.equals(y), ALL_TYPES)
_register_comparison("LESS", operator.lt, NUMERIC_TYPES)
_register_comparison("LESS_EQUAL", operator.le, NUMERIC_TYPES)
_register_comparison("GREATER", operator.gt, NUMERIC_TYPES)
_register_comparison("GREATER_EQUAL", operator.ge, NUMERIC_TYPES)


@lowers("SELECT_V2", types=ALL_TYPES, data_input=1)
def select_v2(node: NodeContext, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    require_type(condition, BOOL)
    require_same_type(if_true, if_false)
    if updated := build_slot_update(node.builder, condition, if_true, if_false):
        return updated
    return apply_to_stored(node, lambda x, y: select(load(condition), x, y), if_true, if_false)


@lowers("SELECT", types=ALL_TYPES, data_input=1)
def select_v1(node: NodeContext, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Unlike in SELECT_V2, a `condition` of rank 1 applies to the first axis."""
    if condition.rank == 1:
        condition = node.builder.reshape(condition, (*condition.shape, *[1] * (if_true.rank - 1)))
    return select_v2(node, condition, if_true, if_false)
