"""Copies between views, which transpose in registers if the views are contiguous along different axes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.expression import cast, load
from ...graph.sizes import get_size_bounds, get_size_estimate, is_symbolic
from ...graph.tensor import U8, Encoding, Tensor
from ..language import Value, concatenate
from ..targets.portable import InstructionSet
from .axes import Axis, Operands, Strides, get_static_extent, make_axes, merge_axes, tile_axis
from .loop_nest import Cursor, Kernel, Stage, make_launch
from .tasks import CopyTask, ElementwiseTask

MAX_INTERLEAVED_ROWS = 4
"""NEON has stores that interleave up to this many registers."""


class CopyNest(NamedTuple):
    """The loops of a copy from the operand "input" to the operand "output", in the output's memory order."""

    operands: Operands
    axes: list[Axis]

    def to_elementwise_task(self) -> ElementwiseTask:
        shape = tuple(axis.extent for axis in self.axes)
        target, source = (
            view._replace(shape=shape, strides=tuple(axis.strides[name] for axis in self.axes))
            for name, view in self.operands.items()
        )
        tensor = Tensor(shape, Encoding(source.dtype))
        return ElementwiseTask(target, cast(load(tensor), target.dtype), {tensor: source})


class TransposeMethod(NamedTuple):
    """The method of a copy that transposes square tiles of `tile_size` elements per side in registers."""

    input_axis: Axis
    """The axis of the nest along which the input is contiguous."""
    output_axis: Axis
    tile_size: int


@dataclass(frozen=True)
class Transpose(Kernel):
    """Transposes a row of tiles. One item covers `output_axis`, and at most `tile_size` elements of `input_axis`."""

    input_axis: Axis
    output_axis: Axis
    tile_size: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        for tile, row_count in cursor.iter_tiles(self.output_axis, self.tile_size):
            sources = (tile.advance(self.output_axis, row)["input"] for row in range(row_count))
            rows = [isa.load(source, self.input_axis.extent, self.tile_size) for source in sources]
            rows = [isa.cast(row, tile["output"].dtype) for row in rows]
            has_few_rows = row_count < self.tile_size and row_count <= MAX_INTERLEAVED_ROWS
            if (
                has_few_rows
                and self.input_axis.strides["output"] == row_count
                and self.input_axis.extent == self.tile_size
            ):
                # The columns are adjacent in the output, so whole vectors are stored. On Arm this is one instruction.
                lanes = [row * self.tile_size + column for column in range(self.tile_size) for row in range(row_count)]
                tile["output"].store(concatenate(rows).shuffle(lanes))
                continue
            columns = transpose_vectors(rows, self.tile_size)
            for column in range(self.input_axis.extent):
                isa.store(tile.advance(self.input_axis, column)["output"], columns[column], row_count)


def transpose_vectors(rows: list[Value], size: int) -> list[Value]:
    """Return the columns of a `size` x `size` matrix. If `rows` has fewer than `size`, its last row is repeated."""
    half = size // 2
    vectors = rows + rows[-1:] * (size - len(rows))
    zip_masks = [[start + lane + side for lane in range(half) for side in (0, size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [low.shuffle(mask, high) for low, high in zip(vectors, vectors[half:]) for mask in zip_masks]
    return vectors


def build_copy_nest(task: CopyTask) -> CopyNest | None:
    """Return the loops of `task`, or None if it is empty or its source and target are the same elements."""
    target, source = task
    operands = {"output": target, "input": source}
    axes = make_axes(operands, target.shape)
    axes = merge_axes(sorted(axes, key=lambda axis: -get_size_estimate(axis.strides["output"])))
    target_start, source_start = ((view.buffer, view.offset, view.iteration_stride) for view in task)
    is_in_place = target_start == source_start and all(axis.strides["output"] == axis.strides["input"] for axis in axes)
    if 0 in target.shape or is_in_place:
        return None
    return _widen_elements(operands, axes) if target.dtype == source.dtype else CopyNest(operands, axes)


def _widen_elements(operands: Operands, axes: list[Axis]) -> CopyNest:
    """Return the copy over integer elements. An innermost contiguous axis of 2, 4 or 8 bytes becomes one element."""
    factor, itemsize = 1, operands["output"].dtype.itemsize
    if axes and axes[-1].strides == {"output": 1, "input": 1} and not is_symbolic(axes[-1].extent):
        length = axes[-1].extent
        offsets = [stride for axis in axes[:-1] for stride in axis.strides.values()]
        offsets += [offset for view in operands.values() for offset in (view.offset, view.iteration_stride)]
        if length * itemsize in (2, 4, 8) and all(get_size_bounds(offset % length) == (0, 0) for offset in offsets):
            factor, axes = length, axes[:-1]
    dtype = U8 if factor * itemsize == 1 else np.dtype(f"i{factor * itemsize}")
    operands = {
        name: view._replace(dtype=dtype, offset=view.offset // factor, iteration_stride=view.iteration_stride // factor)
        for name, view in operands.items()
    }
    axes = [
        Axis(axis.extent, Strides((name, stride // factor) for name, stride in axis.strides.items())) for axis in axes
    ]
    return CopyNest(operands, axes)


def lower_transpose(nest: CopyNest, method: TransposeMethod) -> Stage:
    input_axis, output_axis, tile_size = method
    outer_axes = [axis for axis in nest.axes if axis is not input_axis and axis is not output_axis]
    launches = []
    for rows in tile_axis(nest.operands, output_axis, get_static_extent(output_axis, tile_size)):
        for columns in tile_axis(rows.operands, input_axis, tile_size):
            kernel = partial(Transpose, input_axis=columns.tile, output_axis=rows.tile, tile_size=tile_size)
            grid = [*outer_axes, rows.tiles, columns.tiles]
            launches.append(make_launch(kernel, columns.operands, grid, rows.tile.extent * tile_size // 2))
    return launches
