"""The steps of Winograd's method that do not depend on the number format.

An item transforms a rectangle of inputs, multiplies for one block of output channels at a time, transforms the products
to sums, and applies the epilogue. Every intermediate is in its thread's scratch memory. A partial tile is
completed with values that cancel in each output that is stored, so one kernel serves whole and partial tiles, and any
number of rows. Each step but the epilogue is a subroutine with run-time sizes, which layers of other shapes share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

from ....graph.formula import Formula
from ....graph.tensor import I32, I64
from ...language import Pointer, Value
from ...targets.portable import InstructionSet
from ..axes import UNIT_AXIS, Axis, make_axis
from ..loop_nest import Cursor, Kernel, is_static
from ..tile_epilogue import EpilogueMethod, TileEpilogue
from .layout import ItemLayout
from .matrices import Matrix, multiply_by_matrix


@dataclass(frozen=True)
class WinogradKernel(Kernel):
    """The base class of the kernels, whose `emit` calls these steps.

    The operand "row_count" has the item's number of rows, which is at most `layout.row_count`. The extent of `columns`
    may be symbolic, and is at most `layout.column_count`. The scratch buffers are operands of the cursors.
    """

    layout: ItemLayout
    images: Axis
    rows: Axis
    columns: Axis
    channels: Axis
    input_strides: tuple[int, int]
    """The distances between the rows and between the columns of "input"."""
    epilogue: Formula
    epilogue_method: EpilogueMethod
    max_unrolled_multiplies: int
    input_transform_operands: ClassVar[tuple[str, ...]] = ("input", "products", "transformed_inputs")

    @property
    def bias_stride(self) -> int:
        """The number of elements of "bias" for each output channel."""
        return 1

    def allocate_scratch(self, cursor: Cursor) -> Cursor:
        """Return `cursor` with each of the layout's scratch buffers that is not an operand."""
        buffers = self.layout.list_scratch_buffers().items()
        return cursor.with_pointers(
            **{name: cursor.function.alloca(*buffer) for name, buffer in buffers if name not in cursor.pointers}
        )

    def count_tile_columns(self) -> int:
        return _count_tiles(self.columns.extent, self.layout.horizontal.tile_size)  # type: ignore[no-any-return]

    def count_tiles(self, cursor: Cursor) -> Value:
        return self._count_tile_rows(cursor) * self.count_tile_columns() * self.images.extent

    def iter_tile_rows(self, cursor: Cursor, **scratch_strides: int) -> Iterator[tuple[Cursor, Value]]:
        """Emit a loop over the rows of tiles of all the images. Yield the cursor, and the image's remaining rows."""
        tile_size, tile_rows = self.layout.vertical.tile_size, self._count_tile_rows(cursor)
        image_strides: dict[str, Any] = {name: tile_rows * stride for name, stride in scratch_strides.items()}
        rows = self.rows.with_step(tile_size, 1).with_strides(**scratch_strides)
        for image in cursor.iter_axis(self.images.with_strides(**image_strides)):
            remaining_rows = [cursor["row_count"].load().cast(I64)]
            for start in iter_counted(image, rows, tile_rows, remaining_rows):
                yield start, remaining_rows[0]
                remaining_rows[0] -= tile_size

    def transform_inputs(self, isa: InstructionSet, cursor: Cursor, row_count: Value) -> None:
        """Transform the row of tiles at `cursor`, from which the image has `row_count` more rows of outputs.

        The vertical pass writes lines, whose columns adjacent tiles share.
        """
        layout, vertical, horizontal = self.layout, self.layout.vertical, self.layout.horizontal
        tile_stride, lanes = layout.tile_stride, layout.operand_lanes
        sizes = (row_count, self.columns.extent, *self.input_strides, layout.line_stride, layout.input_stride)
        with cursor.outline("transform_inputs", self.input_transform_operands, *sizes) as (start, arguments):
            remaining_rows, output_columns, row_stride, column_stride, line_stride, input_stride = arguments
            # A missing row repeats one of the first three, so each window has the values of a window that exists.
            input_rows = vertical.count_inputs(remaining_rows)
            row_offsets = [row_stride * row for row in range(3)]
            for row in range(3, vertical.count_inputs(vertical.tile_size)):
                row_offsets.append(
                    (row_stride.constant_like(row) < input_rows).select(row_stride * row, row_offsets[row % 3])
                )
            lines, column_count = start["products"].cast(layout.operand_dtype), horizontal.count_inputs(output_columns)
            columns = make_axis(column_count, input=column_stride, target=tile_stride)
            self.transform_columns(isa, start.with_pointers(target=lines), columns, row_offsets, line_stride)

            tile_columns = _count_tiles(output_columns, horizontal.tile_size)
            missing_columns = horizontal.count_inputs(tile_columns * horizontal.tile_size) - column_count
            tiles = make_axis(
                tile_columns, source=horizontal.tile_size * horizontal.stride * tile_stride, target=tile_stride
            )
            vectors = make_axis(tile_stride // lanes, source=lanes, target=lanes)
            points = make_axis(vertical.point_count, source=line_stride, target=horizontal.point_count * input_stride)
            offsets = [column * tile_stride for column in range(horizontal.count_inputs(horizontal.tile_size))]
            for line in Cursor({"source": lines, "target": start["transformed_inputs"]}).iter_axis(points):
                fill_with_zeros(line["source"] + column_count * tile_stride, missing_columns * vectors.extent, lanes)
                for tile in line.iter_axis(tiles, may_be_empty=False):
                    for vector in tile.iter_axis(vectors):
                        sources = [vector["source"] + offset for offset in offsets]
                        _transform_register(
                            isa, horizontal.input, sources, lanes, lanes, vector["target"], input_stride
                        )

    def transform_columns(
        self, isa: InstructionSet, cursor: Cursor, columns: Axis, row_offsets: Sequence[Value], line_stride: Value
    ) -> None:
        """Emit the vertical pass from the rows at `row_offsets` in "input" to the lines at "target"."""
        channels = make_axis(self.layout.input_channels, input=1, target=1)
        for column in cursor.iter_axis(columns, may_be_empty=False):
            for start, count in column.iter_tiles(channels, self.layout.operand_lanes):
                self.transform_column(isa, start, count, row_offsets, line_stride)

    def transform_column(
        self, isa: InstructionSet, cursor: Cursor, count: int, row_offsets: Sequence[Value], line_stride: Value
    ) -> list[Value]:
        """Emit the vertical transform of one register, which has `count` channels. Return its inputs."""
        sources = [cursor["input"] + offset for offset in row_offsets]
        return _transform_register(
            isa, self.layout.vertical.input, sources, count, self.layout.operand_lanes, cursor["target"], line_stride
        )

    def clear_padding_tiles(self, cursor: Cursor) -> None:
        """Zero the transformed inputs that complete the last register tile."""
        layout, tile_count = self.layout, self.count_tiles(cursor)
        padding_count = _count_tiles(tile_count, layout.tile_positions) * layout.tile_positions - tile_count
        start = Cursor({"target": cursor["transformed_inputs"] + tile_count * layout.tile_stride})
        vector_count = padding_count * (layout.tile_stride // layout.operand_lanes)
        with cursor.function.if_then(padding_count > 0):
            for point in start.iter_axis(make_axis(layout.point_count, target=layout.input_stride)):
                fill_with_zeros(point["target"], vector_count, layout.operand_lanes)

    def multiply_block(self, isa: InstructionSet, cursor: Cursor) -> None:
        """Compute "products" from "transformed_inputs" and the block at "weights", one chunk of the depth at a time."""
        layout, function = self.layout, cursor.function
        weight_stride = layout.weight_format.block * (9 if layout.transforms_weights else 1)
        depth = make_axis(layout.depth, transformed_inputs=1, weights=weight_stride)
        register_tile_count = _count_tiles(self.count_tiles(cursor), layout.tile_positions)
        summed_depth = [function.make_constant(0, I64)]
        for chunk, chunk_depth in cursor.iter_tiles(depth, layout.chunk_depth, summed_depth):
            if layout.transforms_weights:
                self._transform_weights(isa, chunk, chunk_depth)
                chunk = chunk.with_pointers(weights=chunk["transformed_weights"])
            self.multiply_chunk(chunk, chunk_depth, register_tile_count, summed_depth[0])
            summed_depth[0] += chunk_depth

    def multiply_chunk(self, cursor: Cursor, depth: int, register_tile_count: Value, summed_depth: Value) -> None:
        """Add the products of `depth` input channels to those of the `summed_depth` channels before them."""
        layout, height, (_, vector_count, _) = self.layout, self.layout.tile_positions, self.layout.weight_format
        operands = ("transformed_inputs", "weights", "products")
        sizes = (register_tile_count, summed_depth, layout.input_stride, layout.weight_stride)
        with cursor.outline("multiply", operands, *sizes) as (start, [count, summed, input_stride, weight_stride]):
            tiles = make_axis(height, transformed_inputs=layout.tile_stride, products=layout.product_stride)
            for point in self.iter_points(start, input_stride, weight_stride):
                for tile in iter_counted(point, tiles.with_step(height, 1), count):
                    sums = self.multiply_register_tile(tile, depth)
                    targets = [
                        tile["products"] + (position * layout.product_stride + vector * layout.sum_lanes)
                        for position, vector in product(range(height), range(vector_count))
                    ]
                    if layout.chunk_depth < layout.depth:
                        with start.function.if_then(summed > 0, sums):
                            sums[:] = [total + target.load(total.lanes) for total, target in zip(sums, targets)]
                    for total, target in zip(sums, targets):
                        target.store(total)

    def iter_points(self, cursor: Cursor, input_stride: int, weight_stride: int, **strides: int) -> Iterator[Cursor]:
        """Emit a loop over the points. `strides` are those of any further operands."""
        layout, vertical, horizontal = self.layout, self.layout.vertical, self.layout.horizontal
        block = layout.weight_format.block
        points = make_axis(layout.point_count, transformed_inputs=input_stride, products=block, **strides)
        if layout.weight_point_count == layout.point_count:
            yield from cursor.iter_axis(points.with_strides(weights=weight_stride))
            return
        row_count, column_count = len(vertical.weights), len(horizontal.weights)
        index = [cursor.function.make_constant(0, I32)]
        for point in cursor.iter_axis(points, index):
            row = (index[0] // horizontal.point_count).call_intrinsic("smin", row_count - 1)
            column = (index[0] % horizontal.point_count).call_intrinsic("smin", column_count - 1)
            yield point.with_pointers(
                weights=point["weights"] + (row * column_count + column).cast(I64) * weight_stride
            )
            index[0] += 1

    def multiply_register_tile(self, cursor: Cursor, depth: int) -> list[Value]:
        """Return the sums over `depth` input channels for one register tile, ordered by tile and then by channel."""
        layout, (micro_kernel, vector_count, _) = self.layout, self.layout.weight_format
        height, step_channels = layout.tile_positions, layout.step_channels
        steps = make_axis(
            depth // step_channels, transformed_inputs=step_channels, weights=step_channels * layout.weight_format.block
        )
        unroll = self.max_unrolled_multiplies // (height * vector_count * micro_kernel.groups_per_load)
        zero = cursor.function.make_constant(0, layout.sum_dtype, layout.sum_lanes)
        sums = [micro_kernel.isa.copy_constant(zero) for _ in range(height * vector_count)]
        for step in cursor.iter_axes([steps], sums, unroll=unroll):
            sources = [step["transformed_inputs"] + position * layout.tile_stride for position in range(height)]
            micro_kernel.multiply(sums, sources, step_channels, step["weights"])
        return sums

    def transform_products(self, isa: InstructionSet, cursor: Cursor) -> None:
        """Transform a block's "products" into "sums", adding "bias"."""
        layout, vertical, horizontal = self.layout, self.layout.vertical, self.layout.horizontal
        block, lanes = layout.weight_format.block, layout.sum_lanes
        sizes = (self._count_tile_rows(cursor) * self.images.extent, self.count_tile_columns(), *layout.sum_strides)
        with cursor.outline("transform_products", ("products", "sums", "bias"), *sizes) as (start, arguments):
            tile_rows, tile_columns, row_stride, column_stride = arguments
            rows = make_axis(
                tile_rows, products=tile_columns * layout.product_stride, sums=vertical.tile_size * row_stride
            )
            tiles = make_axis(tile_columns, products=layout.product_stride, sums=horizontal.tile_size * column_stride)
            vectors = make_axis(block // lanes, products=lanes, sums=lanes, bias=lanes * self.bias_stride)
            for tile in start.iter_axes([rows, tiles, vectors]):
                columns = []
                for column in range(horizontal.point_count):
                    points = range(column, layout.point_count, horizontal.point_count)
                    products = [(tile["products"] + point * block).load(lanes) for point in points]
                    columns.append(multiply_by_matrix(isa, vertical.output, products))
                    isa.pin(columns[-1])
                for row, values in enumerate(zip(*columns)):
                    first = tile["sums"] + row_stride * row
                    targets = [first + column_stride * column for column in range(horizontal.tile_size)]
                    self.store_sums(targets, multiply_by_matrix(isa, horizontal.output, values), tile["bias"], row)

    def store_sums(self, targets: Sequence[Pointer], outputs: Sequence[Value], bias: Pointer, row: int) -> None:
        """Store the sums for the `outputs` of the transform in one `row` of a tile."""
        initial = bias.load(self.layout.sum_lanes)
        for target, output in zip(targets, outputs):
            target.store(output + initial)

    def store_outputs(self, isa: InstructionSet, cursor: Cursor, row_count: Value) -> None:
        """Apply the epilogue to the row of tiles at `cursor`, from which the image has `row_count` more rows."""
        (row_stride, column_stride), lanes = self.layout.sum_strides, self.layout.sum_lanes
        row_count = row_count.call_intrinsic("smin", self.layout.vertical.tile_size)
        outer_axes, positions = [], self.columns
        if not is_static(positions.extent):
            outer_axes, positions = [self.columns.with_strides(sums=column_stride)], UNIT_AXIS
        for row in iter_counted(cursor, self.rows.with_strides(sums=row_stride), row_count):
            for start in row.iter_axes(outer_axes):
                epilogue = TileEpilogue(isa, start, [positions], self.channels, self.epilogue, self.epilogue_method)
                epilogue.store_spilled_sums(start["sums"], column_stride // lanes, lanes)

    def _count_tile_rows(self, cursor: Cursor) -> Value:
        tile_rows: Value = _count_tiles(cursor["row_count"].load().cast(I64), self.layout.vertical.tile_size)
        return tile_rows

    def _transform_weights(self, isa: InstructionSet, cursor: Cursor, depth: int) -> None:
        """Transform `depth` input channels of the block at "weights", which has each register's nine taps in turn."""
        layout, lanes, dtype = self.layout, self.layout.operand_lanes, self.layout.operand_dtype
        register_count = depth * layout.weight_format.block // lanes
        with cursor.outline("transform_weights", ("weights", "transformed_weights"), register_count) as (
            start,
            [count],
        ):
            for step in iter_counted(start, make_axis(1, weights=9 * lanes, transformed_weights=lanes), count):
                taps = [(step["weights"] + tap * lanes).load(lanes) for tap in range(9)]
                taps = [tap if tap.dtype == dtype else isa.cast(tap, dtype) for tap in taps]
                columns = [multiply_by_matrix(isa, layout.vertical.weights, taps[column::3]) for column in range(3)]
                for row, row_values in enumerate(zip(*columns)):
                    values = multiply_by_matrix(isa, layout.horizontal.weights, row_values)
                    for point, value in enumerate(values, row * len(values)):
                        (step["transformed_weights"] + point * layout.weight_stride).store(value)


def _transform_register(
    isa: InstructionSet,
    matrix: Matrix,
    sources: Sequence[Pointer],
    count: int,
    lanes: int,
    target: Pointer,
    target_stride: Value,
) -> list[Value]:
    """Multiply `count` values at each of `sources` by `matrix`, and store whole registers. Return the inputs."""
    inputs = [isa.load(source, count, lanes).cast(target.dtype) for source in sources]

    def reload(index: int) -> Value:
        is_plain_load = count == lanes and sources[index].dtype == target.dtype
        if is_plain_load and isa.costs.load < 1:  # Such a load is cheaper than a copy of a register.
            return isa.make_opaque(sources[index]).load(lanes)
        return inputs[index]

    for index, value in enumerate(multiply_by_matrix(isa, matrix, inputs, reload)):
        (target + target_stride * index).store(value)
    return inputs


def _count_tiles(extent: Any, tile_size: int) -> Any:
    """Return the number of tiles that cover `extent`, which is an int or a `Value`."""
    return (extent + (tile_size - 1)) // tile_size


def iter_counted(cursor: Cursor, axis: Axis, count: Value, *carried: list[Value]) -> Iterator[Cursor]:
    """Emit a loop of `count` steps along `axis`. `count` must be at least 1."""
    return cursor.iter_axis(axis.with_extent(count), *carried, may_be_empty=False)  # type: ignore[arg-type]


def fill_with_zeros(target: Pointer, vector_count: int, lanes: int) -> None:
    for start in Cursor({"target": target}).iter_axis(make_axis(vector_count, target=lanes)):
        start["target"].store(target.function.make_constant(0, target.dtype, lanes))
