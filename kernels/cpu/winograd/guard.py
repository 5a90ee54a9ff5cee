"""Bounds the error of each float output by the values in its own window.

The transforms add values that later cancel. An infinity then leaves NaN, and a large value leaves its rounding error in
the whole tile, even where its weight is zero. So a tile is summed again directly if an input is too large, if a window
is much smaller than the tile (see `magnitudes`), or if sparse weights leave a sum within the rounding error of zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ....graph.tensor import BOOL
from ...language import Pointer, Value
from ...targets.portable import InstructionSet
from ..axes import Axis, make_axis
from ..loop_nest import Cursor
from .item import WinogradKernel, iter_counted
from .magnitudes import TileMagnitudes, measure_tile

_OPERANDS = ("input", "sums", "magnitudes", "bias", "taps", "input_limit", "noise_bounds")


def check_tile_row(isa: InstructionSet, kernel: WinogradKernel, cursor: Cursor, row_count: Value) -> None:
    """Replace the inaccurate "sums" of the row of tiles at `cursor`, from which the image has `row_count` more rows.

    The direct sums read "taps", which has the untransformed weights. "input_limit" is the smallest input that is too
    large for the transforms. "noise_bounds", if present, has one value for each output channel.
    """
    layout, lanes, block = kernel.layout, kernel.layout.sum_lanes, kernel.layout.weight_format.block
    height, width = layout.vertical.tile_size, layout.horizontal.tile_size
    operands = [name for name in _OPERANDS if name in cursor.pointers]
    extents = (row_count, kernel.columns.extent, kernel.count_tile_columns(), layout.input_channels)
    blocking = (layout.block_count, block // lanes, layout.depth)
    sizes = (*extents, *blocking, *kernel.input_strides, *layout.sum_strides)
    with cursor.outline("check_tiles", operands, *sizes) as (start, arguments):
        remaining_rows, column_count, tile_columns, input_channels, block_count, vector_count, depth = arguments[:7]
        input_row_stride, input_column_stride, sum_row_stride, sum_column_stride = arguments[7:]
        vectors = make_axis(
            vector_count, **{name: lanes for name in operands if name in ("sums", "bias", "noise_bounds")}
        )
        blocks = vectors.with_step(vector_count, block_count).with_strides(taps=vector_count * depth * (9 * lanes))
        repair = _TileRepair(
            isa,
            lanes,
            rows=make_axis(height, input=input_row_stride, sums=sum_row_stride),
            columns=make_axis(width, input=input_column_stride, sums=sum_column_stride),
            depth=make_axis(input_channels, input=1, taps=vector_count * (9 * lanes)),
            registers=(blocks, vectors.with_strides(taps=9 * lanes)),
        )
        tiles = repair.columns.with_step(width, 1).with_strides(magnitudes=width * height)
        input_limit = start["input_limit"].cast(start["magnitudes"].dtype).load()
        remaining_columns = [column_count]
        for tile in iter_counted(start, tiles, tile_columns, remaining_columns):
            columns = [(tile["magnitudes"] + column * height).load(height) for column in range(width + 2)]
            magnitudes = measure_tile(columns, layout.sum_dtype)
            is_too_large = input_limit <= magnitudes.largest
            if "noise_bounds" in operands:
                repair.emit(tile, magnitudes, is_too_large, (remaining_rows, remaining_columns[0]))
            else:
                with start.function.if_then(is_too_large | magnitudes.has_small_window(), is_unlikely=True):
                    repair.emit(tile, magnitudes, is_too_large, (remaining_rows, remaining_columns[0]))
            remaining_columns[0] -= width


@dataclass(frozen=True)
class _TileRepair:
    """The loops of one tile: over its outputs, the input channels, and the registers of output channels."""

    isa: InstructionSet
    lanes: int
    rows: Axis
    columns: Axis
    depth: Axis
    registers: Sequence[Axis]

    def emit(
        self, cursor: Cursor, magnitudes: TileMagnitudes, is_too_large: Value, remaining_extents: Sequence[Value]
    ) -> None:
        """Sum the tile directly where that is needed, and otherwise give each window of zeros exactly the bias.

        Each register of channels is tested alone, so the results do not depend on the block or on the panel.
        """
        function, dtype, height = cursor.function, cursor["sums"].dtype, self.rows.extent
        is_inaccurate = is_too_large | magnitudes.has_small_nonzero_window()
        has_zero_window = magnitudes.has_small_window()
        windows = function.alloca(magnitudes.largest.dtype, self.columns.extent * height)
        for column, window in enumerate(magnitudes.windows):
            (windows + column * height).store(window)
        positions = [self.columns.with_strides(input=0, windows=height), self.rows.with_strides(input=0, windows=1)]
        for start in cursor.with_pointers(windows=windows).iter_axes(self.registers):
            bias, needs_direct_sums = start["bias"].load(self.lanes), is_inaccurate
            if "noise_bounds" in start.pointers:
                needs_direct_sums |= self._has_noise(start, bias, magnitudes.largest.bitcast(dtype))
            with function.if_then(needs_direct_sums, is_unlikely=True) as branch:
                self._sum_directly(start, bias, remaining_extents)
            with branch.otherwise(), function.if_then(has_zero_window):
                for position in start.iter_axes(positions):
                    position["sums"].store(
                        (position["windows"].load() > 0).select(position["sums"].load(self.lanes), bias)
                    )

    def _list_sum_addresses(self, cursor: Cursor) -> list[Pointer]:
        """Return the address of each sum of the tile at `cursor`, in row-major order."""
        rows = [cursor["sums"] + self.rows.strides["sums"] * row for row in range(self.rows.extent)]
        offsets = [self.columns.strides["sums"] * column for column in range(self.columns.extent)]
        return [row + offset for row, offset in product(rows, offsets)]

    def _has_noise(self, cursor: Cursor, bias: Value, max_input: Value) -> Value:
        """Emit whether any sum differs from `bias` by no more than rounding error."""
        # Rounding the addition of the bias at most doubles a difference from it.
        bound = cursor["noise_bounds"].load(bias.lanes) * (max_input * 2)
        is_noise = cursor.function.make_constant(0, BOOL, bias.lanes)
        for address in self._list_sum_addresses(cursor):
            difference = abs(address.load(bias.lanes) - bias)
            is_noise |= (difference > 0) & (difference < bound)
        return is_noise.reduce_or()

    def _sum_directly(self, cursor: Cursor, bias: Value, remaining_extents: Sequence[Value]) -> None:
        """Emit a direct convolution for one register of channels. A missing output of a tile repeats the last one."""
        row_offsets, column_offsets = (
            [(extent - 1).call_intrinsic("smin", index) * axis.strides["input"] for index in range(axis.extent)]
            for extent, axis in zip(remaining_extents, (self.rows, self.columns))
        )
        window = [
            make_axis(3, input=self.rows.strides["input"], taps=3 * bias.lanes),
            make_axis(3, input=self.columns.strides["input"], taps=bias.lanes),
            self.depth,
        ]
        sums = [bias.constant_like(0)] * (len(row_offsets) * len(column_offsets))
        for tap in cursor.iter_axes(window, sums):
            weights = tap["taps"].load(bias.lanes)
            if weights.dtype != bias.dtype:
                weights = self.isa.cast(weights, bias.dtype)
            rows = [tap["input"] + offset for offset in row_offsets]
            for index, (row, column_offset) in enumerate(product(rows, column_offsets)):
                sums[index] = self.isa.multiply_add(weights, row[column_offset], sums[index])
        for address, total in zip(self._list_sum_addresses(cursor), sums):
            address.store(total + bias)
