"""The two kernels of a low-bit dense layer: one divides the inputs into segments, and the other multiplies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....graph.formula import Formula
from ....graph.tensor import F32, I8, I32, round_up
from ...language import Pointer, Value
from ...targets.cpu import LINE_BYTES
from ...targets.portable import InstructionSet
from ..axes import Axis, make_axis
from ..dense_tiling import iter_position_tiles
from ..loop_nest import Cursor, Kernel
from ..tile_epilogue import EpilogueMethod, TileEpilogue
from .layout import STEP_INPUTS, LowBitLayout


@dataclass(frozen=True)
class SegmentInputs(Kernel):
    """Copies one row of inputs in each item, as int8 segments with their headers."""

    layout: LowBitLayout

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        layout, function = self.layout, cursor.function
        input_count, register_bytes = layout.segment_inputs, isa.vector_bytes
        segments = make_axis(layout.depth // input_count, input=input_count, output=layout.segment_bytes)
        for segment in cursor.iter_axis(segments):
            sums = [function.make_constant(0, I32, isa.lanes)]
            registers = make_axis(input_count // register_bytes, input=register_bytes, output=register_bytes)
            for register in segment.iter_axes([registers], sums, unroll=2):
                values = register["input"].load(register_bytes).cast(I8)
                register["output"].store(values)
                sums[0] = isa.accumulate_bytes(sums[0], values)
            input_sum = function.call_intrinsic(f"vector.reduce.add.{sums[0].type_name}", sums, I32)
            layout.micro_kernel.store_header(segment["output"] + input_count, input_sum)


class _TileTotals:
    """The totals of a tile, with one row of vectors for each position. They are in `slots`, or else in registers."""

    def __init__(self, initial: list[list[Value]], slots: list[list[Pointer]], is_in_registers: bool) -> None:
        self._slots = slots
        self._lanes = initial[0][0].lanes
        self.rows = [list(row) for row in initial] if is_in_registers else []
        """The values that each loop around `set_row` must carry."""
        for position, row in enumerate(initial):
            self.set_row(position, row)

    def get_row(self, position: int) -> list[Value]:
        if self.rows:
            return self.rows[position]
        return [slot.load(self._lanes) for slot in self._slots[position]]

    def set_row(self, position: int, totals: Sequence[Value]) -> None:
        if self.rows:
            self.rows[position][:] = totals
        else:
            self.store_row(position, totals)

    def store_row(self, position: int, totals: Sequence[Value]) -> None:
        for slot, total in zip(self._slots[position], totals):
            slot.store(total)


@dataclass(frozen=True)
class LowBitDense(Kernel):
    """Computes one panel of output channels for a strip of positions in each item.

    A subroutine computes the sums of a tile of positions for the whole panel, and the epilogue then runs on those.
    """

    layout: LowBitLayout
    positions: Axis
    """The positions of a strip. With a stride for "weights", these are the streams of a single position instead."""
    position_multiple: int
    """A divisor of the number of positions, if that is symbolic."""
    channels: Axis
    tile_positions: int
    epilogue: Formula
    epilogue_method: EpilogueMethod
    prefetch_bytes: int

    @property
    def _padded_channels(self) -> int:
        return round_up(self.channels.extent, self.layout.block_channels)

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        layout, lanes = self.layout, self.layout.micro_kernel.lanes
        padded_channels = self._padded_channels
        sums = cursor.function.alloca(cursor["bias"].dtype, self.tile_positions * padded_channels)
        channels = make_axis(padded_channels, bias=1, sums=1)
        blocks = channels.with_step(layout.block_channels, padded_channels // layout.block_channels)
        blocks = blocks.with_strides(weights=layout.stream_bytes)
        for tile, position_count in iter_position_tiles(
            cursor, self.positions, self.tile_positions, self.position_multiple
        ):
            operands = ("input", "weights", "bias", "sums")
            with tile.with_pointers(sums=sums).outline("low_bit_tile", operands) as (start, _):
                for block in start.iter_axis(blocks):
                    self._emit_block(block, position_count)
            positions = self.positions.with_extent(position_count)
            epilogue = TileEpilogue(isa, tile, [positions], self.channels, self.epilogue, self.epilogue_method)
            epilogue.store_spilled_sums(sums, padded_channels // lanes, lanes)

    def _emit_block(self, cursor: Cursor, position_count: int) -> None:
        """Write to "sums" the bias plus the products of one block of channels, for `position_count` positions."""
        layout, micro_kernel = self.layout, self.layout.micro_kernel
        lanes, vectors = micro_kernel.lanes, range(micro_kernel.block_vectors)
        biases = self._load_rows(
            cursor, "bias", position_count, lambda bias: [(bias + vector * lanes).load(lanes) for vector in vectors]
        )
        slots = [
            [cursor["sums"] + position * self._padded_channels + vector * lanes for vector in vectors]
            for position in range(position_count)
        ]
        if layout.scale_dtype is not None:
            self._accumulate_scaled_blocks(cursor, biases, slots)
            return
        totals = _TileTotals(biases, slots, self._can_hold_totals(position_count))
        self._accumulate_segments(cursor, totals, position_count)
        for position, row in enumerate(totals.rows):
            totals.store_row(position, row)

    def _accumulate_scaled_blocks(self, cursor: Cursor, biases: list[list[Value]], slots: list[list[Pointer]]) -> None:
        """Write to `slots` the `biases` plus the float32 sum of each scale block times its scale."""
        layout, micro_kernel, position_count = self.layout, self.layout.micro_kernel, len(slots)
        segment_count = layout.block_inputs // layout.segment_inputs
        factors = [1] * micro_kernel.block_vectors
        if segment_count == 1:
            factors = micro_kernel.list_float_factors(layout.block_inputs)
        is_in_registers = segment_count == 1 and self._can_hold_totals(position_count)
        initial = [_scale_vectors(row, factors) for row in biases]
        totals = _TileTotals(initial, slots, is_in_registers)
        weight_bytes = layout.count_weight_bytes(layout.block_inputs)
        blocks = make_axis(
            layout.depth // layout.block_inputs,
            input=segment_count * layout.segment_bytes,
            weights=weight_bytes + layout.scale_bytes,
        )
        for block in cursor.iter_axis(blocks, *totals.rows):
            if segment_count == 1:
                rows = self._multiply_segment(block, position_count)
                subtotal_rows = (micro_kernel.convert_to_floats(row, layout.block_inputs) for row in rows)
            else:
                integers = self._sum_scale_block(block, position_count)
                subtotal_rows = ([total.cast(F32) for total in integers.get_row(row)] for row in range(position_count))
            scales = self._load_rows(
                block, "weights", position_count, lambda weights: layout.load_scales(weights + weight_bytes)
            )
            for position, subtotals in enumerate(subtotal_rows):
                operands = zip(subtotals, scales[position], totals.get_row(position))
                totals.set_row(position, [micro_kernel.isa.multiply_add(*operand) for operand in operands])
        if is_in_registers or max(factors) > 1:
            for position in range(position_count):
                totals.store_row(position, _scale_vectors(totals.get_row(position), [1 / factor for factor in factors]))

    def _sum_scale_block(self, cursor: Cursor, position_count: int) -> _TileTotals:
        """Return the int32 sums of a scale block that has several segments."""
        micro_kernel, function = self.layout.micro_kernel, cursor.function
        zeros = [function.make_constant(0, I32, micro_kernel.lanes)] * micro_kernel.block_vectors
        slots = [[function.alloca(I32, micro_kernel.lanes) for _ in zeros] for _ in range(position_count)]
        totals = _TileTotals([zeros] * position_count, slots, self._can_hold_totals(position_count))
        self._accumulate_segments(cursor, totals, position_count)
        return totals

    def _accumulate_segments(self, cursor: Cursor, totals: _TileTotals, position_count: int) -> None:
        """Add to the int32 `totals` the products of the `block_inputs` inputs at `cursor`."""
        layout = self.layout
        segments = make_axis(
            layout.block_inputs // layout.segment_inputs,
            input=layout.segment_bytes,
            weights=layout.count_weight_bytes(layout.segment_inputs),
        )
        for segment in cursor.iter_axis(segments, *totals.rows):
            for position, sums in enumerate(self._multiply_segment(segment, position_count)):
                pairs = zip(totals.get_row(position), layout.micro_kernel.convert_to_integers(sums))
                totals.set_row(position, [total + subtotal for total, subtotal in pairs])

    def _multiply_segment(self, cursor: Cursor, position_count: int) -> list[list[Value]]:
        """Return the accumulators of each position after the segment at `cursor`."""
        layout, micro_kernel = self.layout, self.layout.micro_kernel
        offsets = [position * self.positions.strides["input"] for position in range(position_count)]
        headers = (cursor["input"] + offset + layout.segment_inputs for offset in offsets)
        sums = [total for header in headers for total in micro_kernel.load_header(header)]
        step_bytes = layout.count_weight_bytes(STEP_INPUTS)
        steps = make_axis(layout.segment_inputs // STEP_INPUTS, input=STEP_INPUTS, weights=step_bytes)
        stream_stride = self.positions.strides["weights"]
        stream_count = position_count if stream_stride else 1
        sums_per_stream = len(sums) // stream_count
        for step in cursor.iter_axis(steps, sums):
            for stream in range(stream_count):
                weights = (step["weights"] + stream * stream_stride).make_opaque()
                inputs = step["input"].make_opaque()
                for start in range(0, step_bytes + layout.scale_bytes, LINE_BYTES):
                    (weights + self.prefetch_bytes + start).prefetch()
                stream_slice = slice(stream * sums_per_stream, (stream + 1) * sums_per_stream)
                stream_sums = sums[stream_slice]
                sources = [inputs + offset for offset in offsets[: position_count // stream_count]]
                micro_kernel.multiply(stream_sums, sources, STEP_INPUTS, weights)
                sums[stream_slice] = stream_sums
        return micro_kernel.finalize_accumulators(sums, position_count)

    def _load_rows(
        self, cursor: Cursor, operand: str, position_count: int, load: Callable[[Pointer], list[Value]]
    ) -> list[list[Value]]:
        """Return `load` of `operand` at each position. It is called once if the positions share the operand."""
        stride = self.positions.strides[operand]
        if not stride:
            return [load(cursor[operand])] * position_count
        return [load(cursor[operand] + position * stride) for position in range(position_count)]

    def _can_hold_totals(self, position_count: int) -> bool:
        """Return whether the totals of `position_count` positions fit in registers beside the accumulators."""
        micro_kernel = self.layout.micro_kernel
        if self.layout.segment_inputs == self.layout.depth:  # No total is live during the only segment.
            return False
        vector_count = micro_kernel.block_vectors
        registers_per_position = 2 * vector_count + (micro_kernel.groups_per_load > 1)
        register_count = position_count * registers_per_position + vector_count + micro_kernel.temporary_count
        return register_count <= micro_kernel.isa.register_count


def _scale_vectors(vectors: Sequence[Value], factors: Sequence[float]) -> list[Value]:
    return [vector if factor == 1 else vector * factor for vector, factor in zip(vectors, factors)]
