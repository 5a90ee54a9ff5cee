"""Operators that query or change a shape, or create a tensor from one."""

from __future__ import annotations

import struct

import numpy as np

from ...graph.builder import are_non_negative, broadcast_shapes, normalize_axis
from ...graph.expression import cast, load, make_literal
from ...graph.tensor import (
    F32,
    I32,
    I64,
    MAX_EXTENT,
    Array,
    Shape,
    Tensor,
    ceil_div,
    make_constant,
    require,
    require_shape,
)
from ..registry import ALL_TYPES, COPYABLE_TYPES, NodeContext, lowers, require_rank, require_same_type

_MAX_OPTION_DIMENSIONS = 8
_DIMENSION_LIST_OPTIONS = f"dimensions:{4 * _MAX_OPTION_DIMENSIONS}s count"
"""The layout of `TfLiteReshapeParams` and `TfLiteSqueezeParams`."""


def _get_option_dimensions(node: NodeContext) -> list[int]:
    return list(struct.unpack(f"{_MAX_OPTION_DIMENSIONS}i", node.options.dimensions)[: node.options.count])


def _get_extents(node: NodeContext, tensor: Tensor) -> Shape:
    """Return the values of `tensor`, which must be a vector of non-negative sizes."""
    extents = node.get_sizes(tensor)
    require_shape(
        tensor.rank == 1 and are_non_negative(extents),
        f"'{tensor.name}' must be a vector of non-negative values, got {list(extents)} with rank {tensor.rank}",
    )
    return extents


def _broadcast(node: NodeContext, x: Tensor, shape: Shape) -> Tensor:
    is_compatible = broadcast_shapes(x.shape, shape) == shape
    require_shape(is_compatible, f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    return node.builder.add_elementwise(load(x), x.encoding, shape)


def insert_unit_axis(node: NodeContext, x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.rank + 1)
    return node.builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("RANK", types=COPYABLE_TYPES)
def rank(node: NodeContext, x: Tensor) -> Tensor:
    return make_constant(np.array(x.rank, I32))


@lowers("SHAPE", types=COPYABLE_TYPES)
def shape_(node: NodeContext, x: Tensor) -> Tensor:
    dtype = I64 if node.output.dtype == I64 else I32
    extents = [node.builder.add_elementwise(make_literal(extent, dtype), shape=(1,)) for extent in x.shape]
    return node.builder.concatenate(extents, 0) if extents else make_constant(np.zeros(0, dtype))


@lowers("BROADCAST_TO", types=ALL_TYPES)
def broadcast_to(node: NodeContext, x: Tensor, shape: Tensor) -> Tensor:
    return _broadcast(node, x, _get_extents(node, shape))


@lowers("FILL", types=ALL_TYPES, data_input=1)
def fill(node: NodeContext, shape: Tensor, value: Tensor) -> Tensor:
    return _broadcast(node, value, _get_extents(node, shape))


@lowers("TILE", types=ALL_TYPES)
def tile(node: NodeContext, x: Tensor, multiples: Tensor) -> Tensor:
    counts = _get_extents(node, multiples)
    require_shape(len(counts) == x.rank, f"'{multiples.name}' must hold {x.rank} values, got {len(counts)}")
    expanded = node.builder.reshape(x, [size for extent in x.shape for size in (1, extent)])
    repeated = _broadcast(node, expanded, tuple(size for pair in zip(counts, x.shape) for size in pair))
    return node.builder.reshape(repeated, [count * extent for count, extent in zip(counts, x.shape)])


@lowers("RANGE", types=(F32, I32, I64), limits="Floats must be constants, or integer values computed from shapes")
def range_(node: NodeContext, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    require_same_type(start, limit, delta)
    require_rank(0, start, limit, delta)
    if start.dtype == F32 and all(operand.data is not None for operand in (start, limit, delta)):
        return make_constant(_compute_float_range(start.values, limit.values, delta.values))
    first, stop, step = map(node.get_size, (start, limit, delta))
    is_finite = step and (first <= stop if step > 0 else first >= stop)
    require_shape(is_finite, f"the delta '{delta.name}', {step}, does not lead from {first} to {stop}")
    if start.dtype == F32:
        is_exact = all(-(2**23) <= bound <= 2**23 for bound in (first, stop))
        require_shape(is_exact, f"float32 bounds must be within 2**23 to be exact, got {first} and {stop}")
    index = node.builder.build_index((ceil_div(stop - first, step),), 0, I64 if start.dtype == I64 else I32)
    return node.builder.add_elementwise(cast(index * step + first, start.dtype))


def _compute_float_range(start: Array, limit: Array, delta: Array) -> Array:
    """Add `delta` to `start` repeatedly, so that the rounding errors accumulate as the host's do."""
    with np.errstate(all="ignore"):
        count = np.ceil((limit - start) / delta)
    require(
        0 <= count <= MAX_EXTENT and (limit - start) * np.sign(delta) >= 0,
        f"the delta {delta} does not lead from {start} to {limit} within {MAX_EXTENT} steps",
    )
    return np.cumsum(np.append(start, np.full(int(count), delta))[:-1], dtype=F32)


@lowers("RESHAPE", _DIMENSION_LIST_OPTIONS, COPYABLE_TYPES)
def reshape(node: NodeContext, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape and shape.rank == 1 and shape.dtype == I32:
        extents = list(node.get_sizes(shape))
    else:
        extents = _get_option_dimensions(node)
        if extents == [0]:  # Legacy models encode a scalar so.
            extents = []
    if x.size and extents.count(0) == 1 and len(extents) > 1 and -1 not in extents and node.should_follow_xnnpack():
        extents[extents.index(0)] = -1  # XNNPACK infers a dimension of 0, as it does one of -1.
    return node.builder.reshape(x, extents)


@lowers("SQUEEZE", _DIMENSION_LIST_OPTIONS, COPYABLE_TYPES)
def squeeze(node: NodeContext, x: Tensor) -> Tensor:
    axes = {normalize_axis(axis, x.rank) for axis in _get_option_dimensions(node)}
    if not axes:
        axes = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    require_shape(
        all(x.shape[axis] == 1 for axis in axes),
        f"axes {sorted(axes)} of '{x.name}' must have length 1, got shape {list(x.shape)}",
    )
    return node.builder.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@lowers("EXPAND_DIMS", types=COPYABLE_TYPES, limits="A constant axis")
def expand_dims(node: NodeContext, x: Tensor, axis: Tensor) -> Tensor:
    return insert_unit_axis(node, x, node.get_constant_int(axis))


@lowers("TRANSPOSE", types=COPYABLE_TYPES, limits="A constant permutation")
def transpose(node: NodeContext, x: Tensor, order: Tensor) -> Tensor:
    return node.builder.transpose(x, node.get_constant_ints(order))
