"""Depthwise convolutions: an unrolled tile of outputs that loads each of its inputs once, column by column.

If the micro-kernel sums groups of products, a group is several rows of one column. Interleaving those rows costs
shuffles, which all the outputs that read the column then share.

The fastest 8-bit micro-kernels are exact only for small enough weights. Weights with one scale for the whole tensor
have only a few large values, so the tiles of channels that have one branch to a general micro-kernel.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ...graph import layers
from ...graph.formula import Formula
from ...graph.tensor import I16, I32, U8, Array, Tensor, ceil_div, get_limits
from ..language import Value, round_up_to_power_of_two
from ..targets.micro_kernels import MicroKernel
from ..targets.portable import InstructionSet
from ..view import View
from .axes import Axis, get_static_extent, make_axes, tile_axis
from .convolution_operands import (
    bind_convolution_operands,
    compute_initial_accumulators,
    pad_to_multiple,
    subtract_weight_zero_point,
)
from .loop_nest import Cursor, Kernel, Stage, make_launch
from .tile_epilogue import EpilogueMethod, TileEpilogue

TapPattern = tuple[int | None, ...]
"""For each input row of a group, the window row that multiplies it, or None."""


@dataclass(frozen=True)
class WindowAxis:
    """The extents of a tile and of the window along one spatial axis."""

    output_count: int
    window_size: int
    stride: int
    dilation: int

    @cached_property
    def input_uses(self) -> dict[int, dict[int, int]]:
        """A map from each input that the tile reads, in ascending order, to the outputs that use it and their taps."""
        uses: dict[int, dict[int, int]] = {}
        for output, tap in product(range(self.output_count), range(self.window_size)):
            uses.setdefault(output * self.stride + tap * self.dilation, {})[output] = tap
        return dict(sorted(uses.items()))

    @property
    def max_live_outputs(self) -> int:
        """The largest number of outputs that are partly summed at the same time."""
        return min(self.output_count, (self.window_size - 1) * self.dilation // self.stride + 1)

    def compute_input_groups(self, group_size: int) -> dict[tuple[int, ...], dict[int, TapPattern]]:
        """Return groups of `group_size` inputs, each with a map from the outputs that use it to their patterns.

        A short last group is padded by repeating its last input.
        """
        inputs, groups = list(self.input_uses), {}
        for start in range(0, len(inputs), group_size):
            members = inputs[start : start + group_size]
            padding = group_size - len(members)
            outputs = sorted({output for member in members for output in self.input_uses[member]})
            groups[(*members, *members[-1:] * padding)] = {
                output: (*(self.input_uses[member].get(output) for member in members), *[None] * padding)
                for output in outputs
            }
        return groups

    def list_patterns(self, group_size: int) -> list[TapPattern]:
        """Return the distinct patterns of `compute_input_groups`, in the order of their first use."""
        groups = self.compute_input_groups(group_size).values()
        return list(dict.fromkeys(pattern for patterns in groups for pattern in patterns.values()))


class DepthwiseTile(NamedTuple):
    """The extents of a tile of outputs."""

    row_count: int
    column_count: int
    vector_count: int


class DepthwiseMethod(NamedTuple):
    """The method of a `Depthwise` layer."""

    micro_kernel: MicroKernel
    tile: DepthwiseTile
    splits_rows: bool
    """Whether an item is one tile of columns, and not whole rows."""
    epilogue: EpilogueMethod
    resident_tiles: tuple[DepthwiseTile, ...] = ()
    """The whole and partial tiles whose weights stay in registers. Others reload them for each output column."""
    fallback: MicroKernel | None = None
    """The micro-kernel for the channels that `find_exact_channels` rejects for `micro_kernel`, if there are any."""
    channel_splits: int = 1
    """The number of items that divide the channels. Each has whole tiles of them."""

    @property
    def name(self) -> str:
        return "unrolled depthwise"

    def __str__(self) -> str:
        channel_count = self.tile.vector_count * self.micro_kernel.lanes
        return f"{self.name} {self.tile.row_count}x{self.tile.column_count}x{channel_count} {self.micro_kernel}"


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Computes all the channels of `rows` by `columns` outputs in each item. `rows` is one tile high."""

    micro_kernel: MicroKernel
    rows: Axis
    columns: Axis
    channels: Axis
    vertical: WindowAxis
    horizontal: WindowAxis
    tile_vectors: int
    resident_tiles: tuple[DepthwiseTile, ...]
    input_strides: tuple[int, ...]
    plane_count: int
    """See `split_weight_planes`."""
    epilogue: Formula
    epilogue_method: EpilogueMethod
    fallback: MicroKernel | None
    """The micro-kernel for the tiles of channels whose operand "is_exact" is zero."""
    fallback_plane_count: int

    def emit(self, isa: InstructionSet, cursor: Cursor) -> None:
        for strip, column_count in cursor.iter_tiles(self.columns, self.horizontal.output_count):
            for tile, channel_count in strip.iter_tiles(self.channels, self.tile_vectors * self.micro_kernel.lanes):
                horizontal = replace(self.horizontal, output_count=column_count)
                if not self.fallback:
                    self._emit_tile(tile, horizontal, channel_count)
                    continue
                with cursor.function.if_then(tile["is_exact"].load().equals(0), is_unlikely=True) as branch:
                    self._emit_fallback_tile(tile, column_count, channel_count)
                with branch.otherwise():
                    self._emit_tile(tile, horizontal, channel_count)

    def _emit_fallback_tile(self, cursor: Cursor, column_count: int, channel_count: int) -> None:
        """Emit a tile as a loop over single outputs, which keeps the rarely run code small."""
        assert self.fallback
        kernel = replace(
            self,
            micro_kernel=self.fallback,
            rows=self.rows.with_extent(1),
            vertical=replace(self.vertical, output_count=1),
            resident_tiles=(),
            plane_count=self.fallback_plane_count,
        )
        start = cursor.with_pointers(weights=cursor["fallback_weights"])
        for output in start.iter_axes([self.rows, self.columns.with_extent(column_count)]):
            kernel._emit_tile(output, replace(self.horizontal, output_count=1), channel_count)

    def _emit_tile(self, cursor: Cursor, horizontal: WindowAxis, channel_count: int) -> None:
        micro_kernel, isa = self.micro_kernel, self.micro_kernel.isa
        vector_count = ceil_div(channel_count, micro_kernel.lanes)
        output_rows = range(self.vertical.output_count)
        groups = self.vertical.compute_input_groups(micro_kernel.group_size)
        patterns = self.vertical.list_patterns(micro_kernel.group_size)
        row_stride, column_stride = self.input_strides

        @cache
        def load_weights(vector: int, pattern: TapPattern, tap: int, plane: int) -> Value:
            pattern_index = vector * len(patterns) + patterns.index(pattern)
            index = (pattern_index * horizontal.window_size + tap) * self.plane_count + plane
            return micro_kernel.load_weights(cursor["weights"] + index * micro_kernel.lanes * micro_kernel.group_size)

        @cache
        def load_inputs(column: int, rows: tuple[int, ...]) -> list[Value]:
            lanes = round_up_to_power_of_two(vector_count) * micro_kernel.lanes
            start = cursor["input"] + column * column_stride
            loaded = {row: isa.load(start + row * row_stride, channel_count, lanes) for row in dict.fromkeys(rows)}
            return micro_kernel.interleave([loaded[row] for row in rows])

        @cache
        def load_bias() -> list[Value]:
            return micro_kernel.init_accumulators(cursor["bias"], 1, vector_count)

        def accumulate_column(outputs: list[list[_PartialSum]], input_column: int, tap: int) -> None:
            """Add the products of `input_column` and window column `tap` to `outputs`, indexed by [row][vector]."""
            is_last_column = tap == horizontal.window_size - 1
            for input_rows, vector, plane in product(groups, range(vector_count), range(self.plane_count)):
                for row, pattern in groups[input_rows].items():
                    output = outputs[row][vector]
                    inputs = load_inputs(input_column, input_rows)[vector]
                    is_last = is_last_column and self.vertical.window_size - 1 in pattern
                    output.add_product(inputs, load_weights(vector, pattern, tap, plane), is_last)
            isa.pin([value for row_outputs in outputs for output in row_outputs for value in output.live_values])

        is_resident = DepthwiseTile(len(output_rows), horizontal.output_count, vector_count) in self.resident_tiles
        position_axes = [self.rows, self.columns.with_extent(horizontal.output_count)]
        channels = self.channels.with_extent(channel_count)
        epilogue = TileEpilogue(isa, cursor, position_axes, channels, self.epilogue, self.epilogue_method)
        outputs_by_column: dict[int, list[list[_PartialSum]]] = {}
        for input_column, uses in horizontal.input_uses.items():
            for column, tap in uses.items():
                if not is_resident:
                    load_weights.cache_clear()
                if tap == 0:
                    outputs_by_column[column] = []
                    for _ in output_rows:
                        if micro_kernel.terms_per_step == 1:  # The multiply-add then overwrites its accumulator.
                            load_bias.cache_clear()
                        outputs_by_column[column].append([_PartialSum(micro_kernel, bias) for bias in load_bias()])
                accumulate_column(outputs_by_column[column], input_column, tap)
                if tap == horizontal.window_size - 1:
                    for row, outputs in enumerate(outputs_by_column.pop(column)):
                        epilogue.add_sums((row, column), [output.total for output in outputs])
        epilogue.finish()


