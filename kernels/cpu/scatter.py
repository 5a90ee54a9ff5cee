"""The kernel that adds rows of updates to the output rows that a tensor of indices selects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from ...graph.layers import Scatter
from ...graph.tensor import BOOL, I64, Tensor
from ..language import Value
from ..targets.portable import InstructionSet
from ..view import View
from .axes import Axis, make_axis
from .loop_nest import Cursor, Kernel, make_launch
from .tasks import TaskStages, make_fill_task


@dataclass(frozen=True)
class ScatterRows(Kernel):
    """Adds each row of "input" to the row of "output" whose index is in "rows".

    All the updates are one item, because several may select the same row.
    """

    updates: Axis
    columns: Axis
    row_stride: int
    is_boolean: bool
    zero_point: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        combine = Value.__or__ if self.is_boolean else Value.__add__
        lanes = isa.vector_bytes // min(cursor["output"].dtype.itemsize, 4)
        is_contiguous = self.columns.strides == {"output": 1, "input": 1}
        for update in cursor.iter_axes([self.updates]):
            row = update.with_pointers(output=update["output"] + update["rows"].load().cast(I64) * self.row_stride)
            if isinstance(self.columns.extent, Value):
                tiles: Iterable[tuple[Cursor, int]] = ((column, 1) for column in row.iter_axis(self.columns))
            else:
                tiles = row.iter_tiles(self.columns, lanes if is_contiguous else 1)
            for tile, count in tiles:
                total = combine(isa.load(tile["output"], count, lanes), isa.load(tile["input"], count, lanes))
                isa.store(tile["output"], total - self.zero_point if self.zero_point else total, count)


def lower_scatter(layer: Scatter, tensor_views: Mapping[Tensor, View]) -> TaskStages:
    output, rows, updates = (tensor_views[tensor] for tensor in (layer.output, layer.rows, layer.updates))
    stages: TaskStages = [[make_fill_task(output, layer.zero)]]
    if updates.shape[0]:
        kernel = partial(
            ScatterRows,
            updates=make_axis(updates.shape[0], input=updates.strides[0], rows=rows.strides[0]),
            columns=make_axis(updates.shape[1], output=output.strides[1], input=updates.strides[1]),
            row_stride=output.strides[0],
            is_boolean=output.dtype == BOOL,
            zero_point=layer.zero,
        )
        stages.append([make_launch(kernel, {"output": output, "input": updates, "rows": rows}, [], 0)])
    return stages
