"""The kernels of Winograd's method in float32 and float16, which bound each output's error by its own window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...language import Value
from ...targets.portable import InstructionSet
from ..axes import Axis, make_axis
from ..loop_nest import Cursor
from .guard import check_tile_row
from .item import WinogradKernel
from .layout import ItemLayout
from .magnitudes import get_magnitude_dtype, reduce_column, update_magnitude


def get_magnitude_stride(layout: ItemLayout) -> int:
    """Return the number of magnitudes for one row of tiles. Three more columns complete any partial tile."""
    return (layout.column_count + 2 + 3) * layout.vertical.tile_size


@dataclass(frozen=True)
class FloatInputTransform(WinogradKernel):
    """Writes the transformed inputs of one row of tiles to "output", and their magnitudes to "output_magnitudes"."""

    input_transform_operands = (*WinogradKernel.input_transform_operands, "magnitudes")

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        layout = self.layout
        lines = cursor.function.alloca(layout.operand_dtype, layout.vertical.point_count * layout.line_stride)
        targets = {"transformed_inputs": cursor["output"], "magnitudes": cursor["output_magnitudes"]}
        self.transform_inputs(isa, cursor.with_pointers(products=lines, **targets), cursor["row_count"].load())

    def transform_columns(
        self, isa: InstructionSet, cursor: Cursor, columns: Axis, row_offsets: Sequence[Value], line_stride: Value
    ) -> None:
        height, lanes = self.layout.vertical.tile_size, self.layout.operand_lanes
        channels = make_axis(self.layout.input_channels, input=1, target=1)
        zero = cursor.function.make_constant(0, cursor["magnitudes"].dtype, lanes)
        for column in cursor.iter_axis(columns.with_strides(magnitudes=height), may_be_empty=False):
            magnitudes = [zero] * len(row_offsets)
            for start, count in column.iter_tiles(channels, lanes, magnitudes):
                inputs = self.transform_column(isa, start, count, row_offsets, line_stride)
                magnitudes[:] = map(update_magnitude, magnitudes, inputs)
            column["magnitudes"].store(reduce_column(magnitudes).resize(height))
        # The windows past the last column get the magnitudes of the last window, so that they pass the same tests.
        end = cursor["magnitudes"] + columns.extent * height
        for index in range(3):
            (end + index * height).store((end + (index - 3) * height).load(height))


@dataclass(frozen=True)
class FloatWinograd(FloatInputTransform):
    """Computes the outputs of an item. It transforms its own inputs, unless "transformed_inputs" is an operand.

    `check_tile_row` describes the operands of the guard.
    """

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        layout, magnitude_stride = self.layout, get_magnitude_stride(self.layout)
        has_shared_inputs = "transformed_inputs" in cursor.pointers
        cursor = self.allocate_scratch(cursor)
        if not has_shared_inputs:
            magnitude_count = layout.image_count * layout.tile_rows * magnitude_stride
            magnitudes = cursor.function.alloca(get_magnitude_dtype(layout.sum_dtype), magnitude_count)
            cursor = cursor.with_pointers(magnitudes=magnitudes)
            input_stride = self.count_tile_columns() * layout.tile_stride
            for start, row_count in self.iter_tile_rows(
                cursor, transformed_inputs=input_stride, magnitudes=magnitude_stride
            ):
                self.transform_inputs(isa, start, row_count)
            self.clear_padding_tiles(cursor)
        block = layout.weight_format.block
        for start in cursor.iter_axis(
            make_axis(layout.block_count, weights=layout.stored_block_size, sums=block, bias=block)
        ):
            self.multiply_block(isa, start)
            self.transform_products(isa, start)
        sum_stride = layout.vertical.tile_size * layout.sum_strides[0]
        for start, row_count in self.iter_tile_rows(cursor, sums=sum_stride, magnitudes=magnitude_stride):
            check_tile_row(isa, self, start, row_count)
            self.store_outputs(isa, start, row_count)
