"""Divides a layer into the items of a `WinogradKernel`, and packs its weights by blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ....graph.sizes import is_symbolic, symbolic_min
from ....graph.tensor import I64, Array, DType
from ...view import View
from ..axes import Axis, Operands, TiledRange, tile_axis
from ..convolution_operands import pad_to_multiple
from ..loop_nest import Kernel, Stage, make_launch
from .layout import ItemLayout


def make_item_launches(
    make_kernel: Callable[..., Kernel], layout: ItemLayout, operands: Operands, axes: list[Axis]
) -> Stage:
    """Return a launch for each size of item. `axes` are those of the output, with the strides of all `operands`.

    `make_kernel` takes the fields of `Kernel`, and then by name the layout and the four axes of one item.
    """
    batch, rows, columns, channels = axes
    launches = []
    for panels in tile_axis(operands, channels, layout.panel_channels):
        for images in tile_axis(panels.operands, batch, layout.image_count):
            for strips in _tile_columns(images.operands, columns, layout.column_count):
                item_layout = layout._replace(image_count=images.tile.extent, panel_channels=panels.tile.extent)
                if not is_symbolic(strips.tile.extent):
                    item_layout = item_layout._replace(column_count=strips.tile.extent)
                kernel = partial(
                    make_kernel,
                    layout=item_layout,
                    images=images.tile,
                    rows=rows.with_extent(layout.row_count),
                    columns=strips.tile,
                    channels=panels.tile,
                )
                for band_operands, bands in _list_bands(strips.operands, rows, layout.row_count):
                    grid = [panels.tiles, images.tiles, strips.tiles, bands]
                    launches.append(make_launch(kernel, band_operands, grid, _estimate_cycles(item_layout)))
    return launches


def _estimate_cycles(layout: ItemLayout) -> int:
    micro_kernel = layout.weight_format.micro_kernel
    product_count = layout.point_count * layout.tile_count * layout.panel_channels * (layout.depth + 16)
    return product_count // (2 * micro_kernel.lanes * micro_kernel.group_size)


def _tile_columns(operands: Operands, columns: Axis, strip_width: int) -> Iterator[TiledRange]:
    """Yield the whole strips of `columns`, and then the remainder as one strip, whose width may be symbolic."""
    if not is_symbolic(columns.extent):
        yield from tile_axis(operands, columns, strip_width)
        return
    strip_count, remainder = divmod(columns.extent, strip_width)
    yield TiledRange(operands, 0, columns.with_step(strip_width, strip_count), columns.with_extent(strip_width))
    start = strip_count * strip_width
    last_strip = columns.with_step(0, symbolic_min(remainder, 1))
    yield TiledRange(_shift_operands(operands, columns, start), start, last_strip, columns.with_extent(remainder))


def _list_bands(operands: Operands, rows: Axis, band_rows: int) -> list[tuple[Operands, Axis]]:
    """Return the loops over the bands of `rows`, each with `operands` and a table of its bands' row counts."""
    if not is_symbolic(rows.extent):
        row_counts = np.minimum(np.arange(rows.extent, 0, -band_rows, dtype=I64), band_rows)
        bands = rows.with_step(band_rows, len(row_counts)).with_strides(row_count=1)
        return [(operands | {"row_count": View.from_array(row_counts)}, bands)]
    band_count, remainder = divmod(rows.extent, band_rows)
    row_counts_view = View.from_array(np.arange(band_rows + 1, dtype=I64))._replace(shape=(1,))
    last_operands = _shift_operands(operands, rows, band_count * band_rows)
    return [
        (operands | {"row_count": row_counts_view.shift(band_rows)}, rows.with_step(band_rows, band_count)),
        (
            last_operands | {"row_count": row_counts_view.shift(remainder)},
            rows.with_step(band_rows, symbolic_min(remainder, 1)),
        ),
    ]


def _shift_operands(operands: Operands, axis: Axis, distance: int) -> Operands:
    return {name: view.shift(axis.strides[name] * distance) for name, view in operands.items()}


def pack_taps(layout: ItemLayout, weights: Array, dtype: DType) -> Array:
    """Return `weights` [channels, 3, 3, depth] as `dtype`, with shape [3, 3, blocks, `layout.block_size`]."""
    padded = pad_to_multiple(pad_to_multiple(weights, 0, layout.weight_format.block), 3, layout.step_channels)
    by_tap = np.ascontiguousarray(padded.transpose(1, 2, 0, 3), dtype)
    return layout.weight_format.pack_array(View.from_array(by_tap)).reshape(3, 3, -1, layout.block_size)


def interleave_taps(layout: ItemLayout, taps: Array) -> Array:
    """Return the result of `pack_taps` with each register's nine taps in turn, for a kernel that transforms them."""
    registers = taps.reshape(9, -1, layout.operand_lanes).view(f"V{layout.operand_lanes * taps.itemsize}")
    return np.ascontiguousarray(registers.swapaxes(0, 1)).view(taps.dtype)
