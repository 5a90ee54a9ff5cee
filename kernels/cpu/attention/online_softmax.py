"""The base of both attention kernels: the loop over blocks of keys, and the running maximum of the softmax."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from ....graph.formula import Formula
from ....graph.ops.attention_masks import ZERO_WEIGHT_GAP
from ....graph.tensor import BOOL, F32, I32, I64, DType
from ...language import Function, Pointer, Value
from ...targets.portable import InstructionSet
from ..axes import UNIT_AXIS, Axis
from ..loop_nest import Cursor, Kernel, is_static
from ..vector_emitter import VectorEmitter

MIN_SPLIT_KEYS = 128
"""Fewer keys are not worth another thread, and would shorten the contiguous runs of a transposed cache."""
SPLIT_ALIGNMENT = 16
"""A split has a multiple of this many keys, so that only the last one has a partial vector."""

KeyRange = tuple[Value, Value]
"""The index of a first key, and the index after the last."""


@dataclass(frozen=True)
class OnlineSoftmax(Kernel):
    """Computes one tile of queries in each item, over all the keys that any of those queries uses.

    If `split_count` is over 1, an item covers only the fraction of those keys whose index is the operand "split". Its
    output is then a partial result: the weighted sums, followed by the maximum logit and the total of the weights.
    """

    queries: Axis
    keys: Axis
    depth: Axis
    features: Axis
    tile_height: int
    block_keys: int
    split_count: int
    logit: Formula
    weight: Formula
    probability: Formula
    zero_points: tuple[int, int]
    """Those of the keys and of the values."""

    def emit_prologue(self, cursor: Cursor) -> tuple[Kernel, Cursor]:
        if "first" in cursor.pointers:
            cursor = cursor.with_pointers(has_weight=cursor.function.make_variable(0))
        return self, cursor

    def iter_key_blocks(self, cursor: Cursor, queries: Axis) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over blocks of keys, and yield the index of the block's first key and its length.

        `queries` must have a stride for the operand "maximum".
        """
        block_keys = self.block_keys
        for first, end in self._iter_key_ranges(cursor, queries):
            block_count = (end - first + (block_keys - 1)) / block_keys
            for block_index in cursor.function.for_range(block_count, may_be_empty=True):
                start = first + block_index * block_keys
                yield start, (end - start).call_intrinsic("smin", block_keys)

    def widen(self, isa: InstructionSet, operand: str, stored: Value) -> Value:
        """Return the elements `stored` of `operand` as float32."""
        if stored.dtype.kind == "f":
            return stored if stored.dtype == F32 else isa.cast(stored, F32)
        return isa.subtract_zero_point(stored, self.zero_points[operand == "values"])

    def compute_weight(self, isa: InstructionSet, cursor: Cursor, shifted_logit: Value) -> Value:
        """Return the unnormalized softmax weight for `shifted_logit`, which is a logit minus the maximum."""
        return VectorEmitter(isa, cursor, UNIT_AXIS, shifted_logit.lanes).evaluate(self.weight, shifted_logit)

    def iter_block_values(self, cursor: Cursor) -> Iterator[Cursor]:
        """Emit a branch that skips a block's values if a mask has made all its weights zero, and yield its body."""
        if "has_weight" not in cursor.pointers:
            yield cursor
            return
        with cursor.function.if_then(cursor["has_weight"][0] > 0):
            yield cursor
            cursor["has_weight"][0] = 0

    def update_maximum(
        self, isa: InstructionSet, cursor: Cursor, block_maximum: Value, query_count: int = 1
    ) -> tuple[Value, Value]:
        """Merge `block_maximum`, whose first `query_count` lanes matter, into the operand "maximum".

        Return the value to subtract from the block's logits, and the factor that rescales the previous sums.
        """
        previous = cursor["maximum"].load(block_maximum.lanes)
        maximum = isa.update_extremum(previous, block_maximum, "maximum")
        cursor["maximum"].store(maximum)
        if "has_weight" in cursor.pointers:
            is_query = cursor.function.make_constant(range(previous.lanes), I32) < query_count
            has_weight = is_query.select(~(block_maximum < previous - ZERO_WEIGHT_GAP), False)
            cursor["has_weight"][0] |= has_weight.reduce_or().cast(I64)
        shift = maximum.equals(-math.inf).select(maximum.constant_like(0), maximum)  # -inf - -inf would be NaN.
        return shift, self.compute_weight(isa, cursor, previous - shift)

    def compute_output_factor(self, total: Value) -> Value:
        """Return the factor for the weighted sums whose weights add up to `total`. A partial result has none."""
        one = total.constant_like(1)
        return one / total if self.split_count == 1 else one

    def store_partial_statistics(self, cursor: Cursor, queries: Axis) -> None:
        """Complete the partial results of `queries` with the operands "maximum" and "total"."""
        if self.split_count > 1:
            for query in cursor.iter_axis(queries):
                for index, name in enumerate(("maximum", "total"), self.features.extent):
                    query["output"][index] = query[name][0]

    def _iter_key_ranges(self, cursor: Cursor, queries: Axis) -> Iterator[KeyRange]:
        """Emit a loop over the ranges of unmasked keys, and then over the masked ones if those may have a weight."""
        function = cursor.function
        zero, key_count = function.make_constant(0, I64), _to_value(function, self.keys.extent)
        split_count = zero.constant_like(self.split_count)
        if "first" not in cursor.pointers:
            yield from self._select_split(cursor, [(zero, key_count)], split_count)[0]
            return
        first, window_start, gap_start, gap_end, end = self._merge_query_ranges(cursor, key_count)
        # The window comes first, because its maximum shows that the values before it need not be read.
        window, busy_count = self._select_split(cursor, [(window_start, gap_start), (gap_end, end)], split_count)
        used_ranges = window + self._select_split(cursor, [(first, window_start)], busy_count)[0]
        ranges = [*used_ranges, (zero, first), (gap_start, gap_end), (end, key_count)]
        bounds = function.alloca(I64, 2 * len(ranges))
        for offset, bound in enumerate(chain(*ranges)):
            bounds[offset] = bound
        index = [zero]
        with function.do_while(index) as conditions:
            yield bounds[index[0] * 2], bounds[index[0] * 2 + 1]
            index[0] += 1
            needs_masked_keys = [function.make_constant(False, BOOL)]
            for query in cursor.iter_axis(queries, needs_masked_keys):
                needs_masked_keys[0] |= query["maximum"][0] < query["min_maximum"][0]
            if self.split_count > 1:  # The first split's maximum is a lower bound on that of the row.
                needs_masked_keys[0] &= cursor["split"][0].equals(0)
            conditions.append((index[0] < len(used_ranges)) | (needs_masked_keys[0] & (index[0] < len(ranges))))

    def _merge_query_ranges(self, cursor: Cursor, key_count: Value) -> list[Value]:
        """Return the ascending bounds of `KEY_RANGE_NAMES` that include the keys of all the tile's queries."""
        function = cursor.function
        zero = key_count.constant_like(0)
        operations = {"first": "smin", "window_start": "smin", "gap_start": "smax", "gap_end": "smin", "end": "smax"}
        bounds = [key_count, key_count, zero, key_count, zero]
        for query in cursor.iter_axis(self.queries if "first" in self.queries.strides else UNIT_AXIS, bounds):
            with function.if_then(query["end"][0] > 0, bounds):
                for index, (name, operation) in enumerate(operations.items()):
                    bounds[index] = bounds[index].call_intrinsic(operation, query[name][0].cast(I64))
        first, window_start, gap_start, gap_end, end = bounds
        has_gap = (gap_start < gap_end) & (gap_end < end)
        gap_start, gap_end = (has_gap.select(bound, end) for bound in (gap_start, gap_end))
        return [*(bound.call_intrinsic("smin", gap_start) for bound in (first, window_start)), gap_start, gap_end, end]

    def _select_split(self, cursor: Cursor, ranges: list[KeyRange], split_count: Value) -> tuple[list[KeyRange], Value]:
        """Divide the keys of `ranges` among up to `split_count` splits.

        Return the item's part of each range, and the number of splits that have keys, which is at least 1.
        """
        if self.split_count == 1:
            return ranges, split_count
        key_count = cursor.function.make_constant(0, I64)
        for first, end in ranges:
            key_count += end - first
        granule = split_count * SPLIT_ALIGNMENT
        length = ((key_count + (granule - 1)) // granule * SPLIT_ALIGNMENT).call_intrinsic("smax", MIN_SPLIT_KEYS)
        offset = cursor["split"][0].cast(I64) * length
        parts = []
        for first, end in ranges:
            start, stop = (
                bound.call_intrinsic("smax", first).call_intrinsic("smin", end)
                for bound in (first + offset, first + offset + length)
            )
            parts.append((start, stop))
            offset -= end - first
        return parts, ((key_count + (length - 1)) // length).call_intrinsic("smax", 1)


def _to_value(function: Function, number: Value | int) -> Value:
    return number if isinstance(number, Value) else function.make_constant(number, I64)


def iter_exact_tiles(
    cursor: Cursor, axis: Axis, tile_sizes: tuple[int, ...], *carried: list[Value]
) -> Iterator[tuple[Cursor, int]]:
    """Emit loops that cover `axis` exactly, and yield each tile's cursor and size.

    A static extent uses the first of `tile_sizes` and a remainder. A run-time extent has one loop for each size.
    """
    if is_static(axis.extent):
        yield from cursor.iter_tiles(axis, tile_sizes[0], *carried)
        return
    remainder = axis.extent
    for size in dict.fromkeys(tile_sizes):
        start = cursor.advance(axis, axis.extent - remainder)
        for tile in start.iter_axis(axis.with_step(size, remainder // size), *carried):
            yield tile, size
        remainder = remainder % size


def allocate_filled_vectors(cursor: Cursor, vector_count: int, lanes: int, value: float, dtype: DType = F32) -> Pointer:
    """Allocate `vector_count` vectors of `dtype` in the thread's local memory, and fill them with `value`."""
    function = cursor.function
    start = function.alloca(dtype, vector_count * lanes)
    for index in function.for_range(function.make_constant(vector_count, I64)):
        (start + index * lanes).store(function.make_constant(value, dtype, lanes))
    return start
