"""Lowers convolutions and dense layers to launches of the kernels in `gemm` and `low_bit_dense`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.formula import Formula
from ...graph.layers import Convolution
from ...graph.sizes import get_known_divisor, get_size_bounds, is_symbolic
from ...graph.tensor import BYTES, I8, I64, Array, Tensor, ceil_div, round_up
from ..targets.low_bit_micro_kernels import LowBitMicroKernel
from ..targets.micro_kernels import MicroKernel
from ..view import View
from . import gemm
from .axes import (
    UNIT_AXIS,
    Axis,
    Operands,
    TiledRange,
    get_static_extent,
    make_axes,
    make_axis,
    make_nested_axes,
    merge_axes,
    tile_axis,
)
from .convolution_operands import (
    bind_convolution_operands,
    compute_initial_accumulators,
    pad_to_multiple,
    subtract_weight_zero_point,
)
from .dense_tiling import tile_streams, tile_strips
from .loop_nest import Stage, make_launch
from .low_bit_dense.kernel import LowBitDense, SegmentInputs
from .low_bit_dense.layout import LowBitLayout
from .low_bit_weights import WeightStorage
from .outliers import CLIPPED_RANGE, needs_clipping, pack_outliers
from .packing import WeightFormat
from .tasks import CopyTask, Task, TaskStages
from .tile_epilogue import EpilogueMethod
from .wide_sums import PRODUCTS_IN_INT32

MAX_GATHERED_BYTES = 8
"""Gathering more bytes for each position takes longer than the multiplies that it saves."""


class GemmMethod(NamedTuple):
    """The method that multiplies directly from the input, with no copy of its windows."""

    name: str
    weights: WeightFormat
    tile_positions: int
    tile_blocks: int
    """The number of blocks of output channels in a tile. It is over 1 only if `tile_positions` is 1."""
    panel_channels: int
    """The number of output channels that one pass over the input computes."""
    strip_positions: int
    """If nonzero, an item covers this many positions of a row."""
    min_widened_positions: int
    """If nonzero, an item of this many positions or more widens a panel of low-bit weights in scratch memory first.

    Other items widen the weights in registers.
    """
    max_unrolled_multiplies: int
    prefetch_bytes: int
    """If nonzero, a tile prefetches the weights that are this far ahead."""
    epilogue: EpilogueMethod
    splits_rows: bool = False
    """Whether an item is one tile of positions, and not a whole row. `strip_positions` takes precedence."""
    stream_count: int = 1
    """If over 1, the layer has one position, and an item computes a panel in this many distant ranges of channels."""
    has_long_remainder: bool = False
    """Whether the positions that whole strips leave are one item, even if their number is symbolic."""

    def __str__(self) -> str:
        tile = f"{self.tile_positions}x{self.tile_blocks * self.weights.block}"
        strip = f" strip {self.strip_positions}" if self.strip_positions else ""
        streams = f" streams {self.stream_count}" if self.stream_count > 1 else ""
        return f"{self.name} {tile} {self.weights} panel {self.panel_channels}{strip}{streams}"


class ConvolutionNest(NamedTuple):
    """The loops of a convolution, merged as far as its views allow."""

    operands: Operands
    epilogue: Formula
    rows: list[Axis]
    """The loops over rows of positions. Their strides for "matrix" count whole matrices of weights."""
    row: Axis
    """The loop over the positions of a row, which all use one matrix of weights."""
    taps: list[Axis]
    run_length: int
    """The number of contiguous inputs at each tap."""

    @property
    def row_count(self) -> int:
        return math.prod(axis.extent for axis in self.rows)

    @property
    def tap_count(self) -> int:
        return math.prod(tap.extent for tap in self.taps)

    def compute_depth(self, micro_kernel: MicroKernel) -> int:
        """Return the number of packed weights for one output channel."""
        group_size, gathered_count = micro_kernel.group_size, self.count_gathered_inputs(micro_kernel)
        run_depth = round_up(self.run_length - gathered_count, group_size)
        return self.tap_count * run_depth + round_up(self.tap_count * gathered_count, group_size)

    def count_gathered_inputs(self, micro_kernel: MicroKernel) -> int:
        """Return how many inputs at the end of each run are gathered with those of the other taps into whole groups.

        A 3x3 window on three channels then needs seven groups of four bytes, and not nine.
        """
        group_size, tap_count = micro_kernel.group_size, self.tap_count
        if micro_kernel.activation not in BYTES or group_size != 4 or is_symbolic(self.run_length, tap_count):
            return 0
        remainder = self.run_length % group_size
        saves_groups = self.run_length > group_size and ceil_div(tap_count * remainder, group_size) < tap_count
        return remainder if saves_groups and tap_count * remainder <= MAX_GATHERED_BYTES else 0


class _PanelWeights(NamedTuple):
    """The packed weights of a range of panels, with strides in elements."""

    view: View
    group_stride: int
    panel_stride: int


def build_convolution_nest(layer: Convolution, tensor_views: Mapping[Tensor, View]) -> ConvolutionNest:
    operands, epilogue = bind_convolution_operands(layer, tensor_views)
    matrices = View.make_dense((*layer.weight_batch, *[1] * (2 + len(layer.stride))), layer.weights.dtype)
    rows = merge_axes(make_axes(operands | {"matrix": matrices}, layer.output.shape)[:-1])
    row = rows.pop() if rows and "matrix" not in rows[-1].strides else UNIT_AXIS
    *window_shape, input_channels = layer.weights.shape[len(layer.weight_batch) + 1 :]
    input_strides = tensor_views[layer.input].strides
    window_axes = [
        make_axis(extent, input=stride * dilation)
        for extent, stride, dilation in zip(window_shape, input_strides[-1 - len(window_shape) :], layer.dilation)
    ]
    taps = merge_axes([*window_axes, make_axis(input_channels, input=input_strides[-1])])
    run_length = taps.pop().extent if taps and taps[-1].strides["input"] == 1 else 1
    return ConvolutionNest(operands, epilogue, rows, row, taps, run_length)


def lower_convolution(layer: Convolution, nest: ConvolutionNest, weights: View, method: GemmMethod) -> TaskStages:
    """Return the stages of `layer`. Weights that are not constant are packed from `weights` in an earlier stage."""
    if isinstance(method.weights.micro_kernel, LowBitMicroKernel):
        return _lower_low_bit_dense(layer, nest, method)
    if layer.weights.data is not None:
        return [lower_packed_convolution(layer, nest, _pack_constant_weights(layer, nest, method.weights), method)]
    matrices, flattening_tasks = _flatten_weights(layer, weights)
    batch_shape = matrices.shape[:-2]
    channel_axis = len(batch_shape)
    depth = nest.compute_depth(method.weights.micro_kernel)
    packing_tasks: list[Task] = []

    def pack_panels(panels: TiledRange) -> _PanelWeights:
        shape = (*batch_shape, layer.groups, panels.tiles.extent, panels.tile.extent, depth)
        axis_steps = [
            *((axis, 1) for axis in range(channel_axis)),
            *((channel_axis, step) for step in (layer.output.shape[-1] // layer.groups, panels.tile.extent, 1)),
            (channel_axis + 1, 1),
        ]
        source = matrices.make_subview((*[0] * channel_axis, panels.start), shape, axis_steps)
        packed, tasks = method.weights.pack_at_run_time(source)
        packing_tasks.extend(tasks)
        return _PanelWeights(packed, group_stride=packed.strides[-3], panel_stride=packed.strides[-2])

    launches = _make_launches(layer, nest, method, pack_panels)
    return [flattening_tasks, packing_tasks, launches]


def lower_packed_convolution(layer: Convolution, nest: ConvolutionNest, packed: View, method: GemmMethod) -> Stage:
    """Return the launches of `layer` for the weights `packed`, of shape [matrices, groups, packed weights]."""
    channel_stride = nest.compute_depth(method.weights.micro_kernel) // method.weights.storage.fields_per_element

    def find_panels(panels: TiledRange) -> _PanelWeights:
        view = packed.shift(panels.start * channel_stride)
        return _PanelWeights(view, packed.shape[-1], method.panel_channels * channel_stride)

    return _make_launches(layer, nest, method, find_panels)


def _make_launches(
    layer: Convolution,
    nest: ConvolutionNest,
    method: GemmMethod,
    get_panel_weights: Callable[[TiledRange], _PanelWeights],
) -> Stage:
    """Return a launch for each combination of a panel size and an item length."""
    micro_kernel, storage = method.weights.micro_kernel, method.weights.storage
    depth = nest.compute_depth(micro_kernel)
    block_iterations = _get_accumulation_block_iterations(layer, storage, nest, depth)
    gathered_count = nest.count_gathered_inputs(micro_kernel)
    run_length = nest.run_length - gathered_count
    block_count = run_length // (block_iterations * storage.inputs_per_iteration) if block_iterations else 0
    taps = make_nested_axes(nest.taps, "weights", round_up(run_length, micro_kernel.group_size))
    operands, channels = _bind_channel_operands(layer, nest, method, block_count)
    if needs_clipping(layer, micro_kernel):
        operands |= pack_outliers(layer, method.weights, nest.taps, nest.run_length)
        channels = channels.with_strides(outlier_starts=1)
    groups = channels.with_step(channels.extent, layer.groups)
    groups = groups.with_strides(input=layer.weights.shape[-1] if layer.groups > 1 else 0)
    row_length = method.tile_positions if method.splits_rows else get_static_extent(nest.row, method.tile_positions)

    launches = []
    channel_stride = depth // storage.fields_per_element
    tile_row = tile_strips if method.has_long_remainder else tile_axis
    for panels, streams in tile_streams(operands, channels, method.panel_channels, method.stream_count):
        if streams.extent > 1:
            streams = streams.with_strides(weights=panels.tiles.extent * panels.tile.extent * channel_stride)
        weights, group_stride, panel_stride = get_panel_weights(panels)
        rows = [
            axis.with_strides(matrix=0, weights=axis.strides["matrix"] * group_stride * layer.groups)
            for axis in nest.rows
        ]
        outer_axes = [groups.with_strides(weights=group_stride), panels.tiles.with_strides(weights=panel_stride), *rows]
        for strips in tile_row(panels.operands, nest.row, method.strip_positions or row_length):
            kernel = partial(
                gemm.Convolution,
                weight_format=method.weights,
                positions=strips.tile,
                channels=panels.tile.with_strides(weights=channel_stride),
                tile_positions=method.tile_positions,
                tile_blocks=method.tile_blocks,
                taps=tuple(taps),
                accumulation_block_iterations=block_iterations,
                accumulation_block_count=block_count,
                tail_iterations=run_length // storage.inputs_per_iteration - block_count * block_iterations,
                tail_inputs=run_length % storage.inputs_per_iteration,
                gathered_inputs=range(run_length, nest.run_length) if gathered_count else range(0),
                epilogue=nest.epilogue,
                epilogue_method=method.epilogue,
                max_unrolled_multiplies=method.max_unrolled_multiplies,
                prefetch_bytes=method.prefetch_bytes,
                widens_ahead=0 < method.min_widened_positions <= get_size_bounds(strips.tile.extent)[1],
                adds_bias_last=layer.has_plain_weights and 0 < micro_kernel.max_terms_after_bias < depth,
                streams=streams,
                position_multiple=_get_position_multiple(nest, method),
            )
            vector_count = streams.extent * strips.tile.extent * ceil_div(panels.tile.extent, micro_kernel.lanes)
            cycles = vector_count * (depth // (2 * micro_kernel.group_size) + len(nest.epilogue))
            grid = [*outer_axes, strips.tiles]
            launches.append(make_launch(kernel, strips.operands | {"weights": weights}, grid, cycles))
    return launches


def _lower_low_bit_dense(layer: Convolution, nest: ConvolutionNest, method: GemmMethod) -> TaskStages:
    """Return the stages of the dense `layer`, for a `method` with a `LowBitMicroKernel`."""
    micro_kernel = method.weights.micro_kernel
    assert isinstance(micro_kernel, LowBitMicroKernel)
    layout = LowBitLayout.from_layer(layer, micro_kernel)
    source_axes = [*nest.rows, nest.row]
    segments = View.make_dense((*(axis.extent for axis in source_axes), layout.row_bytes), I8)
    input_axes = [make_axis(axis.extent, input=axis.strides["input"]) for axis in source_axes]
    segmenting = make_launch(
        partial(SegmentInputs, layout=layout),
        {"output": segments, "input": nest.operands["input"]},
        make_nested_axes(input_axes, "output", layout.row_bytes),
        layout.depth // 4,
    )

    bias = View.from_array(pad_to_multiple(compute_initial_accumulators(layer), 0, layout.block_channels))
    operands = nest.operands | {"input": segments, "bias": bias}
    weights = layout.pack_weights(layer)
    channels = make_axes(nest.operands, layer.output.shape)[-1].with_strides(bias=1)
    *rows, row = make_nested_axes(source_axes, "input", layout.row_bytes)
    panel_stride = ceil_div(method.panel_channels, layout.block_channels) * layout.stream_bytes
    launches: list[Task] = []
    for panels, streams in tile_streams(operands, channels, method.panel_channels, method.stream_count):
        panel_weights = weights.shift(panels.start // layout.block_channels * layout.stream_bytes)
        for strips in tile_strips(panels.operands, row, method.strip_positions):
            positions, tile_positions = strips.tile, method.tile_positions
            if streams.extent > 1:
                positions = streams.with_strides(weights=panels.tiles.extent * panel_stride)
                tile_positions = streams.extent
            kernel = partial(
                LowBitDense,
                layout=layout,
                positions=positions,
                position_multiple=_get_position_multiple(nest, method),
                channels=panels.tile,
                tile_positions=tile_positions,
                epilogue=nest.epilogue,
                epilogue_method=method.epilogue,
                prefetch_bytes=method.prefetch_bytes,
            )
            vector_count = positions.extent * ceil_div(panels.tile.extent, micro_kernel.lanes)
            cycles = vector_count * (layout.depth // (2 * micro_kernel.group_size) + len(nest.epilogue))
            grid = [strips.tiles, panels.tiles.with_strides(weights=panel_stride), *rows]
            launches.append(make_launch(kernel, strips.operands | {"weights": panel_weights}, grid, cycles))
    return [[segmenting], launches]


def _get_position_multiple(nest: ConvolutionNest, method: GemmMethod) -> int:
    """Return a divisor of the length of each symbolic strip. For other strips it is 1, so equal kernels stay equal."""
    if not (method.has_long_remainder and is_symbolic(nest.row.extent)):
        return 1
    return math.gcd(get_known_divisor(nest.row.extent), method.strip_positions)


def _bind_channel_operands(
    layer: Convolution, nest: ConvolutionNest, method: GemmMethod, accumulation_block_count: int
) -> tuple[Operands, Axis]:
    """Return the operands of `nest` plus the per-channel constants, and the axis of one group's output channels."""
    lanes = method.weights.micro_kernel.lanes
    channels = make_axes(nest.operands, layer.output.shape)[-1].with_extent(layer.output.shape[-1] // layer.groups)
    if layer.has_plain_weights:
        bias = np.concatenate([compute_initial_accumulators(layer), np.zeros(lanes, layer.bias.dtype)])
        channels = channels.with_strides(bias=1)
    else:
        bias = np.zeros(method.panel_channels + lanes, layer.bias.dtype)
    operands = nest.operands | {"bias": View.from_array(bias)}
    if layer.block_scales:
        operands["scales"] = method.weights.pack_scales(layer.block_scales.values)
        channels = channels.with_strides(scales=accumulation_block_count)
    if layer.zero_points and method.weights.bits:
        operands["zero_points"] = View.from_array(pad_to_multiple(layer.zero_points.values, 0, lanes))
        channels = channels.with_strides(zero_points=1)
    return operands, channels


def _get_accumulation_block_iterations(
    layer: Convolution, storage: WeightStorage, nest: ConvolutionNest, depth: int
) -> int:
    """Return the inner loop iterations after which the accumulators must be flushed, or 0 if there is no limit.

    The limit comes from the blocks of the weights' scales, from int32 overflow, or from the micro-kernel's rounding.
    """
    if layer.block_scales:
        return depth // layer.block_scales.shape[1] // storage.inputs_per_iteration
    if gemm.get_sum_dtype(nest.epilogue) == I64:
        return PRODUCTS_IN_INT32 // storage.inputs_per_iteration
    # The depth of other weights may be symbolic, and must not change the blocks.
    run_length = nest.run_length if layer.has_plain_weights else storage.micro_kernel.max_block_terms
    return get_float_block_iterations(storage, run_length, get_size_bounds(depth)[1])


def get_float_block_iterations(storage: WeightStorage, run_length: int, max_depth: float) -> int:
    """Return the iterations in each of the fewest equal subtotals of a run, or 0 if `max_depth` terms need none."""
    max_terms = storage.micro_kernel.max_block_terms
    if not 0 < max_terms < max_depth:
        return 0
    return ceil_div(run_length, ceil_div(run_length, max_terms) * storage.inputs_per_iteration)


def _pack_constant_weights(layer: Convolution, nest: ConvolutionNest, weight_format: WeightFormat) -> View:
    weights, group_channels = layer.weights, layer.output.shape[-1] // layer.groups
    # A pass has removed the zero point of batched weights. The kernel subtracts those of low-bit weights itself.
    zero_point = weights.encoding.zero_point if layer.has_plain_weights else 0
    channel_zero_points = None if weight_format.bits else layer.zero_points
    gathered_count = nest.count_gathered_inputs(weight_format.micro_kernel)
    is_clipped = needs_clipping(layer, weight_format.micro_kernel)

    def read_channels(index: int, start: int, stop: int) -> Array:
        matrix_index, group = divmod(index, layer.groups)
        matrix = weights.values[np.unravel_index(matrix_index, layer.weight_batch) if layer.weight_batch else ()]
        rows = subtract_weight_zero_point(matrix[group * group_channels :][start:stop], zero_point)
        if is_clipped:
            rows = rows.clip(*CLIPPED_RANGE)
        return rows - channel_zero_points.values[start:stop, None] if channel_zero_points else rows

    source_key = f"{weights.digest} {zero_point} {channel_zero_points and channel_zero_points.digest} {is_clipped}"
    shape = (math.prod(layer.weight_batch), layer.groups, group_channels, nest.tap_count)
    if not gathered_count:
        return weight_format.pack_constants(source_key, shape, nest.run_length, read_channels)

    def read_gathered_channels(index: int, start: int, stop: int) -> Array:
        """Return the weights as one run, in which the ends of all the taps' runs come last."""
        runs = read_channels(index, start, stop).reshape(stop - start, nest.tap_count, nest.run_length)
        parts = [part.reshape(stop - start, -1) for part in np.split(runs, [-gathered_count], axis=2)]
        return pad_to_multiple(np.concatenate(parts, axis=1), 1, weight_format.micro_kernel.group_size)

    depth = nest.compute_depth(weight_format.micro_kernel)
    gathered_key = f"{source_key} gathered {nest.run_length}"
    return weight_format.pack_constants(gathered_key, (*shape[:-1], 1), depth, read_gathered_channels)


def _flatten_weights(layer: Convolution, weights: View) -> tuple[View, list[Task]]:
    """Return `weights` as [batch..., output channels, depth], and the copy that this needs, if any."""
    outer_rank = len(layer.weight_batch) + 1
    shape = (*weights.shape[:outer_rank], math.prod(weights.shape[outer_rank:]))
    if flattened := weights.try_reshape(shape):
        return flattened, []
    dense = View.make_dense(weights.shape, weights.dtype)
    return dense.try_reshape(shape) or dense, [CopyTask(dense, weights)]