class _PartialSum:
    """An accumulator, and the subtotal of the products that `micro_kernel` has not yet added to it."""

    def __init__(self, micro_kernel: MicroKernel, total: Value) -> None:
        self.total = total
        self._micro_kernel = micro_kernel
        self._subtotal: Value | None = None
        self._term_count = 0

    @property
    def live_values(self) -> list[Value]:
        return [self.total] if self._subtotal is None else [self.total, self._subtotal]

    def add_product(self, inputs: Value, weights: Value, is_last: bool) -> None:
        micro_kernel = self._micro_kernel
        if micro_kernel.terms_per_step == 1:
            self.total = micro_kernel.accumulate(self.total, inputs, weights)
            return
        self._subtotal = micro_kernel.accumulate_subtotal(self._subtotal, inputs, weights)
        self._term_count += 1
        if is_last or self._term_count % micro_kernel.terms_per_step == 0:
            self.total = micro_kernel.add_subtotal(self.total, self._subtotal)
            self._subtotal = None


def make_window_axes(layer: layers.Depthwise, row_count: int, column_count: int) -> tuple[WindowAxis, WindowAxis]:
    """Return the vertical and the horizontal axis for a tile of `row_count` by `column_count` outputs of `layer`."""
    vertical, horizontal = map(
        WindowAxis, (row_count, column_count), layer.weights.shape[1:], layer.stride, layer.dilation
    )
    return vertical, horizontal


