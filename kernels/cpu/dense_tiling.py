"""Divides the positions and channels of a dense layer whose weights are too large for the caches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...graph.sizes import is_symbolic, symbolic_min
from .axes import UNIT_AXIS, Axis, Operands, TiledRange, tile_axis
from .loop_nest import Cursor, is_static


def tile_streams(
    operands: Operands, channels: Axis, panel_channels: int, stream_count: int
) -> Iterator[tuple[TiledRange, Axis]]:
    """Yield the ranges of panels that cover `channels`, each with its axis of streams.

    The first range is repeated along `stream_count` equal parts of `channels`, and an item computes one panel of each.
    Consecutive items then read that many long streams of weights. A Zen 3 core reads those 35% faster than one stream,
    or than streams that end with each panel. The ranges of the remaining channels have one stream.
    """
    start = 0
    if stream_count > 1 and (panel_count := channels.extent // (stream_count * panel_channels)):
        stream_channels = panel_count * panel_channels
        [panels] = tile_axis(operands, channels.with_extent(stream_channels), panel_channels)
        yield panels, channels.with_step(stream_channels, stream_count)
        start = stream_count * stream_channels
    shifted = {name: view.shift(channels.strides[name] * start) for name, view in operands.items()}
    for panels in tile_axis(shifted, channels.with_extent(channels.extent - start), panel_channels):
        yield panels._replace(start=start + panels.start), UNIT_AXIS


def tile_strips(operands: Operands, row: Axis, strip_positions: int) -> Iterator[TiledRange]:
    """Yield the range of `row` that whole strips of `strip_positions` cover, and then the remainder as one strip.

    If `row` has a symbolic length, so have the strips of both ranges, which therefore share one kernel. Each
    strip is a pass over the weights, and `tile_axis` would divide the remainder into several.
    """
    if not is_symbolic(row.extent):
        yield from tile_axis(operands, row, strip_positions)
        return
    strip_count, remainder = divmod(row.extent, strip_positions)
    if strip_count != 0:
        whole_strip = row.with_extent(symbolic_min(row.extent, strip_positions))
        yield TiledRange(operands, 0, row.with_step(strip_positions, strip_count), whole_strip)
    if remainder != 0:
        start = strip_count * strip_positions
        shifted = {name: view.shift(row.strides[name] * start) for name, view in operands.items()}
        strips = row.with_step(strip_positions, symbolic_min(remainder, 1))
        yield TiledRange(shifted, start, strips, row.with_extent(remainder))


def iter_position_tiles(
    cursor: Cursor, positions: Axis, tile_positions: int, position_multiple: int
) -> Iterator[tuple[Cursor, int]]:
    """Emit the tiles of `positions`, as `Cursor.iter_tiles` does, for a static or a run-time extent.

    A run-time extent is a multiple of `position_multiple`. Its remainder takes one tile for each bit that is set.
    """
    if is_static(positions.extent):
        yield from cursor.iter_tiles(positions, tile_positions)
        return
    extent: Any = positions.extent
    for tile in cursor.iter_axis(positions.with_step(tile_positions, extent // tile_positions)):
        yield tile, tile_positions
    remainder = extent % tile_positions
    for size in (1 << bit for bit in range((tile_positions - 1).bit_length())):
        if size % math.gcd(position_multiple, tile_positions, 2 * size) == 0:
            with cursor.function.if_then((remainder & size).differs(0)):
                yield cursor.advance(positions, extent - (remainder & 2 * size - 1)), size
