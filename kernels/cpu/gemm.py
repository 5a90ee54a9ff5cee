"""The kernel of convolutions and dense layers: a register tile of positions by channels, summed over the window."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from ...graph.formula import Formula
from ...graph.tensor import F32, I32, U8, DType, ceil_div, round_up
from ..language import Pointer, Value
from ..targets.cpu import LINE_BYTES
from ..targets.portable import InstructionSet
from .axes import UNIT_AXIS, Axis, make_axis
from .dense_tiling import iter_position_tiles
from .loop_nest import Cursor, Kernel, is_static
from .outliers import iter_outlier_groups
from .packing import WeightFormat
from .tile_epilogue import EpilogueMethod, TileEpilogue
from .totals import Totals, clear_accumulators, make_totals

MAX_UNWIDENED_TILES = 2
"""Widening low-bit weights ahead pays only if more tiles than this use them."""


class GemmTile(NamedTuple):
    """The extents of one register tile."""

    position_count: int
    block_count: int
    block_channels: int
    """The number of channels in each block, rounded up to whole vectors."""


@dataclass(frozen=True)
class Convolution(Kernel):
    """Computes one panel of output channels for a row of positions in each item.

    At each tap of the window, the kernel reads a run of contiguous inputs. The run consists of
    `accumulation_block_count` accumulation blocks, then `tail_iterations` iterations of the inner loop, and then
    `tail_inputs` inputs.
    """

    weight_format: WeightFormat
    positions: Axis
    channels: Axis
    tile_positions: int
    tile_blocks: int
    taps: tuple[Axis, ...]
    """The window's axes outside the run. Their strides for "weights" are those of one channel."""
    accumulation_block_iterations: int
    """If nonzero, the accumulators are added to totals on the stack after at most this many inner loop iterations."""
    accumulation_block_count: int
    tail_iterations: int
    tail_inputs: int
    gathered_inputs: range
    """The inputs after those of each run. They are copied side by side, and their weights follow those of the taps."""
    epilogue: Formula
    epilogue_method: EpilogueMethod
    max_unrolled_multiplies: int
    prefetch_bytes: int
    widens_ahead: bool
    adds_bias_last: bool = False
    """Whether the sums start from zero. Each addition then rounds in proportion to the products alone."""
    streams: Axis = UNIT_AXIS
    """The distant ranges of channels in which one position's tile has a block each. See `tile_streams`."""
    position_multiple: int = 1
    """A divisor of the number of positions, if that is symbolic."""
    next_panel_bits: int = 0
    """If nonzero, the inner loop prefetches the operand "next_panel", whose weights have this many bits each."""

    def emit_prologue(self, cursor: Cursor) -> tuple[Kernel, Cursor]:
        """Widen the weights once for all items, if they have the same weights."""
        if self.widens_ahead and is_static(self.positions.extent) and "weights" not in self.item_strides:
            return self._widen_panel(cursor)
        return self, cursor

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        position_count: Any = self.positions.extent
        if not self.widens_ahead:
            self._emit_panel(cursor)
        elif is_static(position_count):
            self._emit_widened_panel(cursor)
        else:
            with cursor.function.if_then(position_count > MAX_UNWIDENED_TILES * self.tile_positions) as branch:
                self._emit_widened_panel(cursor)
            with branch.otherwise():
                self._emit_panel(cursor)

    def _emit_widened_panel(self, cursor: Cursor) -> None:
        kernel, cursor = self._widen_panel(cursor)
        kernel._emit_panel(cursor)

    def _emit_panel(self, cursor: Cursor) -> None:
        block = self.weight_format.block
        for row, position_count in iter_position_tiles(
            cursor, self.positions, self.tile_positions, self.position_multiple
        ):
            start = (
                row.with_pointers(gathered=self._gather_inputs(row, position_count)) if self.gathered_inputs else row
            )
            for tile, channel_count in start.iter_tiles(self.channels, self.tile_blocks * block):
                block_count, remainder = divmod(channel_count, block)
                if block_count:
                    self._emit_tile(tile, position_count, block_count, block_count * block)
                if remainder:
                    last_block = tile.advance(self.channels, channel_count - remainder)
                    self._emit_tile(last_block, position_count, 1, remainder)

    @property
    def _gathered_length(self) -> int:
        """The number of gathered inputs for one position, padded to whole groups."""
        input_count = math.prod(tap.extent for tap in self.taps) * len(self.gathered_inputs)
        return round_up(input_count, self.weight_format.micro_kernel.group_size)

    def _gather_inputs(self, cursor: Cursor, position_count: int) -> Pointer:
        """Copy the `gathered_inputs` of every tap to the stack, for each of `position_count` positions."""
        gathered = cursor.function.alloca(cursor["input"].dtype, position_count * self._gathered_length)
        tap_count = math.prod(tap.extent for tap in self.taps)
        taps = list(cursor.iter_axes([tap.with_strides(weights=0) for tap in self.taps], unroll=tap_count))
        for position in range(position_count):
            runs = [tap["input"].cast(U8) + position * self.positions.strides["input"] for tap in taps]
            values = [run[index].cast(I32) for run in runs for index in self.gathered_inputs]
            for start in range(0, len(values), I32.itemsize):
                fields = (value << 8 * index for index, value in enumerate(values[start : start + I32.itemsize]))
                (gathered + position * self._gathered_length + start).cast(I32).store(reduce(Value.__or__, fields))
        return gathered

    def _multiply_gathered_inputs(self, cursor: Cursor, tile: GemmTile, sums: list[Value]) -> None:
        length = self._gathered_length
        weights = cursor["weights"] + (self.channels.strides["weights"] - length) * tile.block_channels
        kernel = replace(self, positions=self.positions.with_strides(input=length))
        kernel._multiply(cursor.with_pointers(input=cursor["gathered"], weights=weights), tile, sums, length)

    def _widen_panel(self, cursor: Cursor) -> tuple[Convolution, Cursor]:
        """Emit code that widens the panel's low-bit weights in scratch memory. Return a kernel and a cursor for it."""
        micro_kernel, storage = self.weight_format.micro_kernel, self.weight_format.storage
        depth = self.channels.strides["weights"] * storage.fields_per_element
        panel = cursor.function.alloca(micro_kernel.weight, round_up(self.channels.extent, micro_kernel.lanes) * depth)
        blocks = cursor.with_pointers(wide=panel).iter_tiles(
            self.channels.with_strides(wide=depth), self.weight_format.block
        )
        for block, channel_count in blocks:
            vector_count = ceil_div(channel_count, micro_kernel.lanes)
            size = vector_count * micro_kernel.lanes * storage.inputs_per_iteration
            iterations = make_axis(
                depth // storage.inputs_per_iteration, weights=size // storage.fields_per_element, wide=size
            )
            for step in block.iter_axis(iterations):
                source = storage.make_reader(step["weights"], step.pointers.get("zero_points"), vector_count)
                for start in range(0, size, storage.weights_per_register):
                    (step["wide"] + start).store((source + start).load(storage.weights_per_register))

        wide_format = self.weight_format._replace(bits=0)
        iteration_ratio = storage.inputs_per_iteration // wide_format.storage.inputs_per_iteration
        kernel = replace(
            self,
            weight_format=wide_format,
            channels=self.channels.with_strides(weights=depth),
            accumulation_block_iterations=self.accumulation_block_iterations * iteration_ratio,
            tail_iterations=self.tail_iterations * iteration_ratio,
            prefetch_bytes=0,
            widens_ahead=False,
            next_panel_bits=0 if self.taps else self.weight_format.bits,
        )
        # Without a prefetch during the multiplies, nothing would overlap the next panel's reads from memory.
        next_panel = cursor.advance(self.channels, self.channels.extent)["weights"].cast(U8)
        return kernel, cursor.with_pointers(weights=panel, next_panel=next_panel)

    def _emit_tile(self, cursor: Cursor, position_count: int, block_count: int, channel_count: int) -> None:
        micro_kernel = self.weight_format.micro_kernel
        stream_vectors = ceil_div(channel_count, micro_kernel.lanes)
        block_channels = stream_vectors * micro_kernel.lanes // block_count
        vector_count = self.streams.extent * stream_vectors
        tile = GemmTile(position_count, self.streams.extent * block_count, block_channels)

        def load_biases(position_count: int) -> list[Value]:
            starts = (cursor.advance(self.streams, stream)["bias"] for stream in range(self.streams.extent))
            rows = (micro_kernel.init_accumulators(start, position_count, stream_vectors) for start in starts)
            return [total for row in rows for total in row]

        if "scales" in cursor.pointers:
            sums_by_position = self._accumulate_scaled_blocks(cursor, tile, vector_count)
        else:
            sums = load_biases(position_count)
            if self.adds_bias_last:
                clear_accumulators(sums)
            if "outlier_starts" in cursor.pointers:
                self._accumulate_outliers(cursor, tile, sums)
            self._accumulate_window(cursor, tile, sums)
            if self.gathered_inputs:
                self._multiply_gathered_inputs(cursor, tile, sums)
            if self.adds_bias_last:
                biases = load_biases(1) * position_count
                sums = [total + bias for total, bias in zip(sums, biases)]
            sums_by_position = micro_kernel.finalize_accumulators(sums, position_count)
        positions, channels = self.positions.with_extent(position_count), self.channels.with_extent(channel_count)
        if self.streams.extent > 1:
            positions, [sums] = self.streams, sums_by_position
            sums_by_position = [sums[start : start + stream_vectors] for start in range(0, len(sums), stream_vectors)]
        epilogue = TileEpilogue(micro_kernel.isa, cursor, [positions], channels, self.epilogue, self.epilogue_method)
        for position, sums in enumerate(sums_by_position):
            epilogue.add_sums([position], sums)
        epilogue.finish()

    def _get_block(self, cursor: Cursor, tile: GemmTile, index: int) -> Cursor:
        """Return the cursor of block `index` of the `tile` at `cursor`."""
        if self.streams.extent > 1:
            return cursor.advance(self.streams, index)
        return cursor.advance(self.channels, index * tile.block_channels)

    def _multiply(self, cursor: Cursor, tile: GemmTile, sums: list[Value], input_count: int) -> None:
        """Add to `sums` the products of `input_count` contiguous inputs at each position of `tile`."""
        micro_kernel, storage = self.weight_format.micro_kernel, self.weight_format.storage
        sums_per_block = len(sums) // tile.block_count
        position_stride = self.positions.strides["input"]
        sources = [cursor["input"] + position * position_stride for position in range(tile.position_count)]
        for start in range(0, input_count * tile.block_channels * self.next_panel_bits // 8, LINE_BYTES):
            (cursor["next_panel"] + start).prefetch()
        for index in range(tile.block_count):
            block = self._get_block(cursor, tile, index)
            if self.prefetch_bytes:
                for start in range(0, storage.count_bytes(input_count * tile.block_channels), LINE_BYTES):
                    (block["weights"].cast(U8) + (self.prefetch_bytes + start)).prefetch()
            vector_count = tile.block_channels // micro_kernel.lanes
            weights = storage.make_reader(block["weights"], block.pointers.get("zero_points"), vector_count)
            block_slice = slice(index * sums_per_block, (index + 1) * sums_per_block)
            block_sums = sums[block_slice]
            micro_kernel.multiply(block_sums, sources, input_count, weights)
            sums[block_slice] = block_sums

    def _make_inner_axis(self, tile: GemmTile, iteration_count: int) -> Axis:
        storage = self.weight_format.storage
        weight_count = storage.inputs_per_iteration * tile.block_channels
        return make_axis(
            iteration_count,
            input=storage.inputs_per_iteration,
            weights=weight_count // storage.fields_per_element,
            next_panel=weight_count * self.next_panel_bits // 8,
        )

    def _accumulate_scaled_blocks(self, cursor: Cursor, tile: GemmTile, vector_count: int) -> list[list[Value]]:
        """Return the sums of each position, for weights that have a scale for each accumulation block.

        The float32 totals are on the stack, which leaves the registers to the tile.
        """
        micro_kernel, function = self.weight_format.micro_kernel, cursor.function
        isa, lanes = micro_kernel.isa, micro_kernel.lanes
        input_count = self.weight_format.storage.inputs_per_iteration
        iterations = self._make_inner_axis(tile, self.accumulation_block_iterations)
        blocks = iterations.with_step(iterations.extent, self.accumulation_block_count)
        totals = [[function.alloca(F32, lanes) for _ in range(vector_count)] for _ in range(tile.position_count)]
        totals_by_vector = list(zip(*totals))
        for vector, slots in enumerate(totals_by_vector):
            block_index, channel = divmod(vector * lanes, tile.block_channels)
            for slot in slots:
                slot.store((self._get_block(cursor, tile, block_index)["bias"] + channel).load(lanes))
        zero = function.make_constant(0, F32 if micro_kernel.activation == F32 else I32, lanes)
        for block in cursor.iter_axis(blocks.with_strides(scales=tile.block_channels)):
            sums = [zero] * (round_up(tile.position_count, micro_kernel.positions_per_step) * vector_count)
            unroll = self.max_unrolled_multiplies * micro_kernel.group_size // (len(sums) * input_count)
            for step in block.iter_axes([iterations], sums, unroll=unroll):
                self._multiply(step, tile, sums, input_count)
            subtotals_by_vector = zip(*micro_kernel.finalize_accumulators(sums, tile.position_count))
            for vector, (slots, subtotals) in enumerate(zip(totals_by_vector, subtotals_by_vector)):
                block_index, channel = divmod(vector * lanes, tile.block_channels)
                scales = self._get_block(block, tile, block_index)["scales"] + channel
                scale = isa.cast(scales.load(lanes), F32)
                for slot, subtotal in zip(slots, subtotals):
                    slot.store(isa.multiply_add(subtotal.cast(F32), scale, slot.load(lanes)))
        return [[slot.load(lanes) for slot in slots] for slots in totals]

    def _accumulate_outliers(self, cursor: Cursor, tile: GemmTile, sums: list[Value]) -> None:
        """Add to `sums` the products that the clipping of the weights has left out."""
        micro_kernel, position_stride = self.weight_format.micro_kernel, self.positions.strides["input"]
        has_whole_group = self.tail_iterations or self.accumulation_block_count
        input_count = micro_kernel.group_size if has_whole_group else min(self.tail_inputs, micro_kernel.group_size)
        sums_per_block = len(sums) // tile.block_count
        for index in range(tile.block_count):
            block = self._get_block(cursor, tile, index)
            block_slice = slice(index * sums_per_block, (index + 1) * sums_per_block)
            block_sums = sums[block_slice]
            for source, weights in iter_outlier_groups(block, self.weight_format, self.taps, block_sums):
                sources = [source + position * position_stride for position in range(tile.position_count)]
                micro_kernel.multiply(block_sums, sources, input_count, weights)
            sums[block_slice] = block_sums

    def _accumulate_window(self, cursor: Cursor, tile: GemmTile, sums: list[Value]) -> None:
        """Add to `sums` the products of all the taps of the window."""
        storage, group_size = self.weight_format.storage, self.weight_format.micro_kernel.group_size
        input_count = storage.inputs_per_iteration
        taps = [
            tap.with_strides(weights=tap.strides["weights"] * tile.block_channels // storage.fields_per_element)
            for tap in self.taps
        ]
        iterations = self._make_inner_axis(tile, self.tail_iterations)
        blocks = iterations.with_step(self.accumulation_block_iterations, self.accumulation_block_count)
        max_unrolled_groups = max(self.max_unrolled_multiplies // len(sums), 1)
        tap_unroll = 0
        if is_static(self.tail_iterations) and is_static(self.tail_inputs) and self.accumulation_block_count == 0:
            groups_per_tap = ceil_div(self.tail_iterations * input_count + self.tail_inputs, group_size)
            tap_unroll = max_unrolled_groups // groups_per_tap

        def emit_inner_loop(start: Cursor, iteration_count: int) -> None:
            unroll = max_unrolled_groups // (input_count // group_size)
            for step in start.iter_axes([iterations.with_extent(iteration_count)], sums, unroll=unroll):
                self._multiply(step, tile, sums, input_count)

        totals = make_totals(sums, get_sum_dtype(self.epilogue)) if self.accumulation_block_iterations else Totals(sums)
        has_tail = self.tail_iterations != 0 or self.tail_inputs != 0
        for tap in cursor.iter_axes(taps, sums, totals.state, unroll=tap_unroll):
            for block in tap.iter_axis(blocks, sums, totals.state):
                with totals.accumulate_block():
                    emit_inner_loop(block, self.accumulation_block_iterations)
            if has_tail:
                tail = tap.advance(blocks, self.accumulation_block_count)
                with totals.accumulate_block():
                    emit_inner_loop(tail, self.tail_iterations)
                    if self.tail_inputs != 0:
                        self._multiply_tail_inputs(tail.advance(iterations, self.tail_iterations), tile, sums)
        totals.finish()

    def _multiply_tail_inputs(self, cursor: Cursor, tile: GemmTile, sums: list[Value]) -> None:
        micro_kernel = self.weight_format.micro_kernel
        group_size = micro_kernel.group_size
        if not is_static(self.tail_inputs):  # Weights that are packed at run time come in whole groups.
            group_count = self.tail_inputs // group_size
            groups = make_axis(group_count, input=group_size, weights=group_size * tile.block_channels)
            for group in cursor.iter_axis(groups, sums):
                self._multiply(group, tile, sums, group_size)
            return
        remainder = self.tail_inputs % group_size
        grouped_count = self.tail_inputs - remainder
        if grouped_count:
            self._multiply(cursor, tile, sums, grouped_count)
        if remainder:
            has_previous_group = grouped_count or self.tail_iterations != 0 or self.accumulation_block_count != 0
            input_count = group_size if micro_kernel.overlaps_groups and has_previous_group else remainder
            offsets = make_axis(1, input=self.tail_inputs - input_count, weights=grouped_count * tile.block_channels)
            self._multiply(cursor.advance(offsets, 1), tile, sums, input_count)


def get_sum_dtype(epilogue: Formula) -> DType:
    return next(instruction.dtype for instruction in epilogue if instruction.op == "result")
