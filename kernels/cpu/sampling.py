"""Kernels that read a camera frame: a bilinear resize with color conversion, and a copy from any strides.

Both gather bytes from a row by tables, so one kernel serves every channel order and every crop. Each 16 bytes of a
vector come from a few 16-byte windows of the row: one table has the windows' offsets, and another has their shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from ...graph.tensor import BYTES, F32, I16, I32, U8, Array, DType
from ..language import Pointer, Value, concatenate
from ..targets.cpu import LINE_BYTES
from ..targets.portable import SHUFFLE_BYTES, SHUFFLE_ZERO, InstructionSet
from .axes import Axis, make_axis
from .loop_nest import Cursor, Kernel

FIXED_POINT_ONE = 2**15
"""Interpolation weights are 16-bit fractions of this."""
_ROW_ENTRY_WORDS = 7
"""An entry of the table "rows" of `Resample` has two offsets for each of three planes, and a weight."""
_GRAY_WEIGHTS = (0.299, 0.587, 0.114)
PixelLayout = Literal["in order", "interleaved", "planar", "gray"]
"""With "in order", a tile's three vectors hold the output's elements in memory order.

Otherwise each holds one channel, and the name says how the channels are stored.
"""


class ShuffleWindows(NamedTuple):
    """The tables by which a kernel gathers the bytes of each tile."""

    counts: tuple[int, ...]
    """The number of windows for each vector of a tile."""
    starts: Array
    """The int32 offsets of the windows, of shape [tiles, windows, 16-byte blocks of a vector]."""
    shuffles: Array
    """The shuffle masks, of shape [tiles, windows, vector bytes]."""


def plan_shuffle_windows(byte_offsets: Array, row_lengths: Sequence[int]) -> ShuffleWindows:
    """Cover `byte_offsets` [tiles, vectors, vector bytes] with windows that stay within each vector's row length."""
    tile_count = len(byte_offsets)
    counts, starts, shuffles = [], [], []
    for vector_index, row_length in enumerate(row_lengths):
        offsets = byte_offsets[:, vector_index].reshape(tile_count, -1, SHUFFLE_BYTES)
        is_uncovered = np.ones(offsets.shape, bool)
        count = 0
        while is_uncovered.any():
            start = np.where(is_uncovered, offsets, row_length).min(-1).clip(None, row_length - SHUFFLE_BYTES)
            is_inside = is_uncovered & (offsets < start[..., None] + SHUFFLE_BYTES)
            starts.append(start)
            shuffles.append(np.where(is_inside, offsets - start[..., None], SHUFFLE_ZERO).reshape(tile_count, -1))
            is_uncovered &= ~is_inside
            count += 1
        counts.append(count)
    return ShuffleWindows(tuple(counts), np.stack(starts, 1).astype(I32), np.stack(shuffles, 1).astype(U8))


@dataclass(frozen=True)
class _ByteGatherKernel(Kernel):
    """Computes one output row of `width` elements in each item. "rows" has the offsets of its source rows."""

    window_counts: tuple[int, ...]
    width: int

    def _iter_tiles(
        self, isa: InstructionSet, cursor: Cursor, tile_size: int, **tile_strides: int
    ) -> Iterator[tuple[Cursor, int]]:
        """Emit the loop over a row's tiles, and yield each one's cursor and size."""
        shuffle_bytes = sum(self.window_counts) * isa.vector_bytes
        axis = make_axis(
            self.width // tile_size, starts=shuffle_bytes // SHUFFLE_BYTES, shuffles=shuffle_bytes, **tile_strides
        )
        for tile in cursor.iter_axis(axis):
            yield tile, tile_size
        if remainder := self.width % tile_size:
            yield cursor.advance(axis, axis.extent), remainder

    def _gather(self, isa: InstructionSet, tile: Cursor, vector_index: int, rows: Sequence[Pointer]) -> list[Value]:
        """Return vector number `vector_index` of `tile` from each of `rows`."""
        block_count = isa.vector_bytes // SHUFFLE_BYTES
        first_window = sum(self.window_counts[:vector_index])
        by_window = []
        for window in range(first_window, first_window + self.window_counts[vector_index]):
            starts = [tile["starts"][window * block_count + block] for block in range(block_count)]
            shuffle = (tile["shuffles"] + window * isa.vector_bytes).load(isa.vector_bytes)
            by_window.append([isa.shuffle_bytes([row + start for start in starts], shuffle) for row in rows])
        return [reduce(Value.__or__, row_parts) for row_parts in zip(*by_window)]


@dataclass(frozen=True)
class PickBytes(_ByteGatherKernel):
    """Copies the bytes of a strided row to a dense row."""

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        row = cursor["frame"] + cursor["rows"][0]
        for tile, count in self._iter_tiles(isa, cursor, isa.vector_bytes, output=isa.vector_bytes):
            isa.store(tile["output"], self._gather(isa, tile, 0, [row])[0], count)


