"""Cumulative sums, in which each lane keeps its own total along the summed axis."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...graph import layers
from ..language import round_up_to_power_of_two
from ..targets.portable import InstructionSet
from ..view import View
from .axes import UNIT_AXIS, Axis, make_axes, merge_axes, tile_axis
from .loop_nest import Cursor, Kernel, Stage, make_launch


class CumulativeSumMethod(NamedTuple):
    """The method of a `CumulativeSum` layer."""

    vector_length: int
    """The number of independent sums in an item, if they are contiguous in the input and in the output."""


@dataclass(frozen=True)
class CumulativeSum(Kernel):
    """Computes `sum_count` contiguous cumulative sums along `axis` in each item."""

    axis: Axis
    sum_count: int
    is_exclusive: bool

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        lanes = round_up_to_power_of_two(self.sum_count)
        total = [cursor.function.make_constant(0, cursor["output"].dtype, lanes)]
        for step in cursor.iter_axes([self.axis], total):
            previous = total[0]
            total[0] = previous + isa.load(step["input"], self.sum_count, lanes)
            isa.store(step["output"], previous if self.is_exclusive else total[0], self.sum_count)


def lower_cumulative_sum(layer: layers.CumulativeSum, output: View, source: View, method: CumulativeSumMethod) -> Stage:
    operands, shape = {"output": output, "input": source}, output.shape
    if layer.reverse:
        origin = [extent - 1 if axis == layer.axis else 0 for axis, extent in enumerate(shape)]
        axis_steps = [(axis, -1 if axis == layer.axis else 1) for axis in range(len(shape))]
        operands = {name: view.make_subview(origin, shape, axis_steps) for name, view in operands.items()}
    axes = make_axes(operands, shape)
    summed_axis = axes.pop(layer.axis)
    *outer_axes, row = merge_axes(axes) or [UNIT_AXIS]
    is_contiguous = row.strides == {"output": 1, "input": 1}
    launches = []
    for tiled in tile_axis(operands, row, method.vector_length if is_contiguous else 1):
        kernel = partial(CumulativeSum, axis=summed_axis, sum_count=tiled.tile.extent, is_exclusive=layer.exclusive)
        launches.append(make_launch(kernel, tiled.operands, [*outer_axes, tiled.tiles], 4 * summed_axis.extent))
    return launches
