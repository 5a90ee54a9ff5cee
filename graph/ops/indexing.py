"""Operators whose indices come from a tensor. An index out of bounds fails the run, and accesses no other memory."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder, are_non_negative, normalize_axis, replace_item
from ..evaluate import evaluate, is_constant
from ..expression import Expr, cast, clamp, load, make_literal, take
from ..layers import DynamicUpdateSlice, Elementwise, Reshape, Scatter
from ..sizes import is_symbolic
from ..tensor import I32, I64, Shape, Tensor, require_shape


def check_index(builder: Builder, index: Expr, extent: int, source: Tensor) -> Expr:
    """Add a run-time check that `0 <= index < extent`, and return `index` as an int32, clamped to that range.

    The error message names `source`, the tensor that holds the index.
    """
    if index.dtype != I64:
        index = cast(index, I32)
    suffix = "" if is_symbolic(extent) else f" for length {extent}"
    builder.add_check((index < 0) | (index >= extent), f"'{source.name}' holds an index out of bounds{suffix}")
    return cast(clamp(index, 0, max(extent - 1, 0)), I32)


def gather(builder: Builder, x: Tensor, indices: Tensor, axis: int, batch_axes: int = 0) -> Tensor:
    """Select `indices` along `axis` of `x`, as `tf.gather` does. Both tensors share their first `batch_axes` axes."""
    axis = normalize_axis(axis, x.rank)
    if batch_axes < 0:
        batch_axes += indices.rank
    require_shape(
        0 <= batch_axes <= min(axis, indices.rank) and x.shape[:batch_axes] == indices.shape[:batch_axes],
        f"shapes {list(x.shape)} and {list(indices.shape)} do not share {batch_axes} batch axes",
    )
    extent = x.shape[axis]
    require_shape(extent or not indices.size, f"'{x.name}' is empty along axis {axis}")
    outer_shape, index_shape, inner_shape = x.shape[:axis], indices.shape[batch_axes:], x.shape[axis + 1 :]
    output_shape = outer_shape + index_shape + inner_shape
    if not batch_axes and (affine := _match_affine_indices(builder, indices, extent)):
        start, steps = affine
        axis_steps = [(source_axis, 1) for source_axis in range(x.rank)]
        axis_steps[axis : axis + 1] = [(axis, step) for step in steps]
        return builder.add_strided(x, output_shape, axis_steps, replace_item((0,) * x.rank, axis, start))
    if outer_shape and not index_shape:
        gathered = gather(builder, x, builder.reshape(indices, (*indices.shape, 1)), axis, batch_axes)
        return builder.reshape(gathered, output_shape)
    # Both operands get unit axes, so that they broadcast to `output_shape`.
    unit_axes = (1,) * (len(index_shape) - 1) if outer_shape else ()
    source = builder.reshape(x, (*outer_shape, extent, *unit_axes, *inner_shape))
    aligned_shape = outer_shape[:batch_axes] + (1,) * (axis - batch_axes) + index_shape + (1,) * len(inner_shape)
    index = check_index(builder, load(builder.reshape(indices, aligned_shape)), extent, indices)
    return builder.add_elementwise(take(source, {axis: index}), x.encoding, output_shape)


def _match_affine_indices(builder: Builder, indices: Tensor, extent: int) -> tuple[int, list[int]] | None:
    """Return the first index and the step along each axis, if `indices` is a constant affine function of position.

    The frames of an audio signal are gathered so. Return None unless all steps are positive and all indices lie
    within `extent`.
    """
    if is_symbolic(extent, *indices.shape) or not indices.size:
        return None
    producer = builder.get_producer(indices)
    if isinstance(producer, Reshape):
        producer = builder.get_producer(producer.input)
    values = indices.data
    if isinstance(producer, Elementwise) and is_constant(producer.expression):  # It was too large to fold.
        values = evaluate(producer.expression)
    if values is None or values.size != indices.size or values.min() < 0 or values.max() >= extent:
        return None
    values = values.reshape(indices.shape)
    steps = [np.diff(values, axis=axis) if size > 1 else np.ones(1, int) for axis, size in enumerate(indices.shape)]
    if not all(0 < step.min() == step.max() for step in steps):
        return None
    return int(values.flat[0]), [int(step.flat[0]) for step in steps]


def gather_nd(builder: Builder, x: Tensor, indices: Tensor) -> Tensor:
    """Select slices of `x`, as `tf.gather_nd` does. The last axis of `indices` has coordinates along its first axes."""
    require_shape(
        indices.rank and indices.shape[-1] <= x.rank,
        f"indices of shape {list(indices.shape)} cannot index a tensor of shape {list(x.shape)}",
    )
    require_shape(x.size or not indices.size, f"'{x.name}' is empty, with shape {list(x.shape)}")
    slice_shape = x.shape[indices.shape[-1] :]
    coordinates = _load_coordinates(builder, indices, x.shape, trailing_axes=len(slice_shape))
    return builder.add_elementwise(take(x, dict(enumerate(coordinates))), x.encoding, indices.shape[:-1] + slice_shape)


def scatter_nd(builder: Builder, indices: Tensor, updates: Tensor, shape: Shape, zero_point: int) -> Tensor:
    """Scatter `updates` to `indices` in a tensor of `shape` that is filled with `zero_point`.

    Updates to the same index are summed, relative to `zero_point`. An integer sum wraps around.
    """
    depth = indices.shape[-1] if indices.rank else 0
    require_shape(
        0 < depth <= len(shape)
        and updates.shape == indices.shape[:-1] + shape[depth:]
        and all(extent > 0 for extent in shape),
        f"indices of shape {list(indices.shape)} and updates of shape {list(updates.shape)} "
        f"do not match the output shape {list(shape)}",
    )
    row = make_literal(0, I32)
    for coordinate, extent in zip(_load_coordinates(builder, indices, shape, trailing_axes=0), shape):
        row = row * extent + coordinate
    update_count = math.prod(indices.shape[:-1])
    row_size = math.prod(shape[depth:])
    output = Tensor((math.prod(shape[:depth]), row_size), updates.encoding)
    rows = builder.reshape(builder.add_elementwise(row), (update_count, 1))
    scatter = Scatter(output, rows, builder.reshape(updates, (update_count, row_size)), zero_point)
    return builder.reshape(builder.add(scatter), shape)


def build_dynamic_slice(builder: Builder, x: Tensor, origin: Tensor, shape: Shape) -> Tensor:
    """Return the slice of `x` that has `shape` and starts at `origin`, which is known only at run time."""
    max_starts = [extent - size for extent, size in zip(x.shape, shape)]
    require_shape(
        are_non_negative((*max_starts, *shape)), f"a slice of shape {list(shape)} does not lie in {list(x.shape)}"
    )
    start_counts = [max_start + 1 for max_start in max_starts]
    starts = _load_scalars(builder, origin, x.rank)
    starts = [check_index(builder, start, count, origin) for start, count in zip(starts, start_counts)]
    all_slices = builder.add_strided(x, (*start_counts, *shape), [(axis, 1) for axis in range(x.rank)] * 2)
    return builder.add_elementwise(take(all_slices, dict(enumerate(starts))), x.encoding, shape)


def update_slice(builder: Builder, x: Tensor, update: Tensor, origin: Tensor) -> Tensor:
    """Return a copy of `x` with `update` written at `origin`, which is clamped so that `update` lies inside `x`."""
    require_shape(
        update.rank == x.rank and all(size <= extent for size, extent in zip(update.shape, x.shape)),
        f"an update of shape {list(update.shape)} does not fit in {list(x.shape)}",
    )
    if not update.size:
        return x
    axes = zip(_load_scalars(builder, origin, x.rank), x.shape, update.shape)
    starts = tuple(cast(clamp(start, 0, extent - size), I64) for start, extent, size in axes)
    return builder.add(DynamicUpdateSlice(Tensor(x.shape, x.encoding), x, update, starts))


def _load_scalars(builder: Builder, vector: Tensor, count: int) -> list[Expr]:
    """Return a load of each of the `count` elements of `vector`."""
    require_shape(vector.shape == (count,), f"'{vector.name}' must have shape [{count}], got {list(vector.shape)}")
    return [load(builder.slice_along(vector, 0, i, 1)) for i in range(count)]


def _load_coordinates(builder: Builder, indices: Tensor, extents: Shape, trailing_axes: int) -> list[Expr]:
    """Split the last axis of `indices` into coordinates, checked against `extents`, with `trailing_axes` unit axes."""
    shape = indices.shape[:-1] + (1,) * trailing_axes
    columns = (builder.reshape(builder.slice_along(indices, -1, i, 1), shape) for i in range(indices.shape[-1]))
    return [check_index(builder, load(column), extent, indices) for column, extent in zip(columns, extents)]