class ColorConversion(NamedTuple):
    """A conversion from YUV: channel c is `luma_gain * (Y - black) + dot(chroma[c], (U - 128, V - 128))`."""

    black: int
    luma_gain: float
    chroma: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Resample(_ByteGatherKernel):
    """A bilinear resize. Each 16-bit lane gathers a pixel's byte and its right neighbor's, from each of two rows.

    Colors are converted and clamped at all four corners before they are blended, as if the whole frame had been
    converted. The table "rows" has one entry more than there are output rows, for the prefetch of the next row.
    """

    color_conversion: ColorConversion | None
    layout: PixelLayout
    channel_stride: int
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    """A channel's value from 0 to 255 is stored as `value * scale + offset`."""
    line_counts: tuple[int, ...]
    """For each plane, the number of cache lines of a row that one tile covers."""

    @property
    def _fraction_bits(self) -> int:
        return 5 if self.color_conversion else 6

    def _count_tile_weights(self, isa: InstructionSet) -> int:
        return isa.vector_bytes // 2 * (3 if self.layout == "in order" else 1)

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        lanes = isa.vector_bytes // 2
        rows, next_rows, vertical_weight = self._load_row_table(isa, cursor)
        output_stride = lanes * (1 if self.layout in ("planar", "gray") else 3)
        tiles = self._iter_tiles(isa, cursor, lanes, output=output_stride, weights=self._count_tile_weights(isa))
        for tile, count in tiles:
            # A resize skips rows, and each row is too short for the hardware prefetcher.
            for plane, (row_pair, line_count) in enumerate(zip(next_rows, self.line_counts)):
                start = tile["starts"][sum(self.window_counts[:plane]) * isa.vector_bytes // SHUFFLE_BYTES]
                for row, line in product([row + start for row in row_pair], range(line_count)):
                    (row + line * LINE_BYTES).prefetch()
            pairs = (self._gather(isa, tile, index, rows[index % len(rows)]) for index in range(3))
            self._store(isa, tile["output"], self._interpolate(isa, pairs, tile["weights"], vertical_weight), count)

    def _load_row_table(
        self, isa: InstructionSet, cursor: Cursor
    ) -> tuple[list[list[Pointer]], list[list[Pointer]], Value]:
        """Return each plane's two source rows, those of the next output row, and the lower row's weight."""
        planes = range(3 if self.color_conversion else 1)
        rows, next_rows = (
            [[cursor["frame"] + entry[2 * plane + side] for side in (0, 1)] for plane in planes]
            for entry in (cursor["rows"], cursor["rows"] + _ROW_ENTRY_WORDS)
        )
        return rows, next_rows, cursor["rows"][_ROW_ENTRY_WORDS - 1].cast(I16).splat(isa.vector_bytes // 2)

    def _interpolate(
        self, isa: InstructionSet, pairs: Iterator[list[Value]], weights: Pointer, vertical_weight: Value
    ) -> list[Value]:
        """Return a tile's three vectors in fixed point. `pairs` has the gathered top and bottom rows of each."""
        lanes = vertical_weight.lanes
        if self.color_conversion:
            corners = self._convert_colors(isa, *pairs)
        else:
            corners = ([isa.split_base_and_delta(row) for row in rows] for rows in pairs)
        results = []
        for index, rows in enumerate(corners):
            horizontal_weight = (weights + (lanes * index if self.layout == "in order" else 0)).load(lanes)
            top, bottom = (left + isa.multiply_by_fraction(delta, horizontal_weight) for left, delta in rows)
            results.append(top + isa.multiply_by_fraction(bottom - top, vertical_weight))
        return results

    def _convert_colors(
        self, isa: InstructionSet, luma: list[Value], *chroma: list[Value]
    ) -> Iterator[list[tuple[Value, Value]]]:
        """Yield for each channel its top and bottom rows, each as the left corner and the difference to the right."""
        assert self.color_conversion
        black, luma_gain, chroma_factors = self.color_conversion
        luma_pairs = [pair.call_intrinsic("usub.sat", black).bitcast(I16) for pair in luma]
        luma_corners = [
            _multiply_by_constant(isa, corner & 0xFF << 7, luma_gain / 4)
            for pair in luma_pairs
            for corner in (pair << 7, pair >> 1)
        ]
        signed_pairs = [[(pair ^ 0x80).bitcast(I16) for pair in pairs] for pairs in chroma]
        chroma_corners = [[corner for pair in pairs for corner in (pair << 8, pair & -256)] for pairs in signed_pairs]
        for factors in chroma_factors:
            values = luma_corners
            for factor, corners in zip(factors, chroma_corners):
                if factor:
                    terms = (_multiply_by_constant(isa, corner, factor / 8) for corner in corners)
                    values = [value + term for value, term in zip(values, terms)]
            values = [isa.minimum(isa.maximum(value, 0), 255 << self._fraction_bits) for value in values]
            yield [(left, right - left) for left, right in (values[:2], values[2:])]

    def _store(self, isa: InstructionSet, target: Pointer, vectors: list[Value], pixel_count: int) -> None:
        lanes = vectors[0].lanes
        if self.layout == "gray":
            terms = (_multiply_by_constant(isa, vector, weight) for vector, weight in zip(vectors, _GRAY_WEIGHTS))
            vectors = [reduce(Value.__add__, terms)]
        for index, vector in enumerate(vectors):
            channels = [(index * lanes + lane) % 3 if self.layout == "in order" else index for lane in range(lanes)]
            vectors[index] = self._normalize(isa, vector, channels, target.dtype)
        if self.layout == "interleaved":
            is_whole = pixel_count == lanes
            mask = [min(lane // 3, lanes - 1) + lane % 3 * lanes for lane in range(lanes * (3 if is_whole else 4))]
            interleaved = concatenate(vectors[:2]).shuffle(mask, vectors[2].resize(2 * lanes))
            if is_whole:
                target.store(interleaved)
            else:
                isa.store(target, interleaved, 3 * pixel_count)
            return
        for index, vector in enumerate(vectors):
            if self.layout == "in order":
                isa.store(target + index * lanes, vector, min(max(3 * pixel_count - index * lanes, 0), lanes))
            else:
                isa.store(target + index * self.channel_stride, vector, pixel_count)

    def _normalize(self, isa: InstructionSet, vector: Value, channels: list[int], dtype: DType) -> Value:
        """Scale and offset the fixed-point `vector`, whose lanes belong to `channels`, and convert it to `dtype`."""
        unit, function = 2.0**-self._fraction_bits, vector.function
        if dtype in BYTES and set(zip(self.scales, self.offsets)) == {(1, 0 if dtype == U8 else -128)}:
            return (_multiply_by_constant(isa, vector, unit).cast(U8) ^ (0 if dtype == U8 else 0x80)).bitcast(dtype)
        scales = function.make_constant([self.scales[channel] * unit for channel in channels], F32)
        offsets = function.make_constant([self.offsets[channel] for channel in channels], F32)
        real = isa.multiply_add(vector.cast(I32).cast(F32), scales, offsets)
        return isa.cast(real, dtype) if dtype.kind == "f" else isa.quantize(real, dtype, 0, False)


@dataclass(frozen=True)
class DynamicResample(Resample):
    """A `Resample` that reads its loop counts at run time, so one program serves every source and target area.

    Its one item is the whole target. "counts" holds the row count, the tile count, each vector's window count and each
    plane's cache line count; the fields `window_counts` and `line_counts` are empty. Every tile has `width` pixels and
    starts at its entry in "tile_offsets", so the last tile may overlap the previous one.
    """

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        row_count, tile_count, *counts = (cursor["counts"][index] for index in range(8 if self.color_conversion else 6))
        window_counts, line_counts = counts[:3], counts[3:]
        for row in cursor.iter_axis(Axis(row_count, self.item_strides), may_be_empty=False):  # type: ignore[arg-type]
            rows, next_rows, vertical_weight = self._load_row_table(isa, row)
            tables = [cursor[name] for name in ("starts", "shuffles", "weights", "tile_offsets")]
            for _ in cursor.function.repeat_times(tile_count, tables):
                *windows, weights, tile_offset = tables
                vectors = []
                for index, window_count in enumerate(window_counts):
                    if index < len(line_counts):
                        _prefetch_lines([source + windows[0][0] for source in next_rows[index]], line_counts[index])
                    vectors.append(_gather_windows(isa, windows, window_count, rows[index % len(rows)]))
                results = self._interpolate(isa, iter(vectors), weights, vertical_weight)
                self._store(isa, row["output"] + tile_offset[0], results, self.width)
                tables[:] = [*windows, weights + self._count_tile_weights(isa), tile_offset + 1]


def _prefetch_lines(addresses: list[Pointer], line_count: Value) -> None:
    def prefetch_next_line() -> None:
        for address in addresses:
            address.prefetch()
        addresses[:] = [address + LINE_BYTES for address in addresses]

    prefetch_next_line()
    for _ in line_count.function.repeat_times(line_count - 1, addresses, may_be_empty=True):
        prefetch_next_line()


def _gather_windows(isa: InstructionSet, tables: list[Pointer], count: Value, rows: Sequence[Pointer]) -> list[Value]:
    """Return one vector for each of `rows`, and advance `tables` (starts and shuffles) past its `count` windows."""
    block_count = isa.vector_bytes // SHUFFLE_BYTES

    def shuffle_window() -> list[Value]:
        starts = [tables[0][block] for block in range(block_count)]
        shuffle = tables[1].load(isa.vector_bytes)
        tables[:] = [tables[0] + block_count, tables[1] + isa.vector_bytes]
        return [isa.shuffle_bytes([row + start for start in starts], shuffle) for row in rows]

    vectors = shuffle_window()
    for _ in count.function.repeat_times(count - 1, vectors, tables, may_be_empty=True):
        vectors[:] = map(Value.__or__, vectors, shuffle_window())
    return vectors


def _multiply_by_constant(isa: InstructionSet, vector: Value, fraction: float) -> Value:
    return isa.multiply_by_fraction(vector, vector.constant_like(round(fraction * FIXED_POINT_ONE)))
