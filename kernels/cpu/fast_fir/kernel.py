"""The kernel that transforms a strip of 2x2 tiles in scratch memory, multiplies it, and adds up the parts.

An infinite or very large input does not cancel in the differences. So the weights are scaled up until such products
overflow, and an output that is not finite is summed again directly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from ....graph.formula import Formula
from ....graph.tensor import I64, round_up
from ...language import Value
from ...targets.portable import InstructionSet
from .. import gemm
from ..axes import Axis, make_axis
from ..loop_nest import Cursor, Kernel
from ..tile_epilogue import EpilogueMethod, TileEpilogue
from .terms import AxisTerms, InputTerm

PART_COUNT = 3
"""The parts along each axis: the first output's, the second's, and the shared one."""
_SHARED = 2
_TILE_POSITIONS = list(product(range(2), range(2)))


@dataclass(frozen=True)
class FastFir(Kernel):
    """Computes one panel of output channels for a strip of `tiles` in each item.

    The transformed inputs have the layout [row terms, tiles, column terms, input channels], and the sums of one block
    of output channels have [row parts, column parts, tiles, output channels].
    """

    vertical: AxisTerms
    horizontal: AxisTerms
    tiles: Axis
    rows: Axis
    columns: Axis
    """With `rows`, the axes of the outputs within a tile."""
    channels: Axis
    input_channels: int
    input_strides: tuple[int, ...]
    own_product: gemm.Convolution
    shared_product: gemm.Convolution
    """With `own_product`, the kernels for the two lengths of a column part. This kernel sets their loops."""
    weight_scale: float
    epilogue: Formula
    epilogue_method: EpilogueMethod

    @property
    def _lanes(self) -> int:
        return self.own_product.weight_format.micro_kernel.lanes

    @property
    def _terms_per_tile_row(self) -> int:
        return len(self.horizontal.inputs) * self.input_channels

    @property
    def _row_term_stride(self) -> int:
        """The elements of one row term. The padding takes the unused lanes of its last store."""
        return round_up(self.tiles.extent * self._terms_per_tile_row + self._lanes, self._lanes)

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        dtype, block = cursor["input"].dtype, self.own_product.weight_format.block
        cursor = cursor.with_pointers(
            terms=cursor.function.alloca(dtype, len(self.vertical.inputs) * self._row_term_stride),
            parts=cursor.function.alloca(dtype, PART_COUNT**2 * self.tiles.extent * block),
            sums=cursor.function.alloca(dtype, len(_TILE_POSITIONS) * self.tiles.extent * block),
        )
        for tile in cursor.iter_axis(
            make_axis(self.tiles.extent, input=self.tiles.strides["input"], terms=self._terms_per_tile_row)
        ):
            for start, count in tile.iter_tiles(make_axis(self.input_channels, input=1, terms=1), self._lanes):
                self._transform_inputs(isa, start.hide_induction("input", "terms"), count)
        for start, channel_count in cursor.iter_tiles(self.channels, block):
            self._multiply_parts(isa, start, round_up(channel_count, self._lanes))
            self._store_outputs(isa, start, channel_count)

    def _transform_inputs(self, isa: InstructionSet, cursor: Cursor, channel_count: int) -> None:
        """Store all the terms of `channel_count` input channels of one tile."""
        row_stride, column_stride = self.input_strides
        column_count = len(self.horizontal.taps) + self.horizontal.stride
        # With less than one vector of channels, the next term overwrites the unused lanes.
        stored_count = self._lanes if self.input_channels < self._lanes else channel_count

        @cache
        def load_input(row: int, column: int) -> Value:
            # A whole vector is cheaper than a partial one, and may extend into the next pixels of the tile.
            is_dense = column_stride == self.input_channels == channel_count
            count = (
                self._lanes if is_dense and (column_count - column) * channel_count >= self._lanes else channel_count
            )
            return isa.load(cursor["input"] + (row * row_stride + column * column_stride), count, self._lanes)

        @cache
        def compute_row_term(term: InputTerm, column: int) -> Value:
            if term.subtracted_position is None:
                return load_input(term.position, column)
            return load_input(term.position, column) - load_input(term.subtracted_position, column)

        # The row terms that use one input row are adjacent in this order, which keeps few values live.
        row_terms = sorted(
            enumerate(self.vertical.inputs), key=lambda item: item[1].subtracted_position or item[1].position
        )
        for row_index, row_term in row_terms:
            for column_index, column_term in enumerate(self.horizontal.inputs):
                value = compute_row_term(row_term, column_term.position)
                if column_term.subtracted_position is not None:
                    value -= compute_row_term(row_term, column_term.subtracted_position)
                offset = row_index * self._row_term_stride + column_index * self.input_channels
                isa.store(cursor["terms"] + offset, value, stored_count)

    def _multiply_parts(self, isa: InstructionSet, cursor: Cursor, width: int) -> None:
        """Store the sums of all the parts, for a block of `width` output channels."""
        vertical, horizontal, function = self.vertical, self.horizontal, cursor.function
        part_size, weights_per_row = self.tiles.extent * width, len(horizontal.weights) * self.input_channels
        own_columns = make_axis(
            2,
            input=horizontal.own_count * self.input_channels,
            weights=horizontal.shared_count * self.input_channels * width,
            output=part_size,
        )
        shared_columns = own_columns.with_step(2, 1).with_strides(
            weights=len(horizontal.taps) * self.input_channels * width
        )
        # The row parts are a run-time loop, so that there are only two copies of the inner loop.
        for row_part in function.for_range(function.make_constant(PART_COUNT, I64)):
            is_shared = row_part.equals(_SHARED)
            row_count = is_shared.select(row_part.constant_like(vertical.shared_count), vertical.own_count)
            first_row = is_shared.select(row_part.constant_like(len(vertical.taps)), row_part * vertical.shared_count)
            start = Cursor(
                {
                    "output": cursor["parts"] + row_part * (PART_COUNT * part_size),
                    "input": cursor["terms"] + row_part * (vertical.own_count * self._row_term_stride),
                    "weights": cursor["weights"] + first_row * (weights_per_row * width),
                    "bias": cursor["zeros"],
                }
            )
            taps = make_axis(row_count, input=self._row_term_stride, weights=weights_per_row)  # type: ignore[arg-type]
            positions = make_axis(self.tiles.extent, input=self._terms_per_tile_row, output=width)
            own_product, shared_product = (
                replace(kernel, taps=(taps,), positions=positions, channels=make_axis(width, output=1))
                for kernel in (self.own_product, self.shared_product)
            )
            for part in start.iter_axis(own_columns):
                own_product.emit(isa, part.hide_induction("input", "weights", "output"))
            shared_product.emit(isa, start.advance(shared_columns, 1).hide_induction("input", "weights", "output"))

    def _store_outputs(self, isa: InstructionSet, cursor: Cursor, channel_count: int) -> None:
        """Add up the parts for a block of `channel_count` output channels, and apply the epilogue."""
        lanes, tile_count = self._lanes, self.tiles.extent
        width = round_up(channel_count, lanes)
        tiles = make_axis(tile_count, input=self.tiles.strides["input"], parts=width, sums=2 * width)
        vectors = make_axis(width // lanes, weights=lanes, bias=lanes, parts=lanes, sums=lanes)
        for vector in cursor.iter_axes([tiles, vectors]):
            sums = self._add_parts(isa, vector.hide_induction("parts"), tile_count * width)
            checksum = (sums[0] + sums[1]) + (sums[2] + sums[3])
            with cursor.function.if_then(isa.has_non_finite_lane(checksum), sums, is_unlikely=True):
                direct_sums = self._compute_direct_sums(isa, vector, width)
                sums[:] = [(abs(total) < math.inf).select(total, direct) for total, direct in zip(sums, direct_sums)]
            for (row, column), total in zip(_TILE_POSITIONS, sums):
                (vector["sums"] + (row * 2 * tile_count + column) * width).store(total)
        position_axes = [self.rows, self.columns.with_extent(2 * tile_count)]
        channels = self.channels.with_extent(channel_count)
        epilogue = TileEpilogue(isa, cursor, position_axes, channels, self.epilogue, self.epilogue_method)
        epilogue.store_spilled_sums(cursor["sums"], width // lanes, lanes)

    def _add_parts(self, isa: InstructionSet, cursor: Cursor, part_stride: int) -> list[Value]:
        """Return the sums of one tile for one vector of output channels, with their bias."""
        parts = [(cursor["parts"] + index * part_stride).load(self._lanes) for index in range(PART_COUNT**2)]
        bias = cursor["bias"].load(self._lanes)
        parts[-1] = isa.multiply_add(bias, bias.constant_like(self.weight_scale), parts[-1])
        by_row = [
            [parts[start + column] + parts[start + _SHARED] for column in range(2)]
            for start in range(0, len(parts), PART_COUNT)
        ]
        return [
            (by_row[row][column] + by_row[_SHARED][column]) * (1 / self.weight_scale) for row, column in _TILE_POSITIONS
        ]

    def _compute_direct_sums(self, isa: InstructionSet, cursor: Cursor, width: int) -> list[Value]:
        """Return what `_add_parts` does, by a direct convolution. "taps" has each tap's row, column and weight."""
        row_stride, column_stride = self.input_strides
        sums = [cursor["bias"].load(self._lanes)] * len(_TILE_POSITIONS)
        for tap in cursor.iter_axis(make_axis(len(self.vertical.taps) * len(self.horizontal.taps), taps=3), sums):
            start = tap.with_pointers(
                input=tap["input"] + tap["taps"][0] * row_stride + tap["taps"][1] * column_stride,
                weights=tap["weights"] + tap["taps"][2] * (self.input_channels * width),
            )
            for channel in start.iter_axis(make_axis(self.input_channels, input=1, weights=width), sums):
                weights = channel["weights"].load(self._lanes) * (1 / self.weight_scale)
                for index, (row, column) in enumerate(_TILE_POSITIONS):
                    source = channel["input"] + (
                        row * self.rows.strides["input"] + column * self.columns.strides["input"]
                    )
                    sums[index] = isa.multiply_add(weights, source.load(), sums[index])
        return sums
