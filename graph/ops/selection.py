"""Operators that select elements by value: top-k, nonzero coordinates and non-maximum suppression (NMS)."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder
from ..expression import Expr, bitcast, cast, load, load_result, make_literal, select, take
from ..layers import NonMaxSuppression, Nonzero, TopK
from ..sizes import is_known_equal
from ..tensor import BOOL, F32, I32, I64, Encoding, Tensor, get_limits, make_constant, require_shape
from .functions import exp
from .reductions import build_arg_extremum, divide_truncating


def build_top_k(builder: Builder, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values along the last axis of `x`, in descending order, and their indices.

    The order of equal values is stable, and NaN sorts last.
    """
    require_shape(x.rank and k <= x.shape[-1], f"k={k} exceeds the last dimension of '{x.name}', {list(x.shape)}")
    shape = (*x.shape[:-1], k)
    if is_known_equal(k, 1):
        indices = builder.reshape(build_arg_extremum(builder, "maximum", x, -1, I32), shape)
    else:
        indices = builder.add(TopK(Tensor(shape, Encoding(I32)), builder.add_elementwise(_compute_sort_key(load(x)))))
    return builder.add_elementwise(take(x, {x.rank - 1: load(indices)}), x.encoding, shape), indices


def _compute_sort_key(x: Expr) -> Expr:
    """Return an int32 or int64 that has the same order as `x`, with NaN lowest."""
    if x.dtype != F32:
        return x if x.dtype == I64 else cast(x, I32)
    magnitude = bitcast(abs(x), I32)
    return select(x.equals(x), select(x < 0, -magnitude, magnitude), magnitude.to_operand(get_limits(I32)[0]))


def find_nonzero_coordinates(builder: Builder, x: Tensor, count: int) -> Tensor:
    """Return the int64 coordinates of the `count` nonzero elements of `x`, with shape [count, rank]."""
    if x.data is not None:
        return make_constant(np.argwhere(x.data).astype(I64))
    if not (count and x.rank):
        return builder.add_elementwise(make_literal(0, I64), shape=(count, x.rank))
    mask = builder.reshape(builder.add_elementwise(cast(load(x), BOOL)), (x.size,))
    flat_indices = builder.add(Nonzero(Tensor((count,), Encoding(I32)), mask))
    remainder = load(builder.reshape(flat_indices, (count, 1)))
    columns = []
    for axis in range(1, x.rank):
        stride = remainder.to_operand(math.prod(x.shape[axis:]))
        columns.append(load(builder.add_elementwise(divide_truncating(remainder, stride))))
        remainder -= columns[-1] * stride
    return builder.concatenate([builder.add_elementwise(cast(column, I64)) for column in (*columns, remainder)], 1)


def build_non_max_suppression(
    builder: Builder,
    boxes: Tensor,
    scores: Tensor,
    max_count: int,
    iou_threshold: Expr,
    score_threshold: Expr,
    sigma: Expr,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indices and scores of the selected `boxes`, zero-padded to `max_count`, and the number selected.

    A positive `sigma` enables Soft-NMS.
    """
    decay_rate = select(sigma > 0, -0.5 / sigma, sigma.to_operand(0))
    scalars = [builder.add_elementwise(value, shape=(1,)) for value in (iou_threshold, score_threshold, decay_rate)]
    parameters = builder.concatenate(scalars, 0)
    output = Tensor((2 * max_count + 1,), Encoding(I32))
    packed = builder.add(NonMaxSuppression(output, boxes, scores, parameters, exp(load_result(F32))))
    indices, score_bits, count = builder.split(packed, 0, [max_count, max_count, 1])
    return indices, builder.add_elementwise(bitcast(load(score_bits), F32)), builder.reshape(count, ())
