"""The kernel for all work that has no weights: expressions, fills, pools and reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.formula import Formula
from ...graph.layers import Reduce
from ...graph.tensor import Tensor
from ..language import Value
from ..targets.portable import InstructionSet
from ..view import View
from .axes import UNIT_AXIS, Axis, Operands, make_axes, make_axis, merge_axes, tile_axis
from .loop_nest import Cursor, Kernel, Launch, Stage, make_launch
from .reduction import Reduction, ReductionMethod
from .tasks import ElementwiseTask
from .vector_emitter import VectorEmitter, bind_expression


class MapNest(NamedTuple):
    """The loops of elementwise work or of a reduction, merged as far as the views allow."""

    operands: Operands
    axes: list[Axis]
    """The loops over the output. There is at least one, and vectors lie along the last."""
    epilogue: Formula
    reduction: Reduction | None = None
    output_offset: Formula = ()

    def find_row_operands(self) -> list[str]:
        """Return the operands whose strides prevent merging the last two axes."""
        rows, row = self.axes[-2:]
        return [name for name in self.operands if rows.strides[name] != row.strides[name] * row.extent]

    def join_rows(self, row_count: int) -> MapNest:
        """Return this nest with each `row_count` consecutive rows joined into one.

        The operands of `find_row_operands` must be constants that are the same for each row. They are repeated.
        """
        if row_count == 1:
            return self
        *outer_axes, rows, row = self.axes
        repeated = {}
        for name in self.find_row_operands():
            view = self.operands[name]
            assert view.buffer.data is not None
            values = view.buffer.data.ravel()[view.offset + row.strides[name] * np.arange(row.extent)]
            repeated[name] = View.from_array(np.tile(values, row_count))
        joined_row = row.with_extent(row.extent * row_count).with_strides(**dict.fromkeys(repeated, 1))
        axes = merge_axes([*outer_axes, rows.with_step(row_count, rows.extent // row_count), joined_row])
        return self._replace(operands=self.operands | repeated, axes=axes)


class MapMethod(NamedTuple):
    """How a `MapNest` is vectorized, and divided into items."""

    joined_row_count: int
    """The argument of `MapNest.join_rows`. The other fields refer to the nest that results."""
    vector_length: int
    """The number of results that are computed together."""
    grid_rank: int
    """The number of outer axes that the driver iterates over."""
    item_length: int
    """If nonzero, the driver iterates over all the outer axes, and over tiles of this length of the last axis."""
    outermost_tile_sizes: tuple[int, ...]
    """The tile sizes for which the loop over tiles is the outermost grid axis, and not the innermost."""
    min_block_copy_length: int
    """If nonzero, the work is a contiguous copy, and rows of this length or more use `InstructionSet.copy`."""
    reduction: ReductionMethod | None


@dataclass(frozen=True)
class Map(Kernel):
    """Stores `epilogue` at each position of `axes`. Vectors lie along the last axis."""

    axes: tuple[Axis, ...]
    vector_length: int
    is_block_copy: bool
    epilogue: Formula
    reduction: Reduction | None
    reduction_method: ReductionMethod | None
    output_offset: Formula

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        *outer_axes, inner_axis = self.axes
        if self.output_offset:
            offset = VectorEmitter(isa, cursor, inner_axis, 1).evaluate(self.output_offset).resize(1)
            cursor = cursor.with_pointers(output=cursor["output"] + offset)
        for row in cursor.iter_axes(outer_axes):
            if self.is_block_copy:
                source = VectorEmitter(isa, row, inner_axis, 1).get_source_pointer(self.epilogue)
                isa.copy(row["output"], source, inner_axis.extent)
                continue
            # LLVM cannot hoist a load out of a loop that has a store.
            invariants = VectorEmitter(isa, row, inner_axis, 1).evaluate_invariants(self.epilogue)
            for start, count in row.iter_tiles(inner_axis, self.vector_length):
                emitter = VectorEmitter(isa, start, inner_axis, count)
                result = None
                if self.reduction and self.reduction_method:
                    result = self.reduction.emit(emitter, self.reduction_method)
                emitter.store(emitter.evaluate(self.epilogue, result, invariants))


@dataclass(frozen=True)
class CopyUnlessInPlace(Map):
    """A copy that returns at once if its source and its target have the same address."""

    def has_work(self, cursor: Cursor) -> Value:
        target, source = cursor.pointers.values()
        return ~target.address.equals(source.address)


def skip_if_in_place(copy: Launch) -> Launch:
    """Return `copy` with a run-time test for equal addresses. Its two views must have the same layout."""
    return copy._replace(kernel=CopyUnlessInPlace(**vars(copy.kernel)))


def build_elementwise_nest(task: ElementwiseTask) -> MapNest:
    shape, operands = task.output.shape, {"output": task.output}
    epilogue = bind_expression(task.expression, shape, task.tensor_views, operands)
    offset = bind_expression(task.output_offset, shape, task.tensor_views, operands) if task.output_offset else ()
    return MapNest(operands, merge_axes(make_axes(operands, shape)) or [UNIT_AXIS], epilogue, output_offset=offset)


def build_reduction_nest(layer: Reduce, tensor_views: Mapping[Tensor, View]) -> MapNest:
    output, rank = tensor_views[layer.output], len(layer.shape)
    operands = {"output": output}
    epilogue = bind_expression(layer.expression, output.shape, tensor_views, operands)
    # Give the epilogue's operands the rank of the term, with extent 1 along the reduced axes.
    output_axes = [axis for axis in range(rank) if axis not in layer.axes or len(output.shape) == rank]
    shape = tuple(1 if axis in layer.axes else extent for axis, extent in enumerate(layer.shape))
    for name, view in operands.items():
        strides = dict(zip(output_axes, view.strides))
        operands[name] = view._replace(shape=shape, strides=tuple(strides.get(axis, 0) for axis in range(rank)))
    term = bind_expression(layer.term, layer.shape, tensor_views, operands)
    axes = make_axes(operands, layer.shape)
    parallel_axes = merge_axes([axis for index, axis in enumerate(axes) if index not in layer.axes])
    reduction = Reduction(layer.combine, term, tuple(merge_axes([axes[index] for index in layer.axes])))
    if layer.combine == "extremes":
        operands["output"] = output
        parallel_axes.append(make_axis(2, output=output.strides[-1]))
    return MapNest(operands, parallel_axes or [UNIT_AXIS], epilogue, reduction)


def lower_map(isa: InstructionSet, nest: MapNest, method: MapMethod) -> Stage:
    """Return the launches that compute `nest` by `method`."""
    nest = nest.join_rows(method.joined_row_count)
    instruction_count = len(nest.epilogue)
    if nest.reduction:
        instruction_count += math.prod(axis.extent for axis in nest.reduction.axes) * len(nest.reduction.term)

    def make_map_launch(operands: Operands, grid: list[Axis], kernel_axes: list[Axis]) -> Launch:
        kernel = partial(
            Map,
            axes=tuple(kernel_axes),
            vector_length=method.vector_length,
            is_block_copy=0 < method.min_block_copy_length <= kernel_axes[-1].extent,
            epilogue=nest.epilogue,
            reduction=nest.reduction,
            reduction_method=method.reduction,
            output_offset=nest.output_offset,
        )
        cycles = 1 + math.prod(axis.extent for axis in kernel_axes) * instruction_count // isa.lanes
        return make_launch(kernel, operands, grid, cycles)

    if not method.item_length:
        return [make_map_launch(nest.operands, nest.axes[: method.grid_rank], nest.axes[method.grid_rank :])]
    *outer_axes, last_axis = nest.axes
    launches = []
    for tiled in tile_axis(nest.operands, last_axis, method.item_length):
        is_outermost = tiled.tile.extent in method.outermost_tile_sizes
        grid = [tiled.tiles, *outer_axes] if is_outermost else [*outer_axes, tiled.tiles]
        launches.append(make_map_launch(tiled.operands, grid, [tiled.tile]))
    return launches
