"""Reductions along axes and over segments, and the cumulative sum."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.expression import load, make_literal
from ...graph.layers import Combine
from ...graph.ops import reductions
from ...graph.tensor import BOOL, BYTES, F32, I32, I64, U8, DType, Tensor, require, require_shape
from ..registry import (
    ALL_TYPES,
    NUMERIC_TYPES,
    NodeContext,
    exclude_type,
    lowers,
    require_per_tensor_scale,
    require_rank,
)

_CONSTANT_AXES = "Constant axes"
_CONSTANT_AXIS = "A constant axis"
MAX_SEGMENT_ROWS = 16
"""The rows and the segments of UNSORTED_SEGMENT_PROD are unrolled."""


def _register_sum(name: str, is_mean: bool) -> None:
    @lowers(name, "keep_axes:?", NUMERIC_TYPES if is_mean else ALL_TYPES, limits=_CONSTANT_AXES)
    def lower(node: NodeContext, x: Tensor, axes_tensor: Tensor) -> Tensor:
        require_per_tensor_scale(node, x)
        axes = node.get_constant_ints(axes_tensor)
        return reductions.build_sum(node.builder, x, axes, node.options.keep_axes, node.output, mean=is_mean)


def _register_extremum(name: str, combine: Combine, types: Sequence[DType]) -> None:
    @lowers(name, "keep_axes:?", types, limits=_CONSTANT_AXES)
    def lower(node: NodeContext, x: Tensor, axes_tensor: Tensor) -> Tensor:
        axes = node.get_constant_ints(axes_tensor)
        return reductions.build_extremum(node.builder, combine, x, axes, node.options.keep_axes, x.encoding)


def _register_arg_extremum(name: str, combine: Combine) -> None:
    @lowers(name, types=(F32, *BYTES, I32, BOOL), limits=_CONSTANT_AXIS)
    def lower(node: NodeContext, x: Tensor, axis: Tensor) -> Tensor:
        dtype = node.output.dtype
        require(dtype in (I32, I64), f"unsupported index output type {dtype}")
        return reductions.build_arg_extremum(node.builder, combine, x, node.get_constant_int(axis), dtype)


_register_sum("MEAN", is_mean=True)
_register_sum("SUM", is_mean=False)
_register_extremum("REDUCE_MAX", "maximum", ALL_TYPES)
_register_extremum("REDUCE_MIN", "minimum", ALL_TYPES)
_register_extremum("REDUCE_ANY", "maximum", [BOOL])
_register_extremum("REDUCE_ALL", "minimum", [BOOL])
_register_arg_extremum("ARG_MAX", "maximum")
_register_arg_extremum("ARG_MIN", "minimum")


@lowers("REDUCE_PROD", "keep_axes:?", exclude_type(ALL_TYPES, U8), limits=_CONSTANT_AXES)
def reduce_prod(node: NodeContext, x: Tensor, axes: Tensor) -> Tensor:
    if x.encoding.quantization:
        require_per_tensor_scale(node, x)
    return reductions.build_product(node.builder, x, node.get_constant_ints(axes), node.options.keep_axes, node.output)


@lowers("CUMSUM", "exclusive:? reverse:?", (F32, I32, I64), limits=_CONSTANT_AXIS)
def cumsum(node: NodeContext, x: Tensor, axis_tensor: Tensor) -> Tensor:
    axis = node.get_constant_int(axis_tensor)
    return reductions.build_cumulative_sum(node.builder, x, axis, node.options.exclusive, node.options.reverse)


@lowers(
    "UNSORTED_SEGMENT_PROD", types=(F32, I32), limits=f"Up to {MAX_SEGMENT_ROWS} constant segment indices of rank 1"
)
def unsorted_segment_prod(node: NodeContext, x: Tensor, segment_indices: Tensor, count: Tensor) -> Tensor:
    """Lower the product with which a converted model flattens the dynamic dimensions of a matrix product."""
    require_rank(1, segment_indices)
    segments, segment_count = node.get_constant_ints(segment_indices), node.get_constant_int(count)
    require_shape(x.shape[:1] == (len(segments),), f"'{x.name}' needs {len(segments)} rows, got shape {list(x.shape)}")
    require(
        len(segments) <= MAX_SEGMENT_ROWS and max((0, *segments)) < segment_count <= MAX_SEGMENT_ROWS,
        f"it needs up to {MAX_SEGMENT_ROWS} rows and segments, and indices below the segment count, {segment_count}",
    )
    builder = node.builder
    products = [make_literal(1, x.dtype)] * segment_count
    for row, segment in enumerate(segments):
        if segment >= 0:  # A negative index drops its row.
            products[segment] *= load(builder.slice_along(x, 0, row, 1))
    return builder.concatenate([builder.add_elementwise(product, shape=(1, *x.shape[1:])) for product in products], 0)