def lower_depthwise(layer: layers.Depthwise, tensor_views: Mapping[Tensor, View], method: DepthwiseMethod) -> Stage:
    micro_kernel, tile = method.micro_kernel, method.tile
    planes = get_weight_planes(method, layer.weights)
    bias = View.from_array(pad_to_multiple(compute_initial_accumulators(layer), 0, micro_kernel.lanes))
    operands, epilogue = bind_convolution_operands(layer, tensor_views)
    batch, rows, columns, channels = make_axes(operands, layer.output.shape)
    strip_length = tile.column_count if method.splits_rows else get_static_extent(columns, tile.column_count)
    fallback_plane_count = 0
    if method.fallback:
        fallback_planes = split_weight_planes(method.fallback, layer.weights)
        fallback_plane_count = len(fallback_planes)
        patterns = make_window_axes(layer, 1, 1)[0].list_patterns(method.fallback.group_size)
        fallback_weights = View.from_array(_pack_weights(method.fallback, fallback_planes, patterns))
        tile_channels = tile.vector_count * micro_kernel.lanes
        is_exact = find_exact_channels(micro_kernel, layer.weights, tile_channels).repeat(tile_channels)
        operands |= {"fallback_weights": fallback_weights, "is_exact": View.from_array(is_exact.astype(U8))}
        fallback_stride = fallback_weights.strides[0] // method.fallback.lanes
        channels = channels.with_strides(fallback_weights=fallback_stride, is_exact=1)

    launches = []
    for row_tiles in tile_axis(operands, rows, tile.row_count):
        # A partial tile has other patterns, and so its own packed weights.
        vertical, horizontal = make_window_axes(layer, row_tiles.tile.extent, tile.column_count)
        packed = View.from_array(_pack_weights(micro_kernel, planes, vertical.list_patterns(micro_kernel.group_size)))
        for strips in tile_axis(row_tiles.operands, columns, strip_length):
            # A kernel lists only its own tiles, so that it equals those of other layers that have the same code.
            column_counts = (min(strips.tile.extent, tile.column_count), strips.tile.extent % tile.column_count)
            resident_tiles = tuple(
                other
                for other in method.resident_tiles
                if other.row_count == vertical.output_count and other.column_count in column_counts
            )
            all_channels = channels.with_strides(input=1, weights=packed.strides[0] // micro_kernel.lanes, bias=1)
            item_channels = channels.extent // method.channel_splits
            kernel = partial(
                Depthwise,
                micro_kernel=micro_kernel,
                rows=row_tiles.tile,
                columns=strips.tile,
                channels=all_channels.with_extent(item_channels),
                vertical=vertical,
                horizontal=horizontal,
                tile_vectors=tile.vector_count,
                resident_tiles=resident_tiles,
                input_strides=tensor_views[layer.input].strides[1:3],
                plane_count=len(planes),
                epilogue=epilogue,
                epilogue_method=method.epilogue,
                fallback=method.fallback,
                fallback_plane_count=fallback_plane_count,
            )
            vector_count = vertical.output_count * strips.tile.extent * packed.shape[0] // method.channel_splits
            cycles = vector_count * (ceil_div(planes[0, 0].size, micro_kernel.group_size) + len(epilogue))
            grid = [batch, row_tiles.tiles, strips.tiles, all_channels.with_step(item_channels, method.channel_splits)]
            launches.append(make_launch(kernel, strips.operands | {"weights": packed, "bias": bias}, grid, cycles))
    return launches


def find_exact_channels(micro_kernel: MicroKernel, weights: Tensor, block_channels: int) -> Array:
    """Return whether `micro_kernel` is exact with one plane of `weights`, for each block of `block_channels`."""
    values = subtract_weight_zero_point(weights.values, weights.encoding.zero_point).astype(I32)
    terms = values.transpose(2, 1, 0).reshape(-1, len(values))  # The kernel adds the taps column by column.
    lowest, highest = get_limits(micro_kernel.weight)
    is_inexact = ((terms < lowest) | (terms > highest)).any(axis=0)
    if micro_kernel.terms_per_step > 1:
        magnitudes = np.add.reduceat(np.abs(terms), range(0, len(terms), micro_kernel.terms_per_step))
        is_inexact |= (magnitudes * -get_limits(micro_kernel.activation)[0] > get_limits(I16)[1]).any(axis=0)
    return np.asarray(~pad_to_multiple(is_inexact, 0, block_channels).reshape(-1, block_channels).any(axis=1))


def get_weight_planes(method: DepthwiseMethod, weights: Tensor) -> Array:
    """Return the planes of `split_weight_planes` that the main micro-kernel of `method` reads."""
    planes = split_weight_planes(method.micro_kernel, weights)
    return planes[:1] if method.fallback else planes


def split_weight_planes(micro_kernel: MicroKernel, weights: Tensor) -> Array:
    """Return [planes, channels, height, width] in the micro-kernel's weight type.

    The planes add up to `weights` minus their zero point. There are several only if that difference exceeds the type.
    """
    values = subtract_weight_zero_point(weights.values, weights.encoding.zero_point)
    if values.dtype == micro_kernel.weight:
        return values[None]
    remainder = values.astype(np.int16)
    planes: list[Array] = []
    while remainder.any() or not planes:
        planes.append(remainder.clip(*get_limits(micro_kernel.weight)))
        remainder = remainder - planes[-1]
    return np.array(planes, micro_kernel.weight)


def _pack_weights(micro_kernel: MicroKernel, planes: Array, patterns: list[TapPattern]) -> Array:
    """Return `planes` in the layout [vectors, patterns, window columns, planes, lanes, group]."""
    plane_count, _, height, width = planes.shape
    with_zero_row = np.pad(pad_to_multiple(planes, 1, micro_kernel.lanes), [(0, 0), (0, 0), (0, 1), (0, 0)])
    by_pattern = with_zero_row[:, :, [[height if row is None else row for row in pattern] for pattern in patterns]]
    shape = (plane_count, -1, micro_kernel.lanes, len(patterns), micro_kernel.group_size, width)
    return by_pattern.reshape(shape).transpose(1, 3, 5, 0, 2, 4)
