"""Kernels that select indices: top-k, nonzero elements, and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from ...graph import layers
from ...graph.formula import Formula
from ...graph.tensor import F32, I32, I64, Tensor
from ..language import Pointer, Value
from ..targets.portable import InstructionSet
from ..view import View
from .axes import UNIT_AXIS, make_axes, make_axis
from .heap import Heap, HeapEntry
from .loop_nest import Cursor, Kernel, Stage, make_launch
from .tasks import TaskStages, make_fill_task
from .vector_emitter import VectorEmitter, bind_expression

_IOU_THRESHOLD, _SCORE_THRESHOLD, _DECAY_RATE = range(3)
"""Indices in `NonMaxSuppression.limits`."""


@dataclass(frozen=True)
class TopK(Kernel):
    """Finds the indices of the `output_length` largest keys of a row, with a heap whose root is the smallest."""

    input_length: int
    output_length: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, keys, heap_keys = cursor.function, cursor["keys"], cursor["output_keys"]
        input_length, output_length = _to_int64(cursor, self.input_length), _to_int64(cursor, self.output_length)

        def is_better(first: HeapEntry, second: HeapEntry) -> Value:
            return (first[0] > second[0]) | (first[0].equals(second[0]) & (first[1] < second[1]))

        heap = Heap([heap_keys, cursor["output"]], has_lower_priority=is_better)
        for index in function.for_range(output_length):
            heap.push(index, [keys[index], index.cast(I32)])
        for index in _iter_indices_above(isa, keys, output_length, input_length, lambda: heap_keys[0]):
            heap.replace_root([keys[index], index.cast(I32)], output_length)
        for popped_count in function.for_range(output_length):
            cursor["output"][output_length - 1 - popped_count] = heap.pop(output_length - popped_count)[1]


@dataclass(frozen=True)
class TopKByRank(Kernel):
    """Sorts a short row by counting the keys that precede each key, which needs no unpredictable branch."""

    input_length: int
    output_length: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, keys, lanes = cursor.function, cursor["keys"], 2 * isa.lanes
        indices = [function.make_constant(range(lanes), I32)]
        # If another thread changes an imported input, ranks may repeat or equal the length. The result is in range.
        order = function.alloca(I32, self.input_length + 1)
        for tile, count in cursor.with_pointers(order=order).iter_tiles(make_axis(self.input_length, order=1), lanes):
            isa.store(tile["order"], indices[0], count)
        for tile, count in cursor.iter_tiles(make_axis(self.input_length, keys=1), lanes, indices):
            tile_keys, ranks = isa.load(tile["keys"], count, lanes), [indices[0].constant_like(0)]
            for index in function.for_range(function.make_constant(self.input_length, I32), ranks):
                key = keys[index]
                ranks[0] += ((tile_keys < key) | (tile_keys.equals(key) & (index < indices[0]))).cast(I32)
            for rank, index in zip(ranks[0].split(1)[:count], indices[0].split(1)):
                order[rank] = index
            indices[0] += lanes
        for index in function.for_range(_to_int64(cursor, self.output_length)):
            cursor["output"][index] = order[index]


@dataclass(frozen=True)
class Nonzero(Kernel):
    """Stores the indices of the true elements of a vector."""

    input_length: int
    output_length: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        input_length, output_length = _to_int64(cursor, self.input_length), _to_int64(cursor, self.output_length)
        count = [_to_int64(cursor, 0)]
        for index in _iter_true_indices(cursor["input"], input_length, count):
            # Another thread could have changed an imported input since its true elements were counted.
            cursor["output"][count[0].call_intrinsic("smin", output_length - 1)] = index.cast(I32)
            count[0] += 1


@dataclass(frozen=True)
class NonMaxSuppression(Kernel):
    """Selects boxes from a heap of candidates, by descending score.

    A heap entry is a score, a box index, and the number of selected boxes that it has been compared with. The root is
    compared with the newer selected boxes. It is selected if its score is unchanged, and otherwise may be pushed again.
    """

    box_count: int
    box_stride: int
    max_selected_count: int
    decay: Formula

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        function, zero = cursor.function, _to_int64(cursor, 0)
        box_count, capacity = _to_int64(cursor, self.box_count), _to_int64(cursor, self.max_selected_count)
        scores, output, heap_memory = cursor["scores"], cursor["output"], cursor["output_heap"]
        score_threshold = cursor["limits"][_SCORE_THRESHOLD]
        columns = [heap_memory.cast(F32), heap_memory + box_count, heap_memory + box_count * 2]
        heap = Heap(columns, lambda first, second: first[0] < second[0])
        heap_size, selected_count = [zero], [zero]

        def push(entry: HeapEntry) -> None:
            heap.push(heap_size[0], entry)
            heap_size[0] += 1

        for index in _iter_indices_above(isa, scores, zero, box_count, lambda: score_threshold, heap_size):
            push([scores[index], index.cast(I32), function.make_constant(0, I32)])
        max_count = heap_size[0].call_intrinsic("smin", capacity)
        with function.if_then(max_count > 0, selected_count), function.do_while(heap_size, selected_count) as condition:
            score, box, compared_count = heap.pop(heap_size[0])
            heap_size[0] -= 1
            count = selected_count[0]
            new_score = self._apply_selected_boxes(isa, cursor, score, box, compared_count.cast(I64), count)
            with function.if_then(new_score.equals(score), selected_count):
                output[count] = box
                (output + capacity).cast(F32)[count] = score
                selected_count[0] += 1
            with function.if_then(new_score > score_threshold, heap_size):
                push([new_score, box, count.cast(I32)])
            condition.append((selected_count[0] < max_count) & (heap_size[0] > 0))
        output[capacity * 2] = selected_count[0].cast(I32)

    def _apply_selected_boxes(
        self, isa: InstructionSet, cursor: Cursor, score: Value, box: Value, first: Value, end: Value
    ) -> Value:
        """Return `score` decayed by the selected boxes from `end` - 1 down to `first`, or NaN if one suppresses it."""
        function, limits = cursor.function, cursor["limits"]
        new_score, index = [score], [end]
        with function.if_then(first < end, new_score):
            corners = self._load_corners(isa, cursor, box)
            with function.do_while(new_score, index) as condition:
                index[0] -= 1
                iou = _compute_iou(isa, corners, self._load_corners(isa, cursor, cursor["output"][index[0]]))
                with function.if_then(limits[_DECAY_RATE] < 0, new_score):
                    exponent = limits[_DECAY_RATE] * iou * iou
                    new_score[0] *= VectorEmitter(isa, cursor, UNIT_AXIS, 1).evaluate(self.decay, exponent).resize(1)
                new_score[0] = (limits[_IOU_THRESHOLD] <= iou).select(score.constant_like(math.nan), new_score[0])
                condition.append((first < index[0]) & (new_score[0] > limits[_SCORE_THRESHOLD]))
        return new_score[0]

    def _load_corners(self, isa: InstructionSet, cursor: Cursor, box: Value) -> list[Value]:
        """Return the top, left, bottom and right of the box with index `box`."""
        row = cursor["boxes"] + box.cast(I64) * self.box_stride
        return [extremum(row[axis], row[axis + 2]) for extremum in (isa.minimum, isa.maximum) for axis in (0, 1)]


def _compute_iou(isa: InstructionSet, first: list[Value], second: list[Value]) -> Value:
    """Return the intersection over union of two boxes, or 0 if either is empty."""
    first_area, second_area = ((bottom - top) * (right - left) for top, left, bottom, right in (first, second))
    height, width = (
        isa.maximum(isa.minimum(first[axis + 2], second[axis + 2]) - isa.maximum(first[axis], second[axis]), 0)
        for axis in (0, 1)
    )
    intersection = height * width
    is_empty = (first_area <= 0) | (second_area <= 0)
    return is_empty.select(intersection.constant_like(0), intersection / (first_area + second_area - intersection))


def _to_int64(cursor: Cursor, number: Value | int) -> Value:
    return number if isinstance(number, Value) else cursor.function.make_constant(number, I64)


def _iter_indices_above(
    isa: InstructionSet,
    values: Pointer,
    first: Value,
    end: Value,
    get_threshold: Callable[[], Value],
    *carried: list[Value],
) -> Iterator[Value]:
    """Emit a loop over the indices from `first` to `end` whose `values` exceed a threshold, which the body may raise.

    Few values are expected to exceed it, so one vector comparison skips most of them.
    """
    function, lanes = values.function, isa.vector_bytes // values.dtype.itemsize
    for vector_index in function.for_range((end - first + (lanes - 1)) // lanes, *carried, may_be_empty=True):
        start = first + vector_index * lanes
        count = [(end - start).call_intrinsic("smin", lanes)]
        with function.if_then(count[0].equals(lanes), count):
            count[0] = ((values + start).load(lanes) > get_threshold()).reduce_or().select(count[0], 0)
        for offset in function.for_range(count[0], *carried, may_be_empty=True):
            with function.if_then(values[start + offset] > get_threshold(), *carried):
                yield start + offset


def _iter_true_indices(flags: Pointer, length: Value, *carried: list[Value]) -> Iterator[Value]:
    """Emit a loop over the indices of the nonzero bytes among `length` `flags`. Its body is emitted twice."""
    function = flags.function
    for block_index in function.for_range(length // 32, *carried, may_be_empty=True):
        start = block_index * 32
        mask = [(flags + start).load(32).differs(0).bitcast(I32)]
        for _ in function.repeat_times(mask[0].call_intrinsic("ctpop"), mask, *carried, may_be_empty=True):
            yield start + (~mask[0] & (mask[0] - 1)).call_intrinsic("ctpop").cast(I64)
            mask[0] &= mask[0] - 1
    for offset in function.for_range(length % 32, *carried, may_be_empty=True):
        index = (length & -32) + offset
        with function.if_then(flags[index].differs(0), *carried):
            yield index


def lower_top_k(output: View, keys: View, counts_ranks: bool) -> Stage:
    """Return the launch of a top-k. `counts_ranks` selects `TopKByRank`, which needs a static length of `keys`."""
    operands = {"output": output, "keys": keys}
    if not counts_ranks:
        operands["output_keys"] = View.make_dense(output.shape, keys.dtype)
    grid = make_axes({name: view.drop_last_axes(1) for name, view in operands.items()}, output.shape[:-1])
    kernel = partial(TopKByRank if counts_ranks else TopK, input_length=keys.shape[-1], output_length=output.shape[-1])
    cycles = keys.shape[-1] ** 2 // 2 if counts_ranks else keys.shape[-1] + 200 * output.shape[-1]
    return [make_launch(kernel, operands, grid, cycles)]


def lower_nonzero(output: View, source: View) -> TaskStages:
    kernel = partial(Nonzero, input_length=source.shape[0], output_length=output.shape[0])
    return [[make_fill_task(output, 0)], [make_launch(kernel, {"output": output, "input": source}, [], 0)]]


def lower_suppression(layer: layers.NonMaxSuppression, tensor_views: Mapping[Tensor, View]) -> TaskStages:
    output, boxes = tensor_views[layer.output], tensor_views[layer.boxes]
    operands = {
        "output": output,
        "boxes": boxes,
        "scores": tensor_views[layer.scores],
        "limits": tensor_views[layer.limits],
        "output_heap": View.make_dense((3, boxes.shape[0]), I32),
    }
    kernel = partial(
        NonMaxSuppression,
        box_count=boxes.shape[0],
        box_stride=boxes.strides[0],
        max_selected_count=output.shape[0] // 2,
        decay=bind_expression(layer.decay, (), tensor_views, operands),
    )
    return [[make_fill_task(output, 0)], [make_launch(kernel, operands, [], 0)]]
