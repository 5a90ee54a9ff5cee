"""The loops of a reduction, which run inside the elementwise kernel that stores its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...graph.formula import Formula
from ...graph.layers import Combine
from ...graph.tensor import I8, I16, I32, get_limits
from ..language import Value, concatenate, round_up_to_power_of_two
from ..targets.portable import InstructionSet
from .axes import Axis
from .loop_nest import Cursor, is_static
from .vector_emitter import VectorEmitter

PARTIAL_SUM_COUNT = 16
"""A reduction along a row keeps this many partial sums on every target, so that floats are added in one order."""
MAX_BYTES_PER_INT16_SUM = 128
"""The sum of this many bytes, signed or unsigned, fits in an int16."""


class ReductionMethod(NamedTuple):
    """The method of a `Reduce` layer."""

    along_rows: bool
    """Whether vectors lie along the last reduced axis. Otherwise each lane reduces the terms of its own result."""
    sums_bytes: bool
    """Whether bytes are summed before they are widened to int32, which is exact because their order is irrelevant."""
    max_unrolled_terms: int

    @property
    def name(self) -> str:
        return "reduction"

    def __str__(self) -> str:
        return f"{self.name} {'along' if self.along_rows else 'across'} rows"


@dataclass(frozen=True)
class Reduction:
    """Combines the values of `term` over `axes`."""

    combine: Combine
    term: Formula
    axes: tuple[Axis, ...]

    def emit(self, emitter: VectorEmitter, method: ReductionMethod) -> Value:
        """Emit the reduction for each position of `emitter`, and return the results with one in each lane."""
        isa, start = emitter.isa, emitter.cursor
        if method.along_rows:
            partial_results = self._reduce_rows(emitter, method.sums_bytes)
            if self.combine == "extremes":
                partial_results[1] = -partial_results[1]
            results = reduce_lanes(partial_results, isa.lanes, partial(self._combine, isa))
            return results.resize(emitter.lanes if emitter.count > 1 else 1)
        total = [self._make_identity(emitter, emitter.lanes)]
        if method.sums_bytes and all(is_static(axis.extent) for axis in self.axes):
            for block, axes in self._iter_int16_blocks(start, total):
                subtotal = [start.function.make_constant(0, I16, emitter.lanes)]
                for cursor in block.iter_axes(axes, subtotal, unroll=method.max_unrolled_terms):
                    subtotal[0] += replace(emitter, cursor=cursor).evaluate(self.term[:1]).cast(I16)
                total[0] += subtotal[0].cast(I32)
            return total[0]
        for cursor in start.iter_axes(self.axes, total, unroll=method.max_unrolled_terms):
            terms = replace(emitter, cursor=cursor).evaluate(self.term)
            if self.combine == "extremes":
                terms *= start.function.make_constant([1, -1], terms.dtype, terms.lanes // 2)
            total[0] = self._combine(isa, total[0], terms)
        return total[0]

    def _iter_int16_blocks(self, cursor: Cursor, carried: list[Value]) -> Iterator[tuple[Cursor, Sequence[Axis]]]:
        """Emit loops over blocks of the reduced axes whose bytes sum in 16 bits. Yield each one's start and axes."""
        if math.prod(axis.extent for axis in self.axes) <= MAX_BYTES_PER_INT16_SUM:
            yield cursor, self.axes
            return
        *outer_axes, last_axis = self.axes
        for row in cursor.iter_axes(outer_axes, carried):
            for block, length in row.iter_tiles(last_axis, MAX_BYTES_PER_INT16_SUM, carried):
                yield block, [last_axis.with_extent(length)]

    def _reduce_rows(self, emitter: VectorEmitter, sums_bytes: bool) -> list[Value]:
        """Return a vector of partial results for each position of `emitter`.

        The last vector of a row overlaps the previous one, and a mask removes the repeated terms.
        """
        *outer_axes, row = self.axes
        isa, function = emitter.isa, emitter.cursor.function
        max_term_count = isa.vector_bytes if sums_bytes else PARTIAL_SUM_COUNT
        term = self.term[:1] if sums_bytes else self.term
        term_count = min(row.extent, max_term_count) if is_static(row.extent) else max_term_count
        width = max_term_count if sums_bytes else replace(emitter, count=term_count).lanes
        lane_indices = function.make_constant(range(width), I8)
        reductions = [self] * emitter.count
        if self.combine == "extremes":  # The two positions have the same terms, which LLVM loads once.
            reductions = [replace(self, combine="maximum"), replace(self, combine="minimum")]
        totals = [reduction._make_identity(emitter, isa.lanes if sums_bytes else width) for reduction in reductions]

        def accumulate(position: int, terms: Value, mask: Value | None) -> None:
            reduction, total = reductions[position], totals[position]
            if mask is not None:
                terms = mask.select(terms, 0 if sums_bytes else reduction._make_identity(emitter, width))
            if sums_bytes:
                totals[position] = isa.accumulate_bytes(total, terms)
            else:
                totals[position] = reduction._combine(isa, total, terms)

        def accumulate_vectors(cursor: Cursor, mask: Value | None) -> None:
            for position in range(emitter.count):
                row_emitter = VectorEmitter(isa, cursor.advance(emitter.axis, position), row, term_count)
                accumulate(position, row_emitter.evaluate(term).resize(width), mask)

        def accumulate_short_row(row_start: Cursor, length: Value) -> None:
            """Collect the terms one at a time on the stack, because a vector load would pass the row's end."""
            slots = [function.alloca(term[-1].dtype, width) for _ in range(emitter.count)]
            for index in function.for_range(length):
                for position, slot in enumerate(slots):
                    cursor = row_start.advance(row, index).advance(emitter.axis, position)
                    slot[index] = VectorEmitter(isa, cursor, row, 1).evaluate(term).resize(1)
            for position, slot in enumerate(slots):
                accumulate(position, slot.load(width), lane_indices < length.cast(I8))

        length: Value | int = row.extent
        for row_start in emitter.cursor.iter_axes(outer_axes, totals):
            for cursor in row_start.iter_axis(row.with_step(term_count, row.extent // term_count), totals):
                accumulate_vectors(cursor, lane_indices < term_count if term_count < width else None)
            if isinstance(length, Value):
                with function.if_then(length > term_count, totals):
                    tail = row_start.advance(row, length - term_count)
                    accumulate_vectors(tail, lane_indices + (length % term_count).cast(I8) > term_count - 1)
                with function.if_then(length < term_count, totals):
                    accumulate_short_row(row_start, length)
            elif length % term_count:
                tail = row_start.advance(row, length - term_count)
                accumulate_vectors(tail, lane_indices + length % term_count > term_count - 1)
        return totals

    def _make_identity(self, emitter: VectorEmitter, lanes: int) -> Value:
        dtype = self.term[-1].dtype
        lowest, highest = get_limits(dtype)
        identity = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest, "extremes": lowest}[self.combine]
        return emitter.cursor.function.make_constant(identity, dtype, lanes)

    def _combine(self, isa: InstructionSet, total: Value, term: Value) -> Value:
        if self.combine == "add":
            return total + term
        if self.combine == "multiply":
            return total * term
        return isa.update_extremum(total, term, "minimum" if self.combine == "minimum" else "maximum")


def reduce_lanes(vectors: list[Value], register_lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce each of `vectors` horizontally with `combine`, and return one lane for each.

    Every step halves the lanes of each vector, so that two of them can share a register in the next step.
    """
    vectors = vectors + vectors[-1:] * (round_up_to_power_of_two(len(vectors)) - len(vectors))
    width = vectors[0].lanes
    while width > 1:
        is_paired = len(vectors) > 1 and vectors[0].lanes <= register_lanes
        source_lanes = vectors[0].lanes * (2 if is_paired else 1)
        low = [lane for lane in range(source_lanes) if lane % width < width // 2]
        width //= 2
        high = [lane + width for lane in low]
        pairs = zip(vectors[::2], vectors[1::2]) if is_paired else [(vector, None) for vector in vectors]
        vectors = [combine(first.shuffle(low, second), first.shuffle(high, second)) for first, second in pairs]
    return concatenate(vectors)
