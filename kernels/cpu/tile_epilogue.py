"""Applies a convolution's epilogue to the accumulators of a tile, and stores the results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...graph.formula import Formula
from ..language import Pointer, Value, concatenate
from ..targets.portable import InstructionSet
from .axes import Axis, make_nested_axes
from .loop_nest import Cursor
from .vector_emitter import VectorEmitter


class EpilogueMethod(NamedTuple):
    """How the epilogue of a tile is evaluated."""

    is_deferred: bool
    """Whether a tile of several positions spills its sums to the stack, and runs the epilogue as a separate loop."""
    vector_count: int
    """The number of accumulators that go through the epilogue together."""
    lookup_registers: int = 1
    """The registers of indices that a tile collects for one table lookup. They share the loads of the table."""


class _PendingLookup(NamedTuple):
    """Some sums of one position, whose epilogue has been emitted up to the `indices` of its first table lookup."""

    emitter: VectorEmitter
    sums: Value
    indices: Value


class _SpilledSums(NamedTuple):
    """The sums of a tile on the stack, with `vector_count` vectors of `lanes` lanes for each position."""

    start: Pointer
    vector_count: int
    lanes: int


class TileEpilogue:
    """Emits the epilogue of the tile at `cursor`. Call `add_sums` for each position, and then `finish`.

    `position_axes` and `channels` have the tile's extents.
    """

    def __init__(
        self,
        isa: InstructionSet,
        cursor: Cursor,
        position_axes: Sequence[Axis],
        channels: Axis,
        epilogue: Formula,
        method: EpilogueMethod,
    ) -> None:
        self._isa = isa
        self._cursor = cursor
        self._position_axes = position_axes
        self._channels = channels
        self._epilogue = epilogue
        self._method = method
        self._spilled: _SpilledSums | None = None
        self._lookup_index = next((index for index, step in enumerate(epilogue) if step.op == "lookup"), 0)
        """The index of the first lookup in the epilogue, or 0 if there is none."""
        self._pending_by_lanes: dict[int, list[_PendingLookup]] = {}

    def add_sums(self, position: Sequence[int], sums: Sequence[Value]) -> None:
        """Store or spill `sums`, the accumulators of all the tile's channels at the index `position`."""
        cursor, flat_index = self._cursor, 0
        for axis, index in zip(self._position_axes, position):
            cursor = cursor.advance(axis, index)
            flat_index = flat_index * axis.extent + index
        position_count = math.prod(axis.extent for axis in self._position_axes)
        if position_count == 1 or not self._method.is_deferred:
            self._store_position(cursor, sums)
            return
        lanes = sums[0].lanes
        if self._spilled is None:
            start = cursor.function.alloca(sums[0].dtype, position_count * len(sums) * lanes)
            self._spilled = _SpilledSums(start, len(sums), lanes)
        for vector_index, total in enumerate(sums, flat_index * len(sums)):
            (self._spilled.start + vector_index * lanes).store(total)

    def finish(self) -> None:
        """Emit the rest of the epilogue, for the sums that are spilled or that wait for a table lookup."""
        for lanes in list(self._pending_by_lanes):
            self._finish_lookups(lanes)
        if self._spilled is not None:
            self.store_spilled_sums(*self._spilled)

    def store_spilled_sums(self, start: Pointer, vector_count: int, lanes: int) -> None:
        """Emit the epilogue's loop for sums at `start`, with `vector_count` vectors of `lanes` lanes per position."""
        position_axes = make_nested_axes(self._position_axes, "sums", vector_count * lanes)
        inner_axis, *outer_axes = sorted(position_axes, key=lambda axis: axis.extent, reverse=True)
        channel_vectors = math.gcd(vector_count, self._method.vector_count)
        channels = self._channels.with_strides(sums=1)
        for block, channel_count in self._cursor.with_pointers(sums=start).iter_tiles(
            channels, channel_vectors * lanes
        ):
            for row in block.iter_axes(outer_axes):
                for first, position_count in row.iter_tiles(inner_axis, self._method.vector_count // channel_vectors):
                    emitters = [
                        VectorEmitter(self._isa, first.advance(inner_axis, index), channels, channel_count)
                        for index in range(position_count)
                    ]
                    self._store_positions(emitters, inner_axis, channel_vectors * lanes)

    def _store_position(self, cursor: Cursor, sums: Sequence[Value]) -> None:
        lanes, channels = sums[0].lanes, self._channels
        first = 0
        while first < len(sums):
            vector_count = min(self._method.vector_count, 1 << (len(sums) - first).bit_length() - 1)
            channel_count = min(channels.extent - first * lanes, vector_count * lanes)
            emitter = VectorEmitter(self._isa, cursor.advance(channels, first * lanes), channels, channel_count)
            result = concatenate(sums[first : first + vector_count]).resize(emitter.lanes)
            if self._lookup_index:
                self._start_lookup(emitter, result)
            else:
                emitter.store(emitter.evaluate(self._epilogue, result))
            first += vector_count

    def _start_lookup(self, emitter: VectorEmitter, sums: Value) -> None:
        """Emit the epilogue up to its first lookup, and finish it once there are enough indices."""
        [operand_index] = self._epilogue[self._lookup_index].args
        pending = self._pending_by_lanes.setdefault(emitter.lanes, [])
        pending.append(_PendingLookup(emitter, sums, emitter.evaluate(self._epilogue[: operand_index + 1], sums)))
        if len(pending) * emitter.lanes >= self._method.lookup_registers * self._isa.vector_bytes:
            self._finish_lookups(emitter.lanes)

    def _finish_lookups(self, lanes: int) -> None:
        """Look up the pending indices that have `lanes` lanes together, and emit the rest of their epilogues."""
        pending, lookup = self._pending_by_lanes.pop(lanes), self._epilogue[self._lookup_index]
        entries = self._isa.lookup(self._cursor[lookup.params[0]], concatenate([item.indices for item in pending]))
        for (emitter, sums, indices), values in zip(pending, entries.split(lanes)):
            precomputed = {lookup.args[0]: indices, self._lookup_index: values}
            emitter.store(emitter.evaluate(self._epilogue, sums, precomputed))

    def _store_positions(self, emitters: list[VectorEmitter], position_axis: Axis, spilled_lanes: int) -> None:
        """Evaluate the epilogue for all `emitters` as one long vector. Each does its own loads and its own store."""
        formula, lanes = self._epilogue, emitters[0].lanes
        sums = [emitter.cursor["sums"].load(spilled_lanes).resize(lanes) for emitter in emitters]
        varying_operands = {*position_axis.strides, *self._channels.strides}
        loads = {
            index: concatenate(
                [emitter.evaluate(formula[: index + 1], total) for emitter, total in zip(emitters, sums)]
            )
            for index, instruction in enumerate(formula)
            if instruction.op == "take" or (instruction.op == "load" and instruction.params[0] in varying_operands)
        }
        values = replace(emitters[0], count=lanes * len(emitters)).evaluate(formula, concatenate(sums), loads)
        for emitter, value in zip(emitters, values.split(lanes)):
            emitter.store(value)
