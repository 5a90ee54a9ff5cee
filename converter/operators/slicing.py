"""Slices and reversal."""

from __future__ import annotations

from typing import NamedTuple

from ...graph.builder import normalize_axis
from ...graph.ops.indexing import build_dynamic_slice
from ...graph.sizes import symbolic_less, symbolic_max, symbolic_min
from ...graph.tensor import BYTES, F32, Tensor, ceil_div, require, require_shape
from ..registry import ALL_TYPES, NodeContext, lowers
from .indexing import require_index_type


class _AxisSlice(NamedTuple):
    """The elements that a slice takes along one input axis."""

    start: int
    length: int
    step: int


@lowers("SLICE", types=ALL_TYPES)
def slice_(node: NodeContext, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """A length of -1 in `size` extends to the end of its axis."""
    lengths = node.get_sizes(size)
    require_shape(
        begin.shape == size.shape == (x.rank,),
        f"'{begin.name}' and '{size.name}' must have shape [{x.rank}], got {list(begin.shape)} and {list(size.shape)}",
    )
    if not node.is_shape_derived(begin) and -1 not in lengths:
        require_index_type(begin)
        return build_dynamic_slice(node.builder, x, begin, lengths)
    starts = node.get_sizes(begin)
    overrun = sum(symbolic_max(start + length - extent, 0) for start, length, extent in zip(starts, lengths, x.shape))
    is_static = all(source and source.read for source in node.source.inputs[1:])
    runs_on_xnnpack = is_static and all(length > 0 for length in lengths) and x.dtype in (F32, *BYTES)
    if runs_on_xnnpack and overrun and node.should_follow_xnnpack():
        # XNNPACK stops at the edge of an input that has been resized to be smaller.
        starts = tuple(map(symbolic_min, starts, x.shape))
        lengths = tuple(symbolic_min(length, extent - start) for start, length, extent in zip(starts, lengths, x.shape))
    shape = [extent - start if length == -1 else length for start, length, extent in zip(starts, lengths, x.shape)]
    return node.builder.slice(x, starts, shape)


@lowers(
    "STRIDED_SLICE",
    "begin_mask end_mask ellipsis_mask new_axis_mask shrink_mask offset:?",
    ALL_TYPES,
    limits="Constant strides",
)
def strided_slice(node: NodeContext, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    options = node.options
    entries = list(zip(node.get_sizes(begin), node.get_sizes(end), node.get_constant_ints(strides)))
    require(
        begin.shape == end.shape == strides.shape == (len(entries),),
        "begin, end and strides must be vectors of one length, "
        f"got shapes {list(begin.shape)}, {list(end.shape)} and {list(strides.shape)}",
    )
    require(options.ellipsis_mask.bit_count() <= 1, f"ellipsis_mask has more than one bit: {options.ellipsis_mask:#b}")
    sliced_axis_count = sum(not _has_bit(options.ellipsis_mask | options.new_axis_mask, i) for i in range(len(entries)))
    ellipsis_axis_count = x.rank - sliced_axis_count
    require_shape(ellipsis_axis_count >= 0, f"it slices more axes than '{x.name}' has: {sliced_axis_count} of {x.rank}")
    # An ellipsis that covers no axis should have no effect, but the host gives it one and shifts the entries after it.
    is_trailing_or_absent = options.ellipsis_mask in (0, (1 << len(entries)) >> 1)
    require_shape(ellipsis_axis_count or is_trailing_or_absent, f"the ellipsis covers no axis of '{x.name}'")
    axis_slices: list[_AxisSlice] = []
    output_shape: list[int] = []

    def append_whole_axes(count: int) -> None:
        for extent in x.shape[len(axis_slices) :][:count]:
            axis_slices.append(_AxisSlice(0, extent, 1))
            output_shape.append(extent)

    for i, (start, stop, step) in enumerate(entries):
        if _has_bit(options.ellipsis_mask, i):
            append_whole_axes(ellipsis_axis_count)
            continue
        if _has_bit(options.new_axis_mask, i):
            output_shape.append(1)
            continue
        require(step, f"stride {i} in '{strides.name}' is zero")
        extent = x.shape[len(axis_slices)]
        default_start, default_stop = (0, extent) if step > 0 else (extent - 1, -1)
        start = default_start if _has_bit(options.begin_mask, i) else _clamp_slice_index(start, extent, step)
        if options.offset:
            stop += start
        stop = default_stop if _has_bit(options.end_mask, i) else _clamp_slice_index(stop, extent, step)
        if _has_bit(options.shrink_mask, i):
            axis_slices.append(_AxisSlice(start, 1, 1))
        else:
            length = symbolic_max(ceil_div(stop - start, step), 0)
            axis_slices.append(_AxisSlice(start, length, step))
            output_shape.append(length)
    append_whole_axes(x.rank)
    if axis_slices:
        starts, lengths, steps = zip(*axis_slices)
        x = node.builder.slice(x, starts, lengths, steps)
    return node.builder.reshape(x, output_shape)


def _has_bit(mask: int, bit: int) -> bool:
    return bool(mask >> bit & 1)


def _clamp_slice_index(index: int, extent: int, step: int) -> int:
    """Wrap a negative `index` and clamp it to an axis of `extent`, as a Python slice with `step` does."""
    offset = -1 if step < 0 else 0
    return symbolic_min(symbolic_max(index + extent * symbolic_less(index, 0), offset), extent + offset)


@lowers("REVERSE_V2", types=ALL_TYPES, limits="Constant axes")
def reverse_v2(node: NodeContext, x: Tensor, axes: Tensor) -> Tensor:
    for axis in {normalize_axis(axis, x.rank) for axis in node.get_constant_ints(axes)}:
        x = node.builder.slice_along(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x
