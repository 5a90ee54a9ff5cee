"""Loop axes over several operands at once, and their division into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...graph.sizes import get_known_divisor, is_symbolic
from ...graph.tensor import Shape
from ..view import View

Operands = dict[str, View]
"""The views that a kernel reads and writes, by name. The names of those that it writes start with "output"."""
REMAINDER_TILE_RATIO = 4
"""The remainder of a symbolic axis is covered by tiles that shrink by this factor. Each size is one more kernel."""


class Strides(dict[str, int]):
    """The nonzero stride of each operand, in elements. It is hashable, so it must not change after construction."""

    def __missing__(self, operand: str) -> int:
        return 0

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def scale(self, factor: int) -> Strides:
        return make_strides({operand: stride * factor for operand, stride in self.items()})


def make_strides(strides: Mapping[str, int]) -> Strides:
    return Strides((operand, stride) for operand, stride in strides.items() if stride != 0)


class Axis(NamedTuple):
    """One loop of a nest. While a kernel is emitted, a symbolic extent or stride is a `Value` in place of an int."""

    extent: int
    strides: Strides

    def with_extent(self, extent: int) -> Axis:
        return Axis(extent, self.strides)

    def with_strides(self, **strides: int) -> Axis:
        """Return this axis with the strides of the named operands added or replaced."""
        return Axis(self.extent, make_strides(self.strides | strides))

    def with_step(self, step: int, count: int) -> Axis:
        """Return an axis of `count` iterations, each of which advances `step` iterations of this one."""
        return Axis(count, self.strides.scale(step))


def make_axis(extent: int, **strides: int) -> Axis:
    return Axis(extent, make_strides(strides))


UNIT_AXIS = make_axis(1)


def make_axes(operands: Operands, shape: Shape) -> list[Axis]:
    """Return one axis for each dimension of `shape`, to which the `operands` are broadcast."""
    strides_by_axis = zip(*(view.broadcast(shape).strides for view in operands.values()))
    return [Axis(extent, make_strides(dict(zip(operands, strides)))) for extent, strides in zip(shape, strides_by_axis)]


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """Return the fewest axes that visit the same addresses as `axes`, in the same order."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if merged and merged[-1].strides == axis.strides.scale(axis.extent):
            axis = axis.with_extent(axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged


def make_nested_axes(axes: Sequence[Axis], operand: str, inner_stride: int) -> list[Axis]:
    """Return `axes` with row-major strides for `operand`, of which the last is `inner_stride`."""
    nested, stride = [], inner_stride
    for axis in reversed(axes):
        nested.append(axis.with_strides(**{operand: stride}))
        stride *= axis.extent
    return nested[::-1]


class TiledRange(NamedTuple):
    """A range of an axis that is covered by tiles of one size."""

    operands: Operands
    """The views, shifted to `start`."""
    start: int
    tiles: Axis
    """The loop over the tiles."""
    tile: Axis
    """The loop within one tile."""


def tile_axis(operands: Operands, axis: Axis, tile_size: int) -> Iterator[TiledRange]:
    """Yield the range of `axis` that whole tiles of `tile_size` cover, and then the ranges of the remainder.

    A tile's size is never symbolic. The number of tiles may be symbolic, and may be zero at run time.
    """
    start = 0
    min_tile_size = math.gcd(get_known_divisor(axis.extent), tile_size)
    while (remainder := axis.extent - start) != 0:
        tile_count = remainder // tile_size
        if tile_count != 0:
            shifted = {name: view.shift(axis.strides[name] * start) for name, view in operands.items()}
            yield TiledRange(shifted, start, axis.with_step(tile_size, tile_count), axis.with_extent(tile_size))
        start += tile_count * tile_size
        if not is_symbolic(remainder):
            tile_size = remainder % tile_size
        elif tile_size == min_tile_size:
            return
        else:
            tile_size = max(tile_size // REMAINDER_TILE_RATIO // min_tile_size, 1) * min_tile_size


def get_static_extent(axis: Axis, tile_size: int) -> int:
    """Return the longest range of `axis` that one item can cover: its extent, or `tile_size` if that is symbolic."""
    return tile_size if is_symbolic(axis.extent) else axis.extent
