"""The kernel of Winograd's method for 8-bit convolutions. It gives the same bits as the direct method.

It repeats the steps of `WinogradKernel` for each slice of the input channels, which keeps the sums within the exact
range and the scratch memory small. The transformed inputs of a padding tile may have any value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....graph.tensor import I32
from ...language import Pointer, Value
from ...targets.factored_products import FactoredMicroKernel
from ...targets.portable import InstructionSet
from ..axes import Axis, make_axis
from ..loop_nest import Cursor
from .integer_matrices import get_inverse_scale, get_shift
from .item import WinogradKernel, fill_with_zeros, iter_counted
from .layout import ItemLayout


def get_factored_kernel(layout: ItemLayout) -> FactoredMicroKernel | None:
    """Return the micro-kernel of `layout` if its sums include input and weight terms, which the kernel cancels."""
    micro_kernel = layout.weight_format.micro_kernel
    return micro_kernel if isinstance(micro_kernel, FactoredMicroKernel) else None


def count_bias_vectors(layout: ItemLayout) -> int:
    """Return the vectors of "bias" for one vector of channels: the bias, then any correction for each output."""
    return 1 + layout.vertical.tile_size * layout.horizontal.tile_size if get_factored_kernel(layout) else 1


@dataclass(frozen=True)
class IntegerWinograd(WinogradKernel):
    """Computes the outputs of an item. `layout.input_channels` is the length of each of `slices`."""

    slices: Axis

    @property
    def bias_stride(self) -> int:
        return count_bias_vectors(self.layout)

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        layout, block = self.layout, self.layout.weight_format.block
        cursor = self.allocate_scratch(cursor)
        if get_factored_kernel(layout):
            terms = cursor.function.alloca(I32, layout.point_count * layout.tile_count * layout.sum_lanes)
            cursor = cursor.with_pointers(input_terms=terms)
        if self.slices.extent > 1:
            _, sum_count = layout.list_scratch_buffers()["sums"]
            fill_with_zeros(cursor["sums"], sum_count // layout.sum_lanes, layout.sum_lanes)
        blocks = make_axis(
            layout.block_count, weights=layout.stored_block_size, sums=block, bias=block * self.bias_stride
        )
        input_stride = layout.tile_columns * layout.tile_stride
        for depth_slice in cursor.iter_axis(self.slices):
            for start, row_count in self.iter_tile_rows(depth_slice, transformed_inputs=input_stride):
                self.transform_inputs(isa, start, row_count)
            self._compute_input_terms(depth_slice)
            for start in depth_slice.iter_axis(blocks):
                self.multiply_block(isa, start)
                self.transform_products(isa, start)
        for start, row_count in self.iter_tile_rows(cursor, sums=layout.vertical.tile_size * layout.sum_strides[0]):
            self.store_outputs(isa, start, row_count)

    def multiply_chunk(self, cursor: Cursor, depth: int, register_tile_count: Value, summed_depth: Value) -> None:
        layout, micro_kernel = self.layout, get_factored_kernel(self.layout)
        if not micro_kernel:
            super().multiply_chunk(cursor, depth, register_tile_count, summed_depth)
            return
        height, lanes, block = layout.tile_positions, layout.sum_lanes, layout.weight_format.block
        operands = ("transformed_inputs", "weights", "products", "input_terms")
        sizes = (register_tile_count, layout.input_stride, layout.weight_stride)
        with cursor.outline("multiply", operands, *sizes) as (start, [count, input_stride, weight_stride]):
            tiles = self._make_tile_axis().with_strides(products=layout.product_stride)
            vectors = make_axis(block // lanes, weights=lanes * micro_kernel.group_size, products=lanes)
            for point in self.iter_points(start, input_stride, weight_stride, input_terms=lanes):
                for row in iter_counted(point, tiles.with_step(height, 1), count):
                    for vector in row.iter_axis(vectors):
                        positions = [vector.advance(tiles, index) for index in range(height)]
                        for position, total in zip(positions, self._sum_factored_tile(micro_kernel, vector)):
                            position["products"].store(total - position["input_terms"].load(lanes))

    def store_sums(self, targets: Sequence[Pointer], outputs: Sequence[Value], bias: Pointer, row: int) -> None:
        layout, lanes = self.layout, self.layout.sum_lanes
        initial = bias.load(lanes)
        for index, (target, output) in enumerate(zip(targets, outputs), 1 + row * len(targets)):
            shifted = output * get_inverse_scale(layout.vertical)
            if get_factored_kernel(layout):
                shifted += (bias + index * lanes).load(lanes)
            total = (shifted >> get_shift(layout.vertical)) + initial
            target.store(total + target.load(lanes) if self.slices.extent > 1 else total)

    def _make_tile_axis(self) -> Axis:
        layout = self.layout
        return make_axis(1, transformed_inputs=layout.tile_stride, input_terms=layout.point_count * layout.sum_lanes)

    def _compute_input_terms(self, cursor: Cursor) -> None:
        """Fill "input_terms", which has a vector for each tile and point, if the micro-kernel needs it."""
        layout, micro_kernel = self.layout, get_factored_kernel(self.layout)
        if not micro_kernel:
            return
        operands, sizes = ("transformed_inputs", "input_terms"), (self.count_tiles(cursor), layout.input_stride)
        with cursor.outline("compute_input_terms", operands, *sizes) as (start, [tile_count, input_stride]):
            points = make_axis(layout.point_count, transformed_inputs=input_stride, input_terms=layout.sum_lanes)
            for point in start.iter_axis(points):
                for tile in iter_counted(point, self._make_tile_axis(), tile_count):
                    tile["input_terms"].store(micro_kernel.emit_input_term(tile["transformed_inputs"], layout.depth))

    def _sum_factored_tile(self, micro_kernel: FactoredMicroKernel, cursor: Cursor) -> list[Value]:
        """Return one vector of sums for each position of the register tile at `cursor`, with their extra terms."""
        layout, height = self.layout, self.layout.tile_positions
        sums = [cursor.function.make_constant(0, I32, micro_kernel.lanes)] * (height * micro_kernel.lanes)
        sources = [cursor["transformed_inputs"] + position * layout.tile_stride for position in range(height)]
        group_stride = micro_kernel.group_size * layout.weight_format.block
        micro_kernel.multiply_runs(sums, sources, layout.depth, cursor["weights"], group_stride)
        return [vector for [vector] in micro_kernel.finalize_accumulators(sums, height)]
